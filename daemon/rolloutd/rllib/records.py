"""`from_json`: one of RLlib's JSON records as columns, and as a policy takes them."""

import codecs
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from rolloutd.columns.encode import length_of
from rolloutd.columns.numbers import as_numbers, cast
from rolloutd.columns.spaces import NUMERIC, flatten
from rolloutd.errors import DatasetError, UsageError
from rolloutd.names import shorten
from rolloutd.rllib.formats import parsing, values
from rolloutd.rllib.formats.entries import MALFORMED

_Spaces = Space[Any] | Mapping[str, Space[Any]] | None

_OBSERVATIONS = ("obs", "new_obs")
_ACTIONS = ("actions", "prev_actions")


class RecordError(DatasetError, ValueError):
    """A record is malformed, or does not fit the policies or spaces."""


class PolicyBatches(dict[str, dict[str, Any]]):
    """Each policy's columns. `count` is the number of environment steps."""

    count: int


def from_json(
    record: str | bytes | Mapping[str, Any],
    policies: Collection[str] | None = None,
    *,
    observation_space: _Spaces = None,
    action_space: _Spaces = None,
    flatten_observations: bool = False,
    normalize_actions: bool = False,
    clip_actions: bool = False,
) -> dict[str, Any]:
    """A `SampleBatch` record's columns, or a `MultiAgentBatch` record's columns by policy, with its `count`.

    Args:
        record: A line of RLlib's JSON, or the dict that it holds.
        policies: The ids of the caller's policies. A record that does not fit them is refused.
        observation_space, action_space: A space, or a dict of them by policy, for dtypes and nesting.
        flatten_observations: Give one float32 vector a row, with discrete parts one-hot. A Box stays as it is.
        normalize_actions: Rescale bounded float actions from their space's bounds to [-1, 1].
        clip_actions: Clip actions to their space's bounds, before any rescaling.
    """
    if not isinstance(record, str | bytes | bytearray | Mapping):
        raise UsageError(f"a record is text, bytes or a dict; got {shorten(record)}")
    if flatten_observations and observation_space is None:
        raise UsageError("flatten_observations needs an observation_space")
    if (normalize_actions or clip_actions) and action_space is None:
        raise UsageError("normalize_actions and clip_actions need an action_space")
    known = _policies(policies, observation_space, action_space)
    result, budget = PolicyBatches(), values.UnpackBudget()
    try:
        parsed = parsing.unwrapped(_parsed(record))
        is_single = parsing.type_of(parsed) == parsing.SINGLE
        for policy, raw in _named(parsing.policies_of(parsed), known, is_single).items():
            observations, actions = _space_of(observation_space, policy), _space_of(action_space, policy)
            columns = _restored(values.unpacked(raw, budget), observations, actions)
            for name in columns.keys() & (_OBSERVATIONS if flatten_observations else ()):
                columns[name] = _flattened(columns[name], observations)
            if "actions" in columns and (clip_actions or normalize_actions):
                columns["actions"] = _rescaled(columns["actions"], actions, clip_actions, normalize_actions)
            result[policy] = columns
        if is_single:
            return result.popitem()[1]
        result.count = int(parsed["count"]) if "count" in parsed else max(map(length_of, result.values()), default=0)
    except UsageError:
        raise
    except MALFORMED as error:
        raise RecordError(f"cannot read the record: {error}") from error
    return result


def _parsed(record: Any) -> Any:
    if isinstance(record, Mapping):
        return record
    text = record.encode() if isinstance(record, str) else bytes(record)
    return parsing.parse(text.removeprefix(codecs.BOM_UTF8))


def _policies(policies: Collection[str] | None, *given: _Spaces) -> list[str] | None:
    """The caller's policies, which a dict of spaces by policy names too."""
    if policies is not None:
        return [policies] if isinstance(policies, str) else list(policies)
    return next((list(by) for by in given if isinstance(by, Mapping) and not isinstance(by, Space)), None)


def _named(batches: dict[str, Any], known: list[str] | None, is_single: bool) -> dict[str, Any]:
    if known is None:
        return batches
    if not is_single:
        if unknown := [policy for policy in batches if policy not in known]:
            raise ValueError(f"it has the policy {shorten(unknown[0])}, which is not among {shorten(known)}")
        return batches
    if len(known) != 1:
        raise ValueError(
            f"it is a single-agent {parsing.SINGLE}, and there are {len(known)} policies, {shorten(known)}; "
            "name only the one that it is for"
        )
    return {known[0]: batches.popitem()[1]}


