"""Whether two files can belong to one table. Each function gives the first conflict, or None if there is none."""

from collections.abc import Mapping
from typing import Any

from rolloutd.columns.layout import Layout, merge
from rolloutd.errors import ColumnError
from rolloutd.names import shorten


def column_conflict(one: Layout, other: Layout) -> str | None:
    try:
        merge(one, other)
    except ColumnError as error:
        return str(error)
    return None


def space_conflict(one: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    """A writer need not give spaces, so only those that both sides have are compared."""
    for role, space in one.items():
        if space != other.get(role, space) and _unordered(space) != _unordered(other[role]):
            return f"the {role} space is {shorten(space, 300)} in one and {shorten(other[role], 300)} in the other"
    return None


def _unordered(space: Any) -> Any:
    """A space's description without the order of its dicts' keys, since values are stored by key."""
    if isinstance(space, list):
        return list(map(_unordered, space))
    if not isinstance(space, dict):
        return space
    fields = {name: _unordered(value) for name, value in space.items() if name != "sort_keys"}
    if fields.get("type") in ("dict", "flex_dict"):
        fields["spaces"] = {repr(key): inner for key, inner in fields["spaces"]}
    return fields
