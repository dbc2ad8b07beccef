"""Spaces as RLlib's dicts. A field that RLlib lacks appears only where the space needs it, so RLlib reads the rest."""

from typing import Any

import numpy as np
from gymnasium import Space

from rolloutd.columns.spaces import MAX_DEPTH, describe, kind_of
from rolloutd.errors import UsageError
from rolloutd.rllib.formats import npy

# RLlib has other names than ours for these kinds.
RLLIB_NAMES = {"multi_discrete": "multi-discrete", "multi_binary": "multi-binary"}


def gym_space_to_dict(space: Space[Any] | None) -> dict[str, Any] | None:
    """The space in builtins that JSON can hold."""
    return None if space is None else _to_dict(space, 0)


def space_to_dict(space: Space[Any]) -> dict[str, Any]:
    """`{"space": ...}`, and under `original_space` the same for the space that this one was flattened from."""
    return _with_original(space, 0)


def _with_original(space: Space[Any], depth: int) -> dict[str, Any]:
    fields = {"space": _to_dict(space, depth)}
    if (original := vars(space).get("original_space")) is not None:
        fields["original_space"] = _with_original(original, depth + 1)
    return fields


def _to_dict(space: Any, depth: int) -> dict[str, Any]:
    kind = kind_of(space)
    if depth >= MAX_DEPTH:
        raise UsageError(f"spaces are nested more than {MAX_DEPTH} levels deep; flatten some of them")
    return {"space": RLLIB_NAMES.get(kind, kind), **_fields(kind, space, depth + 1)}


def _fields(kind: str, space: Any, depth: int) -> dict[str, Any]:
    match kind:
        case "dict":
            order = {} if getattr(space, "sort_keys", True) else {"sort_keys": False}
            return {"spaces": {key: _to_dict(child, depth) for key, child in space.spaces.items()}, **order}
        case "flex_dict":
            # RLlib's reader wants the children beside `space`, where there is no room for one of that name.
            children = {key: _to_dict(child, depth) for key, child in space.spaces.items()}
            return {"spaces": [list(pair) for pair in children.items()]} if "space" in children else children
        case "tuple" | "one_of":
            return {"spaces": [_to_dict(child, depth) for child in space.spaces]}
        case "sequence":
            return {"feature_space": _to_dict(space.feature_space, depth), "stack": bool(space.stack)}
        case "repeated":
            return {"child_space": _to_dict(space.child_space, depth), "max_len": int(space.max_len)}
        case "graph":
            edges = None if space.edge_space is None else _to_dict(space.edge_space, depth)
            return {"node_space": _to_dict(space.node_space, depth), "edge_space": edges}
    return _leaf_fields(kind, space)


def _leaf_fields(kind: str, space: Any) -> dict[str, Any]:
    match kind:
        case "box":
            bounds = {"low": npy.encode(space.low), "high": npy.encode(space.high)}
            return {**bounds, "shape": _shape(space), "dtype": space.dtype.str}
        case "discrete":
            dtype = {} if space.dtype == np.int64 else {"dtype": space.dtype.str}
            return {"n": int(space.n), "start": int(space.start), **dtype}
        case "multi_discrete":
            start = {"start": space.start.tolist()} if space.start.any() else {}
            return {"nvec": npy.encode(space.nvec), "dtype": space.dtype.str, **start}
        case "multi_binary":
            return {"n": _shape(space) if np.ndim(space.n) else int(space.n)}
        case "text":
            return {name: value for name, value in describe(space).items() if name != "type"}
        case "simplex":
            return {"shape": _shape(space), **_concentration(space), "dtype": space.dtype.str}
    raise UsageError(f"the custom space {type(space).__name__} has no form as a dict: use gymnasium's own spaces")


def _shape(space: Any) -> tuple[int, ...]:
    return tuple(map(int, space.shape))


def _concentration(simplex: Any) -> dict[str, Any]:
    """RLlib cannot read a concentration from JSON, so the default one is left out."""
    weights = np.asarray(simplex.concentration)
    return {} if weights.dtype == np.int64 and (weights == 1).all() else {"concentration": weights.tolist()}
