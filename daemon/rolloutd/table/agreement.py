"""Whether two files can belong to one table. Each function gives the first conflict, or None if there is none."""

from collections.abc import Mapping
from typing import Any

from rolloutd.columns.layout import Layout, merge
from rolloutd.errors import ColumnError
from rolloutd.formats.metadata import FileMetadata
from rolloutd.names import shorten


def conflict(one: FileMetadata, other: FileMetadata) -> str | None:
    return column_conflict(one.layout, other.layout) or space_conflict(one.spaces, other.spaces)


def column_conflict(one: Layout, other: Layout) -> str | None:
    try:
        merge(one, other)
    except ColumnError as error:
        return str(error)
    return None


def space_conflict(one: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    """A writer need not give spaces, so only those that both sides have are compared."""
    for role, space in one.items():
        if space != other.get(role, space):
            return f"the {role} space is {shorten(space, 300)} in one and {shorten(other[role], 300)} in the other"
    return None
