"""The flags that several verbs share."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import click

from rolloutd.config import load

# Each flag's setting, its metavar and its help.
_SETTINGS = {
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

Command = Callable[..., None]

address = click.option(
    "--address",
    metavar="PATH",
    help="The daemon's socket.  [default: $ROLLOUTD_ADDRESS, yours, the system's]",
)


def settings(*left_out: str, only: Collection[str] = _SETTINGS, **fallbacks: str) -> Callable[[Command], Command]:
    """Add `--config` and the flags that override it. The verb gets the result as `config`."""
    flags = [flag for flag in _SETTINGS if flag in only and flag not in left_out]

    def decorate(verb: Command) -> Command:
        @functools.wraps(verb)
        def with_config(config: str | None, **arguments: Any) -> None:
            given = {flag: value for flag in flags if (value := arguments.pop(flag)) is not None}
            verb(
                config=load(config, {_SETTINGS[f][0]: value for f, value in (fallbacks | given).items()}),
                **arguments,
            )

        result: Command = with_config
        for flag in reversed(flags):
            _, metavar, text = _SETTINGS[flag]
            result = click.option("--" + flag.replace("_", "-"), metavar=metavar, help=text)(result)
        return click.option("--config", "-c", metavar="FILE", help="A YAML file of settings.")(result)

    return decorate
