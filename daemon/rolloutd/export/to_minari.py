"""A Minari dataset in HDF5, written by Minari itself with its JPEG encoding off."""

import json
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from rolloutd.columns import trees
from rolloutd.columns.layout import Array, Node, Struct, Text, describe, walk
from rolloutd.columns.sparse import OBS
from rolloutd.errors import DatasetError, UsageError
from rolloutd.export import trajectories
from rolloutd.export.job import ExportSource, Job
from rolloutd.export.minari_infos import Infos, is_name
from rolloutd.export.spaces import PORTABLE, fits, is_made_of, space_of
from rolloutd.export.target import ExportTarget
from rolloutd.rllib.formats.action_scales import ACTIONS_NORMALIZED
from rolloutd.rllib.formats.export_notes import ExportNote

try:
    import minari
    import minari.dataset._storages.hdf5_storage  # which Minari loads late, with libraries of its own
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage
except ImportError as error:
    raise UsageError(f"--format minari needs Minari ({error}); run `pip install 'rolloutd[minari]'`") from error

# A folder is a dataset to Minari once it has the metadata, so that comes last.
_FILES = ("data/main_data.hdf5", "data/metadata.json")
_FIRST_WITHOUT_JPEG = (0, 5, 4)
_ENTRY_POINT = re.compile(r"[\w.]+:[\w.]+")
_DATASET_ID = re.compile(r"(?:[-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")


def write(job: Job, target: ExportTarget) -> None:
    if tuple(map(int, re.findall(r"\d+", minari.__version__)[:3])) < _FIRST_WITHOUT_JPEG:
        raise UsageError(f"Minari {minari.__version__} is too old; run `pip install --upgrade 'rolloutd[minari]'`")
    source, *others = job.sources()
    if others:
        raise UsageError(f"a Minari dataset has one agent's spaces; choose a --module from {job.dataset.modules}")
    trajectories.check(source)
    if optional := list(filter(source.table.is_optional, trajectories.REQUIRED)):
        listed = ", ".join(f"{name!r} is {describe(source.nodes[name])}" for name in optional)
        raise DatasetError(
            f"column {listed}, and Minari takes no None; "
            f"leave out the rows that lack a value with --having {','.join(optional)}, or use another --format"
        )
    if not isinstance(rewards := source.nodes["rewards"], Array):
        raise DatasetError(f"Minari takes numbers as rewards, and these are {describe(rewards)}; use another --format")
    storage = MinariStorage.new(
        target.stage(_FILES[0]).parent,
        observation_space=_space(job, source, OBS, source.observation_space),
        action_space=_space(job, source, "actions", source.action_space),
        env_spec=_env_spec(job, source),
        data_format="hdf5",
        jpeg_encoding=False,
    )
    storage.update_metadata({"dataset_id": _dataset_id(target.path), "minari_version": minari.__version__})
    _state_scale(job, source, storage)
    ids: list[str] = []
    storage.update_episodes(_episodes(job, source, ids))
    storage.update_episode_metadata({"eps_id": one} for one in ids)
    for name in _FILES if ids else ():
        target.finish(name)


def _state_scale(job: Job, source: ExportSource, storage: Any) -> None:
    if (is_normalized := ExportNote.of(source.actions.scales).actions_normalized) is not None:
        storage.update_metadata({ACTIONS_NORMALIZED: is_normalized})
    job.note_normalized_actions(source, "Minari")


def _episodes(job: Job, source: ExportSource, ids: list[str]) -> Iterator[Any]:
    infos = Infos(job, source)
    for episode in trajectories.trajectories(job, source):
        is_last = np.arange(episode.steps) == episode.steps - 1
        ids.append(episode.id)
        yield EpisodeBuffer(
            observations=trees.map(partial(_storable, episode.id), episode.observations),
            actions=trees.map(partial(_storable, episode.id), episode.actions),
            rewards=episode.rewards,
            terminations=is_last & episode.terminated,
            truncations=is_last & episode.truncated,
            infos=infos.of(episode),
        )


def _storable(episode: str, column: Any) -> Any:
    if column.dtype != object:
        return column
    if any("\0" in text for text in column):
        raise DatasetError(f"episode {episode} has text with a NUL, which HDF5 cannot hold; use another --format")
    return column.tolist()


def _space(job: Job, source: ExportSource, column: str, recorded: Any) -> Any:
    node = source.nodes[column]
    widest = space_of(node)
    if all(map(_is_storable, walk(node))) and is_made_of(recorded, PORTABLE) and fits(recorded, node):
        return recorded
    if all(map(_is_storable, walk(node))) and widest is not None:
        job.notes.append(f"No space that Minari knows was recorded for {column}, so it is {widest}.")
        return widest
    raise DatasetError(
        f"column {column!r} is {describe(node)}, and Minari takes arrays of a fixed shape, text with a Text space, "
        "and tuples of those or dicts with plain names for keys; use another --format"
    )


def _is_storable(node: Node) -> bool:
    if isinstance(node, Struct):
        return node.form == "tuple" or (node.form == "dict" and all(map(is_name, node.nodes())))
    return isinstance(node, Text) or (isinstance(node, Array) and node.size > 0)


def _env_spec(job: Job, source: ExportSource) -> EnvSpec | None:
    """The spec that all runs share. It is only parsed: nothing that it names is imported."""
    texts = {_spec_text(run.metadata.get("env_spec")) for run in source.dataset.runs.values()}
    if job.flatten:
        reason = "the observations are flattened"
    elif len(texts) > 1:
        reason = "the runs have different ones"
    elif not texts or (text := texts.pop()) is None:
        reason = "none was recorded from which the environment can be made again"
    else:
        try:
            return EnvSpec.from_json(text)
        except ValueError as error:
            reason = f"gymnasium does not take the recorded one ({error.__cause__})"
    job.notes.append(f"The dataset has no env spec, since {reason}.")
    return None


def _spec_text(fields: Any) -> str | None:
    if not isinstance(fields, dict) or not isinstance(fields.get("additional_wrappers"), list):
        return None
    # Of a callable, or of bulky arguments, the recorder has only the repr.
    if not _ENTRY_POINT.fullmatch(str(fields.get("entry_point"))) or not isinstance(fields.get("kwargs"), dict):
        return None
    try:
        return json.dumps({k: v for k, v in fields.items() if k not in ("namespace", "name", "version")})
    except TypeError:
        return None  # arguments that JSON cannot hold


def _dataset_id(output: str) -> str:
    """Minari finds a dataset by its path from the folder of all of them, and needs a version in it."""
    root = os.path.abspath(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))
    path = PurePath(output)
    if path.is_relative_to(root) and _DATASET_ID.fullmatch(inside := path.relative_to(root).as_posix()):
        return inside
    name = re.sub(r"[^-\w]", "_", path.name)
    return name if _DATASET_ID.fullmatch(name) else f"{name}-v0"
