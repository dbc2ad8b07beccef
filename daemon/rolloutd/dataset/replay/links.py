"""Which row is the next step of which.

A row links to the row of its trajectory whose `t` is one higher, unless it ends the episode. Rows may come
interleaved, in any number of parts and in any order. With no `t`, a row links to the next that comes of its trajectory.
Nothing links to or from a row that has been cut out.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.steps import numbered
from rolloutd.dataset.replay.slots import NONE, Slots, grown

# Two consecutive rows meet at a joint: their episode, their agent, and the `t` of the later row, or else 0.
_Joint = tuple[Any, Any, Any]


class _LooseEnds:
    """Rows that wait for a neighbour, at most one entry a slot."""

    def __init__(self) -> None:
        self._slots: dict[_Joint, int] = {}
        self._joints: dict[int, _Joint] = {}

    def add(self, joint: _Joint, slot: int) -> None:
        self.pop(joint)
        self._slots[joint], self._joints[slot] = slot, joint

    def pop(self, joint: _Joint) -> int:
        slot = self._slots.pop(joint, NONE)
        self._joints.pop(slot, None)
        return slot

    def slots(self) -> Slots:
        return np.fromiter(self._joints, np.int64)

    def forget(self, slots: list[int]) -> None:
        for slot in slots:
            if slot in self._joints:
                self.pop(self._joints[slot])


class Links:
    def __init__(self) -> None:
        self.next: Slots = np.empty(0, np.int64)
        self._previous: Slots = np.empty(0, np.int64)
        self._tails, self._heads = _LooseEnds(), _LooseEnds()

    def grow(self, size: int) -> None:
        self.next, self._previous = grown(self.next, size, NONE), grown(self._previous, size, NONE)

    def before(self, slots: Slots) -> Slots:
        """The rows that link to any of these."""
        before = self._previous[slots]
        return before.compress(before != NONE)

    def loose_ends(self) -> tuple[Slots, Slots]:
        """The rows that wait for a next step, and those that wait for an earlier one."""
        return self._tails.slots(), self._heads.slots()

    def restore(self, following: Slots, tails: Mapping[int, _Joint], heads: Mapping[int, _Joint]) -> None:
        """Take `next` and the loose ends that another `Links` had. A joint has its own row's `t`, or None."""
        linked = np.flatnonzero(following != NONE)
        self.next[linked], self._previous[following[linked]] = following[linked], linked
        for slot, (episode, agent, t) in tails.items():
            self._tails.add((episode, agent, 0 if t is None else t + 1), slot)
        for slot, joint in heads.items():
            self._heads.add(joint, slot)

    def add(
        self,
        slots: Slots,
        episodes: NDArray[Any],
        agents: NDArray[Any] | None,
        t: NDArray[Any] | None,
        ended: NDArray[Any],
    ) -> tuple[Slots, Slots]:
        """Link new rows to each other and to the held ones. Returns the earlier and later slot of each new link."""
        trajectories = numbered(episodes)
        if agents is not None:
            trajectories = trajectories * len(slots) + numbered(agents)
        order = np.argsort(trajectories, kind="stable")
        attach = self._attach_in_order if t is None else self._attach
        # With no `t`, the rows count up from 1, so that any of them may go on with a held row.
        t = np.arange(1, len(slots) + 1) if t is None else t[order].astype(np.int64)
        slots, ended = slots[order], ended[order]
        joins = (np.diff(trajectories[order]) == 0) & (np.diff(t) == 1) & ~ended[:-1]

        # That joins rows into runs. Only the runs' open ends are looked up one by one.
        firsts, lasts = np.flatnonzero(np.r_[True, ~joins]), np.flatnonzero(np.r_[~joins, True])
        is_open = (t[firsts] != 0) | ~ended[lasts]
        firsts, lasts = firsts[is_open], lasts[is_open]
        names = np.zeros(len(firsts)) if agents is None else agents[order[firsts]]
        runs = (episodes[order[firsts]], names, slots[firsts], t[firsts], slots[lasts], t[lasts], ended[lasts])
        found = [pair for run in zip(*(part.tolist() for part in runs), strict=True) for pair in attach(*run)]

        across = np.array(found, np.int64).reshape(-1, 2)
        earlier, later = np.r_[slots[:-1][joins], across[:, 0]], np.r_[slots[1:][joins], across[:, 1]]
        self.next[slots] = self._previous[slots] = NONE
        self.next[earlier], self._previous[later] = later, earlier
        return earlier, later

    def add_alone(self, slots: Slots) -> None:
        """Take in rows that belong to no trajectory."""
        self.next[slots] = self._previous[slots] = NONE

    def _attach(
        self, episode: Any, agent: Any, head: int, head_t: int, tail: int, tail_t: int, ended: bool
    ) -> list[tuple[int, int]]:
        pairs = []
        if head_t != 0:
            if (before := self._tails.pop(joint := (episode, agent, head_t))) == NONE:
                self._heads.add(joint, head)
            else:
                pairs.append((before, head))
        if not ended:
            if (after := self._heads.pop(joint := (episode, agent, tail_t + 1))) == NONE:
                self._tails.add(joint, tail)
            else:
                pairs.append((tail, after))
        return pairs

    def _attach_in_order(
        self, episode: Any, agent: Any, head: int, head_t: int, tail: int, tail_t: int, ended: bool
    ) -> list[tuple[int, int]]:
        before = self._tails.pop(joint := (episode, agent, 0))
        if not ended:
            self._tails.add(joint, tail)
        return [] if before == NONE else [(before, head)]

    def cut_after(self, slots: Slots) -> None:
        """Remove the link from each of these rows to its next, for good."""
        after = self.next[slots]
        self.next[slots] = self._previous[after[after != NONE]] = NONE

    def cut_out(self, slots: Slots) -> None:
        before, after = self._previous[slots], self.next[slots]
        self._heads.forget(slots[before == NONE].tolist())
        self._tails.forget(slots[after == NONE].tolist())
        self.next[before[before != NONE]] = self._previous[after[after != NONE]] = NONE
        self.next[slots] = self._previous[slots] = NONE
