"""The limits of a layout, and checking one that came from outside against them."""

import math

import numpy as np

from rolloutd.columns.layout import (
    ARROW_DTYPES,
    CELL_DTYPES,
    GRAPH_KEYS,
    RUN_ID,
    WRITTEN_AT,
    Array,
    Image,
    Json,
    Layout,
    Node,
    Optional,
    Ragged,
    Struct,
    children,
    describe,
    join_path,
    walk,
)
from rolloutd.errors import ColumnError, LimitError
from rolloutd.names import shorten

MAX_DIMENSIONS = 30
# No frame can hold a larger sample, and Arrow's offsets are 32 bits wide.
MAX_ARRAY_BYTES = 1 << 30
# No daemon may allow more nesting, because each level takes up to three of the levels that Parquet readers follow.
MAX_NESTING = 24
# A footer repeats a column's whole path for each row group.
MAX_PATH_LENGTH = 1024

# Each codec's dtypes, numbers of channels and longest side.
CODECS = {"png": (("uint8", "uint16"), (1, 2, 3, 4), 1_000_000), "jpeg": (("uint8",), (1, 3), 65_500)}
QUALITIES = range(1, 101)


def check_layout(layout: Layout, max_nesting: int, max_columns: int) -> None:
    """Refuse a layout that came from outside and cannot be stored, or is past a limit."""
    if layout.form != "dict" or not layout.fields:
        raise ColumnError("a batch needs at least one column")
    for field in layout.fields:
        if not isinstance(field.key, str) or not field.key:
            raise ColumnError(f"a column's name must be text and not empty; got {shorten(field.key)}")
        if field.key.lower() in (RUN_ID, WRITTEN_AT):
            raise ColumnError(f"column {field.key!r} is added to every row by rolloutd; rename or drop yours")
    _check(layout, "", max_nesting + 1)
    count = sum(not children(node) for node in walk(layout))
    if count > max_columns:
        raise LimitError(
            f"the batch has {count} columns, nested ones included, and limits.max_columns is {max_columns}; "
            "gather them into arrays or raise the limit"
        )


def _check(node: Node, path: str, levels: int) -> None:
    if len(path) > MAX_PATH_LENGTH:
        raise LimitError(f"column {shorten(path)} has a name of over {MAX_PATH_LENGTH} characters; shorten its keys")
    if isinstance(node, Array):
        _check_array(node, path)
        if isinstance(node, Image):
            _check_image(node, path)
    elif levels == 0 and children(node):
        raise LimitError(f"column {shorten(path)} is nested past limits.max_nesting; flatten it")
    elif isinstance(node, Struct):
        _check_fields(node, path)
        for field in node.fields:
            _check(field.node, join_path(path, field.key), levels - 1)
    elif isinstance(node, Ragged | Optional):
        if isinstance(node, Optional) and isinstance(node.item, Optional | Json):
            raise ColumnError(f"column {shorten(path)} can hold None already, so it cannot be optional")
        _check(node.item, path, levels - 1)


def _check_array(node: Array, path: str) -> None:
    if node.dtype not in ARROW_DTYPES and not (node.cell and node.dtype in CELL_DTYPES):
        raise ColumnError(
            f"column {shorten(path)} has dtype {shorten(node.dtype)}, which cannot be stored; "
            "use a bool, integer, float or complex dtype (times as int64)"
        )
    extent = math.prod(max(length, 1) for length in node.shape[:MAX_DIMENSIONS])
    too_large = extent * np.dtype(node.dtype).itemsize > MAX_ARRAY_BYTES
    if len(node.shape) > MAX_DIMENSIONS or min(node.shape, default=0) < 0 or too_large:
        raise ColumnError(
            f"column {shorten(path)} has shape {shorten(node.shape)}, which cannot be stored: "
            f"an array has at most {MAX_DIMENSIONS} dimensions and 1 GiB"
        )


def _check_image(node: Image, path: str) -> None:
    if node.codec not in CODECS or not node.cell or node.quality not in (QUALITIES if node.is_lossy else [None]):
        raise ColumnError(f"column {shorten(path)} has a codec or quality that is not known here; upgrade rolloutd")
    dtypes, channels, side = CODECS[node.codec]
    has_shape = len(node.shape) > 1 and node.shape[2:] in [(), *zip(channels)]
    if not (has_shape and node.dtype in dtypes and all(0 < length <= side for length in node.shape)):
        raise ColumnError(
            f"column {shorten(path)} is {describe(node.as_cell())}, which {node.codec.upper()} cannot hold. It takes "
            f"{' or '.join(dtypes)} as [height, width] or with {' or '.join(map(str, channels))} channels last, and "
            f"sides of up to {side:,}; convert or transpose the frames, or leave the codec out"
        )


def _check_fields(node: Struct, path: str) -> None:
    keys = [field.key for field in node.fields]
    names = [str(key) for key in keys]
    where = f"column {shorten(path)}" if path else "the batch"
    if len(set(names)) < len(names):
        raise ColumnError(f"{where} has two keys that read the same as text, among {shorten(keys)}; rename one")
    if any(isinstance(key, int) and not -(1 << 63) <= key < 1 << 63 for key in keys):
        raise ColumnError(f"{where} has an integer key past 64 bits, among {shorten(keys)}; make it text")
    if any("\0" in name for name in names):
        raise ColumnError(f"{where} has a key with a NUL character, among {shorten(keys)}; rename it")
    if node.form == "one_of":
        first, *choices = children(node) or (None,)
        fits = first == Array("int64") and all(isinstance(choice, Optional) for choice in choices)
        fits = fits and keys == ["index", *range(len(choices))]
    else:
        fits = keys == {"dict": keys, "tuple": list(range(len(keys))), "graph": list(GRAPH_KEYS)}[node.form]
    if not fits:
        raise ColumnError(f"{where} is a {node.form}, which cannot have the fields {shorten(keys)}")
