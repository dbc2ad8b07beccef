"""`Groups`: rows that belong together, such as the answers to one prompt, given once they and their labels are in."""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from rolloutd.columns import steps
from rolloutd.columns.batch import Batch, concat
from rolloutd.columns.decode import decode
from rolloutd.columns.layout import WRITTEN_AT, Struct
from rolloutd.columns.selection import picked
from rolloutd.columns.steps import EPISODE
from rolloutd.dataset import cursors
from rolloutd.dataset.episodes import rows_by_id
from rolloutd.dataset.files import warn
from rolloutd.dataset.following import Follower, Part
from rolloutd.dataset.scanning import writable_columns
from rolloutd.dataset.shaping import Padding, label_column, label_names
from rolloutd.errors import UsageError
from rolloutd.formats.metadata import RowRange
from rolloutd.names import shorten
from rolloutd.table.rows import RowSet

# A waiting row takes about this much memory beside its values, and so does each of its buffers.
_ROW_BYTES, _BUFFER_BYTES = 1024, 128
# Groups are given up until this share of the memory is used, so that one warning tells of many.
_AFTER_GIVING_UP = 0.9


class Group(dict[str, Any]):
    """One group's columns. `id` is their value of the column that they were grouped by."""

    id: Any


class Waiting(NamedTuple):
    """How many rows an incomplete group has, and which of their episodes lack a label."""

    id: Any
    rows: int
    unlabelled: list[Any]


class _Member(NamedTuple):
    episode: Any
    table: str
    row: RowRange


@dataclass(eq=False)
class _OpenGroup:
    id: Any
    # When its first row was written.
    began_at: int
    members: list[_Member] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    size: int = 0


