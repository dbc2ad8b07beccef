"""Every setting, declared once. Sizes are bytes and durations are seconds.

A field's annotation holds its `Rule`, which reads and shows its values, then its `Flag` if it has one, and `RESTART` if
a running daemon cannot take a new value. Constructing a section checks nothing: `load` applies the rules.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Annotated, Any, Literal, NamedTuple, get_args

from msgspec import NODEFAULT, Struct, field, structs

from rolloutd import addresses
from rolloutd.config import rules
from rolloutd.redaction import find_secrets
from rolloutd.units import GIB, KIB, MIB

RESTART = "needs a restart"


class Flag(NamedTuple):
    """A setting's option on the command line. It is named after the setting's key, unless `name` is given."""

    help: str
    name: str = ""
    serve_only: bool = False


class Listen(Struct, frozen=True, kw_only=True):
    """Where writers reach the daemon."""

    socket: Annotated[str, rules.SOCKET, Flag("The socket to listen on."), RESTART] = field(
        default_factory=addresses.user_socket
    )
    socket_mode: Annotated[int, rules.MODE, RESTART] = 0o660
    admins: Annotated[tuple[str, ...], rules.USERS] = ()
    readers: Annotated[tuple[str, ...], rules.USERS] = ()
    tcp: Annotated[
        str | None,
        rules.TCP_ADDRESS,
        Flag("HOST:PORT for writers over TCP. Off loopback it needs TLS, in the file.", serve_only=True),
        RESTART,
    ] = None
    token_file: Annotated[str | None, rules.FILE, Flag("The tokens of writers over TCP.", serve_only=True)] = None
    tls_certificate: Annotated[str | None, rules.FILE] = None
    tls_key: Annotated[str | None, rules.FILE] = None


class SpoolSettings(Struct, frozen=True, kw_only=True):
    """Where acknowledged samples wait until they are published."""

    path: Annotated[str, rules.FOLDER, Flag("Where acknowledged samples wait.", "spool"), RESTART] = "./.rolloutd"
    max_size: Annotated[int, rules.size(MIB), RESTART] = 10 * GIB


# These are the names in formats/registry.py, which is not imported because it loads Arrow.
_Format = Literal["parquet", "json"]
_Codec = Literal["auto", "lz4", "zstd", "none"]
_NewObs = Literal["full", "sparse"]
_KEEP_ALL = rules.Retention()


class Output(Struct, frozen=True, kw_only=True):
    """Where a stream's files go, when they are cut and how they are encoded."""

    path: Annotated[str, rules.FOLDER_OR_URL, Flag("A folder or URL for the files.", "output")] = "./rollouts"
    storage_options: Annotated[dict[str, Any], rules.STORAGE_OPTIONS] = field(default_factory=dict)
    format: Annotated[_Format, rules.choice(_Format, jsonl="json"), Flag("json is RLlib's JSON lines.")] = "parquet"
    max_num_samples_per_file: Annotated[int, rules.count(), Flag("Rows in a full file.")] = 100_000
    max_file_size: Annotated[int, rules.size(KIB), Flag("Cut a file at this size.")] = 512 * MIB
    max_file_age: Annotated[float, rules.DURATION, Flag("Cut a file at this age.")] = 300.0
    compression: Annotated[_Codec, rules.choice(_Codec), Flag("The codec of the files.")] = "auto"
    compress_columns: Annotated[tuple[str, ...] | None, rules.COLUMNS] = None
    new_obs: Annotated[_NewObs, rules.choice(_NewObs), Flag("sparse leaves out repeats of obs.")] = "full"
    evolve: Annotated[bool, rules.SWITCH] = False
    timeout: Annotated[float, rules.DURATION] = 60.0
    per_user: Annotated[bool, rules.SWITCH] = False
    retention: Annotated[rules.Retention, rules.RETENTION] = _KEEP_ALL


_METRICS = "127.0.0.1:9733"


