"""Spaces to and from JSON descriptions that keep every parameter. docs/json-values.md gives the fields."""

import base64
import math
import re
import zlib
from typing import Any, TypeVar

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from rolloutd.columns import elements, tagged
from rolloutd.columns.spaces.extra import Described, FlexDict, Repeated, Simplex
from rolloutd.errors import ColumnError, DatasetError, UsageError

T = TypeVar("T")

# Deeper than Parquet readers follow, and shallow enough for gymnasium's recursive copies.
MAX_DEPTH = 32
# What one description may make `rebuild` hold: gymnasium keeps a Box's bounds at full size, however short
# their description. This is room for five 4K cameras.
MAX_REBUILT_BYTES = 512 * 2**20
# Charged for each space, which bounds their number and so the time that rebuilding takes.
_BYTES_A_SPACE = 16 * 2**10
# NumPy's own limit.
_MAX_AXES = 64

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


def rebuild(description: object) -> Space[Any]:
    """The space that `describe` was given. A malformed or huge description raises `DatasetError`."""
    return _build(description, _Builder(is_trial=False))


def check(description: object) -> None:
    """Raise where `rebuild` would, without the memory that an image's bounds take."""
    _build(description, _Builder(is_trial=True))


def _build(description: object, builder: "_Builder") -> Space[Any]:
    try:
        return builder.build(description, 0, 1)
    # Older gymnasium checks its arguments with `assert`.
    except (ValueError, TypeError, ArithmeticError, AssertionError, zlib.error) as error:
        raise DatasetError(f"a stored space cannot be rebuilt: {error}") from error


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


class _Builder:
    """Rebuilds one description, and counts the memory that this takes before it is taken.

    `copies` is how many of a space will exist. A `Graph` or a stacked `Sequence` keeps a batched copy of its
    children, so nesting them doubles it at each level.
    """

    def __init__(self, is_trial: bool) -> None:
        self._bytes = 0
        self._is_trial = is_trial

    def build(self, fields: Any, depth: int, copies: int) -> Space[Any]:
        if not isinstance(fields, dict):
            raise TypeError(f"expected an object, not this {type(fields).__name__}")
        if depth >= MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
        self._charge(_BYTES_A_SPACE * copies)

        def child(description: object, batched: bool = False) -> Any:
            return self.build(description, depth + 1, copies * 2 if batched else copies)

        match kind := _field(fields, "type", str):
            case "dict" | "flex_dict":
                pairs = [(tagged.from_plain(key), child(item)) for key, item in _field(fields, "spaces", list)]
                return _build_dict(spaces.Dict if kind == "dict" else FlexDict, pairs, fields)
            case "tuple":
                return spaces.Tuple([child(item) for item in _field(fields, "spaces", list)])
            case "one_of":
                return spaces.OneOf([child(item) for item in _field(fields, "spaces", list)])
            case "sequence":
                stack = _field(fields, "stack", bool)
                return spaces.Sequence(child(_field(fields, "space", dict), stack), stack=stack)
            case "repeated":
                return Repeated(child(_field(fields, "space", dict)), _count(fields, "max_len"))
            case "graph":
                edges = None if fields.get("edge_space") is None else child(fields["edge_space"], True)
                return spaces.Graph(child(_field(fields, "node_space", dict), True), edges)
            case _:
                return self._build_leaf(kind, fields, copies)

    def _build_leaf(self, kind: str, fields: dict[str, Any], copies: int) -> Space[Any]:
        match kind:
            case "box":
                dtype = _dtype(fields, "dtype", "biuf")
                # Two bounds and two flags an element.
                shape = self._shape(_field(fields, "shape", list), (2 * dtype.itemsize + 2) * copies)
                is_uniform = not any(
                    isinstance(value, dict | list) for name, value in fields.items() if name != "shape"
                )
                return _build_box(
                    fields, tuple(min(n, 1) for n in shape) if self._is_trial and is_uniform else shape, dtype
                )
            case "discrete":
                return _build_discrete(fields)
            case "multi_discrete":
                dtype = _dtype(fields, "dtype", "iu")
                # Batched, it becomes a Box.
                shape = self._shape(_field(fields, "shape", list), (2 * dtype.itemsize + 2) * copies)
                nvec, start = _unpack(fields, "nvec", shape, dtype), _unpack(fields, "start", shape, dtype)
                return spaces.MultiDiscrete(nvec, dtype=dtype.type, start=start)
            case "multi_binary":
                n = fields.get("n")
                shape = self._shape(n if isinstance(n, list) else [n], 4 * copies)
                return spaces.MultiBinary(shape if isinstance(n, list) else shape[0])
            case "text":
                charset = _parse_charset(fields)
                # The set, the list and the index of characters.
                self._charge(256 * len(charset) * copies)
                shortest, longest = _count(fields, "min_length"), _count(fields, "max_length")
                return spaces.Text(longest, min_length=shortest, charset=charset)
            case "simplex":
                shape = self._shape(_field(fields, "shape", list), 0)
                dtype = _dtype(fields, "concentration_dtype", "iuf")
                self._charge(math.prod(shape[-1:]) * dtype.itemsize * copies)
                concentration = _unpack(fields, "concentration", shape[-1:], dtype)
                return Simplex(shape, concentration, _dtype(fields, "dtype", "biuf"))
            case "custom":
                return _build_custom(fields)
        raise ValueError(f"the type {kind[:40]!r} is unknown; a later release of rolloutd may read it")

    def _shape(self, lengths: list[Any], bytes_an_element: int) -> tuple[int, ...]:
        if len(lengths) > _MAX_AXES or any(type(n) is not int or not 0 <= n < 2**31 for n in lengths):
            raise ValueError("its shape is not a list of lengths that NumPy could use")
        self._charge(math.prod(lengths) * bytes_an_element)
        return tuple(lengths)

    def _charge(self, size: int) -> None:
        self._bytes += size
        if self._bytes > MAX_REBUILT_BYTES:
            raise ValueError(f"it would take more than {MAX_REBUILT_BYTES // 2**20} MiB of memory")


