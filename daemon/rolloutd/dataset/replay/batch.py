"""Drawn slots as the columns that a trainer gets."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import trees
from rolloutd.columns.sparse import obs_twin
from rolloutd.columns.steps import END_FLAGS, NEW_OBS_MISSING, REWARDS
from rolloutd.dataset.replay.buffer import Buffer
from rolloutd.dataset.replay.slots import NONE, Slots
from rolloutd.errors import DatasetError

_ENDINGS = frozenset({NEW_OBS_MISSING, *END_FLAGS})


class ReplayBatch(dict[str, Any]):
    """Columns by name. What the replay adds is in attributes, so it can hide no recorded column.

    Attributes:
        ids: Each row's id, for `Replay.update_priorities`.
        steps: How many steps the row spans.
        discounts: The factor for the value of `new_obs`: gamma to the power of `steps`, or 0 after a termination.
        weights: Importance weights; ones where the draw was uniform.
        draws: Which of the call's draws the row belongs to. Rows that were drawn together have the same.
    """

    ids: NDArray[np.int64]
    steps: NDArray[np.int64]
    discounts: NDArray[np.float64]
    weights: NDArray[np.float64]
    draws: NDArray[np.int64]


def transitions(buffer: Buffer, slots: Slots, n_step: int, gamma: float) -> ReplayBatch:
    """The transitions of up to `n_step` steps that begin in these slots, which are counted as drawn."""
    batch, schema, count = ReplayBatch(), buffer.schema, len(slots)
    batch.steps = np.ones(count, np.int64)
    last, ready = slots, {}
    if n_step > 1:
        path = _path(buffer, slots, n_step)
        moved = path[1:] != path[:-1]
        last = path[-1]
        batch.steps += moved.sum(axis=0)
        if REWARDS in schema.given:
            rewards = buffer.columns[REWARDS].take(path.ravel())
            ready[REWARDS] = trees.map(lambda leaf: _discounted(leaf, batch.steps, gamma), rewards)
    if schema.derives_new_obs:
        following = buffer.links.next.take(last)
        ready[NEW_OBS_MISSING] = following == NONE
        twins = {twin: name for name in schema.given if (twin := obs_twin(name))}
        reached = buffer.take(list(twins), np.where(ready[NEW_OBS_MISSING], last, following))
        ready |= {twins[twin]: values for twin, values in reached.items()}
    elif n_step > 1:
        ready |= buffer.take([name for name in schema.given if obs_twin(name)], last)
    if n_step > 1:
        ready |= buffer.take([name for name in schema.given if name in _ENDINGS and name not in ready], last)
    ready |= buffer.take([name for name in schema.given if name not in ready], slots)
    batch.update({name: ready[name] for name in schema.given})
    batch.discounts = np.where(buffer.terminated.take(last), 0.0, gamma**batch.steps if n_step > 1 else gamma)
    batch.ids = slots if buffer.added <= buffer.capacity else buffer.ids.take(slots)
    batch.weights, batch.draws = np.ones(count), np.arange(count)
    np.add.at(buffer.times_drawn, slots, 1)
    return batch


def windows(buffer: Buffer, starts: Slots, length: int, gamma: float) -> ReplayBatch:
    """Single steps in the shape `[window, step, ...]`."""
    flat = transitions(buffer, _path(buffer, starts, length).T.ravel(), 1, gamma)
    flat.draws //= length

    def folded(leaf: NDArray[Any]) -> NDArray[Any]:
        return leaf.reshape(len(starts), length, *leaf.shape[1:])

    batch = ReplayBatch(trees.map(folded, flat))
    vars(batch).update(trees.map(folded, vars(flat)))
    return batch


def check_spans(buffer: Buffer) -> None:
    """Whether a transition can span several steps of this table."""
    buffer.schema.require_links("n_step above 1")
    if not buffer.schema.can_sum_rewards and buffer.schema.is_optional(REWARDS):
        raise DatasetError(
            f"the {REWARDS!r} of {buffer.schema.where} are optional, and None cannot be summed; "
            f"make the replay of dataset.having({REWARDS!r}), draw with n_step=1, or leave them out of `columns`"
        )
    if not buffer.schema.can_sum_rewards:
        raise DatasetError(
            f"the {REWARDS!r} of {buffer.schema.where} are not numbers of a fixed shape, so they cannot be summed; "
            "draw with n_step=1, or leave them out of `columns`"
        )


def _path(buffer: Buffer, slots: Slots, length: int) -> Slots:
    """Slots by step and draw. A draw that cannot go on stays where it is, and the path ends when all do."""
    path = [slots]
    while len(path) < length:
        following = buffer.reach.onward.take(path[-1])
        if (following == path[-1]).all():
            break
        path.append(following)
    return np.stack(path)


def _discounted(rewards: NDArray[Any], steps: NDArray[np.int64], gamma: float) -> NDArray[Any]:
    """The sum over each draw's first `steps` of the rewards along a path."""
    ahead = np.arange(len(rewards) // max(len(steps), 1)).reshape(-1, 1, *[1] * (rewards.ndim - 1))
    by_step = rewards.reshape(len(ahead), len(steps), *rewards.shape[1:])
    # Rewards past the span are replaced, not multiplied by zero, since one may be infinite.
    spanned = np.where(ahead < steps.reshape(-1, *ahead.shape[2:]), by_step, 0)
    total: NDArray[Any] = (spanned * gamma**ahead).sum(axis=0)
    return total.astype(rewards.dtype, copy=False) if rewards.dtype.kind in "fc" else total
