"""Which rows of a file belong to one episode. RLlib's ids alone do not tell, since runs and writers may reuse them.

Rows with one `eps_id` are one episode unless that is impossible: an agent would have the same `t` twice, or a step
after its end. Where there is no `t`, the order of the rows stands in for it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import steps
from rolloutd.columns.batch import Batch
from rolloutd.columns.decode import decode
from rolloutd.columns.layout import Layout, narrow
from rolloutd.columns.steps import AGENT, END_FLAGS, EPISODE, STEP
from rolloutd.rllib.formats.fitting import AGENT_INDEX

# Only this many of the latest episodes with one id are tried, which keeps the time linear.
MAX_CANDIDATES = 256


@dataclass(slots=True)
class Track:
    """One agent's steps. `edges` has the sorted starts and stops of their ranges, by `t` or else by row."""

    edges: list[int]
    has_ended: bool
    is_numbered: bool

    def fits(self, other: "Track") -> bool:
        if self.is_numbered != other.is_numbered:
            return not self.has_ended
        stop, other_stop = self.edges[-1], other.edges[-1]
        if (self.has_ended and other_stop > stop) or (other.has_ended and stop > other_stop):
            return False
        places = ((bisect_right(self.edges, start), bisect_left(self.edges, stop)) for start, stop in other._ranges())
        return all(low == high and low % 2 == 0 for low, high in places)

    def is_repeated_by(self, other: "Track") -> bool:
        """Whether this agent has ended, and `other` is its last steps once more."""
        if not (self.is_numbered and other.is_numbered and self.has_ended and other.has_ended):
            return False
        first = other.edges[0]
        return [(max(start, first), stop) for start, stop in self._ranges() if stop > first] == list(other._ranges())

    @property
    def steps(self) -> int:
        return sum(stop - start for start, stop in self._ranges())

    def add(self, other: "Track") -> None:
        if other.edges[-1] >= self.edges[-1]:
            self.has_ended = other.has_ended
        for start, stop in other._ranges():
            low, high = bisect_left(self.edges, start), bisect_right(self.edges, stop)
            self.edges[low:high] = [start] * (low % 2 == 0) + [stop] * (high % 2 == 0)

    def _ranges(self) -> Iterator[tuple[int, int]]:
        return zip(self.edges[::2], self.edges[1::2], strict=True)


@dataclass(slots=True)
class EpisodePart:
    """Steps of one episode, by policy and agent."""

    id: Any
    tracks: dict[tuple[str, Any], Track] = field(default_factory=dict)

    @property
    def is_resumed(self) -> bool:
        """Whether `t` shows that some agent has steps before these."""
        return any(track.is_numbered and track.edges[0] for track in self.tracks.values())

    def fits(self, other: "EpisodePart") -> bool:
        return all(own.fits(track) for own, track in self._pairs(other))

    def may_go_on_with(self, other: "EpisodePart") -> bool:
        """Whether `other`, of a later record, fits or has only the old stack's repeats against it.

        Until an episode ends, each batch of the old stack repeats the last rows of an agent that has left.
        """
        clashes = [(own, track) for own, track in self._pairs(other) if not own.fits(track)]
        is_open = not all(track.has_ended for track in self.tracks.values())
        is_midway = all(track.edges[0] for track in other.tracks.values())
        others_go_on = len(clashes) < len(other.tracks) and (is_open or is_midway)
        return not clashes or (others_go_on and all(own.is_repeated_by(track) for own, track in clashes))

    def repeated_rows(self, other: "EpisodePart") -> int:
        return sum(track.steps for own, track in self._pairs(other) if own.is_repeated_by(track))

    def _pairs(self, other: "EpisodePart") -> Iterator[tuple[Track, Track]]:
        return ((self.tracks[key], track) for key, track in other.tracks.items() if key in self.tracks)

    def leads_to(self, other: "EpisodePart") -> bool:
        """Whether `t` shows that some agent goes straight on in `other`."""
        return any(
            own.is_numbered and not own.has_ended and own.edges[-1] == track.edges[0]
            for own, track in self._pairs(other)
        )

    def add(self, other: "EpisodePart") -> None:
        for key, track in other.tracks.items():
            if key in self.tracks:
                self.tracks[key].add(track)
            else:
                self.tracks[key] = track

    def copy(self, row_offset: int = 0) -> "EpisodePart":
        """`row_offset` is added to the steps that are counted by row."""
        copied = EpisodePart(self.id)
        for key, track in self.tracks.items():
            edges = [edge + (0 if track.is_numbered else row_offset) for edge in track.edges]
            copied.tracks[key] = Track(edges, track.has_ended, track.is_numbered)
        return copied


