"""All agents' rows of one environment step."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.steps import AGENT, ENV_STEP, EPISODE, STEP, concat_ids, numbered, present
from rolloutd.dataset.replay.buffer import Buffer
from rolloutd.dataset.replay.slots import Slots
from rolloutd.errors import DatasetError

_Numbers = NDArray[np.int64]


class Steps:
    """The environment steps that some buffers hold now, numbered by episode and then by time.

    Modules are published and evicted apart from each other, so a step may lack some of its rows.

    Attributes:
        partial: The steps with a drawable row.
        whole: Those with no sign that a row is lacking.
    """

    def __init__(self, buffers: Mapping[str, Buffer]) -> None:
        for buffer in buffers.values():
            buffer.schema.require_steps("drawing agents together")
        held = {name: buffer.held() for name, buffer in buffers.items()}
        for name, buffer in buffers.items():
            for key in buffer.schema.partial_keys:
                if not present(buffer.keys(key, held[name])).all():
                    raise DatasetError(
                        f"drawing agents together takes {key!r}, which some rows of {buffer.schema.where} lack; "
                        f"make the replay of dataset.having({key!r})"
                    )
        episodes = numbered(concat_ids([buffers[name].keys(EPISODE, held[name]) for name in held]))
        times = np.concatenate([_times(buffers[name], held[name]) for name in held])
        keys, steps = np.unique(episodes * len(times) + numbered(times), return_inverse=True)
        self._episodes = keys // max(len(times), 1)

        self._rows: dict[str, tuple[Slots, _Numbers]] = {}
        has_row, is_whole = np.zeros(len(keys), bool), np.ones(len(keys), bool)
        by_module = np.split(steps, np.cumsum([len(slots) for slots in held.values()])[:-1])
        for (name, slots), own in zip(held.items(), by_module, strict=True):
            drawable = buffers[name].reach.drawable[slots]
            counts = np.bincount(own[drawable], minlength=len(keys))
            self._rows[name] = slots[drawable][np.argsort(own[drawable], kind="stable")], np.r_[0, counts.cumsum()]
            has_row |= counts > 0
            is_whole &= np.isin(self._episodes, self._episodes[own]) & ~self._in_gaps(buffers[name], slots, own)
            is_whole[own[~drawable]] = False
        self.partial, self.whole = np.flatnonzero(has_row), np.flatnonzero(is_whole)

    def rows(self, module: str, steps: _Numbers) -> tuple[Slots, _Numbers]:
        """A module's slots in these steps, and for each the place of its step among them."""
        slots, bounds = self._rows[module]
        starts = bounds[steps]
        counts = bounds[steps + 1] - starts
        draws = np.repeat(np.arange(len(steps)), counts)
        return slots[np.arange(len(draws)) + (starts - (counts.cumsum() - counts))[draws]], draws

    def _in_gaps(self, buffer: Buffer, slots: Slots, steps: _Numbers) -> NDArray[np.bool_]:
        """The steps at which an agent's `t` and end flags show that it may have a row which is not here."""
        size = len(self._episodes)
        if not len(slots):
            return np.zeros(size, bool)
        agents = numbered(buffer.keys(AGENT, slots)) if AGENT in buffer.schema.keys else np.zeros_like(slots)
        order = np.lexsort((steps, agents))
        slots, steps = slots[order], steps[order]
        episodes, t = self._episodes[steps], buffer.keys(STEP, slots).astype(np.int64)
        goes_on = (np.diff(agents[order]) == 0) & (np.diff(episodes) == 0)
        begins_late = np.r_[True, ~goes_on] & (t > 0)
        stops_early = np.r_[~goes_on, True] & ~buffer.ended[slots]
        holes = np.flatnonzero(goes_on & (np.diff(t) > 1))
        starts = np.r_[self._episodes.searchsorted(episodes[begins_late]), steps[stops_early] + 1, steps[holes] + 1]
        stops = np.r_[steps[begins_late], self._episodes.searchsorted(episodes[stops_early], "right"), steps[holes + 1]]
        depth = np.bincount(starts, minlength=size + 1) - np.bincount(stops, minlength=size + 1)
        return depth.cumsum()[:size] > 0


def _times(buffer: Buffer, slots: Slots) -> _Numbers:
    return buffer.keys(ENV_STEP if ENV_STEP in buffer.schema.keys else STEP, slots).astype(np.int64)
