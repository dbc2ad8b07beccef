"""Compresses images before they are sent. That costs less than sending them, and the file takes the same pages."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from rolloutd.columns import paged
from rolloutd.columns.batch import Batch
from rolloutd.columns.paged import CompressedPage, PagedBuffer

# From this size a buffer is worth the fixed costs of eliding and compressing.
LARGE_BYTES = 256 << 10
# Narrower columns hold numbers, which the daemon would have to decode again.
_MIN_ROW_BYTES = 1 << 10
_WORTHWHILE_RATIO = 3
# After a buffer has not shrunk by that ratio, it is sent uncompressed in this many batches.
_SKIPPED_BATCHES = 64


class Compressor:
    """Any thread may use a compressor. A race on a buffer's count only moves its next try."""

    def __init__(self) -> None:
        self._skips: dict[tuple[str, int], int] = {}

    def compress(self, table: str, batch: Batch, min_bytes: int, starts: Sequence[int] = ()) -> Batch:
        """The batch with a `PagedBuffer` in place of each buffer for which that pays. Pages stay as they are.

        `starts` are rows whose `obs` is no row's `new_obs`. Each gets a page of its own, so that a file can use the
        page after it for both columns.
        """
        buffers, min_bytes = list(batch.buffers), max(min_bytes, batch.rows * _MIN_ROW_BYTES)
        for number, buffer in enumerate(buffers):
            if isinstance(buffer, PagedBuffer):
                buffers[number] = PagedBuffer([_page(run) for run in paged.runs(buffer)])
            elif min_bytes <= len(buffer) <= paged.MAX_PAGE_BYTES:
                buffers[number] = self._try((table, number), buffer, batch.rows, starts)
        return Batch(batch.layout, batch.rows, buffers)

    def _try(self, key: tuple[str, int], buffer: Any, rows: int, starts: Sequence[int]) -> Any:
        if skips := self._skips.get(key):
            self._skips[key] = skips - 1
            return buffer
        width = len(buffer) // rows
        bounds = [0]
        for start, stop in pairwise([*starts, rows]) if len(buffer) == rows * width else ():
            if (stop - start - 1) * width >= paged.MIN_PAGE_BYTES:
                bounds += start * width, (start + 1) * width
        pages = [_page(buffer[start:stop]) for start, stop in pairwise([*bounds, len(buffer)]) if start < stop]
        if sum(len(page.data) for page in pages) * _WORTHWHILE_RATIO > len(buffer):
            self._skips[key] = _SKIPPED_BATCHES
            return buffer
        # Joining batches compares each one's first row with the row before it.
        pages[0].known = buffer[: min(width, len(pages[0]))].copy()
        return PagedBuffer(pages)


def _page(run: Any) -> CompressedPage:
    return CompressedPage(paged.compress(run) if isinstance(run, np.ndarray) else run.data, len(run))
