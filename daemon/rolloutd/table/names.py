"""What a table's files and folders are called."""

import re
from dataclasses import dataclass, replace
from typing import Self

from rolloutd.formats.metadata import FileMetadata
from rolloutd.formats.registry import FORMATS, format_of
from rolloutd.names import DELETED, LABELS, MODULE_PREFIX, is_module

_FILE_NAME = re.compile(r"([0-9a-f]{20})((?:\.[0-9a-f]+)*)-([0-9]{12,20})\.([a-z0-9]+)")
_VARIANTS = re.compile(r"(?<=^[0-9a-f]{20})(?:\.[0-9a-f]+)+(?=-)")
_MODULE_FOLDER = re.compile(rf"/{MODULE_PREFIX}[^/]*$")
_BESIDE = re.compile(rf"(?:{LABELS}|@[0-9a-f]{{16}})(?=(?:/{MODULE_PREFIX}[^/]*)?$)")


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
        if match is None or match[4] not in FORMATS:
            return None
        return cls(match[1], int(match[3]), match[4], tuple(match[2].split(".")[1:]))

    def with_variant(self, variant: str) -> Self:
        return replace(self, variants=(*self.variants, variant))

    def __str__(self) -> str:
        return f"{'.'.join((self.log, *self.variants))}-{self.first_row:012d}.{self.format}"


def in_row_order(files: list[str]) -> list[str]:
    """Names by log and first row, which a variant would upset. Those that are not ours keep their place by text."""
    return sorted(files, key=lambda name: _VARIANTS.sub("", name))


def is_data_file(name: str) -> bool:
    """Whether a file of this name in a table's folder is one of the table's."""
    file_format = format_of(name)
    if file_format is None or name.startswith("."):
        return False
    return not file_format.needs_own_name or FileName.parse(name) is not None


def is_module_folder(name: str) -> bool:
    return name.startswith(MODULE_PREFIX)


def table_folder(stream: str, table: str, set_aside: str = "") -> str:
    """A table's folder, relative to the output path. Files that cannot go there are `set_aside` by a layout's hash."""
    stream = f"{stream}@{set_aside}" if set_aside else stream
    return f"{stream}/{MODULE_PREFIX}{table}" if is_module(table) else stream + table


def own_folder(folder: str) -> str:
    """The path of a stream's or a module's folder, without the mark of labels or of files that are set aside."""
    return _BESIDE.sub("", folder)


def record_folder(folder: str) -> str:
    """Where the record of deletions is, for any folder of a stream."""
    return _MODULE_FOLDER.sub("", own_folder(folder)) + DELETED
