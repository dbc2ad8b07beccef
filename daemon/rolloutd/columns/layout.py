"""A table's layout: the tree of types that every one of its samples has."""

import hashlib
import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from rolloutd.columns.trees import KeyPath
from rolloutd.errors import ColumnError

ARROW_DTYPES = frozenset(
    {"bool", "float16", "float32", "float64"} | {f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)}
)
# Parquet has no type for these, so they are always byte cells.
CELL_DTYPES = frozenset({"complex64", "complex128", np.dtype(np.longdouble).name}) - ARROW_DTYPES

# From this many elements on, an N-D array is an image, and Parquet takes it 30 times faster as one value.
CELL_ELEMENTS = 1024

# The daemon adds these two to every row.
RUN_ID = "run_id"
WRITTEN_AT = "written_at"


class _Node(msgspec.Struct, frozen=True, cache_hash=True, tag_field="kind", forbid_unknown_fields=True):
    pass


class Array(_Node, frozen=True, tag="array"):
    """A number, or an array whose shape never changes. A `cell` is stored as its bytes."""

    dtype: str
    shape: tuple[int, ...] = ()
    cell: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize


class Image(Array, frozen=True, tag="image"):
    """An array that files hold as PNG or JPEG. A writer sends it as a cell, and a reader gives it as one."""

    codec: str = "png"
    quality: int | None = None

    @property
    def is_lossy(self) -> bool:
        return self.codec == "jpeg"

    def as_cell(self) -> Array:
        return Array(self.dtype, self.shape, True)


class Text(_Node, frozen=True, tag="text"):
    pass


class Bytes(_Node, frozen=True, tag="bytes"):
    pass


class Json(_Node, frozen=True, tag="json"):
    """Any value, as tagged JSON. Empty text stands for the empty dict."""


class Ragged(_Node, frozen=True, tag="ragged"):
    """Any number of items. `form` is how they came: `stacked` is a column of them, not one by one."""

    item: "Node"
    form: Literal["list", "tuple", "stacked"] = "list"


class Optional(_Node, frozen=True, tag="optional"):
    item: "Node"


class Field(msgspec.Struct, frozen=True, cache_hash=True, forbid_unknown_fields=True):
    key: str | int
    node: "Node"


class Struct(_Node, frozen=True, tag="struct"):
    """Fixed fields. A `graph` has `GRAPH_KEYS`; a `one_of` has `index` and then an optional field a choice."""

    fields: tuple[Field, ...]
    form: Literal["dict", "tuple", "graph", "one_of"] = "dict"

    def nodes(self) -> dict[str | int, "Node"]:
        return {field.key: field.node for field in self.fields}


Node: TypeAlias = Array | Image | Text | Bytes | Json | Ragged | Optional | Struct
# A layout is the dict at the top, whose fields are the columns.
Layout: TypeAlias = Struct

GRAPH_KEYS = ("nodes", "edges", "edge_links")

T = TypeVar("T")


class NodePosition(NamedTuple):
    """A node, and where it lies. A list or an optional adds no key, so its item has the same `path`."""

    path: KeyPath
    node: Node
    buffer: int  # the number of the node's first buffer in a batch
    above: tuple["NodePosition", ...]  # the lists and optionals that hold the node, outermost first

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def buffers(self) -> slice:
        return slice(self.buffer, self.buffer + buffer_count(self.node))


def array(dtype: np.dtype[np.generic], shape: tuple[int, ...], cell: bool | None = None) -> Array:
    """The node for arrays of this type. Images become byte cells unless `cell` says otherwise."""
    if cell is None:
        cell = len(shape) > 1 and math.prod(shape) >= CELL_ELEMENTS
    return Array(dtype.name, tuple(int(length) for length in shape), cell or dtype.name in CELL_DTYPES)


def children(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Struct):
        return tuple(field.node for field in node.fields)
    return (node.item,) if isinstance(node, Ragged | Optional) else ()


def walk(node: Node) -> Iterator[Node]:
    yield node
    for child in children(node):
        yield from walk(child)


@lru_cache(maxsize=1024)
def positions(node: Node) -> tuple[NodePosition, ...]:
    """The node and every node in it, parents first, in the order of their buffers."""
    return tuple(_positions(NodePosition((), node, 0, ()), children))


