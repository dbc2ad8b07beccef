"""The flags that several verbs share."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import click

from rolloutd.config import Config, load
from rolloutd.config.settings import SETTINGS
from rolloutd.units import RuleError, parse_duration

_FLAGS = {setting.flag.name: (setting, setting.flag) for setting in SETTINGS.values() if setting.flag}
_SHARED = [name for name, (_, flag) in _FLAGS.items() if not flag.serve_only]

Command = Callable[..., None]

address = click.option(
    "--address",
    metavar="ADDRESS",
    help="The daemon's socket, or tcp://HOST:PORT.  [default: $ROLLOUTD_ADDRESS, yours, the system's]",
)


def parsed(parse: Callable[[str], Any]) -> Callable[[click.Context, click.Parameter, str], Any]:
    """The callback of an option whose text is read as a setting's is."""

    def callback(context: click.Context, parameter: click.Parameter, text: str) -> Any:
        try:
            return parse(text)
        except RuleError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def duration(flag: str, default: str, text: str) -> Callable[[Command], Command]:
    """An option that takes a duration, and passes it to the verb in seconds."""
    seconds = parsed(parse_duration)
    return click.option(flag, default=default, show_default=True, metavar="TIME", callback=seconds, help=text)


def settings(*left_out: str, only: Collection[str] = _SHARED, **fallbacks: str) -> Callable[[Command], Command]:
    """Add `--config` and the flags that override it. The verb gets the result as `config`.

    `fallbacks` are values for flags that the user leaves out.
    """

    def decorate(verb: Command) -> Command:
        @functools.wraps(verb)
        def with_config(load: Callable[[], Config], **arguments: Any) -> None:
            verb(config=load(), **arguments)

        return loader([flag for flag in only if flag not in left_out], **fallbacks)(with_config)

    return decorate


def loader(only: Collection[str] = _FLAGS, **fallbacks: str) -> Callable[[Command], Command]:
    """The same options, for a verb that reads its settings itself by calling `load`."""
    flags = [flag for flag in _FLAGS if flag in only]

    def decorate(verb: Command) -> Command:
        @functools.wraps(verb)
        def with_loader(config: str | None, **arguments: Any) -> None:
            given = {flag: value for flag in flags if (value := arguments.pop(flag)) is not None}
            overrides = {_FLAGS[flag][0].name: value for flag, value in (fallbacks | given).items()}
            verb(load=functools.partial(load, config, overrides), **arguments)

        result: Command = with_loader
        for flag in reversed(flags):
            result = _option(flag, fallbacks.get(flag))(result)
        return click.option("--config", "-c", metavar="FILE", help="A YAML file of settings.")(result)

    return decorate


def _option(name: str, fallback: str | None) -> Callable[[Command], Command]:
    setting, flag = _FLAGS[name]
    default = fallback or (setting.default and str(setting.rule.show(setting.default)).replace(" ", ""))
    text = f"{flag.help}  [default: {default}]" if default else flag.help
    return click.option("--" + name.replace("_", "-"), metavar=setting.rule.metavar, help=text)
