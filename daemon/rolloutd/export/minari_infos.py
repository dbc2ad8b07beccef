"""Infos as Minari holds them: the same arrays in every episode, each with an entry an observation."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from rolloutd.columns import trees
from rolloutd.columns.decode import decode
from rolloutd.columns.layout import Array, Json, Node, Optional, Struct, tree_leaves, walk
from rolloutd.columns.steps import present
from rolloutd.dataset.scanning import scan
from rolloutd.export.job import ExportSource, Job
from rolloutd.export.trajectories import INFOS, Trajectory, extra_columns, info_columns
from rolloutd.names import shorten

Path: TypeAlias = tuple[Any, ...]
# An array's dtype, and its shape at one step.
Kind: TypeAlias = tuple[np.dtype[Any], tuple[int, ...]]

# Each key is two arrays in every episode, so keys that an environment keeps making up would fill the disk.
_MAX_KEYS = 256


class Infos:
    """Keys of the infos that are numbers of one shape throughout, and the extra columns that are."""

    def __init__(self, job: Job, source: ExportSource) -> None:
        extras = extra_columns(job, source)
        self._columns = [name for name in extras if is_name(name) and all(map(_is_numbers, walk(source.nodes[name])))]
        # An optional column gets a mask, as a key of the infos does.
        self._optional = {
            name: node.item
            for name in extras
            if is_name(name) and f"_{name}" not in extras and isinstance(node := source.nodes[name], Optional)
            if all(map(_is_numbers, walk(node.item)))
        }
        own = [*self._columns, *self._optional, *(f"_{name}" for name in self._optional)]
        found = _survey(job, source)
        branches = {path[:depth] for path in found for depth in range(len(path))}
        masks = {_mask(path) for path in found}
        self._keys = {
            path: kind
            for path, kind in found.items()
            if kind is not None and path not in branches and path not in masks
            if not {path[0], f"_{path[0]}"}.intersection(own)
        }
        left = [name for name in extras if name not in own]
        left += [name for name in info_columns(source) if not isinstance(source.nodes[name], Json)]
        left += [".".join(map(str, (INFOS, *path))) for path in found if path not in self._keys]
        if left:
            job.notes.append(f"Left out, as Minari takes only named numbers of one shape: {shorten(left, 400)}.")

    def of(self, episode: Trajectory) -> dict[str, Any]:
        entries = episode.steps + 1
        arrays = {path: np.zeros((entries, *shape), dtype) for path, (dtype, shape) in self._keys.items()}
        masks = {path: np.zeros(entries, bool) for path in self._keys}
        for step, info in enumerate(episode.infos if arrays else ()):
            for path, value in _leaves(info, ()):
                if path in arrays:
                    arrays[path][step], masks[path][step] = value, True
        result = {name: trees.map(_padded, episode.extras[name]) for name in self._columns}
        for name, node in self._optional.items():
            values, mask = episode.extras[name], np.r_[False, present(episode.extras[name])]
            masks[name,] = mask
            for leaf in tree_leaves(node):
                assert isinstance(leaf.node, Array)
                array = arrays[name, *leaf.path] = np.zeros((entries, *leaf.node.shape), leaf.node.dtype)
                for step in np.flatnonzero(mask).tolist():
                    array[step] = trees.at(values[step - 1], leaf.path)
        for path, array in (arrays | {_mask(path): mask for path, mask in masks.items()}).items():
            folder = result
            for key in path[:-1]:
                folder = folder.setdefault(key, {})
            folder[path[-1]] = array
        return result


def is_name(key: object) -> bool:
    """Whether HDF5 takes a key as the name of one member."""
    return type(key) is str and key not in ("", ".") and "/" not in key and key.isprintable()


def _mask(path: Path) -> Path:
    """gymnasium's vector environments name their masks like this."""
    return (*path[:-1], f"_{path[-1]}")


def _survey(job: Job, source: ExportSource) -> dict[Path, Kind | None]:
    found: dict[Path, Kind | None] = {}
    names = [name for name in info_columns(source) if isinstance(source.nodes[name], Json)]
    advance = job.stages("Reading infos", len(source.table) * len(names))
    is_full = False
    for columns in scan(source.table.chunks if names else (), names, decode):
        for infos in columns.values():
            for path, value in (leaf for info in infos if info is not None for leaf in _leaves(info, ())):
                if path in found:
                    found[path] = _joined(found[path], _kind(value))
                elif len(found) < _MAX_KEYS:
                    found[path] = _kind(value) if all(map(is_name, path)) else None
                else:
                    is_full = True
            advance(len(infos))
    if is_full:
        job.notes.append(f"The infos have over {_MAX_KEYS} keys, and those that come later are left out.")
    return found


def _leaves(info: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(info, dict):
        for key, value in info.items():
            yield from _leaves(value, (*path, key))
    else:
        yield path or ("value",), info


def _kind(value: Any) -> Kind | None:
    try:
        array = np.asarray(value)
    except ValueError:
        return None  # lists of several lengths
    return (array.dtype, array.shape) if array.dtype.kind in "biufc" and array.size else None


def _joined(one: Kind | None, other: Kind | None) -> Kind | None:
    if one is None or other is None or one[1] != other[1]:
        return None
    return np.promote_types(one[0], other[0]), one[1]


def _is_numbers(node: Node) -> bool:
    if isinstance(node, Struct):
        return node.form == "dict" and all(map(is_name, node.nodes()))
    return isinstance(node, Array) and node.size > 0


def _padded(column: Any) -> Any:
    """An array with zeros in front for the reset, at which there was no step."""
    return np.concatenate([np.zeros_like(column[:1]), column])
