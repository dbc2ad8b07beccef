"""Splits the one info of a gymnasium vector environment into an info for each environment."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rolloutd.columns.steps import Mask
from rolloutd.integrations import batches
from rolloutd.integrations.lanes import as_mask
from rolloutd.integrations.recording import snapshot

# The second is the name from before gymnasium 1.0, which simulators with their own batching still use.
FINAL_OBS_KEYS = ("final_obs", "final_observation")
FINAL_INFO_KEY = "final_info"
FINAL_KEYS = frozenset({*FINAL_OBS_KEYS, FINAL_INFO_KEY})

# The arrays in which gymnasium gathers Python's own numbers.
_PYTHON_DTYPES = frozenset(map(np.dtype, (int, float, bool)))


def split_infos(infos: Any, count: int, keeps: Callable[[Any], bool]) -> list[dict[Any, Any]] | None:
    """Each environment's info, with the keys that `keeps` accepts. None where all are empty."""
    if isinstance(infos, Mapping):
        return _split(infos, count, keeps) if infos else None
    # `DictInfoToList` has split them already.
    return [{key: value for key, value in (info or {}).items() if keeps(key)} for info in infos]


def final_infos(infos: Any, count: int, keeps: Callable[[Any], bool]) -> list[dict[Any, Any]] | None:
    """As `split_infos`, for the infos of the steps that ended an episode under same-step autoreset."""
    if isinstance(infos, Mapping):
        return split_infos(infos.get(FINAL_INFO_KEY, {}), count, keeps)
    return split_infos([info.get(FINAL_INFO_KEY) for info in infos], count, keeps)


def final_observations(infos: Any, done: Mask, space: Any) -> tuple[dict[int, Any], bool]:
    """The final observations that were given, by environment, and whether they are the environments' own objects."""
    for key in FINAL_OBS_KEYS:
        if not isinstance(infos, Mapping):
            if finals := {index: info[key] for index, info in enumerate(infos) if key in info}:
                return finals, True
        elif (values := infos.get(key)) is not None:
            given = np.flatnonzero(done & as_mask(infos.get(f"_{key}", done))).tolist()
            if isinstance(values, list) or (isinstance(values, np.ndarray) and values.dtype == object):
                return {index: values[index] for index in given}, True
            batch = batches.copy_batch(values, space)
            return {index: batches.entry(batch, index) for index in given}, False
    return {}, False


def _split(infos: Mapping[Any, Any], count: int, keeps: Callable[[Any], bool] | None) -> list[dict[Any, Any]] | None:
    # A leading underscore alone makes no mask: environments have such keys too.
    masks = {f"_{key}" for key in infos}
    keys = [key for key in infos if key not in masks and (keeps is None or keeps(key))]
    if not keys:
        return None
    result: list[dict[Any, Any]] = [{} for _ in range(count)]
    for key in keys:
        values, mask = _values(infos[key], count), infos.get(f"_{key}")
        for index in range(count) if mask is None else np.flatnonzero(as_mask(mask)).tolist():
            result[index][key] = values[index]
    return result


def _values(value: Any, count: int) -> list[Any]:
    """Split one value. One without an entry for each environment, such as a simulator's clock, goes to them all."""
    if isinstance(value, Mapping):
        return _split(value, count, None) or [{}] * count
    value = snapshot(value)
    if isinstance(value, np.ndarray) and value.shape[:1] == (count,):
        return list(value.tolist() if value.ndim == 1 and value.dtype in _PYTHON_DTYPES else value)
    return list(value) if isinstance(value, list | tuple) and len(value) == count else [value] * count
