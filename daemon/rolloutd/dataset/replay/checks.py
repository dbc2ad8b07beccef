"""Checks of a buffer's links. Only spans and windows follow links, so the checks wait for the first such draw."""

from collections.abc import Set
from typing import Any

import numpy as np

from rolloutd.columns import steps
from rolloutd.columns.sparse import NEW_OBS, OBS
from rolloutd.columns.steps import AGENT, EPISODE, STEP, IdSet, Mask
from rolloutd.dataset.breaks import observations_differ, warn_of_breaks
from rolloutd.dataset.episodes import warn_of_reused_ids
from rolloutd.dataset.replay.buffer import Buffer
from rolloutd.dataset.replay.slots import Slots

# Observations are compared this many at a time, since images are held compressed.
_ROWS_AT_ONCE = 512
_FEW_SAMPLES = 4096


class LinkChecks:
    """Each warning is given once."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        # The checks have seen this many samples and dropped episodes.
        self._added = self._dropped = self._searched = 0
        self._has_told_of_ids = self._has_told_of_breaks = False

    def run(self, dropped: Set[Any]) -> None:
        """`dropped` has the episodes of which a writer has dropped steps."""
        buffer, schema = self._buffer, self._buffer.schema
        if (self._added, self._dropped) == (buffer.added, len(dropped)):
            return
        if schema.is_in_order:
            new = buffer.links.before(
                np.arange(max(self._added, buffer.reach.ids.start), buffer.added) % buffer.capacity
            )
            if schema.can_compare_observations:
                self._cut_breaks(new[~buffer.missing[new]])
            if dropped and EPISODE in schema.keys:
                # Nothing shows where such an episode has lost its steps.
                linked = new if len(dropped) == self._dropped else buffer.links.before(np.arange(buffer.used))
                buffer.unlink(linked[IdSet(dropped).matches(buffer.keys(EPISODE, linked))])
        # This one passes over all samples, so a large buffer waits until a share of them is new.
        is_due = buffer.used <= _FEW_SAMPLES or buffer.added - self._searched >= buffer.used // 4
        if is_due and EPISODE in schema.keys and not schema.source.has_unique_ids and not self._has_told_of_ids:
            self._searched = buffer.added
            self._find_reused_ids()
        self._added, self._dropped = buffer.added, len(dropped)

    def _cut_breaks(self, slots: Slots) -> None:
        parts = np.array_split(slots, len(slots) // _ROWS_AT_ONCE + 1) if len(slots) else []
        broken = np.concatenate([slots[:0], *(part[self._is_broken(part)] for part in parts)])
        self._buffer.unlink(broken)
        if len(broken) and not self._has_told_of_breaks:
            self._has_told_of_breaks = True
            warn_of_breaks(self._buffer.schema.where, len(broken))

    def _is_broken(self, slots: Slots) -> Mask:
        reached = self._buffer.take([NEW_OBS], slots)[NEW_OBS]
        return observations_differ(reached, self._buffer.take([OBS], self._buffer.links.next[slots])[OBS], len(slots))

    def _find_reused_ids(self) -> None:
        """An agent has one first step in an episode and, where no `t` shows that one, one last step."""
        buffer, slots = self._buffer, self._buffer.held()
        slots = slots[buffer.keys(STEP, slots) == 0 if buffer.schema.has_steps else buffer.ended[slots]]
        ids = buffer.keys(EPISODE, slots)
        agents = steps.numbered(buffer.keys(AGENT, slots)) if AGENT in buffer.schema.keys else 0
        _, firsts, counts = np.unique(steps.numbered(ids) * len(ids) + agents, return_index=True, return_counts=True)
        if reused := [episode for episode in ids[firsts[counts > 1]].tolist() if episode is not None]:
            self._has_told_of_ids = True
            warn_of_reused_ids(buffer.schema.where, reused, "a span or window may pass from one to another")
