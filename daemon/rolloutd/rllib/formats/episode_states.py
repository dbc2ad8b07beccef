"""An episode as RLlib's new stack stores it, a msgpack map with T+1 observations, turned into T rows."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from rolloutd.columns.decode import select
from rolloutd.columns.module_ids import DEFAULT_POLICY
from rolloutd.columns.steps import TERMINATEDS, TRUNCATEDS
from rolloutd.names import shorten
from rolloutd.rllib.formats.entries import RllibRecord
from rolloutd.rllib.formats.unpickle import loads
from rolloutd.rllib.formats.values import UnpackBudget, stacked

_NEEDED = ("id_", "observations", "actions", "rewards")


def decode_episode(item: object) -> RllibRecord:
    if not isinstance(item, bytes):
        raise ValueError(f"an episode is msgpack; got {shorten(item, 40)}")
    state = _restored(msgspec.msgpack.decode(item), UnpackBudget())
    if lacking := [key for key in _NEEDED if not isinstance(state, dict) or key not in state]:
        raise ValueError(f"it is no single-agent episode of RLlib's, since it lacks {lacking}")
    spaces = {role: state.get(f"_{role}_space") for role in ("observation", "action")}
    rewards = _buffer(state["rewards"])
    if not (steps := len(rewards)):
        return RllibRecord({})
    first = int(state.get("t_started") or 0)
    observations = stacked(_buffer(state["observations"], spaces["observation"]))
    last = np.arange(steps) == steps - 1
    columns = {
        "obs": select(observations, slice(None, -1)),
        "actions": _buffer(state["actions"], spaces["action"]),
        "rewards": rewards,
        "new_obs": select(observations, slice(1, None)),
        TERMINATEDS: last & bool(state.get("is_terminated")),
        TRUNCATEDS: last & bool(state.get("is_truncated")),
        "eps_id": [state.get("multi_agent_episode_id") or state["id_"]] * steps,
        "t": np.arange(first, first + steps),
    }
    if infos := list(_buffer(state.get("infos") or [])):
        # A later chunk begins with the info of the step before it, which is in that step's row.
        columns |= {"infos": infos[1:], "reset_infos": [{} if first else infos[0]] + [{}] * (steps - 1)}
    columns |= {key: [state[key]] * steps for key in ("agent_id", "module_id") if state.get(key) is not None}
    for name, buffer in dict(state.get("extra_model_outputs") or {}).items():
        if name in columns:
            raise ValueError(f"its model output {shorten(name)} has the name of one of its columns")
        columns[name] = _buffer(buffer)
    policy = DEFAULT_POLICY if state.get("module_id") is None else str(state["module_id"])
    return RllibRecord({policy: columns}, {role: space for role, space in spaces.items() if space})


def _buffer(buffer: Any, space: Any = None) -> Any:
    """A buffer's values, without its lookback into the chunk before. A finalized buffer holds columns, not rows."""
    if not isinstance(buffer, dict):
        return buffer
    data, own = buffer["data"], slice(int(buffer.get("lookback") or 0), None)
    if buffer.get("finalized") and not (isinstance(data, list) and all(isinstance(row, dict) for row in data)):
        return select(_tuples(data), own)
    return [_nested(row, buffer.get("space") or space) for row in data[own]]


def _tuples(column: Any) -> Any:
    if isinstance(column, dict):
        return {key: _tuples(inner) for key, inner in column.items()}
    return tuple(map(_tuples, column)) if isinstance(column, list) else column


def _nested(value: Any, space: Any) -> Any:
    """msgpack has lists for tuples, and the space's description tells which they were."""
    inner = space.get("spaces") if isinstance(space, Mapping) else None
    if isinstance(value, dict) and isinstance(inner, Mapping):
        return {key: _nested(part, inner.get(key)) for key, part in value.items()}
    if isinstance(value, list) and isinstance(inner, list) and len(inner) == len(value):
        return tuple(map(_nested, value, inner))
    return value


def _restored(value: Any, budget: UnpackBudget) -> Any:
    """Turn the maps that msgpack-numpy writes back into arrays and scalars."""
    if isinstance(value, list):
        return [_restored(item, budget) for item in value]
    if not isinstance(value, dict):
        return value
    if b"complex" in value:
        return complex(value[b"data"])
    if b"nd" not in value:
        return {key: _restored(item, budget) for key, item in value.items()}
    if value.get(b"kind") == b"O":
        return budget.charge(loads(value[b"data"]))
    name = value[b"type"].decode() if isinstance(value[b"type"], bytes) else value[b"type"]
    if not isinstance(name, str) or np.dtype(name).kind not in "biufcSU":
        raise ValueError(f"it has an array of dtype {shorten(name)}, which cannot be stored")
    array = np.frombuffer(value[b"data"], np.dtype(name))
    return array.reshape(value[b"shape"]) if value[b"nd"] else array[0]
