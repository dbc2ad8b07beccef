"""Splits the one info of a gymnasium vector environment into an info for each environment."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from rolloutd.columns.dicts import Dicts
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

_ARRAYS = frozenset({np.ndarray})

Infos: TypeAlias = Dicts | list[dict[Any, Any]]


def split_infos(infos: Any, count: int, keeps: Callable[[Any], bool] | None) -> Infos | None:
    """Each environment's info, with the keys that `keeps` accepts if it is given. None where all are empty.

    The result may share the environment's arrays.
    """
    if type(infos) is dict and keeps is None and _ARRAYS.issuperset(map(type, infos.values())):
        return Dicts(infos, count) if infos else None
    if isinstance(infos, Mapping):
        return _split(plain(infos), count, keeps) if len(infos) else None
    if infos is None:
        return None
    # `DictInfoToList` has split them already.
    return [{key: value for key, value in (info or {}).items() if not keeps or keeps(key)} for info in infos]


def has_final_infos(infos: Any) -> bool:
    if isinstance(infos, Mapping):
        return FINAL_INFO_KEY in infos
    return any(FINAL_INFO_KEY in info for info in infos or ())


def has_stray_finals(infos: Any, done: Mask) -> bool:
    """Whether an environment that has not ended is said to have a final observation."""
    if not isinstance(infos, Mapping):
        return any(key in info for index, info in enumerate(infos or ()) if not done[index] for key in FINAL_OBS_KEYS)
    return any(mask in infos and (as_mask(infos[mask]) & ~done).any() for mask in _FINAL_OBS_MASKS)


def final_infos(infos: Any, count: int, keeps: Callable[[Any], bool]) -> Infos | None:
    """As `split_infos`, for the infos of the steps that ended an episode under same-step autoreset."""
    if isinstance(infos, Mapping):
        return split_infos(infos.get(FINAL_INFO_KEY, {}), count, keeps)
    return split_infos([info.get(FINAL_INFO_KEY) for info in infos], count, keeps)


def final_observations(infos: Any, done: Mask, space: Any) -> dict[int, Any]:
    """The final observations that were given, by environment. Those in a list or an array are not copied."""
    for key in FINAL_OBS_KEYS:
        if not isinstance(infos, Mapping):
            if finals := {index: info[key] for index, info in enumerate(infos or ()) if key in info}:
                return finals
        elif (values := infos.get(key)) is not None:
            given = np.flatnonzero(done & as_mask(infos.get(f"_{key}", done))).tolist()
            if not isinstance(values, list | np.ndarray):
                values = batches.copy_batch(values, space)
            # With any other number of entries, nothing says whose they are.
            if length_of(values) == len(done):
                return {index: batches.entry(values, index) for index in given}
    return {}


def _split(infos: dict[Any, Any], count: int, keeps: Callable[[Any], bool] | None) -> Dicts | None:
    if keeps:
        # Masks are known by their values, which may be another library's. Keys that are left out are never converted.
        converted = {key: snapshot(value) if str(key).startswith("_") else value for key, value in infos.items()}
        infos = Dicts(converted, count).only(keeps).given
    return Dicts(snapshot(infos), count) if infos else None
