"""`Replay`: a dataset's newest samples in memory, to draw from at random."""

import json
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np

from rolloutd.dataset import arguments
from rolloutd.dataset.arrivals import Live
from rolloutd.dataset.dataset import Dataset
from rolloutd.dataset.following import Part
from rolloutd.dataset.modules import ModuleBatch
from rolloutd.dataset.replay import batch
from rolloutd.dataset.replay import on_disk as disk
from rolloutd.dataset.replay import state as states
from rolloutd.dataset.replay.batch import ReplayBatch
from rolloutd.dataset.replay.buffer import Buffer
from rolloutd.dataset.replay.checks import LinkChecks
from rolloutd.dataset.replay.feed import ONLY, Feed
from rolloutd.dataset.replay.holdings import Holdings, rows_of
from rolloutd.dataset.replay.schema import to_read
from rolloutd.dataset.replay.staleness import Staleness
from rolloutd.dataset.replay.together import Steps
from rolloutd.dataset.table import Names, listed
from rolloutd.dataset.transforms import build_transform, find_transform
from rolloutd.errors import DatasetError, UnavailableError, UsageError
from rolloutd.names import shorten
from rolloutd.table.location import DroppedRowsError


class Replay:
    """Draws with replacement. No draw crosses an episode's end, a hole in `t` or an evicted sample.

    Args:
        dataset: Its filters hold for the rows that come later too. It may have no files yet.
        capacity: Keep only this many of the newest samples; for multi-agent data, of each module.
        seed: The same seed and calls give the same batches from the same files. None for a random one.
        columns: The columns to hold and to give. By default all.
        alpha: Draw in proportion to each sample's priority to this power. By default uniformly.
        live: Take rows in as daemons sync them, at each draw and each `len`. It is as for `Dataset.follow`.
        samples_per_insert: A draw waits until fewer than this many rows have been drawn for each that has come.
        staleness: By column, how far a sample's value may be below the newest, such as `{"policy_version": 2}`.
        transform: Maps each batch: a function, a class, or the dotted path of either.
        on_disk: Read these columns from their files at each draw, and do not hold them. True for all large ones.
        state: A file of `save`, from which to go on. The other arguments should be as they were.

    For multi-agent data, batches, `ids` and `times_drawn` come by module. Use a replay in one thread at a time.
    """

    # Version 1's pickles have none of these.
    _ratio: float | None = None
    _transform: Callable[[Any], Any] | None = None
    _drawn = 0

    def __init__(
        self,
        dataset: Dataset,
        capacity: int | None = None,
        seed: int | None = 0,
        *,
        columns: Names = None,
        alpha: float | None = None,
        live: Live = False,
        samples_per_insert: float | None = None,
        staleness: Mapping[str, float] | None = None,
        transform: Any = None,
        on_disk: bool | str | Sequence[str] = False,
        state: states.File | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise UsageError(f"a replay takes a dataset, as in Replay(rolloutd.Dataset(path)); got {shorten(dataset)}")
        capacity = None if capacity is None else arguments.whole("capacity", capacity)
        alpha = None if alpha is None else arguments.real("alpha", alpha)
        if samples_per_insert is not None:
            self._ratio = arguments.real("samples_per_insert", samples_per_insert)
            if not self._ratio:
                raise UsageError("samples_per_insert is a number above 0; leave it out for no limit")
        self._transform = None if find_transform(transform) is None else build_transform(transform)
        self._rng = np.random.default_rng(None if seed is None else arguments.whole("seed", seed, least=0))
        chosen = None if columns is None else listed(columns)
        self._holdings = Holdings(capacity, alpha, chosen, Staleness.parse(staleness, capacity), bool(live))
        self._steps: Steps | None = None
        leave = partial(disk.chosen, left) if (left := disk.parse(on_disk)) else None
        cursor = None if state is None else self._restore(state, dataset, live, leave)
        self._feed = Feed(dataset, capacity, self._holdings.wanted, live, cursor)
        self._feed.follower.leave = leave
        if state is None:
            self.refresh()
        elif leave:
            self._feed.follower.arrivals.look()
            self._holdings.follow_files(self._feed.follower)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_holdings" not in state:  # Version 1 pickled their fields here.
            state["_holdings"] = Holdings(state["_capacity"], state["_alpha"], state["_columns"])
            state["_holdings"].buffers = state.pop("_buffers")
        vars(self).update(state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the subscriptions of `live`. A later call makes them anew."""
        self._feed.follower.close()

    @property
    def _buffers(self) -> dict[str, Buffer]:
        return self._holdings.buffers

    def save(self, file: states.File) -> None:
        """Write which rows are held, their priorities and the random state. A path is replaced in one step."""
        holdings, rng = self._holdings, json.dumps(self._rng.bit_generator.state)
        newest = {bound.column: bound.newest for bound in holdings.bounds if math.isfinite(bound.newest)}
        counts, told = (holdings.inserted, self._drawn), [bound.column for bound in holdings.bounds if bound.is_told]
        header = states.Header(
            states.VERSION, holdings.capacity, holdings.alpha, self._feed.follower.cursor, rng, *counts, newest, told
        )
        states.write(file, header, self._buffers)

    def _restore(self, file: states.File, dataset: Dataset, live: Live, leave: Any) -> str:
        """Returns the cursor to go on from."""
        (header, saved), holdings = states.read(file), self._holdings
        if (header.capacity, header.alpha) != (holdings.capacity, holdings.alpha):
            raise UsageError(
                f"the state is of a replay with capacity={header.capacity} and alpha={header.alpha}; pass those"
            )
        with dataset.follow_rows(rows_of(saved.values()), live) as follower:
            follower.choose = None if holdings.wanted is None else partial(to_read, holdings.wanted)
            follower.leave = leave
            holdings.restore(saved, follower)
        self._rng.bit_generator.state = json.loads(header.rng)
        holdings.inserted, self._drawn = header.inserted, header.drawn
        for bound in holdings.bounds:
            bound.newest, bound.is_told = header.newest.get(bound.column, bound.newest), bound.column in header.told
        return header.cursor

    def refresh(self) -> int:
        """Take in all rows that have come, and drop the episodes discarded since. Returns how many samples came."""
        return self._take_in(self._feed.follower.present())

    def _take_in(self, parts: Iterable[Part]) -> int:
        before = self._holdings.inserted
        for part in parts:
            self._steps = None
            self._holdings.add(part, self._feed.follower)
        if discarded := self._feed.discarded():
            for buffer in self._buffers.values():
                if buffer.discard(discarded):
                    self._steps = None
        if self._holdings.follow_files(self._feed.follower):
            self._steps = None
        self._remove_stale()
        return self._holdings.inserted - before

    def _remove_stale(self) -> None:
        for bound in self._holdings.bounds:
            if bound.remove_stale():
                self._steps = None

    def advance(self, **newest: float) -> None:
        """Tell the learner's own value of a column of `staleness`. Without this, the highest that has come counts."""
        bounds = {bound.column: bound for bound in self._holdings.bounds}
        for column, value in newest.items():
            if column not in bounds:
                raise UsageError(f"the replay's staleness has no column {column!r}; it has {list(bounds)}")
            number = int(value) if arguments.is_whole(value) else arguments.real(column, value)
            bounds[column].newest, bounds[column].is_told = number, True
        self._remove_stale()

    def wait(self, min_size: int = 1, timeout: float | None = None) -> None:
        """Take rows in until it holds this many. Raises `UnavailableError`, a `TimeoutError`, after `timeout`."""
        size, capacity = arguments.whole("min_size", min_size), self._holdings.capacity

        def obstacle() -> str | None:
            if capacity and size > capacity and ONLY in self._buffers:
                raise UsageError(f"a replay with a capacity of {capacity} can never hold min_size={size} samples")
            return None if self._held() >= size and self._can_draw() else f"it has {self._held():,} of {size:,} samples"

        self._wait(obstacle, timeout)

    def _wait(self, obstacle: Callable[[], str | None], timeout: float | None) -> None:
        deadline = time.monotonic() + (math.inf if timeout is None else arguments.real("timeout", timeout))
        while obstacle():
            if (left := deadline - time.monotonic()) > 0:
                self._take_in(self._feed.arrived(left))
                continue
            self.refresh()
            if reason := obstacle():
                raise UnavailableError(f"the replay gave up after {timeout:g} s: {reason}; {self._advice()}")

    def _advice(self) -> str:
        if self._feed.is_live and (trouble := self._feed.follower.arrivals.feeds.trouble):
            return f"a daemon does not answer: {trouble}"
        if count := self._holdings.too_stale:
            return f"{count:,} rows were stale when they came, so see that its writers keep up, or call advance()"
        return "see that its writers run"

    def _before_draw(self, timeout: float | None) -> None:
        if self._feed.is_live:
            self._take_in(self._feed.arrived(0))
        if self._ratio is not None or (self._feed.is_live and (self._holdings.bounds or timeout is not None)):
            self._wait(self._obstacle, timeout)

    def _obstacle(self) -> str | None:
        """A draw may overdraw the allowance by its whole size, so no batch is too large ever to be drawn."""
        if self._ratio is not None and self._drawn >= self._ratio * (inserted := self._holdings.inserted):
            return f"it has given {self._drawn:,} samples for {inserted:,}, and samples_per_insert is {self._ratio:g}"
        return None if self._can_draw() else "it has no sample that is fresh and can be drawn"

    def _can_draw(self) -> bool:
        return any(buffer.reach.count for buffer in self._buffers.values())

    def _held(self) -> int:
        return sum(buffer.reach.held for buffer in self._buffers.values())

    def __len__(self) -> int:
        """The samples held, in all modules, whether or not they can be drawn."""
        if self._feed.is_live:
            self._take_in(self._feed.arrived(0))
        return self._held()

    def __repr__(self) -> str:
        modules = f", modules {self.modules}" if self.modules else ""
        return f"<rolloutd.Replay of {self._held()} samples{modules}>"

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
        timeout: float | None = None,
    ) -> Any:
        """A `ReplayBatch` of transitions; for multi-agent data, a `ModuleBatch` of one for each module that has any.

        Args:
            n_step: `rewards`, `new_obs` and the end flags span this many steps, or as many as follow.
            beta: How much of the bias of prioritized draws the batch's `weights` undo, from 0 to 1.
            together: Draw `num_samples` environment steps, uniformly, and give all agents' rows of each. True
                draws the steps that show no sign of lacking a row, and "partial" all that have one.
            timeout: The seconds to wait for `samples_per_insert` or for a fresh sample, as in `wait`.
        """
        count, n_step = arguments.whole("num_samples", num_samples), arguments.whole("n_step", n_step)
        gamma, beta = arguments.real("gamma", gamma, 1), arguments.real("beta", beta, 1)
        return self._draw(partial(self._sample, count, n_step, gamma, beta, together), timeout)

    def _draw(self, draw: Callable[[], Any], timeout: float | None) -> Any:
        self._before_draw(timeout)
        try:
            return draw()
        except DroppedRowsError:
            self.refresh()  # this takes out the samples whose columns on disk have gone
            return draw()

    def _sample(self, count: int, n_step: int, gamma: float, beta: float, together: object) -> Any:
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
        return self._result(batches)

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
        return self._result(batches)

    def windows(self, num_windows: int, length: int, gamma: float = 0.99, *, timeout: float | None = None) -> Any:
        """Runs of `length` steps of one agent, each as likely as any other, in the shape `[window, step, ...]`."""
        count, length = arguments.whole("num_windows", num_windows), arguments.whole("length", length)
        return self._draw(partial(self._windows, count, length, arguments.real("gamma", gamma, 1)), timeout)

    def _windows(self, count: int, length: int, gamma: float) -> Any:
        buffers, batches = self._drawable(), {}
        if length > 1:
            for buffer in buffers.values():
                buffer.schema.require_links("a window")
            self._check_links()
        for name, buffer in buffers.items():
            if (starts := buffer.reach.window_starts(self._rng, count, length)) is not None:
                batches[name] = batch.windows(buffer, starts, length, gamma)
        if not batches:
            raise DatasetError(f"no episode here has {length} consecutive steps to draw; ask for shorter windows")
        return self._result(batches)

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
                self._checks.setdefault(name, LinkChecks(buffer)).run(self._feed.follower.dropped)

    def _drawable(self) -> dict[str, Buffer]:
        if buffers := {name: buffer for name, buffer in self._buffers.items() if buffer.reach.count}:
            return buffers
        if not self._held():
            raise DatasetError("the replay is empty; call refresh() once samples have been published, or wait()")
        raise DatasetError(
            f"none of the replay's {self._held()} samples is terminated or has a known next observation; call "
            "refresh() once more is published, or leave 'new_obs' out of `columns`"
        )

    def _result(self, batches: dict[str, ReplayBatch]) -> Any:
        self._drawn += sum(each.ids.size for each in batches.values())
        drawn = batches[ONLY] if ONLY in batches else ModuleBatch(batches)
        if self._transform is None:
            return drawn
        result = self._transform(drawn)
        if type(result) is dict and isinstance(drawn, ReplayBatch):
            result = ReplayBatch(result)
            vars(result).update(vars(drawn))
        return result
