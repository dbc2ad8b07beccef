"""`Batches`: an iterator over a dataset that can be sent to another process."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from rolloutd.columns import trees
from rolloutd.dataset import passes
from rolloutd.dataset.files import Chunk
from rolloutd.dataset.modules import ModuleBatch
from rolloutd.dataset.passes import Rows
from rolloutd.dataset.scanning import OPEN_FILES
from rolloutd.dataset.shaping import Shaping
from rolloutd.dataset.table import Table
from rolloutd.dataset.transforms import build_transform

Materialize = Literal["raw", "transformed"] | None

SHUFFLE_BYTES = 256 << 20


@dataclass(frozen=True)
class Plan:
    """All that decides the batches. Equal plans give equal batches in any process."""

    tables: Mapping[str, Table]
    columns: Mapping[str, list[str]]
    by_module: bool
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool = False
    # With None the passes never end, and the reader fills a pass's last batch from the next pass.
    epochs: int | None = 1
    first_epoch: int = 0
    shard: int = 0
    shards: int = 1
    shuffle_bytes: int = SHUFFLE_BYTES
    transform: Any = None
    materialize: Materialize = None
    # By table, if labels or padding are asked for.
    shapings: Mapping[str, Shaping] | None = None

    def rows(self, table: Table) -> int:
        """A shard's rows in one pass. The few that would make shards unequal are left out."""
        return len(table) // self.shards

    def count_epochs(self) -> int:
        if self.epochs is None:
            raise TypeError("these batches have no end")
        return self.epochs

    def resume(self, position: int, batches_a_pass: int) -> Iterator[tuple[int, int]]:
        """Each pass that is left after `position` batches, with how many of its batches are among those."""
        done, given = divmod(position, max(batches_a_pass, 1))
        for number in itertools.islice(itertools.count(), done, self.epochs):
            yield self.first_epoch + number, given if number == done else 0

    def batches_a_pass(self) -> int:
        counts = [divmod(self.rows(table), self.batch_size) for table in self.tables.values()]
        return max((full + bool(rest and not self.drop_last) for full, rest in counts), default=0)

    def orders(self, epoch: int) -> dict[str, list[Chunk]]:
        """Each table's rows in one pass, for readers that divide a pass into pieces themselves."""
        orders = {name: list(table.chunks) for name, table in self.tables.items()}
        rng = np.random.default_rng([self.seed, epoch])
        for name, table in self.tables.items():
            if self.shuffle and table.chunks:
                # From a random row, so that the rows left over at the end are not always the last of a chunk.
                order, first = passes.shuffled_order(table.chunks, rng), int(rng.integers(len(table)))
                orders[name] = passes.between(order, first, len(table)) + passes.between(order, 0, first)
        return orders

    def piece(self, chunks: Mapping[str, list[Chunk]], *place: int) -> "Plan":
        """One pass over these rows alone, with a shuffle of its own for each `place`. It is small to send."""
        tables = {name: Table(self.tables[name].files[:1], part) for name, part in chunks.items()}
        seed = int(np.random.default_rng([self.seed, *place]).integers(1 << 63))
        return replace(self, tables=tables, seed=seed, epochs=1, first_epoch=0, shard=0, shards=1, materialize=None)


class ResumableBatches(Iterator[Any]):
    """Counts the batches that it has given, so that it can go on after an error, a fork or a pickle."""

    _position = 0
    _running: Iterator[Any] | None = None
    _pid = 0

    def _rest(self) -> Iterator[Any]:
        """The batches from `_position` on."""
        raise NotImplementedError

    def __next__(self) -> Any:
        # A fork leaves the reading threads behind.
        if self._running is None or self._pid != os.getpid():
            self._pid, self._running = os.getpid(), self._rest()
        try:
            batch = next(self._running)
        except StopIteration:
            raise
        except BaseException:
            self._running = None  # A generator that has raised is finished, and a retry would take that for the end.
            raise
        self._position += 1
        return batch

    def __bool__(self) -> bool:
        return True


class Batches(ResumableBatches):
    """It reads ahead in threads from its first batch on. A pickled copy goes on from the same batch."""

    def __init__(self, plan: Plan, position: int = 0) -> None:
        self.plan = plan
        self._position = position
        self._run = _Run(plan)

    def __reduce__(self) -> tuple[Any, ...]:
        return Batches, (self.plan, self._position)

    def __len__(self) -> int:
        """The batches in all, those already given included."""
        return self.plan.count_epochs() * self.plan.batches_a_pass()

    def use_transform(self, transform: Any) -> None:
        """Map the batches from here on with this one, such as the same lambda over other variables."""
        if transform is not self._run.transform and not isinstance(transform, str):
            self._run.transform, self._run.built = transform, None

    def _rest(self) -> Iterator[Any]:
        return self._run.batches(self._position)

    def epoch(self, number: int) -> "Batches":
        """The same shard in another pass, shuffled anew. All shards of one pass are disjoint."""
        return Batches(replace(self.plan, first_epoch=number))


