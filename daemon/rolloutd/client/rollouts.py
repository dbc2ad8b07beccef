"""Buffers of shape [time, env, ...] as rows, one environment after the other."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.decode import select
from rolloutd.columns.layout import join_path
from rolloutd.columns.numbers import Mismatch, as_array, is_scalar, summary
from rolloutd.columns.steps import STANDARD_FLAGS
from rolloutd.errors import ColumnError

Numbering = tuple[NDArray[np.int64], NDArray[np.int64]]


class _Flattener:
    def __init__(self) -> None:
        self.shape: tuple[int, ...] | None = None

    def __call__(self, values: Any, path: str) -> Any:
        if isinstance(values, list):
            values = _by_field(values)
        if isinstance(values, Mapping):
            return {key: self(value, join_path(path, key)) for key, value in values.items()}
        if isinstance(values, tuple):
            return tuple(self(value, join_path(path, index)) for index, value in enumerate(values))
        try:
            array = self._stack(values) if isinstance(values, list) else as_array(values)
            if array is None or array.ndim < 2 or array.shape[:2] != (self.shape or array.shape[:2]):
                raise Mismatch(summary(values if array is None else array))
        except Mismatch as came:
            expected = "[time, env, ...]" if self.shape is None else f"[{self.shape[0]}, {self.shape[1]}, ...]"
            raise ColumnError(f"column {path!r}: expected the shape {expected}, got {came}") from None
        self.shape = array.shape[:2]
        return array.swapaxes(0, 1).reshape(self.shape[0] * self.shape[1], *array.shape[2:])

    @staticmethod
    def _stack(steps: list[Any]) -> NDArray[Any]:
        """A list with one entry a step, which is an array or a list with one value an environment."""
        arrays = [np.fromiter(s, object, len(s)) if isinstance(s, list | tuple) else as_array(s) for s in steps]
        found = [array for array in arrays if array is not None]
        if not found or len(found) < len(steps) or len({(array.shape, array.dtype) for array in found}) > 1:
            raise Mismatch("a list whose steps are not arrays or lists of one shape and dtype")
        return np.stack(found)


def _by_field(steps: list[Any]) -> Any:
    """Steps that are each a dict or a tuple of batches, as one dict or tuple of lists. Others stay as they are."""
    if steps and all(isinstance(step, Mapping) and step.keys() == steps[0].keys() for step in steps):
        return {key: [step[key] for step in steps] for key in steps[0]}
    if steps and all(_is_fields(step) and len(step) == len(steps[0]) for step in steps):
        return tuple(map(list, zip(*steps, strict=True)))
    return steps


def _is_fields(step: Any) -> bool:
    """Whether a tuple holds fields. gymnasium also uses a tuple for one text or graph from each environment."""
    return isinstance(step, tuple) and not all(is_scalar(item) or hasattr(item, "_fields") for item in step)


def _rows(column: Any) -> Any:
    """Turn an array of Python objects into a list, as `write` would have been given them."""
    return column.tolist() if isinstance(column, np.ndarray) and column.dtype == object else column


def flatten(
    columns: Mapping[str, Any], keep: Any, previous: Numbering | None, new_id: Callable[[], int]
) -> tuple[dict[str, Any], Numbering | None]:
    """Return the rows and, if there are end flags to number them by, each environment's next `eps_id` and `t`."""
    flattener = _Flattener()
    rows: dict[str, Any] = flattener(columns, "")
    if flattener.shape is None:
        raise ColumnError("a rollout needs a column of shape [time, env, ...]")
    steps, envs = flattener.shape
    kept = np.ones(steps * envs, bool) if keep is None else _flags(flattener(keep, "keep"), "keep")
    flags = [_flags(rows[name], name) for name in STANDARD_FLAGS if name in rows]
    numbering = None
    if flags and "eps_id" not in rows and "t" not in rows:
        if previous is None or len(previous[0]) != envs:
            previous = np.array([new_id() for _ in range(envs)], np.int64), np.zeros(envs, np.int64)
        ends = (np.any(flags, axis=0) & kept).reshape(envs, steps)
        ids, ts, numbering = _number(ends, kept.reshape(envs, steps), previous, new_id)
        rows |= {"eps_id": ids.reshape(-1), "t": ts.reshape(-1)}
    if keep is not None:
        rows = select(rows, kept)
    return {name: _rows(column) for name, column in rows.items()}, numbering


def _flags(values: Any, name: str) -> NDArray[np.bool_]:
    if not isinstance(values, np.ndarray) or values.size != len(values):
        raise ColumnError(f"column {name!r}: expected one flag a step and environment, got {summary(values)}")
    return values.reshape(-1).astype(bool)


def _number(
    ends: NDArray[np.bool_], kept: NDArray[np.bool_], start: Numbering, new_id: Callable[[], int]
) -> tuple[NDArray[np.int64], NDArray[np.int64], Numbering]:
    episode, step = start[0].copy(), start[1].copy()
    ids, ts = np.empty(ends.shape, np.int64), np.empty(ends.shape, np.int64)
    for time in range(ends.shape[1]):
        ids[:, time], ts[:, time] = episode, step
        step += kept[:, time]
        for env in np.flatnonzero(ends[:, time]):
            episode[env], step[env] = new_id(), 0
    return ids, ts, (episode, step)
