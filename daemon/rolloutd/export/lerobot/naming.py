"""Which of a table's columns make which of LeRobot's features."""

import re
from collections.abc import Collection, Iterable, Sequence

from rolloutd.columns import steps
from rolloutd.columns.layout import Array, Layout, NodePosition, Optional, Text, describe, tree_leaves
from rolloutd.columns.sparse import NEW_OBS, OBS
from rolloutd.dataset.inspect import images
from rolloutd.dataset.table import Table
from rolloutd.errors import UsageError
from rolloutd.export.job import Job
from rolloutd.export.lerobot.options import LeRobotOptions
from rolloutd.export.picking import leaves_named
from rolloutd.export.trajectories import BOOKKEEPING, POSITION
from rolloutd.names import shorten

STATE, ACTION, DONE, TRUNCATED = "observation.state", "action", "next.done", "next.truncated"
# The export numbers its rows in these features.
INDEXES = ("timestamp", "frame_index", "episode_index", "index", "task_index")

# LeRobot's reader gives these names meanings of its own.
_RESERVED = (*INDEXES, "task", "language_persistent", "language_events")
_ROLES = {"actions": ACTION, ACTION: ACTION, steps.REWARDS: "next.reward", "reward": "next.reward"}
_OBSERVATIONS = (OBS, "observation", "observations")
_CAMERA_GROUPS = ("images", "pixels", "cameras")
_ENVIRONMENT_STATE = "environment_state"
_MAX_AXES = 5


def assign(job: Job, table: Table, options: LeRobotOptions, task_column: str | None) -> dict[str, list[NodePosition]]:
    """Each feature's leaves, in the order in which they are joined. It notes in `job` what is left out or renamed."""
    layout = table.layout
    mapped = {name: _mapped(name, columns, layout) for name, columns in options.mapped.items()}
    taken = {leaf for own in mapped.values() for leaf in own}.union(_find(options.excluded, layout, "--exclude"))
    chosen = tree_leaves(layout) if job.columns is None else _find(job.columns, layout, "--columns")
    unwanted = (*POSITION, NEW_OBS, *(BOOKKEEPING if job.columns is None else ()))
    rest = [leaf for leaf in chosen if leaf not in taken and leaf.path[0] not in unwanted and leaf.name != task_column]
    _note_left_out(job, table, [leaf for leaf in rest if not _fits(leaf)], taken)
    rest = list(filter(_fits, rest))
    state, features = _state(rest), dict(mapped)
    for leaf in rest:
        name = _default_name(leaf, state, mapped)
        # Policies take every feature whose name begins with "action" for one that they must predict.
        if name in (*_RESERVED, *mapped) or (name.startswith(ACTION) and name != ACTION):
            job.notes.append(f"To LeRobot {name!r} means something else, so that column is 'recorded.{name}'.")
            name = f"recorded.{name}"
        if name in features and not (name in (STATE, ACTION) and all(map(_is_number, [leaf, *features[name]]))):
            raise UsageError(
                f"the columns {features[name][0].name!r} and {leaf.name!r} would both be {name!r}; "
                f"give one another name with --map NAME={leaf.name}"
            )
        features.setdefault(name, []).append(leaf)
    if not features:
        raise UsageError("no column is left that LeRobot can hold; choose others with --columns, --exclude or --map")
    return features


def _find(columns: Sequence[str], layout: Layout, flag: str) -> list[NodePosition]:
    for column in columns:
        if not leaves_named(layout, [column]):
            known = [leaf.name for leaf in tree_leaves(layout)]
            raise UsageError(f"{flag} names {shorten(column)}, and the columns are {known}")
    return leaves_named(layout, columns)


