"""Bounds on what a pickle's dict keys and set members cost to hash.

Text hashes differently in each process. Other keys can be chosen to collide, which makes a dict quadratic.
"""

from typing import Any

import numpy as np

_SALTED = (str, bytes)
_ATOMS = (str, bytes, int, float, complex, type(None), np.generic)
# Ordinary keys stay below this bound, although 35 floats that are powers of two share a hash.
_MAX_ALIKE = 64
_MAX_PARTS = 64
# Even keys with different hashes can each be made to probe all before them. This allows 185,000 in one dict.
_MAX_PROBES = 1 << 34


def is_simple(key: object) -> bool:
    """Whether it is text, or a number that is its own hash."""
    return type(key) in _SALTED or (type(key) is int and key.bit_length() < 61)


class Keys:
    """The keys of one pickle."""

    def __init__(self) -> None:
        # As text, the hashes themselves cannot be made to collide.
        self._by_hash: dict[str, set[Any]] = {}
        self._probes = 0

    def vet(self, keys: list[Any], held: int) -> int:
        """Check new keys for a container that has `held` already. Returns how many of them took memory here."""
        kept = 0
        for before, key in enumerate(keys, held):
            if type(key) in _SALTED:
                continue
            self._probes += before
            if self._probes > _MAX_PROBES:
                raise ValueError("it has too many keys that are not text")
            if not is_simple(key):
                self._keep(key)
                kept += 1
        return kept

    def _keep(self, key: Any) -> None:
        _check_parts(key)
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
