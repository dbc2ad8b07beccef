"""A space from its description, which may come from anyone, so time and memory are bounded."""

import base64
import math
import zlib
from typing import Any, TypeVar

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from rolloutd.columns import elements, tagged
from rolloutd.columns.spaces.describing import MAX_DEPTH
from rolloutd.columns.spaces.extra import Described, FlexDict, Repeated, Simplex
from rolloutd.errors import DatasetError

T = TypeVar("T")

# A rebuilt space may take this much, which holds five 4K cameras. Gymnasium keeps a Box's bounds at full size,
# however short their description.
MAX_REBUILT_BYTES = 512 * 2**20
# Each space is charged this much, which bounds their number and so the time that rebuilding takes.
_BYTES_A_SPACE = 16 * 2**10
# NumPy's own limit.
_MAX_AXES = 64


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
                # Each element has two bounds and two flags.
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
                # A batched MultiDiscrete becomes a Box.
                shape = self._shape(_field(fields, "shape", list), (2 * dtype.itemsize + 2) * copies)
                nvec, start = _unpack(fields, "nvec", shape, dtype), _unpack(fields, "start", shape, dtype)
                return spaces.MultiDiscrete(nvec, dtype=dtype.type, start=start)
            case "multi_binary":
                n = fields.get("n")
                shape = self._shape(n if isinstance(n, list) else [n], 4 * copies)
                return spaces.MultiBinary(shape if isinstance(n, list) else shape[0])
            case "text":
                charset = _parse_charset(fields)
                # Gymnasium keeps a set, a list and an index of the characters.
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
    # This is set afterwards, because the constructor of gymnasium 1.1 takes no dtype.
    space = spaces.Discrete(1)
    space.dtype, space.n, space.start = dtype, n, start
    return space


def _build_dict(cls: type[spaces.Dict], pairs: list[tuple[Any, Any]], fields: dict[str, Any]) -> Space[Any]:
    # Given as pairs, keys keep their order.
    space = cls(pairs)
    if len(space.spaces) != len(pairs):
        raise ValueError("a key appears twice")
    # This is set afterwards, because older constructors would take it for a key.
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
