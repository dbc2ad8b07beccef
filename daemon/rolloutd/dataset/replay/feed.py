"""A dataset's rows and discarded episodes, as they appear."""

import time
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from rolloutd.columns.steps import IdSet
from rolloutd.dataset.arrivals import Live
from rolloutd.dataset.dataset import Dataset
from rolloutd.dataset.following import Follower, Part
from rolloutd.dataset.replay.schema import RowSource, to_read

# Data that does not come by module has its only table under this key.
ONLY = ""

# A learner that has been idle may spend this long at once on taking rows in.
_MAX_CREDIT_SECONDS = 1.0


def follow(dataset: Dataset, wanted: Sequence[str] | None, **options: Any) -> Follower:
    tables = list(dataset.tables.values())
    # A column that the only table lacks is refused at once, even if there are no rows to read.
    is_known = wanted is not None and tables and not dataset.modules
    follower = dataset.follow(columns=to_read(wanted or (), tables[0].names()) if is_known else None, **options)
    follower.choose = None if wanted is None else partial(to_read, wanted)
    return follower


def source_of(follower: Follower, name: str) -> RowSource:
    table = follower.found(name)
    is_from_rllib = all(file.is_from_rllib for file in table.files)
    return RowSource(follower.may_change, is_from_rllib, table.has_unique_ids, follower.cutting_columns)


class Feed:
    # Version 1's pickles have none of these.
    _capacity: int | None = None
    _credit = _paused_at = 0.0

    def __init__(
        self, dataset: Dataset, capacity: int | None, wanted: Sequence[str] | None, live: Live, cursor: str | None
    ) -> None:
        self._follower = follow(dataset, wanted, cursor=cursor, last=capacity, timeout=0, live=live)
        self._hides_discarded = not dataset.include_discarded
        self._capacity = capacity

    @property
    def follower(self) -> Follower:
        return self._follower

    @property
    def is_live(self) -> bool:
        return self._follower.arrivals.is_live

    def arrived(self, timeout: float) -> Iterator[Part]:
        """The rows that have come, or come within `timeout`.

        Writers may be faster than a replay can be filled. So this takes at most twice the time that the caller has
        spent between calls, and passes over files whose rows would be evicted at once.
        """
        began = time.monotonic()
        self._credit = min(self._credit + 2 * max(began - self._paused_at, 0.0), _MAX_CREDIT_SECONDS)
        follower, arrivals = self._follower, self._follower.arrivals
        while timeout or time.monotonic() - began < self._credit:
            if not arrivals.waiting:
                has_heard = arrivals.wait(timeout)
                began, timeout = time.monotonic() if timeout else began, 0.0
                if not has_heard:
                    break
                if self._capacity and sum(chunk.rows for chunk in arrivals.waiting) > 2 * self._capacity:
                    follower.skip_all_but(self._capacity)
            timeout = 0.0
            if part := follower.next_waiting():
                yield part
        self._paused_at = time.monotonic()
        self._credit -= self._paused_at - began

    @cached_property
    def _relabelled(self) -> set[Any]:
        changed = self._follower.watch_labels()
        changed.update(self._follower.labels.discarded_among(self._follower.labels))
        return changed

    def discarded(self) -> IdSet:
        """The ids of the episodes that have been discarded since the last call."""
        changed = self._relabelled
        episodes = self._follower.labels.discarded_among(changed) if self._hides_discarded else ()
        changed.clear()
        return IdSet(episodes)
