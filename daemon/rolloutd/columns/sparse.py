"""Leaving out each `new_obs` that is, byte for byte, the next row's `obs`.

In the sparse form of a layout `new_obs` is optional, and None means just that. The last row of a
sparse batch always has its value, so batches can be joined in any order.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.batch import Allocate, Batch, Flat, empty, flat
from rolloutd.columns.layout import Field, Layout, Optional, Struct, fixed_arrays
from rolloutd.errors import ColumnError

OBS = "obs"
NEW_OBS = "new_obs"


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
    columns = batch.columns()
    stored = np.zeros(batch.rows, bool)
    stored[-1] = True
    for obs, new_obs in zip(columns[OBS], columns[NEW_OBS], strict=True):
        stored[:-1] |= (_words(obs, batch.rows)[1:] != _words(new_obs, batch.rows)[:-1]).any(axis=1)
    kept = [flat(_by_row(leaf, batch.rows)[stored]) for leaf in columns[NEW_OBS]]
    return _with_new_obs(batch, sparse_form(batch.layout), [flat(stored), *kept])


def restore(batch: Batch, layout: Layout, allocate: Allocate = empty) -> Batch:
    """The full form, `layout`, of a sparse batch."""
    columns = batch.columns()
    present, *kept = columns[NEW_OBS]
    leaves = []
    for obs, values in zip(columns[OBS], kept, strict=True):
        leaf = _by_row(allocate(len(obs)), batch.rows)
        leaf[:-1] = _by_row(obs, batch.rows)[1:]
        leaf[present.view(bool)] = values.reshape(np.count_nonzero(present), leaf.shape[1])
        leaves.append(flat(leaf))
    return _with_new_obs(batch, layout, leaves)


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
    return _with_new_obs(part, part.layout, [present, *map(np.concatenate, zip(kept, following, strict=True))])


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