class MetricsSettings(Struct, frozen=True, kw_only=True):
    """Where Prometheus scrapes. `None` is nowhere."""

    listen: Annotated[
        str | None, rules.address_or_switch(_METRICS), Flag("HOST:PORT for Prometheus, or off.", "metrics"), RESTART
    ] = _METRICS


_LogFormat = Literal["auto", "text", "journal", "json"]
_LogLevel = Literal["debug", "info", "warning", "error"]


class LogSettings(Struct, frozen=True, kw_only=True):
    """What goes to standard error, and in which form."""

    format: Annotated[
        _LogFormat, rules.choice(_LogFormat), Flag("The form of the log's lines.", "log_format", serve_only=True)
    ] = "auto"
    level: Annotated[
        _LogLevel, rules.choice(_LogLevel, warn="warning"), Flag("The least to log.", "log_level", serve_only=True)
    ] = "info"


class Limits(Struct, frozen=True, kw_only=True):
    """The most that writers may ask of the daemon."""

    max_frame_size: Annotated[int, rules.size(MIB, GIB)] = 128 * MIB
    # Parquet that is nested deeper than 24 is written without complaint and cannot be read back.
    max_nesting: Annotated[int, rules.count(24)] = 16
    max_columns: Annotated[int, rules.count()] = 1024
    max_streams: Annotated[int, rules.count()] = 10_000
    max_modules: Annotated[int, rules.count()] = 1024
    max_connections: Annotated[int, rules.count()] = 4096


class Config(Struct, frozen=True, kw_only=True):
    """All of a daemon's settings. `streams` holds settings of `output`, by a stream's name or a glob."""

    listen: Listen = field(default_factory=Listen)
    spool: SpoolSettings = field(default_factory=SpoolSettings)
    output: Output = field(default_factory=Output)
    streams: dict[str, dict[str, Any]] = field(default_factory=dict)
    workers: Annotated[int, rules.WORKERS, RESTART] = field(default_factory=rules.automatic_workers)
    max_memory: Annotated[int, rules.size(MIB), RESTART] = 256 * MIB
    metrics: MetricsSettings = field(default_factory=MetricsSettings)
    log: LogSettings = field(default_factory=LogSettings)
    limits: Limits = field(default_factory=Limits)
    shutdown_timeout: Annotated[float, rules.DURATION] = 20.0

    def output_for(self, stream: str) -> Output:
        """`output` with the overrides of each matching glob, in order, and then those of the exact name.

        Under `per_user`, a stream goes by its name with the user's part and without.
        """
        names = [stream.partition("/")[2], stream] if self.output.per_user and "/" in stream else [stream]
        changes: dict[str, Any] = {}
        for pattern, overrides in self.streams.items():
            if any(fnmatchcase(name, pattern) for name in names):
                changes |= overrides
        for name in names:
            changes |= self.streams.get(name, {})
        return structs.replace(self.output, **changes)

    def outputs(self) -> list[Output]:
        """The output settings of each entry in `streams`, and then those of all other streams."""
        return [*map(self.output_for, self.streams), self.output]


def secrets_in(config: Config) -> set[str]:
    """The credentials in the settings, in each spelling that a driver's error may repeat."""
    return {secret for output in config.outputs() for secret in find_secrets(output.path, output.storage_options)}


class Setting(NamedTuple):
    """What the sections above declare of one setting. `default` is None where it depends on the machine."""

    name: str
    default: Any
    rule: rules.Rule
    flag: Flag | None
    needs_restart: bool

    def value_in(self, config: Config) -> Any:
        return attrgetter(self.name)(config)


def _declared(section: type[Struct], prefix: str) -> Iterator[Setting]:
    for member in structs.fields(section):
        if isinstance(member.type, type):
            yield from _declared(member.type, f"{member.name}.")
        elif member.name != "streams":
            _, rule, *marks = get_args(member.type)
            flag = next(
                (mark._replace(name=mark.name or member.name) for mark in marks if isinstance(mark, Flag)), None
            )
            default = None if member.default is NODEFAULT else member.default
            yield Setting(prefix + member.name, default, rule, flag, RESTART in marks)


SETTINGS = {setting.name: setting for setting in _declared(Config, "")}
