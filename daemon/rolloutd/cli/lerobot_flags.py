"""The flags of `rolloutd export --format lerobot`."""

import functools
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import click

from rolloutd.cli.exporting import comma_list
from rolloutd.cli.options import Command
from rolloutd.export.lerobot.options import LeRobotOptions
from rolloutd.names import shorten

_MAX_CRF = {"av1": 63, "h264": 51}


def _by_feature(context: click.Context, parameter: click.Parameter, given: Sequence[str]) -> dict[str, list[str]]:
    result = {}
    for text in given:
        feature, _, listed = (part.strip() for part in text.partition("="))
        if not feature or not comma_list(listed):
            raise click.BadParameter(f"write it as FEATURE=A,B; got {shorten(text)}")
        if feature in result:
            raise click.BadParameter(f"{shorten(feature)} is given twice; list all in one {feature}=A,B")
        result[feature] = comma_list(listed)
    return result


def _flag(*names: str, text: str, **settings: Any) -> Any:
    return click.option(*names, help=f"For lerobot: {text}", **settings)


_LISTS: dict[str, Any] = {"metavar": "FEATURE=A,B", "multiple": True, "callback": _by_feature}
_FLAGS = (
    _flag("--fps", type=click.IntRange(min=1), metavar="N", text="the steps a second of the data, as a whole number."),
    _flag("--map", "mapped", **_LISTS, text="make a feature from a column, or join several; may be repeated."),
    _flag("--exclude", "excluded", metavar="A,B", type=comma_list, text="leave these columns out."),
    _flag("--names", "element_names", **_LISTS, text="name a vector's elements, such as joints; may be repeated."),
    _flag("--task", metavar="TEXT", text="the task of all episodes, or of those that lack --task-from."),
    _flag("--task-from", metavar="NAME", text="a text column, label or key of run metadata.  [default: task]"),
    _flag("--images", type=click.Choice([*_MAX_CRF, "png"]), text="a video codec, or lossless png.  [default: av1]"),
    _flag("--crf", type=click.IntRange(min=1), metavar="N", text="lower is better.  [default: 30, or 21 for h264]"),
    _flag("--robot-type", metavar="TEXT", text="the kind of robot, such as so101_follower."),
)


def lerobot_flags(verb: Command) -> Command:
    """Add the flags. The verb gets them as `lerobot`, which is None for other formats."""

    @functools.wraps(verb)
    def with_options(kind: str, **others: Any) -> None:
        given = {field.name: others.pop(field.name) for field in fields(LeRobotOptions)}
        for parameter in click.get_current_context().command.params if kind != "lerobot" else ():
            if given.get(str(parameter.name)) not in (None, {}):
                raise click.UsageError(f"{parameter.opts[0]} is for --format lerobot")
        verb(kind=kind, lerobot=_checked(given) if kind == "lerobot" else None, **others)

    return functools.reduce(lambda command, flag: flag(command), reversed(_FLAGS), with_options)


def _checked(given: dict[str, Any]) -> LeRobotOptions:
    given |= {"images": given["images"] or "av1", "excluded": given["excluded"] or []}
    options = LeRobotOptions(**given)
    if given["fps"] is None:
        raise click.UsageError("--format lerobot needs --fps N, the steps a second at which the data was recorded")
    if options.crf is not None and options.crf > _MAX_CRF.get(options.images, 0):
        raise click.UsageError("--crf is for video, and goes up to 63 for av1 and to 51 for h264")
    if "" in (options.task, options.task_from):
        raise click.UsageError("--task and --task-from take text that is not empty")
    return options
