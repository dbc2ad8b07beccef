"""RLlib's `SampleBatch` and `MultiAgentBatch` as columns. They are known by their classes' names, so Ray stays out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rolloutd.errors import ColumnError
from rolloutd.names import shorten

DEFAULT_POLICY = "default_policy"

_OBSERVATIONS = ("obs", "new_obs")
# An lz4 frame's magic number, in base64.
_PACKED = "BCJNG"


def is_batch(value: object) -> bool:
    return _is_a(value, "SampleBatch") or is_multi_agent(value)


def is_multi_agent(value: object) -> bool:
    return _is_a(value, "MultiAgentBatch")


def _is_a(value: object, name: str) -> bool:
    return any(base.__name__ == name and base.__module__.startswith("ray.") for base in type(value).__mro__)


def by_policy(batch: Any) -> dict[str, dict[str, Any]]:
    """The columns of each policy that has rows, in either kind of batch. The batch stays as it is."""
    batches = batch.policy_batches if is_multi_agent(batch) else {DEFAULT_POLICY: batch}
    # RLlib's empty batches have no columns at all.
    return {policy: _columns(inner) for policy, inner in batches.items() if dict.__len__(inner)}


def _columns(batch: Any) -> dict[str, Any]:
    if getattr(batch, "zero_padded", False) or getattr(batch, "time_major", False):
        raise ColumnError(
            "the SampleBatch is padded or time-major for a learner, so its rows are not steps; write it as sampled"
        )
    # Past the batch's own `[]`, which may turn values into tensors, and notes each key as one that the policy needs.
    columns = dict(dict.items(batch))
    if "seq_lens" in columns:
        # These have a value a sequence, which is the learner's way to cut the steps. `state_out` has each step's state.
        columns = {name: columns[name] for name in columns if name != "seq_lens" and not _is_state_in(name)}
    return {name: _unpacked(batch, name, values) for name, values in columns.items()}


def _is_state_in(name: object) -> bool:
    return isinstance(name, str) and name.rstrip("0123456789") in ("state_in", "state_in_")


def _unpacked(batch: Any, name: str, values: Any) -> Any:
    """Each leaf by itself, since RLlib would take any text beside a packed leaf for packed too."""
    if isinstance(values, Mapping):
        return {key: _unpacked(batch, name, inner) for key, inner in values.items()}
    if isinstance(values, tuple):
        return tuple(_unpacked(batch, name, inner) for inner in values)
    if not _is_packed(name, values):
        return values
    carrier = type(batch)()
    dict.__setitem__(carrier, name, values)
    try:
        carrier.decompress_if_needed([name])
    except Exception as error:
        raise ColumnError(
            f"column {shorten(name)} looks compressed, and RLlib cannot decompress it ({error!r}); "
            "if it is text, write the columns as a plain dict"
        ) from error
    return dict.__getitem__(carrier, name)


def _is_packed(name: str, values: Any) -> bool:
    """One string can be no column. A string a row can, so only in observations is that taken for RLlib's packing."""
    if isinstance(values, str):
        return values.startswith(_PACKED)
    if name not in _OBSERVATIONS or not isinstance(values, np.ndarray) or values.ndim != 1 or not len(values):
        return False
    return all(isinstance(row, str) and row.startswith(_PACKED) for row in values)