@dataclass
class FileEpisodes:
    """A file's part of each of its episodes, in the order in which they begin.

    `repeated_rows` counts the rows that repeat those of an earlier record.
    """

    parts: list[EpisodePart] = field(default_factory=list)
    repeated_rows: int = 0
    _numbers: dict[str, list[NDArray[np.int32]]] = field(default_factory=dict)
    _by_id: dict[Any, list[int]] = field(default_factory=dict)

    @classmethod
    def of_record(cls, policies: Mapping[str, Mapping[str, Any]], first_rows: Mapping[str, int]) -> "FileEpisodes":
        """`policies` has the `key_columns` of each. A policy's n-th episode with an id joins the others' n-th."""
        found = cls()
        for policy, columns in policies.items():
            if EPISODE not in columns:
                continue
            numbers = np.empty(len(columns[EPISODE]), np.int32)
            reached: dict[Any, int] = {}
            for run, rows in _runs(policy, columns, first_rows[policy]):
                known, at = found._by_id.get(run.id, ()), reached.get(run.id, 0)
                while at < len(known) and not found.parts[known[at]].fits(run):
                    at += 1
                reached[run.id] = at
                numbers[rows] = found._put(run, known[at] if at < len(known) else None)
            found._numbers[policy] = [numbers]
        return found

    @property
    def reuses_ids(self) -> bool:
        return len(self.parts) > len(self._by_id)

    @property
    def has_several_agents(self) -> bool:
        return len({key for part in self.parts for key in part.tracks}) > 1

    def numbers(self, policy: str) -> NDArray[np.int32]:
        """For each of the policy's rows, the place of its episode in `parts`."""
        return np.concatenate([np.empty(0, np.int32), *self._numbers.get(policy, ())])

    def extend(self, record: "FileEpisodes") -> None:
        """Take in the file's next record."""
        places = np.array([self._put(part, self._continued(part)) for part in record.parts], np.int32)
        for policy in record._numbers:
            self._numbers.setdefault(policy, []).append(places[record.numbers(policy)])

    def _continued(self, part: EpisodePart) -> int | None:
        """The episode whose `t` leads up to this part, or else the latest one with its id, if the part fits it."""
        known = self._by_id.get(part.id, [])
        leading = (at for at in reversed(known[-MAX_CANDIDATES:]) if self.parts[at].leads_to(part))
        candidates = (*(leading if part.is_resumed else ()), *known[-1:])
        return next((at for at in candidates if self.parts[at].may_go_on_with(part)), None)

    def _put(self, part: EpisodePart, at: int | None) -> int:
        if at is not None:
            self.repeated_rows += self.parts[at].repeated_rows(part)
            self.parts[at].add(part)
            return at
        self._by_id.setdefault(part.id, []).append(len(self.parts))
        self.parts.append(part)
        return len(self.parts) - 1


def key_names(layout: Layout) -> list[str]:
    """The columns that place a row in its episode. A table without ids has none."""
    nodes = layout.nodes()
    keys = [name for name in (EPISODE, AGENT, AGENT_INDEX, STEP) if steps.holds_ids(nodes.get(name))]
    return [*keys, *(name for name in END_FLAGS if name in nodes)] if EPISODE in keys else []


def key_columns(batch: Batch) -> dict[str, Any]:
    return decode(
        Batch.from_columns(narrow(batch.layout, frozenset(key_names(batch.layout))), batch.rows, batch.columns())
    )


def _runs(policy: str, columns: Mapping[str, Any], first_row: int) -> Iterator[tuple[EpisodePart, NDArray[np.int64]]]:
    """Each unbroken run of one agent's steps with its rows, in the order of their first rows."""
    ids = steps.as_ids(columns[EPISODE])
    count = len(ids)
    agent_column = columns.get(AGENT, columns.get(AGENT_INDEX))
    agents = np.zeros(count, np.int64) if agent_column is None else steps.as_ids(agent_column)
    is_numbered = STEP in columns and columns[STEP].dtype.kind in "iu"
    order, starts = steps.group(steps.numbered(ids) * count + steps.numbered(agents))
    clock = (steps.as_ids(columns[STEP]).astype(np.int64) if is_numbered else first_row + np.arange(count))[order]
    ended = steps.ends(columns, count).ended[order]
    begins = np.append(True, ended[:-1] | (is_numbered & (np.diff(clock) != 1)))
    begins[starts] = True
    firsts = np.flatnonzero(begins)
    lasts = np.append(firsts[1:], count) - 1
    heads = order[firsts]
    fields = ids[heads], agents[heads], clock[firsts], clock[lasts], ended[lasts], firsts, lasts
    runs = zip(*(values[np.argsort(heads)].tolist() for values in fields), strict=True)
    for episode, agent, start, end, has_ended, first, last in runs:
        track = Track([start, end + 1], has_ended, is_numbered)
        yield EpisodePart(episode, {(policy, agent): track}), order[first : last + 1]
