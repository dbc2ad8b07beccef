"""Spaces from RLlib's dicts, which are not trusted. They become our descriptions, whose reader has the checks."""

import base64
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from rolloutd.columns import elements, tagged
from rolloutd.columns.spaces import MAX_DEPTH, MAX_REBUILT_BYTES, rebuild
from rolloutd.errors import DatasetError, UsageError
from rolloutd.names import shorten
from rolloutd.rllib.formats import npy
from rolloutd.rllib.formats.primitives import convert_numpy_to_python_primitives as _plain
from rolloutd.rllib.formats.spaces_to_dicts import RLLIB_NAMES

_OUR_NAMES = {theirs: ours for ours, theirs in RLLIB_NAMES.items()}
_DTYPE = re.compile(r"[<>|=]?[biuf][0-9]{1,2}|bool|(u?int|float)[0-9]{1,3}")


def gym_space_from_dict(d: Mapping[str, Any] | None) -> Space[Any] | None:
    """The space that `gym_space_to_dict`, ours or RLlib's, was given."""
    return None if d is None else _Reader().space(d)


def space_from_dict(d: Mapping[str, Any]) -> Space[Any]:
    """The space that `space_to_dict`, ours or RLlib's, was given, with its `original_space`."""
    return _with_original(d, _Reader(), 0)


def _with_original(d: Any, reader: "_Reader", depth: int) -> Space[Any]:
    if not isinstance(d, Mapping) or "space" not in d:
        raise UsageError("cannot read a space: expected a dict with the key 'space'")
    if depth >= MAX_DEPTH:
        raise UsageError(f"cannot read a space: 'original_space' is nested more than {MAX_DEPTH} levels deep")
    # Older releases put the original space there bare, without a dict around it.
    space = reader.space(d if isinstance(d["space"], str) else d["space"])
    if d.get("original_space") is not None:
        vars(space)["original_space"] = _with_original(d["original_space"], reader, depth + 1)
    return space


class _Reader:
    """Reads the spaces of one call, whose arrays share one bound on memory."""

    def __init__(self) -> None:
        self._bytes_left = MAX_REBUILT_BYTES // 2

    def space(self, d: Any) -> Space[Any]:
        try:
            return rebuild(self._description(d, 0))
        except KeyError as error:
            raise UsageError(f"cannot read a space: {error} is missing") from error
        except (DatasetError, ValueError, TypeError, ArithmeticError) as error:
            cause = error.__cause__ if isinstance(error, DatasetError) else error
            raise UsageError(f"cannot read a space: {cause or error}") from error

    def _description(self, d: Any, depth: int) -> dict[str, Any]:
        if not isinstance(d, Mapping) or not isinstance(d.get("space"), str):
            raise TypeError("expected a dict that names its kind under 'space'")
        if depth >= MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
        kind = _OUR_NAMES.get(d["space"]) or d["space"]
        return {"type": kind, **self._fields(kind, d, depth + 1)}

    def _fields(self, kind: str, d: Mapping[str, Any], depth: int) -> dict[str, Any]:
        match kind:
            case "dict":
                order = {"sort_keys": d["sort_keys"]} if "sort_keys" in d else {}
                return {"spaces": self._pairs(d["spaces"], depth), **order}
            case "flex_dict":
                beside = {key: child for key, child in d.items() if key != "space"}
                return {"spaces": self._pairs(d["spaces"] if isinstance(d.get("spaces"), list) else beside, depth)}
            case "tuple" | "one_of":
                return {"spaces": [self._description(child, depth) for child in d["spaces"]]}
            case "sequence":
                return {"space": self._description(d["feature_space"], depth), "stack": d.get("stack", False)}
            case "repeated":
                return {"space": self._description(d["child_space"], depth), "max_len": _plain(d["max_len"])}
            case "graph":
                edges = None if d.get("edge_space") is None else self._description(d["edge_space"], depth)
                return {"node_space": self._description(d["node_space"], depth), "edge_space": edges}
        return self._leaf_fields(kind, d)

    def _pairs(self, children: Any, depth: int) -> list[list[Any]]:
        return [[tagged.to_plain(key), self._description(child, depth)] for key, child in dict(children).items()]

    def _leaf_fields(self, kind: str, d: Mapping[str, Any]) -> dict[str, Any]:
        match kind:
            case "box":
                dtype = _dtype(d, "float32")
                low, high = self._array(d["low"], dtype), self._array(d["high"], dtype)
                if not low.shape == high.shape == tuple(d.get("shape", low.shape)):
                    raise ValueError("a box's bounds do not have its shape")
                return {**_typed(dtype, low.shape), "low": _numbers(low), "high": _numbers(high)}
            case "discrete":
                return {"dtype": _dtype(d, "int64").name, "n": _plain(d["n"]), "start": _plain(d.get("start", 0))}
            case "multi_discrete":
                nvec = self._array(d["nvec"], _dtype(d, "int64"))
                start = 0 if d.get("start") is None else np.array(d["start"], object).ravel().tolist()
                return {**_typed(nvec.dtype, nvec.shape), "nvec": _numbers(nvec), "start": start}
            case "multi_binary":
                return {"n": np.array(_plain(d["n"]), object).tolist()}
            case "text":
                charset = sorted(d["charset"]) if isinstance(d["charset"], set | frozenset) else d["charset"]
                return {"charset": charset, **{name: _plain(d[name]) for name in ("min_length", "max_length")}}
            case "simplex":
                return _simplex_fields(d)
        raise ValueError(f"the kind {shorten(kind)} is unknown")

    def _array(self, text: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
        array = npy.decode(text, self._bytes_left)
        self._bytes_left -= max(array.nbytes, array.size * dtype.itemsize)
        if self._bytes_left < 0:
            raise ValueError(f"an array of shape {array.shape} is too large")
        with np.errstate(all="ignore"):
            cast = array.astype(dtype, copy=False)
        if dtype.kind != "f" and not np.array_equal(cast, array):
            raise ValueError(f"an array's values do not fit the dtype {dtype}")
        return cast


def _simplex_fields(d: Mapping[str, Any]) -> dict[str, Any]:
    weights = np.asarray(1 if d.get("concentration") is None else d["concentration"])
    return {
        **_typed(_dtype(d, "float32"), d["shape"]),
        "concentration": weights.tolist(),
        "concentration_dtype": elements.dtype_name(weights.dtype),
    }


def _dtype(d: Mapping[str, Any], default: str) -> np.dtype[Any]:
    name = d.get("dtype", default)
    if not isinstance(name, str) or not _DTYPE.fullmatch(name):
        raise ValueError(f"the dtype {shorten(name)} is not one of numbers")
    return np.dtype(name)


def _typed(dtype: np.dtype[Any], shape: Any) -> dict[str, Any]:
    return {"dtype": elements.dtype_name(dtype), "shape": _plain(list(shape))}


def _numbers(array: NDArray[Any]) -> Any:
    if not elements.has_portable_bytes(array.dtype):
        return elements.list_numbers(array)
    data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    return {"zlib": base64.b64encode(zlib.compress(data, 1)).decode("ascii")}
