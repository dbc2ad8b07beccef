"""The table of file formats, and what a format's writer and reader must do.

A new format is a writer, a reader and a row in `FORMATS`. Its name is then added to the choices of the setting
`output.format`, since settings are read without loading Arrow.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol, TypeVar

from rolloutd import names
from rolloutd.columns.batch import Batch, Index
from rolloutd.columns.images import codec_leaves
from rolloutd.columns.layout import Layout
from rolloutd.formats.json_lines import JsonReader, JsonWriter
from rolloutd.formats.metadata import FileMetadata
from rolloutd.formats.parquet import ParquetReader, ParquetWriter

_Encoded = TypeVar("_Encoded")


class FileWriter(Protocol[_Encoded]):
    """Writes one file: at least one row group, and then the footer. `sink` is that file, and is empty at first."""

    def encode(self, batch: Batch) -> _Encoded:
        """One row group, which may share the batch's buffers. Any number of threads may call this at once."""

    def add(self, sink: BinaryIO, group: _Encoded) -> None:
        """Append a row group that `encode` has given."""

    def finish(self, sink: BinaryIO, pairs: Mapping[bytes, bytes]) -> None:
        """Write the footer, with these keys and values in it."""


class FileReader(Protocol):
    metadata: FileMetadata
    group_rows: list[int]

    def read(self, group: int, columns: Collection[str], rows: Index | None = None) -> Batch:
        """A row group or some `rows` of it, in the file's order of columns and with every `new_obs` filled in.

        For a dotted name, it has that part of its column, and perhaps the rest. Frames are still encoded.
        """


@dataclass(frozen=True, kw_only=True)
class FileFormat:
    # The value of `output.format`, which the spool's cuts and the files' names also hold.
    name: str
    media_type: str
    # It takes the stored layout, the table's name, the codec, and the columns to compress or None for the default.
    writer: Callable[[Layout, str, str, tuple[str, ...] | None], FileWriter[Any]]
    # It takes an open file and the name that errors give it, and raises `ForeignFileError` for another program's.
    reader: Callable[[Any, str], FileReader]
    # Whether a file may leave out each `new_obs` that repeats the next `obs`.
    holds_sparse: bool
    # Whether a file can take an image's compressed pages as they are.
    holds_pages: bool
    holds_labels: bool
    holds_codecs: bool
    # Whether people keep other files with this suffix beside their data, so that only a name like ours makes one ours.
    needs_own_name: bool
    # The most bytes in a file for each raw byte. A format without a bound is encoded one row group at a time.
    max_growth: int | None

    @property
    def suffix(self) -> str:
        return f".{self.name}"


PARQUET = FileFormat(
    name="parquet",
    media_type="application/vnd.apache.parquet",
    writer=lambda layout, table, codec, columns: ParquetWriter(layout, codec, columns),
    reader=ParquetReader,
    holds_sparse=True,
    holds_pages=True,
    holds_labels=True,
    holds_codecs=True,
    needs_own_name=False,
    # Parquet widens a byte to four, and adds its levels.
    max_growth=6,
)
JSON = FileFormat(
    name="json",
    media_type="application/jsonl",
    writer=lambda layout, table, codec, columns: JsonWriter(table, codec, columns),
    reader=JsonReader,
    # These files are for RLlib, which needs every `new_obs` and knows no labels or codecs.
    holds_sparse=False,
    holds_pages=False,
    holds_labels=False,
    holds_codecs=False,
    needs_own_name=True,
    max_growth=None,
)
FORMATS = {file_format.name: file_format for file_format in (PARQUET, JSON)}
SUFFIXES = tuple(file_format.suffix for file_format in FORMATS.values())


def format_for(wanted: str, table: str, layout: Layout) -> FileFormat:
    """The format of that name, unless only Parquet can hold the table."""
    own = FORMATS[wanted]
    lacks = (table == names.LABELS and not own.holds_labels) or (codec_leaves(layout) and not own.holds_codecs)
    return PARQUET if lacks else own


def format_of(name: str) -> FileFormat | None:
    """The format whose suffix ends this name, path or URL."""
    return FORMATS[name.rpartition(".")[2]] if name.endswith(SUFFIXES) else None
