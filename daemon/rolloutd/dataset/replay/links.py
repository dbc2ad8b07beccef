"""For each slot of a replay, those of its next and previous step. Nothing links to or from a row that is cut out."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rolloutd import moved
from rolloutd.columns.steps import Mask
from rolloutd.dataset.joining import Joiner, Joint
from rolloutd.dataset.replay.slots import NONE, Slots, grown

if not TYPE_CHECKING:
    __getattr__ = moved.resolver(__name__)


class Links(Joiner):
    def __init__(self) -> None:
        super().__init__()
        self.next: Slots = np.empty(0, np.int64)
        self._previous: Slots = np.empty(0, np.int64)

    def grow(self, size: int) -> None:
        self.next, self._previous = grown(self.next, size, NONE), grown(self._previous, size, NONE)

    def before(self, slots: Slots) -> Slots:
        """The rows that link to any of these."""
        before = self._previous[slots]
        return before.compress(before != NONE)

    def loose_ends(self) -> tuple[Slots, Slots]:
        """The rows that wait for a next step, and those that wait for an earlier one."""
        return self._tails.slots(), self._heads.slots()

    def restore(self, following: Slots, tails: Mapping[int, Joint], heads: Mapping[int, Joint]) -> None:
        """Take `next` and the loose ends that another `Links` had. A joint has its own row's `t`, or None."""
        linked = np.flatnonzero(following != NONE)
        self.next[linked], self._previous[following[linked]] = following[linked], linked
        for slot, (episode, agent, t) in tails.items():
            self._tails.add((episode, agent, 0 if t is None else t + 1), slot)
        for slot, joint in heads.items():
            self._heads.add(joint, slot)

    def add(
        self, slots: Slots, episodes: NDArray[Any], agents: NDArray[Any] | None, t: NDArray[Any] | None, ended: Mask
    ) -> tuple[Slots, Slots]:
        """Link new rows to each other and to the held ones. Returns the earlier and later slot of each new link."""
        earlier, later = self.join(slots, episodes, agents, t, ended)
        self.add_alone(slots)
        self.next[earlier], self._previous[later] = later, earlier
        return earlier, later

    def add_alone(self, slots: Slots) -> None:
        """Take in rows that belong to no trajectory."""
        self.next[slots] = self._previous[slots] = NONE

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
