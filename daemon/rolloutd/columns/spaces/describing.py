"""A space as a JSON description that keeps every parameter. docs/json-values.md gives the fields."""

import base64
import re
import zlib
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from rolloutd.columns import elements, tagged
from rolloutd.columns.spaces.extra import Described, FlexDict, Repeated, Simplex
from rolloutd.errors import ColumnError, UsageError

# This is deeper than Parquet readers follow, and shallow enough for gymnasium's recursive copies.
MAX_DEPTH = 32

_KINDS: dict[type, str] = {
    Simplex: "simplex",
    Repeated: "repeated",
    FlexDict: "flex_dict",
    spaces.Box: "box",
    spaces.Discrete: "discrete",
    spaces.MultiDiscrete: "multi_discrete",
    spaces.MultiBinary: "multi_binary",
    spaces.Text: "text",
    spaces.Dict: "dict",
    spaces.Tuple: "tuple",
    spaces.Sequence: "sequence",
    spaces.Graph: "graph",
    spaces.OneOf: "one_of",
}
_RLLIB_KINDS = {"Simplex": "simplex", "Repeated": "repeated", "FlexDict": "flex_dict"}

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def kind_of(space: object) -> str:
    """The `type` in the description of `space`. A subclass of a known space is of that space's kind."""
    if not isinstance(space, Space):
        raise UsageError(f"expected a gymnasium space, not this {type(space).__name__}")
    for cls in type(space).__mro__:
        if cls in _KINDS:
            return _KINDS[cls]
        if cls.__module__.startswith("ray.rllib.") and cls.__name__ in _RLLIB_KINDS:
            return _RLLIB_KINDS[cls.__name__]
    return "custom"


def describe(space: object) -> dict[str, Any]:
    """`space` in the builtins that strict JSON can hold. Anything but a space raises `UsageError`."""
    return _describe(space, 0)


def _describe(space: Any, depth: int) -> dict[str, Any]:
    kind = kind_of(space)
    if depth >= MAX_DEPTH:
        raise UsageError(f"spaces are nested more than {MAX_DEPTH} levels deep; flatten some of them")
    fields: dict[str, Any]
    match kind:
        case "dict" | "flex_dict":
            items = space.spaces.items()
            fields = {"spaces": [[_describe_key(key), _describe(child, depth + 1)] for key, child in items]}
            if not getattr(space, "sort_keys", True):
                fields["sort_keys"] = False
        case "tuple" | "one_of":
            fields = {"spaces": [_describe(child, depth + 1) for child in space.spaces]}
        case "sequence":
            fields = {"space": _describe(space.feature_space, depth + 1), "stack": bool(space.stack)}
        case "repeated":
            fields = {"space": _describe(space.child_space, depth + 1), "max_len": int(space.max_len)}
        case "graph":
            edges = None if space.edge_space is None else _describe(space.edge_space, depth + 1)
            fields = {"node_space": _describe(space.node_space, depth + 1), "edge_space": edges}
        case "custom":
            fields = _describe_custom(space)
        case _:
            fields = _describe_leaf(kind, space)
    return {"type": kind, **fields}


def _describe_key(key: object) -> Any:
    try:
        return tagged.to_plain(key)
    except ColumnError as error:
        raise UsageError(f"a Dict space has an unusable key: {error}") from error


def _describe_leaf(kind: str, space: Any) -> dict[str, Any]:
    if kind == "text":
        charset = _describe_charset(space)
        return {"min_length": int(space.min_length), "max_length": int(space.max_length), "charset": charset}
    if kind == "multi_binary":
        return {"n": np.asarray(space.n).tolist()}
    dtype = elements.dtype_name(space.dtype)
    if kind == "discrete":
        return {"dtype": dtype, "n": int(space.n), "start": int(space.start)}
    fields = {"dtype": dtype, "shape": [int(length) for length in space.shape]}
    if kind == "multi_discrete":
        return {**fields, "nvec": _pack(space.nvec, space.dtype), "start": _pack(space.start, space.dtype)}
    if kind == "simplex":
        concentration = np.asarray(space.concentration)
        return {
            **fields,
            "concentration": _pack(concentration, concentration.dtype),
            "concentration_dtype": elements.dtype_name(concentration.dtype),
        }
    return {**fields, **_describe_bounds(space)}


def _describe_bounds(box: Any) -> dict[str, Any]:
    fields = {"low": _pack(box.low, box.dtype), "high": _pack(box.high, box.dtype)}
    # An integer box holds an infinite bound as its dtype's limit, and only these flags tell the two apart.
    if not np.all(box.bounded_below == (box.low > -np.inf)):
        fields["bounded_below"] = _pack(box.bounded_below, np.dtype(bool))
    if not np.all(box.bounded_above == (box.high < np.inf)):
        fields["bounded_above"] = _pack(box.bounded_above, np.dtype(bool))
    return fields


def _describe_charset(space: Any) -> Any:
    characters = list(space.character_list)
    # Older gymnasium lists a set, its default included, in hash order, which differs in each process; 1.4
    # sorts it. Ten characters that the user put in order match their hash order once in millions of times.
    if len(characters) >= 10 and characters == list(space.character_set):
        characters.sort()
    is_string = all(len(character) == 1 for character in characters)
    return tagged.to_plain("".join(characters) if is_string else characters)


def _describe_custom(space: Any) -> dict[str, Any]:
    if isinstance(space, Described):
        name, text = space.class_name, space.text
    else:
        name = type(space).__qualname__
        # The default repr adds only an address and a module, and a spawned process renames its main module.
        has_repr = any("__repr__" in vars(cls) for cls in type(space).__mro__[:-1])
        text = _ADDRESS.sub("", tagged.bounded_repr(space)) if has_repr else name
    # A custom space need not call `Space.__init__`, and may put anything in these.
    shape, dtype = getattr(space, "shape", None), getattr(space, "dtype", None)
    if isinstance(shape, tuple | list):
        shape = [int(length) if isinstance(length, int | np.integer) else None for length in shape]
    else:
        shape = None
    if isinstance(dtype, type) and issubclass(dtype, np.number | np.bool_):
        dtype = np.dtype(dtype)
    dtype = elements.dtype_name(dtype) if isinstance(dtype, np.dtype) else None
    return {"class": name, "repr": text, "shape": shape, "dtype": dtype}


def _pack(values: Any, dtype: np.dtype[Any]) -> Any:
    """An array's elements: one of them if all are the same, else a list, or compressed if they are many."""
    flat = np.asarray(values, dtype).ravel()
    if flat.size and _is_uniform(flat):
        return elements.list_numbers(flat[:1])[0]
    if flat.size <= tagged.MAX_LISTED_ELEMENTS or not elements.has_portable_bytes(dtype):
        return elements.list_numbers(flat)
    data = flat.astype(dtype.newbyteorder("<"), copy=False).tobytes()
    return {"zlib": base64.b64encode(zlib.compress(data)).decode()}


def _is_uniform(flat: NDArray[Any]) -> bool:
    if not (flat == flat[0]).all():
        return False
    # Zero equals negative zero.
    return flat.dtype.kind != "f" or bool((np.signbit(flat) == np.signbit(flat[0])).all())