def _mapped(name: str, columns: Sequence[str], layout: Layout) -> list[NodePosition]:
    if name in _RESERVED:
        raise UsageError(f"LeRobot gives {name!r} a meaning of its own; --map the column to another name")
    if name != _cleaned(name) or name.startswith("."):
        raise UsageError(f"--map cannot make {shorten(name)}; a name has letters, digits, and then also . _ and -")
    found = _find(columns, layout, "--map")
    for leaf in found:
        if not _fits(leaf):
            raise UsageError(
                f"column {leaf.name!r} is {describe(leaf.node)}, and a feature is text, or real numbers of one shape "
                f"with up to {_MAX_AXES} axes; " + (_having([leaf]) or "leave it out of --map")
            )
        if len(found) > 1 and not _is_number(leaf):
            raise UsageError(f"--map {name} cannot join {leaf.name!r}, which is text or a camera; map it alone")
    return found


def _fits(leaf: NodePosition) -> bool:
    if isinstance(node := leaf.node, Array):
        return steps.holds_numbers(node) and node.size > 0 and len(node.shape) <= _MAX_AXES and node.dtype != "float128"
    return isinstance(node, Text)


def _is_number(leaf: NodePosition) -> bool:
    return isinstance(leaf.node, Array) and not images.is_camera(leaf)


def _is_vector(leaf: NodePosition) -> bool:
    return isinstance(leaf.node, Array) and len(leaf.node.shape) <= 1


def _keys(leaf: NodePosition) -> list[str]:
    """A column that was recorded under a dotted name counts as nested."""
    return leaf.name.split(".")


def _state(leaves: Sequence[NodePosition]) -> list[NodePosition]:
    """The numbers that the observation calls its state, or else all of its vectors, or else a column `state`."""
    observed = [leaf for leaf in leaves if _keys(leaf)[0] in _OBSERVATIONS and _is_number(leaf)]
    return (
        [leaf for leaf in observed if _keys(leaf)[1:2] in ([], ["state"])]
        or [leaf for leaf in observed if _is_vector(leaf) and _keys(leaf)[1] != _ENVIRONMENT_STATE]
        or [leaf for leaf in leaves if _keys(leaf)[0] == "state" and _is_number(leaf)]
    )


def _default_name(leaf: NodePosition, state: Collection[NodePosition], mapped: Collection[str]) -> str:
    first, *inner = keys = list(map(_cleaned, _keys(leaf)))
    if images.is_camera(leaf) and _ROLES.get(first) != ACTION:
        keys = inner if first in _OBSERVATIONS else keys
        keys = keys[1:] if len(keys) > 1 and keys[0] in _CAMERA_GROUPS else keys
        return "observation.images." + "_".join(keys) if keys else "observation.image"
    if leaf in state and STATE not in mapped:
        return STATE
    if first in _OBSERVATIONS and inner:
        return ".".join(["observation", *inner])
    role = _ROLES.get(first)
    if role and role not in mapped and _is_number(leaf) and (role == ACTION or not inner):
        return role
    return ".".join(keys)


def _cleaned(name: str) -> str:
    """A camera's name is also its folder's."""
    return re.sub(r"[^\w.-]", "_", name) or "_"


def _having(leaves: Iterable[NodePosition]) -> str:
    optional = [leaf.name for leaf in leaves if isinstance(leaf.node, Optional) and len(leaf.path) == 1]
    return f"--having {','.join(optional)} exports the rows that have a value" if optional else ""


def _note_left_out(job: Job, table: Table, unfit: Sequence[NodePosition], taken: Collection[NodePosition]) -> None:
    if table.has(NEW_OBS) and not any(leaf.path[0] == NEW_OBS for leaf in taken):
        job.notes.append(
            f"LeRobot has no {NEW_OBS}, so each episode's final observation is left out. "
            f"--map next.NAME={NEW_OBS}[.KEY] keeps it as a feature."
        )
    if unfit:
        listed = ", ".join(f"{leaf.name} ({describe(leaf.node)})" for leaf in unfit)
        advice = f" {having}." if (having := _having(unfit)) else ""
        job.notes.append(f"Columns left out, since a feature is text or real numbers of one shape: {listed}.{advice}")
