"""Splits the one info of a gymnasium vector environment into an info for each environment."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rolloutd.columns.encode import length_of
from rolloutd.columns.foreign import plain
from rolloutd.columns.steps import Mask
from rolloutd.integrations import batches
from rolloutd.integrations.lanes import as_mask
from rolloutd.integrations.recording import snapshot

# The second is the name from before gymnasium 1.0, which simulators with their own batching still use.
FINAL_OBS_KEYS = ("final_obs", "final_observation")
FINAL_INFO_KEY = "final_info"
FINAL_KEYS = frozenset({*FINAL_OBS_KEYS, FINAL_INFO_KEY})
_FINAL_OBS_MASKS = [f"_{key}" for key in FINAL_OBS_KEYS]

# The arrays in which gymnasium gathers Python's own numbers.
_PYTHON_DTYPES = frozenset(map(np.dtype, (int, float, bool)))


def split_infos(infos: Any, count: int, keeps: Callable[[Any], bool]) -> list[dict[Any, Any]] | None:
    """Each environment's info, with the keys that `keeps` accepts. None where all are empty."""
    if isinstance(infos, Mapping):
        return _split(plain(infos), count, keeps) if len(infos) else None
    if infos is None:
        return None
    # `DictInfoToList` has split them already.
    return [{key: value for key, value in (info or {}).items() if keeps(key)} for info in infos]


def has_final_infos(infos: Any) -> bool:
    if isinstance(infos, Mapping):
        return FINAL_INFO_KEY in infos
    return any(FINAL_INFO_KEY in info for info in infos or ())


def has_stray_finals(infos: Any, done: Mask) -> bool:
    """Whether an environment that has not ended is said to have a final observation."""
    if not isinstance(infos, Mapping):
        return any(key in info for index, info in enumerate(infos or ()) if not done[index] for key in FINAL_OBS_KEYS)
    return any(mask in infos and (as_mask(infos[mask]) & ~done).any() for mask in _FINAL_OBS_MASKS)


def final_infos(infos: Any, count: int, keeps: Callable[[Any], bool]) -> list[dict[Any, Any]] | None:
    """As `split_infos`, for the infos of the steps that ended an episode under same-step autoreset."""
    if isinstance(infos, Mapping):
        return split_infos(infos.get(FINAL_INFO_KEY, {}), count, keeps)
    return split_infos([info.get(FINAL_INFO_KEY) for info in infos], count, keeps)


def final_observations(infos: Any, done: Mask, space: Any) -> dict[int, Any]:
    """The final observations that were given, by environment. Those that came one by one are not copied."""
    for key in FINAL_OBS_KEYS:
        if not isinstance(infos, Mapping):
            if finals := {index: info[key] for index, info in enumerate(infos or ()) if key in info}:
                return finals
        elif (values := infos.get(key)) is not None:
            given = np.flatnonzero(done & as_mask(infos.get(f"_{key}", done))).tolist()
            if not (isinstance(values, list) or (isinstance(values, np.ndarray) and values.dtype == object)):
                values = batches.copy_batch(values, space)
            # With any other number of entries, nothing says whose they are.
            if length_of(values) == len(done):
                return {index: batches.entry(values, index) for index in given}
    return {}


def _split(infos: Mapping[Any, Any], count: int, keeps: Callable[[Any], bool] | None) -> list[dict[Any, Any]] | None:
    masks = {name: mask for key in infos if (mask := _as_info_mask(infos.get(name := f"_{key}"), count)) is not None}
    keys = [key for key in infos if key not in masks and (keeps is None or keeps(key))]
    if not keys:
        return None
    result: list[dict[Any, Any]] = [{} for _ in range(count)]
    for key in keys:
        values, mask = _values(infos[key], count), masks.get(f"_{key}")
        for index in range(count) if mask is None else np.flatnonzero(mask).tolist():
            result[index][key] = values[index]
    return result


def _as_info_mask(value: Any, count: int) -> Mask | None:
    """A name with a leading underscore is not enough to make a mask, because environments have such keys too."""
    if value is None:
        return None
    if not isinstance(value, np.ndarray):
        value = snapshot(value)
        if isinstance(value, list) and set(map(type, value)) <= {bool, np.bool_}:
            value = np.array(value, bool)
    return value if isinstance(value, np.ndarray) and value.dtype == bool and value.shape == (count,) else None


def _values(value: Any, count: int) -> list[Any]:
    """Split one value. One without an entry for each environment, such as a simulator's clock, goes to them all."""
    if isinstance(value, Mapping):
        return _split(plain(value), count, None) or [{}] * count
    value = snapshot(value)
    if isinstance(value, np.ndarray) and value.shape[:1] == (count,):
        return list(value.tolist() if value.ndim == 1 and value.dtype in _PYTHON_DTYPES else value)
    return list(value) if isinstance(value, list | tuple) and len(value) == count else [value] * count
