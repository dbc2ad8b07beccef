"""Whether files can belong to one table, and the layout that they then have."""

from collections.abc import Iterable, Mapping
from functools import partial, reduce
from typing import Any

from rolloutd.columns.layout import Layout, merge
from rolloutd.errors import ColumnError
from rolloutd.names import shorten
from rolloutd.table.location import Place


class MergedLayout:
    """The layout that holds the rows of all the files that have been added.

    The files of one stream merge by the rules of `evolve` if that stream is among `evolving`, and otherwise they must
    agree. With `union`, all files merge by those rules.
    """

    def __init__(self, evolving: Iterable[str] = (), union: bool = False) -> None:
        self._evolving, self._union = set(evolving), union
        # For each stream, this holds each layout with the first file that has it.
        self._streams: dict[str, dict[Layout, Place]] = {}

    def add(self, stream: str, layout: Layout, place: Place) -> tuple[Place, str] | None:
        """Add a file, unless it conflicts with its stream. The result is then the other file and the conflict."""
        known = self._streams.setdefault("" if self._union else stream, {})
        if layout not in known:
            if conflict := _conflict(layout, known, self._union or stream in self._evolving):
                return conflict
            known[layout] = place
        return None

    def conflict_of_streams(self) -> tuple[Place, Place, str] | None:
        """A file each of two streams whose layouts disagree, and the conflict."""
        (first, model), *others = ((next(iter(known.values())), union_of(known)) for known in self._streams.values())
        return next(((file, first, why) for file, layout in others if (why := column_conflict(layout, model))), None)


def _conflict(layout: Layout, known: Mapping[Layout, Place], evolve: bool) -> tuple[Place, str] | None:
    for other, place in known.items():
        if detail := column_conflict(layout, other, evolve):
            return place, detail
    try:
        union_of([*known, layout])
    except ColumnError as error:
        return next(iter(known.values())), str(error)
    return None


def union_of(layouts: Iterable[Layout]) -> Layout:
    """The layout that holds them all, in the order of the first. Raises `ColumnError` if there is none."""
    distinct, widen = list(dict.fromkeys(layouts)), partial(merge, evolve=True)
    try:
        return reduce(widen, distinct)
    except ColumnError:
        # int32 and uint32 merge to int64, which no float holds. A later layout may have a float that holds each.
        return widen(distinct[0], reduce(widen, reversed(distinct)))


def column_conflict(one: Layout, other: Layout, evolve: bool = False) -> str | None:
    """The first conflict, or None if there is none."""
    try:
        merge(one, other, evolve)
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
