"""The flags that several verbs share."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import click

from rolloutd.config import Config, load, parse_duration
from rolloutd.units import RuleError

# Each flag's setting, its metavar and its help.
_SHARED = {
    "socket": ("listen.socket", "PATH", "The socket to listen on."),
    "spool": ("spool.path", "PATH", "Where acknowledged samples wait.  [default: ./.rolloutd]"),
    "output": ("output.path", "PATH", "A folder or URL for the files.  [default: ./rollouts]"),
    "format": ("output.format", "FORMAT", "parquet, or json for RLlib's JSON lines.  [default: parquet]"),
    "max_num_samples_per_file": (
        "output.max_num_samples_per_file",
        "N",
        "Rows in a full file.  [default: 100000]",
    ),
    "max_file_size": ("output.max_file_size", "SIZE", "Cut a file at this size.  [default: 512MiB]"),
    "max_file_age": ("output.max_file_age", "TIME", "Cut a file at this age.  [default: 5m]"),
    "compression": ("output.compression", "CODEC", "auto, lz4, zstd or none.  [default: auto]"),
    "new_obs": ("output.new_obs", "FORM", "full or sparse.  [default: full]"),
    "metrics": ("metrics.listen", "ADDRESS", "HOST:PORT for Prometheus, or off."),
}
# With those that only `serve` has.
_SETTINGS = _SHARED | {
    "tcp": ("listen.tcp", "ADDRESS", "HOST:PORT for writers over TCP. Off loopback it needs TLS, in the file."),
    "token_file": ("listen.token_file", "FILE", "The tokens that writers over TCP may show."),
    "log_format": ("log.format", "FORMAT", "auto, text, journal or json.  [default: auto]"),
    "log_level": ("log.level", "LEVEL", "debug, info, warning or error.  [default: info]"),
}

Command = Callable[..., None]

address = click.option(
    "--address",
    metavar="ADDRESS",
    help="The daemon's socket, or tcp://HOST:PORT.  [default: $ROLLOUTD_ADDRESS, yours, the system's]",
)


def duration(flag: str, default: str, text: str) -> Callable[[Command], Command]:
    """An option that gives its verb seconds."""

    def seconds(context: click.Context, parameter: click.Parameter, given: str) -> float:
        try:
            return parse_duration(given)
        except RuleError as error:
            raise click.BadParameter(str(error)) from None

    return click.option(flag, default=default, show_default=True, metavar="TIME", callback=seconds, help=text)


def settings(*left_out: str, only: Collection[str] = _SHARED, **fallbacks: str) -> Callable[[Command], Command]:
    """Add `--config` and the flags that override it. The verb gets the result as `config`."""

    def decorate(verb: Command) -> Command:
        @functools.wraps(verb)
        def with_config(load: Callable[[], Config], **arguments: Any) -> None:
            verb(config=load(), **arguments)

        return loader([flag for flag in only if flag not in left_out], **fallbacks)(with_config)

    return decorate


def loader(only: Collection[str] = _SETTINGS, **fallbacks: str) -> Callable[[Command], Command]:
    """The same options, for a verb that reads its settings itself by calling `load`."""
    flags = [flag for flag in _SETTINGS if flag in only]

    def decorate(verb: Command) -> Command:
        @functools.wraps(verb)
        def with_loader(config: str | None, **arguments: Any) -> None:
            given = {flag: value for flag in flags if (value := arguments.pop(flag)) is not None}
            overrides = {_SETTINGS[flag][0]: value for flag, value in (fallbacks | given).items()}
            verb(load=functools.partial(load, config, overrides), **arguments)

        result: Command = with_loader
        for flag in reversed(flags):
            _, metavar, text = _SETTINGS[flag]
            result = click.option("--" + flag.replace("_", "-"), metavar=metavar, help=text)(result)
        return click.option("--config", "-c", metavar="FILE", help="A YAML file of settings.")(result)

    return decorate