class _Run:
    """A plan being carried out in this process."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.transform = plan.transform
        # The transform is built at its first use, and so in the process that uses it.
        self.built: Callable[[Any], Any] | None = None
        # `materialize` keeps raw rows by table, or transformed batches by their place in the first pass.
        self._in_memory: dict[str, Rows] = {}
        self._transformed: dict[int, Any] = {}

    def batches(self, position: int) -> Iterator[Any]:
        """The batches from this one on. Those before it are not transformed, and whole passes are not read."""
        plan = self._plan
        if plan.materialize == "transformed":
            yield from self._replayed(position)
            return
        starts = [(plan.first_epoch, position)] if plan.epochs is None else plan.resume(position, plan.batches_a_pass())
        for epoch, given in starts:
            for batch in self._raw(epoch, given):
                yield self._mapped(batch)

    def _mapped(self, batch: Any) -> Any:
        if self.transform is None:
            return batch
        self.built = self.built or build_transform(self.transform)
        return self.built(batch)

    def _replayed(self, position: int) -> Iterator[Any]:
        """The transform runs on the first pass. Later ones give the same batches, shuffled as wholes."""
        plan, kept = self._plan, self._transformed
        count = replace(plan, drop_last=plan.drop_last and plan.epochs is not None).batches_a_pass()
        for epoch, given in plan.resume(position, count):
            is_first = epoch == plan.first_epoch
            # A pickled copy lacks the batches that its original kept, and makes them when a later pass needs them.
            start = given if is_first else next((index for index in range(count) if index not in kept), count)
            for index, batch in zip(range(start, count), self._raw(plan.first_epoch, start), strict=False):
                if index not in kept:
                    kept[index] = self._mapped(batch)
                if is_first:
                    yield kept[index]
            if not is_first:
                order = np.random.default_rng([plan.seed, epoch]).permutation(count) if plan.shuffle else range(count)
                yield from (kept[index] for index in order[given:])

    def _raw(self, epoch: int, given: int) -> Iterator[Any]:
        """A pass after its first `given` batches. Where the plan has no end, the later passes follow."""
        plan, streams = self._plan, {}
        for number, (name, table) in enumerate(plan.tables.items()):
            done, skip = divmod(given * plan.batch_size, plan.rows(table) or 1)
            if plan.rows(table) and (plan.epochs is None or not done):
                epochs = itertools.count(epoch + done) if plan.epochs is None else [epoch]
                parts = itertools.chain.from_iterable(map(partial(self._pass, name, number), epochs))
                streams[name] = passes.rebatched(parts, plan.batch_size, plan.drop_last, skip)
        for batches in itertools.zip_longest(*streams.values()):
            found = {name: batch for name, batch in zip(streams, batches, strict=True) if batch is not None}
            if plan.shapings:
                found = {name: plan.shapings[name].apply(batch) for name, batch in found.items()}
            yield ModuleBatch(found) if plan.by_module else next(iter(found.values()))

    def _pass(self, name: str, number: int, epoch: int) -> Iterator[Rows]:
        plan = self._plan
        table, columns, is_kept = plan.tables[name], plan.columns[name], plan.materialize == "raw"
        chunks = table.chunks
        if plan.shuffle:
            # Shards that stay in memory keep the rows of their first pass, so they stay disjoint.
            chunks = passes.shuffled_order(
                chunks, np.random.default_rng([plan.seed, number, plan.first_epoch if is_kept else epoch])
            )
        rows = plan.rows(table)
        chunks = passes.between(chunks, plan.shard * rows, (plan.shard + 1) * rows)
        parts = passes.read(chunks, columns, OPEN_FILES if plan.shuffle else 1)
        rng = np.random.default_rng([plan.seed, number, epoch, plan.shard + 1])
        if is_kept:
            if name not in self._in_memory:
                self._in_memory[name] = passes.joined([part for part, _ in parts])
            order = rng.permutation(rows) if plan.shuffle else np.arange(rows)
            taken = passes.taken(self._in_memory[name][1], order, plan.batch_size)
            return ((count, trees.map(passes.unshared, part)) for count, part in taken)
        if plan.shuffle:
            # Joining a window holds it twice for a moment.
            return passes.shuffled(parts, plan.shuffle_bytes // 2, plan.batch_size * 8, rng)
        return (part for part, _ in parts)
