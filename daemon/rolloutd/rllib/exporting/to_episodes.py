"""The episode files of RLlib's new stack: Parquet with one column, `item`, that holds an episode as msgpack."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from rolloutd.columns import tagged
from rolloutd.columns.batch import LENGTH, Batch, flat
from rolloutd.columns.decode import select
from rolloutd.columns.layout import Bytes, Field, Struct, describe, walk
from rolloutd.columns.sparse import OBS
from rolloutd.dataset.episodes import Episodes
from rolloutd.errors import DatasetError
from rolloutd.export import trajectories
from rolloutd.export.job import ExportSource, Job
from rolloutd.export.spaces import PORTABLE, fits, is_made_of, space_of
from rolloutd.export.target import ExportTarget, up_to
from rolloutd.export.trajectories import Trajectory
from rolloutd.rllib.exporting.advice import note_optional, note_untrainable
from rolloutd.rllib.exporting.tables import write_tables
from rolloutd.rllib.formats.spaces_to_dicts import gym_space_to_dict

_LAYOUT = Struct((Field("item", Bytes()),))
_GROUP_BYTES = 4 << 20
# Parquet's lengths are signed and 32 bits wide, and a page has more in it than the one value.
_MAX_ITEM_BYTES = (1 << 31) - 4 * _GROUP_BYTES


def write(job: Job, target: ExportTarget) -> None:
    sources = job.sources()
    for source in sources:
        trajectories.check(source)
        _check_keys(source)
    for source in sources:
        groups = _groups(items(job, source), min(_GROUP_BYTES, target.max_file_size))
        write_tables(target, source, _LAYOUT, groups)
        note_untrainable(job, source, trajectories.extra_columns(job, source))
        note_optional(job, source, [*trajectories.REQUIRED, *trajectories.extra_columns(job, source)])


def _check_keys(source: ExportSource) -> None:
    for name in (OBS, "actions"):
        dicts = [node for node in walk(source.nodes[name]) if isinstance(node, Struct) and node.form == "dict"]
        if not all(isinstance(key, str) for node in dicts for key in node.nodes()):
            raise DatasetError(
                f"column {name!r} is {describe(source.nodes[name])}, and RLlib reads only text as keys; "
                f"use {'--flatten or ' * (name == OBS)}another --format"
            )


def _groups(encoded: Iterator[bytes], size: int) -> Iterator[Batch]:
    while group := list(up_to(size, encoded, len)):
        yield Batch(_LAYOUT, len(group), [flat(np.fromiter(map(len, group), LENGTH)), flat(b"".join(group))])


def items(job: Job, source: ExportSource, window: Episodes | None = None) -> Iterator[bytes]:
    """Each trajectory as RLlib reads it, of all episodes or of one window of them."""
    recorded = {OBS: source.observation_space, "actions": source.action_space}
    known = {
        name: space
        for name, space in recorded.items()
        if is_made_of(space, PORTABLE) and fits(space, source.nodes[name])
    }
    spaces = {name: gym_space_to_dict(known.get(name)) for name in recorded}
    # Only a buffer's space tells a reader which of its lists were tuples.
    buffer_spaces = {
        name: gym_space_to_dict(known[name] if name in known else space_of(source.nodes[name]))
        for name in (*recorded, "rewards")
    }
    for trajectory in trajectories.trajectories(job, source, window):
        item = msgspec.msgpack.encode(_state(trajectory, spaces, buffer_spaces))
        if len(item) > _MAX_ITEM_BYTES:
            raise DatasetError(
                f"episode {trajectory.id} takes {len(item):,} bytes, and an episode file holds at most 2 GiB in one; "
                "use --format parquet, or label it discard=True"
            )
        yield item


def _state(episode: Trajectory, spaces: dict[str, Any], buffer_spaces: dict[str, Any]) -> dict[str, Any]:
    steps = episode.steps
    return {
        "id_": episode.id,
        # RLlib trains offline with one module, which would not be given an episode that names another.
        "agent_id": None,
        "module_id": None,
        "multi_agent_episode_id": None,
        "observations": _buffer(_by_step(episode.observations, steps + 1), buffer_spaces[OBS]),
        "actions": _buffer(_by_step(episode.actions, steps), buffer_spaces["actions"]),
        "rewards": _buffer(_by_step(episode.rewards, steps), buffer_spaces["rewards"]),
        "infos": _buffer(list(map(_plain, episode.infos))),
        "extra_model_outputs": {name: _buffer(_by_step(column, steps)) for name, column in episode.extras.items()},
        "is_terminated": episode.terminated,
        "is_truncated": episode.truncated,
        "t_started": 0,
        "t": steps,
        "_observation_space": spaces[OBS],
        "_action_space": spaces["actions"],
        "_start_time": None,
        "_last_step_time": None,
        "custom_data": {},
    }


def _buffer(values: list[Any], space: Any = None) -> dict[str, Any]:
    return {"data": values, "lookback": 0, "finalized": False, "space": space}


def _by_step(column: Any, count: int) -> list[Any]:
    if isinstance(column, np.ndarray):
        return list(map(_plain, column))
    return [_plain(select(column, step)) for step in range(count)]


def _plain(value: Any) -> Any:
    """A value as RLlib's reader takes it. What that would refuse, or would need a pickle for, is tagged."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        data = flat(np.ascontiguousarray(value)).data
        return {b"nd": True, b"type": value.dtype.str, b"kind": b"", b"shape": value.shape, b"data": data}
    if isinstance(value, np.generic) and value.dtype.kind in "biufc":
        return {b"nd": False, b"type": value.dtype.str, b"data": value.tobytes()}
    if isinstance(value, dict) and all(map(_is_text, value)):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if type(value) in (float, bytes) or _is_text(value) else tagged.to_plain(value)


def _is_text(value: object) -> bool:
    """UTF-8 has no lone surrogates."""
    return type(value) is str and (value.isascii() or tagged.to_plain(value) == value)