def _build_box(fields: dict[str, Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Space[Any]:
    low, high = _unpack(fields, "low", shape, dtype), _unpack(fields, "high", shape, dtype)
    box = spaces.Box(low, high, shape, dtype.type)
    for name in ("bounded_below", "bounded_above"):
        if name in fields:
            setattr(box, name, _unpack(fields, name, shape, np.dtype(bool)))
    return box


def _build_discrete(fields: dict[str, Any]) -> Space[Any]:
    dtype = _dtype(fields, "dtype", "iu")
    n, start = elements.parse_numbers([_count(fields, "n"), _field(fields, "start", int)], dtype)
    if n == 0:
        raise ValueError("'n' must be positive")
    # Set afterwards, because the constructor of gymnasium 1.1 takes no dtype.
    space = spaces.Discrete(1)
    space.dtype, space.n, space.start = dtype, n, start
    return space


def _build_dict(cls: type[spaces.Dict], pairs: list[tuple[Any, Any]], fields: dict[str, Any]) -> Space[Any]:
    # Given as pairs, keys keep their order.
    space = cls(pairs)
    if len(space.spaces) != len(pairs):
        raise ValueError("a key appears twice")
    # Set afterwards, because older constructors would take it for a key.
    if "sort_keys" in fields:
        space.sort_keys = _field(fields, "sort_keys", bool)
    return space


def _build_custom(fields: dict[str, Any]) -> Space[Any]:
    shape = None if fields.get("shape") is None else _field(fields, "shape", list)
    if any(length is not None and type(length) is not int for length in shape or ()):
        raise ValueError("its shape is not a list of lengths")
    dtype = None if fields.get("dtype") is None else elements.parse_dtype(fields["dtype"])
    return Described(_field(fields, "class", str), _field(fields, "repr", str), shape, dtype)


def _parse_charset(fields: dict[str, Any]) -> Any:
    charset = tagged.from_plain(fields.get("charset"))
    if not isinstance(charset, str | list) or not all(isinstance(item, str) for item in charset):
        raise TypeError("'charset' is missing or is not text")
    return charset


def _unpack(fields: dict[str, Any], name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    match fields.get(name):
        case None:
            raise ValueError(f"{name!r} is missing")
        case {"zlib": str(text)}:
            size = math.prod(shape) * dtype.itemsize
            inflater = zlib.decompressobj()
            # One byte more than is due shows an excess, and a limit of zero would mean no limit.
            data = inflater.decompress(base64.b64decode(text, validate=True), size + 1)
            if len(data) != size or not inflater.eof or inflater.unused_data:
                raise ValueError(f"{name!r} does not inflate to the {size} bytes of its shape")
            return elements.parse_bytes(data, dtype).reshape(shape)
        case list(numbers):
            return elements.parse_numbers(numbers, dtype).reshape(shape)
        case number:
            return np.full(shape, elements.parse_numbers([number], dtype)[0], dtype)


def _field(fields: dict[str, Any], name: str, kind: type[T]) -> T:
    value = fields.get(name)
    if type(value) is not kind:
        raise TypeError(f"{name!r} is missing or is no {kind.__name__}")
    return value


def _count(fields: dict[str, Any], name: str) -> int:
    count = _field(fields, name, int)
    if count < 0:
        raise ValueError(f"{name!r} is negative")
    return count


def _dtype(fields: dict[str, Any], name: str, kinds: str) -> np.dtype[Any]:
    dtype = elements.parse_dtype(fields.get(name))
    if dtype.kind not in kinds:
        raise ValueError(f"this type of space cannot have the dtype {dtype}")
    return dtype
