"""The typed columns that a vector environment's step gets for `info_columns`."""

from typing import Any

import numpy as np

from rolloutd.client.lane_rows import VectorStep
from rolloutd.columns.dicts import Dicts
from rolloutd.integrations.recording import Recording


def add_typed_columns(step: VectorStep, recording: Recording) -> None:
    """The step's infos come with every key that the recording `keeps`, and are left with those to store as JSON."""
    for key in recording.info_columns:
        if (values := _as_array(step, key)) is None:
            values = [step.info(index).get(key) for index in range(len(step.kept))]
            absent = [values[index] is None for index in np.flatnonzero(step.kept).tolist()]
            if any(absent):
                recording.note_absent(key)
            if all(absent):
                continue
        step.columns[key] = values
    if isinstance(step.infos, Dicts):
        step.infos = step.infos.only(recording.narrow(step.infos.members).__contains__)
    elif step.infos is not None:
        step.infos = list(map(recording.narrow, step.infos))
    step.last_infos = {index: recording.narrow(info) for index, info in step.last_infos.items()}


def _as_array(step: VectorStep, key: str) -> Any:
    """A key's values as one array, if they came so and every row has one."""
    member = step.infos.members.get(key) if isinstance(step.infos, Dicts) else None
    if (
        not member
        or member.is_shared
        or type(member.values) is not np.ndarray
        or member.values.dtype.kind not in "biufc"
    ):
        return None
    values = member.values.copy()
    absent = step.kept & ~np.frombuffer(member.mask, bool) if member.mask else np.zeros_like(step.kept)
    for index, info in step.last_infos.items():
        if step.kept[index]:
            value = np.asarray(info.get(key))
            if (value.dtype, value.shape) != (values.dtype, values.shape[1:]):
                return None
            values[index], absent[index] = value, False
    return None if absent.any() else values
