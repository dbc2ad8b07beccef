"""Parquet's repetition and definition levels, which tell where in its rows a leaf column's values lie.

A column has a *slot* for each value, and one for each absent value or empty list above it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.batch import Flat, offsets
from rolloutd.formats.parquet.thrift import varint


@dataclass
class Levels:
    """`depth` and `height` are the greatest repetition and definition level that the schema allows here."""

    slots: int
    depth: int = 0
    height: int = 0
    # None while `depth` is 0.
    repetitions: Flat | None = None
    # None while every slot has a value.
    definitions: Flat | None = None

    @property
    def values(self) -> int:
        return self.slots if self.definitions is None else int(np.count_nonzero(self.definitions == self.height))

    def optional(self, present: NDArray[np.bool_] | None) -> "Levels":
        """The levels inside an optional. With None, every value is present."""
        definitions = None
        if self.definitions is not None or not (present is None or present.all()):
            definitions = self._defined(self._by_slot(True if present is None else present, bool))
        return Levels(self.slots, self.depth, self.height + 1, self.repetitions, definitions)

    def lists(self, counts: NDArray[Any] | int) -> "Levels":
        """The levels inside lists of these lengths. One length that stands for all lists must not be 0."""
        starts: Any
        if self.definitions is None and isinstance(counts, int):
            slots, starts, definitions = self.slots * counts, slice(None, None, counts), None
        else:
            counts = self._by_slot(counts, np.int64)
            spans = np.maximum(counts, 1)
            bounds = offsets(spans)
            slots, starts, definitions = int(bounds[-1]), bounds[:-1], self._defined(counts > 0).repeat(spans)
        repetitions = np.full(slots, self.depth + 1, np.uint8)
        repetitions[starts] = 0 if self.repetitions is None else self.repetitions
        return Levels(slots, self.depth + 1, self.height + 1, repetitions, definitions)

    def part(self, start: int, stop: int) -> "Levels":
        repetitions, definitions = (
            None if own is None else own[start:stop] for own in (self.repetitions, self.definitions)
        )
        return Levels(stop - start, self.depth, self.height, repetitions, definitions)

    def _by_slot(self, by_value: Any, dtype: Any) -> NDArray[Any]:
        result = np.zeros(self.slots, dtype)
        result[slice(None) if self.definitions is None else self.definitions == self.height] = by_value
        return result

    def _defined(self, goes_on: NDArray[np.bool_]) -> Flat:
        return goes_on.view(np.uint8) + (np.uint8(self.height) if self.definitions is None else self.definitions)

    @cached_property
    def encoded(self) -> bytes:
        """The levels as they stand at the start of a data page of Parquet's version 1."""
        kinds = (self.repetitions, self.depth), (self.definitions, self.height)
        runs = [_run(levels, most, self.slots) for levels, most in kinds if most]
        return b"".join(len(run).to_bytes(4, "little") + run for run in runs)


def _run(levels: Flat | None, most: int, count: int) -> bytes:
    """One run of the RLE and bit-packing hybrid. What repeats in a packed one is left to the page's codec."""
    if levels is None:
        return varint(count << 1) + bytes([most])
    width, groups = most.bit_length(), -(-count // 8)
    bits = levels
    if width > 1:
        bits = np.empty((count, width), np.uint8)
        for bit in range(width):
            np.bitwise_and(levels, 1 << bit, out=bits[:, bit])
    return varint(groups << 1 | 1) + np.packbits(bits, bitorder="little").tobytes().ljust(groups * width, b"\0")