class Groups(Iterator[Group]):
    """Gives each group once, in the order in which they become complete. After a timeout, another loop goes on.

    Attributes:
        abandoned: How many groups have been given up, for `max_age` or `max_bytes`.
    """

    def __init__(
        self,
        follower: Follower,
        by: str,
        size: int,
        labels: list[str],
        columns: list[str] | None,
        pad: Any,
        timeout: float | None,
        max_age: float,
        max_bytes: int,
        hides_discarded: bool,
    ) -> None:
        self._follower = follower
        self._by, self._size, self._labels, self._columns, self._pad = by, size, labels, columns, pad
        self._timeout = math.inf if timeout is None else timeout
        self._max_age, self._max_bytes, self._hides_discarded = max_age, max_bytes, hides_discarded
        follower.choose, follower.finish = self._choose, _as_it_is
        self._relabelled = follower.watch_labels()
        # The incomplete groups, oldest first, by their id, and by the episodes of their rows.
        self._open: dict[_OpenGroup, None] = {}
        self._by_id: dict[Any, list[_OpenGroup]] = {}
        self._by_episode: dict[Any, dict[_OpenGroup, None]] = {}
        self._complete: deque[_OpenGroup] = deque()
        # The rows of all those groups, which the follower counts as given.
        self._held = RowSet()
        self._bytes = self._newest = 0
        # A round reads all rows that exist at its start, from every daemon. The time of the newest row before it is
        # then settled: a group that is too old by that time does not merely wait for its daemon's turn.
        self._round: tuple[Iterator[Part], int] | None = None
        self._settled = 0
        self._ends_with_round = False
        self._layout, self._given_columns = Struct(()), list[str]()
        self._has_told_of_waiting = self._has_told_of_none = False
        self.abandoned = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._follower.close()

    @property
    def cursor(self) -> str:
        """Text to save. Groups that start from it give those after the last one given, the incomplete ones too."""
        return cursors.dumps(self._follower.arrivals.given.without(self._held))

    @property
    def waiting(self) -> list[Waiting]:
        """The incomplete groups, oldest first."""
        return [Waiting(group.id, len(group.members), self._unlabelled(group)) for group in self._open]

    def __iter__(self) -> Self:
        """A live loop with a timeout of 0 is one round, so that it ends however fast rows come."""
        self._ends_with_round = self._timeout == 0 and self._follower.arrivals.is_live
        self._round = (self._follower.present(), self._newest) if self._ends_with_round else None
        return self

    def __next__(self) -> Group:
        deadline, is_over = time.monotonic() + self._timeout, False
        while True:
            self._take_labels()
            if self._complete:
                group = self._as_given(self._complete[0])
                self._release(self._complete.popleft())
                return group
            self._give_up_oldest()
            if not self._round and self._open and self._is_old(next(iter(self._open)), self._newest):
                self._round = self._follower.present(), self._newest
            if self._round:
                self._go_round(self._round)
            elif is_over or self._ends_with_round:
                return self._stop()
            elif part := self._follower.take(deadline - time.monotonic(), until=lambda: self._relabelled):
                self._take_labels()
                self._take_rows(part)
            else:
                is_over = not self._relabelled

    def _go_round(self, current: tuple[Iterator[Part], int]) -> None:
        self._round = None  # After an error, the round begins anew.
        if part := next(current[0], None):
            self._take_labels()
            self._take_rows(part)
            self._round = current
        else:
            self._settled = current[1]

    def _stop(self) -> NoReturn:
        self._ends_with_round = False
        if self._open and not self._has_told_of_waiting:
            self._has_told_of_waiting = True
            warn(f"the loop ends with incomplete groups, which `waiting` lists: {self._describe(self._open)}")
        raise StopIteration

    def _choose(self, known: list[str]) -> list[str]:
        needed = [self._by, WRITTEN_AT, *[EPISODE] * (bool(self._labels) or EPISODE in known)]
        self._given_columns = known if self._columns is None else self._columns
        label_names(self._labels, self._given_columns)
        return list(dict.fromkeys([*self._given_columns, *needed]))

    def _take_rows(self, part: Part) -> None:
        batch, table = part.rows, part.chunk.file.table_id
        rows = [RowRange(log, row, row + 1) for log, numbers in part.chunk.identities() for row in numbers.tolist()]
        # If the rows cannot be grouped, the cursor must still leave them to come.
        for row in rows:
            self._held.add(table, row)
        keys = self._keys(part)
        episodes = steps.as_ids(keys[EPISODE]).tolist() if EPISODE in keys else [None] * batch.rows
        self._layout, self._newest = batch.layout, max(self._newest, int(keys[WRITTEN_AT].max()))
        batch = batch.only(frozenset(part.columns) - part.awaited)
        for group_id, own in rows_by_id(keys[self._by]):
            members = [_Member(episodes[row], table, rows[row]) for row in own.tolist()]
            if group_id is None:
                self._pass_over(members)
            else:
                self._deal(group_id, members, batch, own, keys[WRITTEN_AT])

    def _deal(self, group_id: Any, members: list[_Member], batch: Batch, rows: Any, written_at: Any) -> None:
        """`rows` are the members' positions in `batch` and `written_at`."""
        while members:
            group = self._with_room(group_id, int(written_at[rows[0]]))
            room = self._size - len(group.members)
            self._add(group, members[:room], batch.select(rows[:room]))
            members, rows = members[room:], rows[room:]

    def _keys(self, part: Part) -> dict[str, Any]:
        nodes = picked(part.layout, [self._by, EPISODE]).nodes()
        if part.module is not None:
            raise UsageError(f"groups are of one module's rows; ask for those of dataset[{part.module!r}]")
        if not steps.holds_ids(nodes[self._by]):
            raise UsageError(f"column {self._by!r} has several values a row; group by one number or text a row")
        if self._labels and not steps.label_id_kinds(nodes[EPISODE]):
            raise UsageError(f"labels belong to episodes, and {EPISODE!r} here is no integer or text")
        has_ids = EPISODE in part.columns and steps.holds_ids(nodes[EPISODE])
        return decode(part.rows.only(frozenset([self._by, WRITTEN_AT, *[EPISODE] * has_ids])))

    def _pass_over(self, members: list[_Member]) -> None:
        for member in members:
            self._held.remove(member.table, member.row)
        if not self._has_told_of_none:
            self._has_told_of_none = True
            warn(f"some rows have None for {self._by!r}, and are in no group")

    def _with_room(self, group_id: Any, written_at: int) -> _OpenGroup:
        """Rows beyond a group's size begin another group with the same id."""
        alike = self._by_id.setdefault(group_id, [])
        if (group := next((each for each in alike if len(each.members) < self._size), None)) is None:
            alike.append(group := _OpenGroup(group_id, written_at))
            self._open[group] = None
        return group

    def _add(self, group: _OpenGroup, members: list[_Member], batch: Batch) -> None:
        size = batch.nbytes + _ROW_BYTES * batch.rows + _BUFFER_BYTES * len(batch.buffers)
        group.members += members
        group.batches.append(batch)
        group.size, self._bytes = group.size + size, self._bytes + size
        for member in members:
            self._by_episode.setdefault(member.episode, {})[group] = None
        self._check(group)

    def _take_labels(self) -> None:
        episodes = list(self._relabelled)
        self._relabelled.clear()
        discarded = self._follower.labels.discarded_among(episodes) if self._hides_discarded else set()
        with_room = []
        for episode in discarded:
            for group in list(self._by_episode.get(episode, ())):
                self._remove_episode(group, episode)
                with_room.append(group.id)
        for group_id in dict.fromkeys(with_room):
            self._move_up(group_id)
        for episode in episodes:
            for group in list(self._by_episode.get(episode, ())):
                self._check(group)

    def _move_up(self, group_id: Any) -> None:
        """Rows that came when a group was full take the places that have become free."""
        later = self._by_id.get(group_id, [])[1:]
        for group in later:
            self._close(group)
        for group in later:
            rows = np.arange(len(group.members))
            self._deal(group_id, group.members, self._joined(group), rows, np.full(len(rows), group.began_at))

    def _remove_episode(self, group: _OpenGroup, episode: Any) -> None:
        """A discarded episode leaves its place in the group to another."""
        kept = np.array([member.episode != episode for member in group.members])
        for member in group.members:
            if member.episode == episode:
                self._held.remove(member.table, member.row)
        group.batches = [self._joined(group).select(np.flatnonzero(kept))]
        group.members = [member for member in group.members if member.episode != episode]
        self._unlist(group, [episode])
        if not group.members:
            self._close(group)

    def _unlabelled(self, group: _OpenGroup) -> list[Any]:
        labels, episodes = self._follower.labels, dict.fromkeys(member.episode for member in group.members)
        return [episode for episode in episodes if not all(name in labels.get(episode, ()) for name in self._labels)]

    def _check(self, group: _OpenGroup) -> None:
        if len(group.members) == self._size and not self._unlabelled(group):
            self._close(group)
            self._complete.append(group)

    def _close(self, group: _OpenGroup) -> None:
        del self._open[group]
        self._by_id[group.id].remove(group)
        if not self._by_id[group.id]:
            del self._by_id[group.id]
        self._unlist(group, {member.episode for member in group.members})
        self._bytes -= group.size

    def _unlist(self, group: _OpenGroup, episodes: Any) -> None:
        for episode in episodes:
            del self._by_episode[episode][group]
            if not self._by_episode[episode]:
                del self._by_episode[episode]

    def _release(self, group: _OpenGroup) -> None:
        for member in group.members:
            self._held.remove(member.table, member.row)

    def _is_old(self, group: _OpenGroup, now: int) -> bool:
        """Age goes by the rows' own times, so a learner that catches up gives up no more than one that keeps up."""
        return (now - group.began_at) / 1e9 > self._max_age

    def _give_up_oldest(self) -> None:
        is_full, oldest, size = self._bytes > self._max_bytes, [], self._bytes
        for group in self._open:
            if not (self._is_old(group, self._settled) or (is_full and size > _AFTER_GIVING_UP * self._max_bytes)):
                break
            oldest.append(group)
            size -= group.size
        if oldest:
            cause = f"the incomplete ones fill max_bytes={self._max_bytes}" if is_full else "they are past max_age"
            text = f"groups are given up, since {cause}: {self._describe(oldest)}"
            for group in oldest:
                self._close(group)
                self._release(group)
            self.abandoned += len(oldest)
            warn(text)

    def _describe(self, groups: Any) -> str:
        first = next(iter(groups))
        lacks = f"has {len(first.members)} of {self._size} rows"
        if len(first.members) == self._size:
            lacks = f"lacks {' or '.join(map(repr, self._labels))} for the episodes {shorten(self._unlabelled(first))}"
        return f"{len(groups):,} in all, and the oldest, {shorten(first.id)}, {lacks}"

    def _joined(self, group: _OpenGroup) -> Batch:
        """The group's rows in the latest layout, which holds the earlier ones."""
        return concat([batch.conform(self._layout) for batch in group.batches])

    def _as_given(self, group: _OpenGroup) -> Group:
        batch = self._joined(group).only(frozenset(self._given_columns))
        values, labels = writable_columns(batch), self._follower.labels
        given = Group(Padding.of(self._pad, batch.layout).apply({name: values[name] for name in self._given_columns}))
        for name in self._labels:
            given[name] = label_column([labels[member.episode][name] for member in group.members])
        given.id = group.id
        return given


def _as_it_is(batch: Batch) -> Batch:
    return batch
