"""What a table's files are called."""

import re
from dataclasses import dataclass, replace
from typing import Self

from rolloutd.formats.metadata import FileMetadata
from rolloutd.formats.readers import SUFFIXES

_FILE_NAME = re.compile(r"([0-9a-f]{20})((?:\.[0-9a-f]+)*)-([0-9]{12,20})(\.[a-z]+)")


@dataclass(frozen=True)
class FileName:
    """The name of a published file: `<log>-<first row>.<format>`, which `str` gives.

    Where another file has taken that name, a variant follows the log's id, as in `<log>.<variant>-<first row>.json`.
    """

    log: str
    first_row: int
    format: str
    variants: tuple[str, ...] = ()

    @classmethod
    def of(cls, metadata: FileMetadata, file_format: str) -> Self:
        return cls(metadata.ranges[0].log, metadata.ranges[0].start, file_format)

    @classmethod
    def parse(cls, name: str) -> Self | None:
        """None for a name that rolloutd would not give."""
        match = _FILE_NAME.fullmatch(name)
        if match is None or match[4] not in SUFFIXES:
            return None
        return cls(match[1], int(match[3]), match[4][1:], tuple(match[2].split(".")[1:]))

    def with_variant(self, variant: str) -> Self:
        return replace(self, variants=(*self.variants, variant))

    def __str__(self) -> str:
        return f"{'.'.join((self.log, *self.variants))}-{self.first_row:012d}.{self.format}"


def is_data_file(name: str) -> bool:
    """Whether a file of this name in a table's folder is one of the table's.

    Every Parquet file that is not hidden is, since a glob would read it. Anyone may keep JSON beside the data, so a
    file of another format counts only under a name that rolloutd gives.
    """
    return (name.endswith(".parquet") and not name.startswith(".")) or FileName.parse(name) is not None