def _space_of(given: _Spaces, policy: str) -> Any:
    space = given.get(policy, given) if isinstance(given, Mapping) and not isinstance(given, Space) else given
    if space is not None and not isinstance(space, Space):
        raise UsageError(f"give a gymnasium space, or a dict with one for the policy {policy!r}; got {shorten(space)}")
    return space


def _restored(columns: dict[str, Any], observations: Any, actions: Any) -> dict[str, Any]:
    by_name = dict.fromkeys(_OBSERVATIONS, observations) | dict.fromkeys(_ACTIONS, actions)
    plain = values.arrays({name: column for name, column in columns.items() if by_name.get(name) is None}, {})
    return {name: plain[name] if name in plain else _typed(columns[name], by_name[name], name) for name in columns}


def _typed(column: Any, space: Any, path: str) -> Any:
    # RLlib's flat space keeps the nested one that it was made from, and a record may follow either.
    if hasattr(space, "original_space") and not _is_flat(column, space.shape[-1]):
        space = space.original_space
    if isinstance(space, NUMERIC):
        return _array(column, space, path)
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return values.stacked(column)
    if isinstance(space, spaces.Dict) and isinstance(column := values.stacked(column), Mapping):
        if column.keys() == space.spaces.keys():
            return {key: _typed(column[key], inner, f"{path}.{key}") for key, inner in space.spaces.items()}
    elif isinstance(space, spaces.Tuple) and isinstance(column, list | tuple):
        parts = (
            values.stacked(column) if column and isinstance(column[0], tuple) and isinstance(column, list) else column
        )
        if len(parts) == len(space.spaces):
            return tuple(_typed(parts[at], inner, f"{path}.{at}") for at, inner in enumerate(space.spaces))
    # By default RLlib records what its policy saw, which is flat already.
    flat = values.stacked(column)
    is_matrix = isinstance(flat, np.ndarray) and flat.ndim == 2
    if is_matrix and (path in _ACTIONS or (path in _OBSERVATIONS and flat.shape[1] == spaces.flatdim(space))):
        return flat.astype(np.float32)
    raise ValueError(f"column {path!r} does not have the parts of its space, {shorten(space, 200)}")


def _is_flat(column: Any, width: int) -> bool:
    stacked = values.stacked(column)
    return isinstance(stacked, np.ndarray) and stacked.shape[1:] == (width,)


def _array(column: Any, space: Any, path: str) -> NDArray[Any]:
    array = as_numbers(values.stacked(column))
    is_one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and path in _OBSERVATIONS
    if is_one_hot and array.shape[1:] == (spaces.flatdim(space),) != space.shape:
        return array.astype(np.float32)
    if array.shape == (0,):
        array = array.reshape(0, *space.shape)
    if array.ndim == 0 or array.shape[1:] != space.shape:
        raise ValueError(f"column {path!r} has rows of shape {array.shape[1:]}, and its space has {space.shape}")
    # A float may have been rounded to some decimals, so the nearest value of the dtype restores it.
    return array.astype(space.dtype, copy=False) if space.dtype.kind == "f" else cast(array, space.dtype)


def _flattened(column: Any, space: Any) -> Any:
    space = getattr(space, "original_space", space)
    is_flat = isinstance(column, np.ndarray) and column.shape[1:] != space.shape
    if is_flat or isinstance(space, spaces.Box):
        return column
    return flatten(space, column, sort_keys=True)


def _rescaled(column: Any, space: Any, clip: bool, normalize: bool) -> Any:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        if isinstance(column, np.ndarray):
            raise ValueError("its actions were flattened when they were recorded, so their bounds are unknown")
        if isinstance(space, spaces.Dict):
            return {key: _rescaled(column[key], space[key], clip, normalize) for key in column}
        return tuple(_rescaled(part, inner, clip, normalize) for part, inner in zip(column, space, strict=True))
    if not isinstance(space, spaces.Box):
        return column
    column = np.clip(column, space.low, space.high) if clip else column
    if not (normalize and np.issubdtype(space.dtype, np.floating) and space.is_bounded()):
        return column
    width = space.high - space.low
    # A dimension with one value has no scale, and sits in the middle.
    return np.where(width > 0, (column - space.low) * 2 / np.where(width > 0, width, 1) - 1, 0).astype(column.dtype)
