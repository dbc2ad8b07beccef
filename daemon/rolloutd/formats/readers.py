"""The reader for a file that rolloutd wrote, whatever its format."""

from collections.abc import Collection
from typing import Any, Protocol

from rolloutd.columns.batch import Batch
from rolloutd.formats import json_lines, parquet
from rolloutd.formats.metadata import FileMetadata

JSON_SUFFIX = json_lines.SUFFIX
SUFFIXES = (parquet.SUFFIX, JSON_SUFFIX)


class Reader(Protocol):
    metadata: FileMetadata
    group_rows: list[int]

    def read(self, group: int, columns: Collection[str]) -> Batch:
        """A row group, with these columns in the file's order and every `new_obs` filled in."""


def open_reader(source: Any, name: str) -> Reader:
    """`name` is the file's path or URL. Raises `ForeignFileError` for a file that something else wrote."""
    return (json_lines.JsonReader if name.endswith(JSON_SUFFIX) else parquet.ParquetReader)(source, name)
