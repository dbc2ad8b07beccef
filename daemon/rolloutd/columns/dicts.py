"""Many dicts held by key, as a vector environment gives its infos, and their JSON without a dict for each."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rolloutd.columns import tagged

# The arrays in which gymnasium gathers Python's own numbers.
_PYTHON_DTYPES = frozenset(map(np.dtype, (int, float, bool)))
# Such a key needs no escape in JSON, and makes no tag.
_PLAIN_KEY = re.compile(r"[ !#%-\[\]-~]+")

_encode_lines = msgspec.json.Encoder().encode_lines


class Member(NamedTuple):
    """One key's values. `mask` has a byte for each dict, which is 1 if it has the key. It is None if all do."""

    values: Any
    mask: bytes | None
    # A value without an entry for each dict, such as a simulator's clock, goes to them all.
    is_shared: bool


class Dicts:
    """`given` has each key's values, in an array, a list or a dict like itself, and under `_key` it may have a mask."""

    def __init__(self, given: dict[Any, Any], count: int) -> None:
        self.given = given
        self.count = count

    def __getitem__(self, index: int) -> dict[Any, Any]:
        members = self.members.items()
        return {key: _entry(member, index) for key, member in members if not member.mask or member.mask[index]}

    def __iter__(self) -> Iterator[dict[Any, Any]]:
        return map(self.__getitem__, range(self.count))

    @cached_property
    def members(self) -> dict[Any, Member]:
        masks, members = self._masks(), {}
        for key, values in self.given.items():
            if key not in masks:
                mask = np.asarray(self.given[f"_{key}"]).tobytes() if f"_{key}" in masks else None
                values = Dicts(values, self.count) if type(values) is dict else values
                members[key] = Member(values, mask, not isinstance(values, Dicts) and _length(values) != self.count)
        return members

    def _masks(self) -> dict[str, Any]:
        """The key that each mask is for. A leading underscore is not enough, since environments have such keys too."""
        return {f"_{key}": key for key in self.given if _is_mask(self.given.get(f"_{key}"), self.count)}

    def only(self, keeps: Callable[[Any], bool]) -> "Dicts":
        masks = self._masks()
        return Dicts({key: values for key, values in self.given.items() if keeps(masks.get(key, key))}, self.count)

    def has_only_numbers(self) -> bool:
        """Whether `dumps` can be called."""
        return all(
            type(key) is str
            and _PLAIN_KEY.fullmatch(key)
            and (values.has_only_numbers() if isinstance(values, Dicts) else tagged.is_numbers(values))
            for key, (values, _, _) in self.members.items()
        )

    def dumps(self) -> list[bytes]:
        """`tagged.dumps` of each dict."""
        return _encode_lines(self._plain()).split(b"\n")[:-1]

    def _plain(self) -> list[Any]:
        """Structs stand in for the dicts, since they are much faster to make."""
        columns = []
        for values, mask, is_shared in self.members.values():
            if is_shared:
                plain = [tagged.to_plain(values)] * self.count
            elif isinstance(values, Dicts):
                plain = values._plain()
            else:
                plain = tagged.to_plain_each(values, _are_python_numbers(values))
            if mask and 0 in mask:
                plain = [value if has else msgspec.UNSET for value, has in zip(plain, mask, strict=True)]
            columns.append(plain)
        return list(map(_struct(tuple(self.members)), *columns)) if columns else [{}] * self.count


@lru_cache(maxsize=256)
def _struct(keys: tuple[str, ...]) -> type:
    names = {f"field_{number}": key for number, key in enumerate(keys)}
    return msgspec.defstruct("Info", list(names), rename=names, gc=False)


def _length(values: Any) -> int | None:
    has_rows = values.ndim if isinstance(values, np.ndarray) else isinstance(values, list | tuple)
    return len(values) if has_rows else None


def _is_mask(value: Any, count: int) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.dtype.kind == "b" and value.shape == (count,))
    return isinstance(value, list) and len(value) == count and set(map(type, value)) <= {bool, np.bool_}


def _entry(member: Member, index: int) -> Any:
    values = member.values
    return (
        values
        if member.is_shared
        else values[index : index + 1].tolist()[0]
        if _are_python_numbers(values)
        else values[index]
    )


def _are_python_numbers(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype in _PYTHON_DTYPES
