"""An `Image` leaf's frames in small pages, so that one frame can be read without the others."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from rolloutd.columns.batch import LENGTH, offsets
from rolloutd.formats.parquet.levels import Levels

# A page ends with the row that brings it to this size. A camera's frame so has a page of its own.
_PAGE_BYTES = 32 << 10
_LENGTH = LENGTH.itemsize


def split(files: Sequence[bytes], levels: Levels) -> Iterator[tuple[bytes, Levels]]:
    """Each page's plain bytes, and its levels."""
    rows = np.arange(levels.slots) if levels.repetitions is None else np.flatnonzero(levels.repetitions == 0)
    slots = np.append(rows, levels.slots)
    values = slots if levels.definitions is None else offsets(levels.definitions == levels.height)[slots]
    sizes = offsets(np.fromiter(map(len, files), np.int64, len(files)))[values]
    bounds = [0]
    while bounds[-1] < len(rows):
        bounds.append(min(int(sizes.searchsorted(sizes[bounds[-1]] + _PAGE_BYTES)), len(rows)))
    for start, stop in pairwise(bounds):
        own = levels.part(int(slots[start]), int(slots[stop]))
        parts = [own.encoded]
        for file in files[values[start] : values[stop]]:
            parts += len(file).to_bytes(_LENGTH, "little"), file
        yield b"".join(parts), own


def files_in(page: memoryview, is_in_list: bool) -> list[bytes]:
    """The runs of levels have their lengths before them, just as the frames that follow do."""
    found = []
    while page:
        stop = _LENGTH + int.from_bytes(page[:_LENGTH], "little")
        if stop > len(page):
            raise ValueError("a frame is cut short")
        found.append(page[_LENGTH:stop].tobytes())
        page = page[stop:]
    return found[1 + is_in_list :]
