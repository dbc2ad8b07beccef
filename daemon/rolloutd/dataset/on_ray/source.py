"""A pass as a Ray Data dataset in which each row is a whole batch.

Ray then carries a batch as it is, whether nested, multi-agent or whatever a transform made of it, and an
equal split of the rows is an equal number of full batches.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockMetadata
from ray.data.extensions import ArrowPythonObjectArray

from rolloutd.columns import trees
from rolloutd.columns.decode import select
from rolloutd.dataset import passes
from rolloutd.dataset.batches import Batches, Plan
from rolloutd.dataset.files import Chunk
from rolloutd.dataset.on_ray.blocks import row_bytes

_COLUMN = "batch"
# Small batches go to Ray several at a time, since each table has a cost of its own.
_TABLE_BYTES = 1 << 20


def pack(batches: Iterable[Any]) -> pa.Table:
    return pa.table({_COLUMN: ArrowPythonObjectArray.from_objects(list(batches))})


def unpack(table: pa.Table) -> Iterator[Any]:
    return (row.as_py() for row in table[_COLUMN]) if table.num_rows else iter(())


def batches_a_pass(plan: Plan) -> int:
    """Of one shard. Batches with no end fill the last of a pass by going round."""
    if plan.epochs is None:
        return -(-max(map(len, plan.tables.values())) // (plan.shards * plan.batch_size))
    return plan.batches_a_pass()


class BatchesDatasource(ray.data.Datasource):  # type: ignore[misc]
    """The batches of all shards in the pass that `epoch()` names when Ray plans a run.

    They come from the files, or from `kept`, the blocks of a pass that is in the object store. A task takes
    as many rows as are mixed at a time, unless `tasks` says otherwise: Ray's own choice depends on the
    cluster, which a seed's batches must not, and is often too few rows to mix. The first `skip` batches
    from the files are left out.
    """

    def __init__(self, plan: Plan, epoch: Callable[[], int], tasks: int | None, kept: Sequence[Any], skip: int) -> None:
        super().__init__()
        self._plan, self._epoch, self._kept, self._skip = plan, epoch, kept, skip
        self._count = batches_a_pass(plan) * plan.shards
        widths = (row_bytes(table.layout, plan.columns[name]) for name, table in plan.tables.items())
        self._batch_bytes = plan.batch_size * sum(widths)
        wanted = tasks or -(-self.estimate_inmemory_data_size() // (plan.shuffle_bytes // 2))
        self._tasks = max(1, min(wanted, len(kept) or self._count))

    def estimate_inmemory_data_size(self) -> int:
        return self._count * self._batch_bytes

    def get_read_tasks(self, parallelism: int, **_: Any) -> list[Any]:
        epoch = self._epoch()
        return list(self._from_memory(epoch) if self._kept else self._from_files(epoch))

    def _from_files(self, epoch: int) -> Iterator[Any]:
        plan, size = self._plan, self._plan.batch_size
        rings = {name: _Ring(order) for name, order in plan.orders(epoch).items() if order}
        for start, stop in pairwise(self._count * n // self._tasks for n in range(self._tasks + 1)):
            chunks = {}
            for name, ring in rings.items():
                if plan.epochs is None:
                    before = epoch * self._count
                    chunks[name] = ring.between((before + start) * size, (before + stop) * size)
                else:
                    full = plan.rows(plan.tables[name]) // size * plan.shards
                    chunks[name] = ring.between(start * size, min(stop, full) * size)
            if stop > (first := max(start, self._skip)):
                piece = replace(plan.piece(chunks, epoch, start), transform=None)
                yield self._task(stop - first, Batches, piece, first - start)

    def _from_memory(self, epoch: int) -> Iterator[Any]:
        plan, count = self._plan, len(self._kept)
        rng = np.random.default_rng([plan.seed, epoch])
        for share in np.array_split(rng.permutation(count) if plan.shuffle else np.arange(count), self._tasks):
            blocks = [self._kept[index] for index in share]
            mixer = rng.spawn(1)[0] if plan.shuffle else None
            yield self._task(None, _replayed, blocks, mixer, plan.materialize == "raw", plan.by_module)

    def _task(self, batches: int | None, make: Callable[..., Iterator[Any]], *arguments: Any) -> Any:
        step = max(1, _TABLE_BYTES // self._batch_bytes)

        def read() -> Iterator[pa.Table]:
            running = make(*arguments)
            while some := list(islice(running, step)):
                yield pack(some)

        size = self.estimate_inmemory_data_size() // self._tasks
        metadata = BlockMetadata(num_rows=batches, size_bytes=size, input_files=None, exec_stats=None)
        return ray.data.ReadTask(read, metadata)


class _Ring:
    """Chunks whose rows are counted on from the first again after the last."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self._chunks = chunks
        self._starts = [0, *accumulate(chunk.rows for chunk in chunks)]

    def between(self, start: int, stop: int) -> list[Chunk]:
        found, starts = [], self._starts
        while start < stop:
            first = start % starts[-1]
            last = min(first + stop - start, starts[-1])
            low, high = bisect_right(starts, first) - 1, bisect_left(starts, last)
            found += passes.between(self._chunks[low:high], first - starts[low], last - starts[low])
            start += last - first
        return found


def _replayed(blocks: list[Any], rng: np.random.Generator | None, is_raw: bool, by_module: bool) -> Iterator[Any]:
    """Kept batches again. Shuffling moves the rows of raw ones, and transformed ones as wholes."""
    batches = [batch for table in ray.get(blocks) for batch in unpack(table)]
    if rng is None:
        return iter(batches)
    if is_raw and by_module:
        for module in dict.fromkeys(module for batch in batches for module in batch):
            _mix([batch[module] for batch in batches if module in batch], rng)
    elif is_raw and batches:
        _mix(batches, rng)
    return (batches[index] for index in rng.permutation(len(batches)))


def _mix(batches: list[dict[str, Any]], rng: np.random.Generator) -> None:
    """Deal the rows of batches of one size among them anew."""
    joined = trees.concat(batches)
    rows = next(map(len, trees.leaves(joined)), 0)
    for batch, chosen in zip(batches, np.split(rng.permutation(rows), len(batches)), strict=True):
        batch.update(select(joined, chosen))
