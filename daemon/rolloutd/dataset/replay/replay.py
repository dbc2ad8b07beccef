"""`Replay`: a dataset's newest samples in memory, to draw from at random."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

import numpy as np

from rolloutd.columns.layout import RUN_ID, Json, Layout, Optional
from rolloutd.dataset import arguments
from rolloutd.dataset.dataset import Dataset
from rolloutd.dataset.episodes import warn_of_flags
from rolloutd.dataset.files import warn
from rolloutd.dataset.modules import ModuleBatch, title
from rolloutd.dataset.passes import Columns
from rolloutd.dataset.replay import batch
from rolloutd.dataset.replay.batch import ReplayBatch
from rolloutd.dataset.replay.buffer import Buffer
from rolloutd.dataset.replay.checks import LinkChecks
from rolloutd.dataset.replay.feed import ONLY, Feed
from rolloutd.dataset.replay.schema import Schema
from rolloutd.dataset.replay.together import Steps
from rolloutd.dataset.table import Names
from rolloutd.errors import DatasetError, UsageError
from rolloutd.names import shorten


class Replay:
    """Draws with replacement. No draw crosses an episode's end, a hole in `t` or an evicted sample.

    Args:
        dataset: Its filters hold for the files that `refresh` finds too. It may have no files yet.
        capacity: Keep only this many of the newest samples; for multi-agent data, of each module.
        seed: The same seed and calls give the same batches from the same files. None for a random one.
        columns: The columns to hold and to give. By default all.
        alpha: Draw in proportion to each sample's priority to this power. By default uniformly.

    For multi-agent data, batches, `ids` and `times_drawn` come by module. Use a replay in one thread at a time.
    """

    def __init__(
        self,
        dataset: Dataset,
        capacity: int | None = None,
        seed: int | None = 0,
        *,
        columns: Names = None,
        alpha: float | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise UsageError(f"a replay takes a dataset, as in Replay(rolloutd.Dataset(path)); got {shorten(dataset)}")
        self._capacity = None if capacity is None else arguments.whole("capacity", capacity)
        self._alpha = None if alpha is None else arguments.real("alpha", alpha)
        self._rng = np.random.default_rng(None if seed is None else arguments.whole("seed", seed, least=0))
        self._columns = None if columns is None else [columns] if isinstance(columns, str) else list(columns)
        self._buffers: dict[str, Buffer] = {}
        self._steps: Steps | None = None
        self._feed = Feed(dataset, self._capacity, self._columns)
        self.refresh()

    def refresh(self) -> int:
        """Take in newly published files, and drop the episodes discarded since. Returns how many samples came."""
        count = 0
        for name, columns, layout in self._feed.new_rows():
            if name not in self._buffers:
                warn_of_flags(name, columns)
                schema = Schema(title(name), columns, self._columns, layout, self._feed.source(name))
                self._buffers[name] = Buffer(schema, columns, self._capacity, self._alpha)
                self._buffers = dict(sorted(self._buffers.items()))
            elif layout != self._buffers[name].schema.layout:
                self._change(name, columns, layout)
            self._steps = None
            self._buffers[name].add(columns)
            count += len(columns[RUN_ID])
        if discarded := self._feed.discarded():
            for buffer in self._buffers.values():
                if buffer.discard(discarded):
                    self._steps = None
        return count

    def _change(self, name: str, example: Columns, layout: Layout) -> None:
        """The table has evolved, so the samples that are held take its new layout."""
        buffer = self._buffers[name]
        old = buffer.schema.layout or self._feed.first_layout(name)
        schema = Schema(title(name), example, self._columns, layout, self._feed.source(name))
        was_plain = [
            column for column in buffer.schema.given if not isinstance(old.nodes().get(column), Optional | Json)
        ]
        if optional := list(filter(schema.is_optional, was_plain)):
            warn(
                f"the columns {optional} of {schema.where} have become optional, so batches now have them as arrays of "
                "objects, with None where a row lacks one; for plain arrays, make the replay of dataset.having(...)"
            )
        buffer.change(schema, example, old, layout)

    def __len__(self) -> int:
        """The samples held, in all modules, whether or not they can be drawn."""
        return sum(buffer.reach.held for buffer in self._buffers.values())

    def __repr__(self) -> str:
        modules = f", modules {self.modules}" if self.modules else ""
        return f"<rolloutd.Replay of {len(self)} samples{modules}>"

    @property
    def modules(self) -> list[str]:
        """The module ids of multi-agent data; none otherwise."""
        return [name for name in self._buffers if name != ONLY]

    @property
    def ids(self) -> Any:
        """The ids of the samples held, oldest first. No id is used twice."""
        return self._each(lambda buffer: buffer.ids[buffer.held()])

    @property
    def times_drawn(self) -> Any:
        """How often each of `ids` has been a row of a batch."""
        return self._each(lambda buffer: buffer.times_drawn[buffer.held()])

    def _each(self, get: Callable[[Buffer], Any]) -> Any:
        results = {name: get(buffer) for name, buffer in self._buffers.items()}
        return results if self.modules else results.get(ONLY, np.empty(0, np.int64))

    def sample(
        self,
        num_samples: int,
        n_step: int = 1,
        gamma: float = 0.99,
        *,
        beta: float = 0.4,
        together: bool | Literal["partial"] = False,
    ) -> Any:
        """A `ReplayBatch` of transitions; for multi-agent data, a `ModuleBatch` of one for each module that has any.

        Args:
            n_step: `rewards`, `new_obs` and the end flags span this many steps, or as many as follow.
            beta: How much of the bias of prioritized draws the batch's `weights` undo, from 0 to 1.
            together: Draw `num_samples` environment steps, uniformly, and give all agents' rows of each. True
                draws the steps that show no sign of lacking a row, and "partial" all that have one.
        """
        count, n_step = arguments.whole("num_samples", num_samples), arguments.whole("n_step", n_step)
        gamma, beta = arguments.real("gamma", gamma, 1), arguments.real("beta", beta, 1)
        if n_step > 1:
            for buffer in self._buffers.values():
                batch.check_spans(buffer)
            self._check_links()
        if together:
            return self._sample_together(count, n_step, gamma, together)
        batches = {}
        for name, buffer in self._drawable().items():
            if buffer.priorities is None:
                batches[name] = batch.transitions(buffer, buffer.reach.uniform(self._rng, count), n_step, gamma)
            else:
                slots, weights = buffer.priorities.draw(buffer.reach, self._rng, count, beta)
                batches[name] = batch.transitions(buffer, slots, n_step, gamma)
                batches[name].weights = weights
        return _result(batches)

    def _sample_together(self, count: int, n_step: int, gamma: float, together: object) -> Any:
        if together not in (True, "partial"):
            raise UsageError(f'together is False, True or "partial"; got {shorten(together)}')
        self._drawable()
        steps = self._steps = self._steps or Steps(self._buffers)
        pool = steps.partial if together == "partial" else steps.whole
        if not len(pool):
            raise DatasetError(
                "no step has all of its agents' rows here, in an episode with every module; call refresh() once more "
                'is published, raise the capacity, or take what there is with together="partial"'
            )
        drawn, batches = pool[self._rng.integers(len(pool), size=count)], {}
        for name, buffer in self._buffers.items():
            slots, draws = steps.rows(name, drawn)
            batches[name] = batch.transitions(buffer, slots, n_step, gamma)
            batches[name].draws = draws
        return _result(batches)

    def windows(self, num_windows: int, length: int, gamma: float = 0.99) -> Any:
        """Runs of `length` steps of one agent, each as likely as any other, in the shape `[window, step, ...]`."""
        count, length = arguments.whole("num_windows", num_windows), arguments.whole("length", length)
        gamma, buffers, batches = arguments.real("gamma", gamma, 1), self._drawable(), {}
        if length > 1:
            for buffer in buffers.values():
                buffer.schema.require_links("a window")
            self._check_links()
        for name, buffer in buffers.items():
            if len(starts := buffer.reach.window_starts(length)):
                drawn = starts[self._rng.integers(len(starts), size=count)]
                batches[name] = batch.windows(buffer, drawn, length, gamma)
        if not batches:
            raise DatasetError(f"no episode here has {length} consecutive steps to draw; ask for shorter windows")
        return _result(batches)

    def update_priorities(self, ids: Any, priorities: Any, module_id: str | None = None) -> None:
        """Set the priorities of a batch's `ids` to these magnitudes. Samples that have gone since are passed over."""
        buffer = self._buffers.get(ONLY if module_id is None else module_id)
        if buffer is None:
            way_out = f"give a module_id of {self.modules}" if self.modules else "give a batch's ids, and no module_id"
            raise UsageError(f"the replay has no samples for module_id={shorten(module_id)}; {way_out}")
        if buffer.priorities is None:
            raise UsageError("this replay draws uniformly; for priorities, make it with an alpha, such as alpha=0.6")
        ids, priorities = arguments.updates(ids, priorities, buffer.added)
        slots, is_held = buffer.find(ids)
        buffer.priorities.update(buffer.reach, slots, priorities[is_held])

    @cached_property
    def _checks(self) -> dict[str, LinkChecks]:
        """These are made on first use, since a replay that version 1 pickled has none."""
        return {}

    def _check_links(self) -> None:
        for name, buffer in self._buffers.items():
            if buffer.schema.has_links:
                self._checks.setdefault(name, LinkChecks(buffer)).run(self._feed.dropped)

    def _drawable(self) -> dict[str, Buffer]:
        if buffers := {name: buffer for name, buffer in self._buffers.items() if buffer.reach.count}:
            return buffers
        if not len(self):
            raise DatasetError("the replay is empty; call refresh() once samples have been published")
        raise DatasetError(
            f"none of the replay's {len(self)} samples is terminated or has a known next observation; call "
            "refresh() once more is published, or leave 'new_obs' out of `columns`"
        )


def _result(batches: dict[str, ReplayBatch]) -> Any:
    return batches[ONLY] if ONLY in batches else ModuleBatch(batches)