@lru_cache(maxsize=1024)
def leaves(node: Node) -> tuple[NodePosition, ...]:
    """The arrays, texts, bytes and JSON values in a node, at any depth."""
    return tuple(at for at in positions(node) if isinstance(at.node, Array | Text | Bytes | Json))


@lru_cache(maxsize=1024)
def tree_leaves(node: Node) -> tuple[NodePosition, ...]:
    """One position for each array that `trees.leaves` finds in the decoded node: only dicts and tuples are opened."""
    return tuple(at for at in _positions(NodePosition((), node, 0, ()), is_tree) if not is_tree(at.node))


@lru_cache(maxsize=1024)
def image_leaves(node: Node) -> tuple[NodePosition, ...]:
    """The cells that every row has one of. Without a codec, a file holds their bytes just as a batch does."""
    return tuple(at for at in leaves(node) if isinstance(at.node, Array) and at.node.cell and not at.above)


@lru_cache(maxsize=1024)
def image_bytes(node: Node) -> int:
    return sum(at.node.nbytes for at in image_leaves(node) if isinstance(at.node, Array))


def is_tree(node: Node) -> bool:
    """Whether a node is decoded as a dict or a tuple of columns, and not as one array."""
    return isinstance(node, Struct) and node.form in ("dict", "tuple")


def _positions(at: NodePosition, opens: Callable[[Node], object]) -> Iterator[NodePosition]:
    yield at
    if not opens(at.node):
        return
    if isinstance(at.node, Ragged | Optional):
        yield from _positions(NodePosition(at.path, at.node.item, at.buffer + 1, (*at.above, at)), opens)
    elif isinstance(at.node, Struct):
        buffer = at.buffer
        for field in at.node.fields:
            yield from _positions(NodePosition((*at.path, field.key), field.node, buffer, at.above), opens)
            buffer += buffer_count(field.node)


def fold(function: Callable[[Node, list[T]], T], node: Node) -> T:
    """Compute a value from the leaves up: `function` gets each node, and the values of that node's children."""
    return function(node, [fold(function, child) for child in children(node)])


def rewrite(function: Callable[[Node], Node], node: Node) -> Node:
    """A copy in which `function` has replaced every node, children before their parent."""

    def rebuilt(old: Node, inner: list[Node]) -> Node:
        if isinstance(old, Struct):
            return function(replace(old, fields=tuple(map(Field, (field.key for field in old.fields), inner))))
        return function(replace(old, item=inner[0]) if isinstance(old, Ragged | Optional) else old)

    return fold(rebuilt, node)


def fixed_arrays(node: Node) -> list[Array] | None:
    """The arrays of a node that has nothing but those and structs, so that all its values have one size."""
    nodes = list(walk(node))
    if not all(isinstance(part, Array | Struct) for part in nodes):
        return None
    return [part for part in nodes if isinstance(part, Array)]


@lru_cache(maxsize=4096)
def buffer_count(node: Node) -> int:
    """How many flat buffers hold this node's values; `batch` says what is in them."""
    return sum(map(own_buffer_count, walk(node)))


def own_buffer_count(node: Node) -> int:
    """How many buffers a node has, without those of its children."""
    return 0 if isinstance(node, Struct) else 2 if isinstance(node, Text | Bytes | Json) else 1


@lru_cache(maxsize=4096)
def has_no_elements(node: Node) -> bool:
    """Whether a node has only empty arrays and structs, so that the layout alone gives its values."""
    arrays = fixed_arrays(node)
    return arrays is not None and not any(array.size for array in arrays)


@lru_cache(maxsize=1024)
def narrow(layout: Layout, columns: frozenset[str | int]) -> Layout:
    """The layout with only these columns, in its own order."""
    return Struct(tuple(field for field in layout.fields if field.key in columns))


def fingerprint(layout: Layout) -> str:
    return hashlib.sha256(msgspec.json.encode(layout)).hexdigest()[:16]


