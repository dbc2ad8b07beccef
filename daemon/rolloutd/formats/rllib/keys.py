"""Bounds on what a pickle's dict keys and set members cost to hash."""

from collections.abc import Iterable
from typing import Any

import numpy as np

# Text hashes differently in each process. Other keys can be chosen to collide, which makes a dict quadratic.
_SALTED = (str, bytes)
_ATOMS = (str, bytes, int, float, complex, type(None), np.generic)
# Honest keys stay below this: 35 floats, all powers of two, share a hash.
_MAX_ALIKE = 64
_MAX_PARTS = 64


class Keys:
    """The keys of one pickle."""

    def __init__(self) -> None:
        self._by_hash: dict[str, set[Any]] = {}

    def vet(self, keys: Iterable[Any]) -> None:
        for key in keys:
            if type(key) not in _SALTED:
                _check_parts(key)
                self._count(key)

    def _count(self, key: Any) -> None:
        # NaNs share a hash with nothing, so they need no care. As text, the hashes themselves cannot collide.
        alike = self._by_hash.setdefault(hex(hash(key)), set())
        alike.add(key)
        if len(alike) > _MAX_ALIKE:
            raise ValueError(f"more than {_MAX_ALIKE} of its keys have the same hash")


def _check_parts(key: Any) -> None:
    parts = [key]
    for part in parts:
        if type(part) in (tuple, frozenset):
            if len(parts) + len(part) > _MAX_PARTS:
                raise ValueError(f"a key has more than {_MAX_PARTS} parts")
            parts.extend(part)
        elif not isinstance(part, _ATOMS):
            raise ValueError(f"it has a {type(part).__name__} in a key")
