"""Where the pages of images lie, which a footer tells under a key of our own, since pyarrow shows no `OffsetIndex`."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TypeAlias

import msgspec

KEY = b"rolloutd.pages"

# For a row group, by the number of a leaf: each page's count of images, and its size with its header.
GroupPages: TypeAlias = dict[int, list[tuple[int, int]]]

_groups = msgspec.json.Decoder(list[msgspec.Raw]).decode
_pages = msgspec.json.Decoder(GroupPages).decode


def to_pairs(groups: Sequence[GroupPages]) -> dict[bytes, bytes]:
    return {KEY: msgspec.json.encode(groups)} if any(groups) else {}


class PageIndex:
    """Only the row groups that are read are parsed."""

    def __init__(self, pairs: Mapping[bytes, bytes]) -> None:
        self._text = pairs.get(KEY, b"[]")

    @cached_property
    def _groups(self) -> list[msgspec.Raw]:
        return _groups(self._text)

    def of_group(self, group: int) -> GroupPages:
        return _pages(self._groups[group]) if self._groups else {}
