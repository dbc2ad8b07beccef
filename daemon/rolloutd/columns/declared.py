"""What a caller can say about a column in `columns=`, before its first value shows."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from rolloutd.columns.checking import CODECS, QUALITIES
from rolloutd.columns.images import Codec
from rolloutd.columns.layout import ARROW_DTYPES, CELL_DTYPES, Bytes, Json, Node, Text, join_path
from rolloutd.errors import UsageError
from rolloutd.names import shorten

_NOT_NUMBERS: dict[Any, Node] = {
    str: Text(),
    "str": Text(),
    "text": Text(),
    bytes: Bytes(),
    "bytes": Bytes(),
    "json": Json(),
}
_DEFAULT_QUALITY = 95


@dataclass(frozen=True, eq=False)  # NumPy takes float64 for equal to None
class Column:
    """A column's type. What is left out is taken from the first batch.

    `dtype` is a NumPy dtype, `str`, `bytes`, or "json" for any value. `shape` is that of one sample or,
    where the column is `ragged`, of one of its items. An `optional` column may be None or left out.
    `cell` stores an array as its bytes, which is the default for images. With `round`, a number that the dtype
    cannot hold becomes the nearest that it can. A `codec` stores each frame of an image as "png", which is lossless,
    or as "jpeg", which is lossy and has a `quality` from 1 to 100, by default 95.
    """

    dtype: Any = None
    shape: tuple[int, ...] | None = None
    _: KW_ONLY
    ragged: bool = False
    optional: bool = False
    cell: bool | None = None
    round: bool = False
    codec: str | None = None
    quality: int | None = None

    def __post_init__(self) -> None:
        self._check_codec()
        if self.shape is not None:
            shape = tuple(self.shape) if isinstance(self.shape, tuple | list) else (self.shape,)
            if not all(isinstance(length, int | np.integer) and length >= 0 for length in shape):
                raise UsageError(
                    f"a shape is a tuple of lengths; got {shorten(self.shape)}. "
                    "Say ragged=True where the first length varies"
                )
            object.__setattr__(self, "shape", shape)
        if self.dtype is not None and self.plain_node() is None:
            try:
                dtype = np.dtype(self.dtype).newbyteorder("=")
            except (TypeError, ValueError):
                dtype = np.dtype(object)
            if dtype.name not in ARROW_DTYPES | CELL_DTYPES:
                raise UsageError(f'{shorten(self.dtype)} is not a numeric dtype, str, bytes or "json"')
            object.__setattr__(self, "dtype", np.dtype(dtype.name))
        if self.round and self.plain_node() is not None:
            raise UsageError(f"only numbers can be rounded, and this column holds {shorten(self.dtype)}")

    def _check_codec(self) -> None:
        if self.codec not in (None, *CODECS):
            raise UsageError(f'codec is "png" or "jpeg"; got {shorten(self.codec)}')
        if self.codec and (self.cell is False or self.plain_node() is not None):
            raise UsageError("a codec stores arrays of pixels as bytes, so it goes with no other dtype, nor cell=False")
        if self.codec == "jpeg":
            quality = _DEFAULT_QUALITY if self.quality is None else self.quality
            if isinstance(quality, bool) or quality not in QUALITIES:
                raise UsageError(f"quality is a whole number from 1 to 100; got {shorten(quality)}")
            object.__setattr__(self, "quality", int(quality))
        elif self.quality is not None:
            raise UsageError('quality goes with codec="jpeg", which alone is lossy')

    def is_unspecified(self) -> bool:
        return self.dtype is None and self.shape is None and self.cell is None and not self.ragged

    def plain_node(self) -> Node | None:
        """The node for text, bytes or JSON; None for numbers."""
        return _NOT_NUMBERS.get(self.dtype) if isinstance(self.dtype, str | type) else None


def is_space(value: object) -> bool:
    """This looks at the names of the value's classes, so that a writer without spaces never imports gymnasium."""
    return any(base.__name__ == "Space" and "gym" in base.__module__ for base in type(value).__mro__)


def parse(columns: Mapping[Any, Any], path: str = "") -> dict[Any, Any]:
    """`columns=` with each entry as a `Column`, a gymnasium space, or a dict of these."""
    if not isinstance(columns, Mapping):
        raise UsageError(f"columns= maps each name to a dtype, a Column or a space; got {shorten(columns)}")
    result: dict[Any, Any] = {}
    for key, value in columns.items():
        if isinstance(value, Column) or is_space(value):
            result[key] = value
        elif isinstance(value, Mapping):
            result[key] = parse(value, join_path(path, key))
        else:
            try:
                result[key] = Column(*value) if isinstance(value, tuple) and len(value) == 2 else Column(value)
            except UsageError as error:
                raise UsageError(f"columns[{join_path(path, key)!r}]: {error}") from None
    return result


def split_codecs(columns: Mapping[Any, Any], path: str = "") -> tuple[dict[Any, Any], dict[str, Codec]]:
    """Parsed `columns=` without its codecs, and those by dotted name.

    An entry that names only a codec is left out of the first, so that a space still gives that column's types.
    """
    hints: dict[Any, Any] = {}
    codecs: dict[str, Codec] = {}
    for key, value in columns.items():
        if isinstance(value, dict) and value:
            value, inner = split_codecs(value, join_path(path, key))
            codecs |= inner
            if not value:
                continue
        elif isinstance(value, Column) and value.codec:
            codecs[join_path(path, key)] = value.codec, value.quality
            value = replace(value, codec=None, quality=None)
            if value.is_unspecified() and not (value.optional or value.round):
                continue
        hints[key] = value
    return hints, codecs
