"""Leaving out each `new_obs` that is, byte for byte, the next row's `obs`.

In the sparse form of a layout `new_obs` is optional, and None means just that. The last row of a
sparse batch always has its value, so batches can be joined in any order.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import paged
from rolloutd.columns.batch import Allocate, Batch, Flat, concat, flat
from rolloutd.columns.frames import Frames
from rolloutd.columns.layout import Field, Layout, Optional, Struct, fixed_arrays
from rolloutd.columns.paged import PagedBuffer, empty
from rolloutd.errors import ColumnError

OBS = "obs"
NEW_OBS = "new_obs"

# From this size of an observation, leaving out one a batch is worth comparing it.
_SEAM_BYTES = 1 << 10
_SHORT_ROW_WORDS = 32


def obs_twin(name: str) -> str | None:
    """For `new_obs` or a part of it, the name of the same in `obs`."""
    return OBS + name.removeprefix(NEW_OBS) if name.partition(".")[0] == NEW_OBS else None


@lru_cache(maxsize=1024)
def observation_bytes(layout: Layout) -> int:
    """The size of one observation, or 0 where the layout has no sparse form."""
    nodes = layout.nodes()
    if OBS not in nodes or nodes[OBS] != nodes.get(NEW_OBS):
        return 0
    return sum(array.nbytes for array in fixed_arrays(nodes[OBS]) or ())


@lru_cache(maxsize=1024)
def sparse_form(layout: Layout) -> Layout:
    if not observation_bytes(layout):
        raise ColumnError("a batch can be sparse only where obs and new_obs are arrays of the same type")
    return Struct(tuple(Field(f.key, Optional(f.node)) if f.key == NEW_OBS else f for f in layout.fields))


def elide(batch: Batch) -> Batch:
    """The sparse form of a full batch. It shares every buffer but those of `new_obs`."""
    columns = batch.without_pages().columns()
    stored = np.zeros(batch.rows, bool)
    stored[-1] = True
    for obs, new_obs in zip(columns[OBS], columns[NEW_OBS], strict=True):
        if isinstance(obs, Frames):
            stored[:-1] |= obs.items[1:] != new_obs.items[:-1]
            continue
        differs = _words(obs, batch.rows)[1:] != _words(new_obs, batch.rows)[:-1]
        # NumPy is slow to reduce short rows, and there are few differences to list.
        is_short = 0 < differs.shape[1] < _SHORT_ROW_WORDS
        stored[np.flatnonzero(differs) // differs.shape[1] if is_short else np.flatnonzero(differs.any(axis=1))] = True
    rows = np.flatnonzero(stored)
    kept = [paged.take(leaf, rows, len(leaf) // batch.rows) if len(leaf) else leaf for leaf in columns[NEW_OBS]]
    return _with_new_obs(batch, sparse_form(batch.layout), [flat(stored), *kept])


def join(batches: Sequence[Batch], layout: Layout, allocate: Allocate = empty) -> Batch:
    """`concat` for sparse batches of `layout`. Each one's last `new_obs` is left out if the next begins with it."""
    if observation_bytes(layout) < _SEAM_BYTES:
        return concat(batches, allocate)
    return concat([*(_before(batch, following) for batch, following in pairwise(batches)), batches[-1]], allocate)


def _before(batch: Batch, following: Batch) -> Batch:
    present, *kept = batch.columns()[NEW_OBS]
    shorter = []
    for obs, values in zip(following.columns()[OBS], kept, strict=True):
        width = len(obs) // following.rows
        if not paged.are_equal(obs[:width], values[len(values) - width :]):
            return batch
        shorter.append(values[: len(values) - width])
    present = present.copy()
    present[-1] = 0
    return _with_new_obs(batch, batch.layout, [present, *shorter])


def restore(batch: Batch, layout: Layout, allocate: Allocate = empty) -> Batch:
    """The full form, `layout`, of a sparse batch."""
    columns = batch.columns()
    present, *kept = columns[NEW_OBS]
    leaves, stored = [], np.flatnonzero(present.view(bool))
    for obs, values in zip(columns[OBS], kept, strict=True):
        if isinstance(obs, Frames):
            items = np.roll(obs.items, -1)
            items[stored] = values.items
            leaves.append(Frames(obs.node, items))
            continue
        if isinstance(obs, PagedBuffer):
            leaves.append(_shifted(obs, np.asarray(values), stored.tolist(), len(obs) // batch.rows))
            continue
        leaf = _by_row(allocate(len(obs)), batch.rows)
        leaf[:-1] = _by_row(obs, batch.rows)[1:]
        leaf[stored] = np.asarray(values).reshape(len(stored), leaf.shape[1])
        leaves.append(flat(leaf))
    return _with_new_obs(batch, layout, leaves)


def _shifted(obs: PagedBuffer, values: Flat, stored: list[int], width: int) -> Any:
    """A leaf of `new_obs`, which has every page of `obs` that it repeats in full."""
    start = 0
    parts: list[Any] = []
    for number, row in enumerate(stored):
        parts += obs[(start + 1) * width : (row + 1) * width], values[number * width : (number + 1) * width]
        start = row + 1
    return paged.join(parts)


def full_columns(batch: Batch, layout: Layout, wanted: Layout, allocate: Allocate = empty) -> Batch:
    """The `wanted` columns of a batch of `layout`, which may be sparse. `new_obs` is restored only if it is wanted."""
    if batch.layout != layout and NEW_OBS in wanted.nodes():
        batch = restore(batch.without_pages(allocate), layout, allocate)
    return Batch.from_columns(wanted, batch.rows, batch.columns())


def conform(batch: Batch, own: Layout, layout: Layout) -> Batch:
    """`Batch.conform` for a batch of `own` that may be sparse. It stays so where `layout` has a sparse form."""
    if own == layout:
        return batch
    if batch.layout == own:
        return batch.conform(layout)
    return batch.conform(sparse_form(layout)) if observation_bytes(layout) else restore(batch, own).conform(layout)


def head(batch: Batch, rows: int) -> Batch:
    """The first rows of a sparse batch that has more, with the last `new_obs` filled in."""
    part = batch.select(slice(0, rows))
    present, *kept = part.columns()[NEW_OBS]
    if present[-1]:
        return part
    following = batch.select(slice(rows, rows + 1)).columns()[OBS]
    present = present.copy()
    present[-1] = 1
    return _with_new_obs(part, part.layout, [present, *map(paged.join, zip(kept, following, strict=True))])


def check_end(batch: Batch) -> None:
    if not batch.columns()[NEW_OBS][0][-1]:
        raise ColumnError("the last row of a sparse batch has no new_obs")


def _with_new_obs(batch: Batch, layout: Layout, buffers: list[Flat]) -> Batch:
    return Batch.from_columns(layout, batch.rows, batch.columns() | {NEW_OBS: buffers})


def _by_row(buffer: Flat, rows: int) -> Flat:
    return buffer.reshape(rows, len(buffer) // rows)


def _words(buffer: Flat, rows: int) -> NDArray[np.unsignedinteger]:
    """View rows as the widest integers that fit. These compare by bits, so NaN equals itself and 0.0 is not -0.0."""
    width = len(buffer) // rows
    word = next(size for size in (8, 4, 2, 1) if width % size == 0)
    return buffer.view(f"u{word}").reshape(rows, width // word)
