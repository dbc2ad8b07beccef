"""RLlib's `SampleBatch` and `MultiAgentBatch` as columns. They are known by their classes' names, so Ray stays out."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from rolloutd.columns import trees
from rolloutd.columns.module_ids import DEFAULT_POLICY
from rolloutd.errors import ColumnError, UsageError
from rolloutd.names import check_module, is_module, shorten

_OBSERVATIONS = ("obs", "new_obs")
# An lz4 frame's magic number, in base64.
_PACKED = "BCJNG"


def is_batch(value: object) -> bool:
    return is_rllibs(value, "SampleBatch", "MultiAgentBatch")


def is_rllibs(value: object, *names: str) -> bool:
    """Whether `value` is an instance of one of RLlib's classes with these names."""
    return any(base.__name__ in names and base.__module__.startswith("ray.") for base in type(value).__mro__)


def by_module(batch: Any, module_id: str | None, tables: Iterable[str]) -> dict[str | None, dict[str, Any]]:
    """The columns to write to each module, given the caller's `module_id` and the tables that the writer knows."""
    policies = by_policy(batch)
    if policies.keys() <= {DEFAULT_POLICY}:
        # One policy of several may be the only one that has acted.
        if module_id is None and is_rllibs(batch, "MultiAgentBatch") and any(map(is_module, tables)):
            module_id = DEFAULT_POLICY
        return {module_id: policies[DEFAULT_POLICY]} if policies else {}
    if module_id is not None:
        raise UsageError(f"the batch names its own modules, {shorten(list(policies))}; leave module_id out")
    return {check_module(policy): columns for policy, columns in policies.items()}


def by_policy(batch: Any) -> dict[str, dict[str, Any]]:
    """The columns of each policy that has rows, in either kind of batch. The batch stays as it is."""
    batches = batch.policy_batches if is_rllibs(batch, "MultiAgentBatch") else {DEFAULT_POLICY: batch}
    # RLlib's empty batches have no columns at all.
    return {policy: _columns(inner) for policy, inner in batches.items() if dict.__len__(inner)}


def _columns(batch: Any) -> dict[str, Any]:
    if getattr(batch, "zero_padded", False) or getattr(batch, "time_major", False):
        raise ColumnError(
            "the SampleBatch is padded or time-major for a learner, so its rows are not steps; write it as sampled"
        )
    # This avoids the batch's own `[]`, which may turn values into tensors, and marks each key as needed by the policy.
    columns = dict(dict.items(batch))
    if "seq_lens" in columns:
        # These columns have a value for each sequence, not for each step. `state_out` has each step's state.
        columns = {name: columns[name] for name in columns if name != "seq_lens" and not _is_state_in(name)}
    return {name: trees.map(partial(_unpacked, batch, name), values) for name, values in columns.items()}


def _is_state_in(name: object) -> bool:
    return isinstance(name, str) and name.rstrip("0123456789") in ("state_in", "state_in_")


def _unpacked(batch: Any, name: str, values: Any) -> Any:
    """Decompress one leaf. Given a whole column, RLlib would take any text beside a packed leaf for packed too."""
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
    """A column that is one string is packed. One with a string in each row may be text, unless it is an observation."""
    if isinstance(values, str):
        return values.startswith(_PACKED)
    if name not in _OBSERVATIONS or not isinstance(values, np.ndarray) or values.ndim != 1 or not len(values):
        return False
    return all(isinstance(row, str) and row.startswith(_PACKED) for row in values)
