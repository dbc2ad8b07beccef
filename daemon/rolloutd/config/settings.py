"""The settings and their defaults. Sizes are bytes and durations are seconds.

Constructing one checks nothing: the rules belong to `load`.
"""

from fnmatch import fnmatchcase
from typing import Any, Literal

from msgspec import Struct, field, structs

from rolloutd import addresses, system
from rolloutd.units import GIB, MIB


def automatic_workers() -> int:
    """One for each CPU that this process may use; two at least, so one long job cannot stop the rest."""
    return min(max(system.usable_cpus(), 2), 16)


class Listen(Struct, frozen=True, kw_only=True):
    """Where writers reach the daemon."""

    socket: str = field(default_factory=addresses.user_socket)
    socket_mode: int = 0o660
    admins: tuple[str, ...] = ()
    tcp: str | None = None
    token_file: str | None = None
    tls_certificate: str | None = None
    tls_key: str | None = None


class SpoolSettings(Struct, frozen=True, kw_only=True):
    """Where acknowledged samples wait until they are published."""

    path: str = "./.rolloutd"
    max_size: int = 10 * GIB


class Output(Struct, frozen=True, kw_only=True):
    """Where a stream's files go, when they are cut and how they are encoded."""

    path: str = "./rollouts"
    storage_options: dict[str, Any] = field(default_factory=dict)
    format: Literal["parquet", "json"] = "parquet"
    max_num_samples_per_file: int = 100_000
    max_file_size: int = 512 * MIB
    max_file_age: float = 300.0
    compression: Literal["auto", "lz4", "zstd", "none"] = "auto"
    compress_columns: tuple[str, ...] | None = None
    new_obs: Literal["full", "sparse"] = "full"
    timeout: float = 60.0
    per_user: bool = False


class Metrics(Struct, frozen=True, kw_only=True):
    """Where Prometheus scrapes. `None` is nowhere."""

    listen: str | None = "127.0.0.1:9733"


class Log(Struct, frozen=True, kw_only=True):
    """What goes to standard error, and in which form."""

    format: Literal["auto", "text", "journal", "json"] = "auto"
    level: Literal["debug", "info", "warning", "error"] = "info"


class Limits(Struct, frozen=True, kw_only=True):
    """The most that writers may ask of the daemon."""

    max_frame_size: int = 128 * MIB
    max_nesting: int = 16
    max_columns: int = 1024
    max_streams: int = 10_000
    max_modules: int = 1024
    max_connections: int = 4096


class Config(Struct, frozen=True, kw_only=True):
    """All of a daemon's settings."""

    listen: Listen = field(default_factory=Listen)
    spool: SpoolSettings = field(default_factory=SpoolSettings)
    output: Output = field(default_factory=Output)
    streams: dict[str, dict[str, Any]] = field(default_factory=dict)
    workers: int = field(default_factory=automatic_workers)
    max_memory: int = 256 * MIB
    metrics: Metrics = field(default_factory=Metrics)
    log: Log = field(default_factory=Log)
    limits: Limits = field(default_factory=Limits)
    shutdown_timeout: float = 20.0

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
        """One for each override, and the plain one."""
        return [*map(self.output_for, self.streams), self.output]