def join_path(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def describe(node: Node) -> str:
    """A node as messages show it, such as `float32[4]` or `{image: uint8[84, 84], goal: text}`."""
    return fold(_describe, node)


def _describe(node: Node, inner: list[str]) -> str:
    match node:
        case Image(dtype, shape, _, codec, quality):
            return f"{dtype}{list(shape)} as {codec.upper()}" + f" (lossy, quality {quality})" * node.is_lossy
        case Array(dtype, shape):
            return dtype + (str(list(shape)) if shape else "")
        case Ragged():
            return f"list of {inner[0]}"
        case Optional():
            return f"optional {inner[0]}"
        case Struct(form="tuple"):
            return f"({', '.join(inner)})"
        case Struct(fields, form):
            members = ", ".join(f"{field.key}: {text}" for field, text in zip(fields, inner, strict=True))
            return ("" if form == "dict" else form) + "{" + members + "}"
    return type(node).__name__.lower()


def merge(one: Layout, other: Layout, evolve: bool = False) -> Layout:
    """The layout that holds the rows of both, in the order of `one`. This alone decides whether two layouts agree.

    They agree when their columns match by name, whatever the order of the keys in any dict. With `evolve`, a column may
    also be absent or optional in one of them, its numbers may be narrower, and images whose codecs differ have none.
    Otherwise a `ColumnError` names the first column that differs.
    """
    if one == other:
        return one
    ours, theirs = one.nodes(), other.nodes()
    fields = []
    for key, either in (ours | theirs).items():
        a, b = ours.get(key), theirs.get(key)
        if a is None or b is None:
            node = nullable(either) if evolve else None
        elif evolve and isinstance(a, Optional) != isinstance(b, Optional):
            node = _merge_nodes(nullable(a), nullable(b), evolve)
        else:
            node = _merge_nodes(a, b, evolve)
        if node is None:
            here, there = ("absent" if each is None else describe(rewrite(_sort_keys, each)) for each in (a, b))
            detail = f"{here} in one and {there} in the other" if here != there else "stored in two ways"
            raise ColumnError(f"column {key!r} is {detail}")
        fields.append(Field(key, node))
    merged = Struct(tuple(fields))
    return one if merged == one else merged


def _merge_nodes(one: Node, other: Node, widens: bool) -> Node | None:
    if widens and one != other:
        one, other = (node.as_cell() if isinstance(node, Image) else node for node in (one, other))
    if isinstance(one, Array) and isinstance(other, Array) and widens and replace(one, dtype=other.dtype) == other:
        wider = np.promote_types(one.dtype, other.dtype)
        is_exact = all(is_widening(np.dtype(each.dtype), wider) for each in (one, other))
        return replace(one, dtype=wider.name) if is_exact else None
    if isinstance(one, Struct) and isinstance(other, Struct):
        ours, theirs = one.nodes(), other.nodes()
        if one.form != other.form or ours.keys() != theirs.keys():
            return None
        nodes = {key: _merge_nodes(node, theirs[key], widens) for key, node in ours.items()}
        fields = tuple(Field(key, node) for key, node in nodes.items() if node is not None)
        return Struct(fields, one.form) if len(fields) == len(nodes) else None
    if isinstance(one, Ragged | Optional) and isinstance(other, Ragged | Optional):
        item = _merge_nodes(one.item, other.item, widens) if replace(one, item=other.item) == other else None
        return None if item is None else replace(one, item=item)
    return one if one == other else None


def _sort_keys(node: Node) -> Node:
    if isinstance(node, Struct) and node.form == "dict":
        return Struct(tuple(sorted(node.fields, key=lambda field: repr(field.key))))
    return node


def is_widening(source: np.dtype[np.generic], target: np.dtype[np.generic]) -> bool:
    """Whether `target` holds every value of `source`. A bool is no number, and float64 rounds a 64-bit integer."""
    rounds = source.kind in "iu" and target.kind in "fc" and source.itemsize == 8
    return source == target or (np.can_cast(source, target) and source.kind != "b" and not rounds)


def nullable(node: Node) -> Node:
    """The node that holds None as well."""
    return node if isinstance(node, Optional | Json) else Optional(node)


@lru_cache(maxsize=1024)
def holds(layout: Layout, other: Layout) -> bool:
    """Whether `layout` takes the rows of `other` without evolving any further."""
    try:
        return merge(layout, other, evolve=True) == layout
    except ColumnError:
        return False
