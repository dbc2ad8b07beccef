"""The `rolloutd` command. Each verb has a file, which loads only when the verb is used."""

import io
import keyword
import signal
import sys
from importlib import import_module

import click

from rolloutd import system
from rolloutd.cli.logs import printable
from rolloutd.errors import ConfigError, Error

_VERBS = (
    *("serve", "run", "demo", "status", "publish", "drain", "forget", "check-config"),
    *("inspect", "verify", "compact", "drop", "import", "export", "video", "bench"),
)
_PORTABLE_VERBS = ("inspect", "verify", "export", "video")
# This is `os.EX_CONFIG`, which Windows lacks.
_EX_CONFIG = 78


def _unavailable(verb: str) -> click.Command:
    """Stands in for a verb whose file cannot even be imported on this system."""
    return click.Command(
        verb,
        callback=lambda: system.require_linux(f"`rolloutd {verb}`"),
        help="Needs Linux.",
        context_settings={"ignore_unknown_options": True, "allow_extra_args": True},
    )


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _VERBS:
            return None
        if not system.IS_LINUX and cmd_name not in _PORTABLE_VERBS:
            return _unavailable(cmd_name)
        module = cmd_name.replace("-", "_") + "_" * keyword.iskeyword(cmd_name)
        command: click.Command = import_module(f"rolloutd.cli.{module}").command
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            # Click would exit with 1, which a script cannot tell from a failure.
            click.echo("\nInterrupted.", err=True)
            sys.exit(128 + signal.SIGINT)


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="rolloutd")
def cli() -> None:
    """Record reinforcement-learning rollouts into Parquet, exactly once and bit for bit."""


def main() -> None:
    # Windows gives a pipe or a file a legacy code page, in which not every path, column or label can be written.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        cli(prog_name="rolloutd")
    except Error as error:
        click.echo("\n".join(map(printable, f"Error: {error}".split("\n"))), err=True)
        sys.exit(_EX_CONFIG if isinstance(error, ConfigError) else 1)
