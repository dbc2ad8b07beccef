"""Which row is the next step of which.

A row links to the row of its trajectory whose `t` is one higher, unless it ends the episode. Rows may come
interleaved, in any number of parts and in any order. With no `t`, a row links to the next that comes of its trajectory.
A row is known by its *slot*, which may be any number that no other row has.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.steps import numbered
from rolloutd.dataset.replay.slots import NONE, Slots

# Two consecutive rows meet at a joint: their episode, their agent, and the `t` of the later row, or else 0.
Joint = tuple[Any, Any, Any]


class _LooseEnds:
    """Rows that wait for a neighbour, at most one entry a slot."""

    def __init__(self) -> None:
        self._slots: dict[Joint, int] = {}
        self._joints: dict[int, Joint] = {}

    def add(self, joint: Joint, slot: int) -> None:
        self.pop(joint)
        self._slots[joint], self._joints[slot] = slot, joint

    def pop(self, joint: Joint) -> int:
        slot = self._slots.pop(joint, NONE)
        self._joints.pop(slot, None)
        return slot

    def slots(self) -> Slots:
        return np.fromiter(self._joints, np.int64)

    def forget(self, slots: list[int]) -> None:
        for slot in slots:
            if slot in self._joints:
                self.pop(self._joints[slot])


class Joiner:
    def __init__(self) -> None:
        # These rows wait for a next step, and for an earlier one.
        self._tails, self._heads = _LooseEnds(), _LooseEnds()

    def join(
        self,
        slots: Slots,
        episodes: NDArray[Any],
        agents: NDArray[Any] | None,
        t: NDArray[Any] | None,
        ended: NDArray[Any],
    ) -> tuple[Slots, Slots]:
        """The earlier and the later of each two consecutive steps of which one, or both, are among these new rows."""
        if not len(slots):
            return slots, slots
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
        return np.r_[slots[:-1][joins], across[:, 0]], np.r_[slots[1:][joins], across[:, 1]]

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
