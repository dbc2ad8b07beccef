"""Compresses large batches before they are sent. For images, that costs less than sending them as they are."""

from collections.abc import Sequence
from typing import NamedTuple

import lz4.frame

from rolloutd.columns.batch import Batch, Flat, flat
from rolloutd.columns.layout import Layout
from rolloutd.protocol import frames

# From this size a batch is worth a frame of its own, and the fixed costs of eliding and compressing.
LARGE_BYTES = 256 << 10
_WORTHWHILE_RATIO = 3
# After a batch that did not shrink by that ratio, this many of its table's batches are sent uncompressed.
_SKIPPED_BATCHES = 64


class Compressed(NamedTuple):
    """A frame's body as one LZ4 frame, and the sizes of the buffers in it."""

    data: bytes
    sizes: list[int]

    def batch(self, layout: Layout, rows: int) -> Batch:
        return Batch(layout, rows, frames.split_body(flat(lz4.frame.decompress(self.data)), self.sizes))


class Compressor:
    """Any thread may use a compressor. A race on a table's count only moves its next try."""

    def __init__(self) -> None:
        self._skips: dict[str, int] = {}

    def compress(self, table: str, batch: Batch) -> Compressed | None:
        """Returns None if compressing does not pay."""
        if batch.nbytes < LARGE_BYTES:
            return None
        if skips := self._skips.get(table):
            self._skips[table] = skips - 1
            return None
        sizes = [len(buffer) for buffer in batch.buffers]
        size = frames.body_size(sizes)
        encoder = lz4.frame.LZ4FrameCompressor(lz4.frame.BLOCKSIZE_MAX256KB, auto_flush=True)
        parts = [encoder.begin(size), *map(encoder.compress, _runs(batch.buffers)), encoder.flush()]
        if sum(map(len, parts)) * _WORTHWHILE_RATIO > size:
            self._skips[table] = _SKIPPED_BATCHES
            return None
        return Compressed(b"".join(parts), sizes)


def _runs(buffers: Sequence[Flat]) -> list[Flat | bytes]:
    """Join the small buffers and leave the large ones, because each call to lz4 releases and retakes the GIL."""
    runs: list[Flat | bytes] = []
    small: list[memoryview | bytes] = []
    for buffer in buffers:
        if len(buffer) < 1 << 16:
            small.append(buffer.data)
        else:
            runs += (b"".join(small), buffer)
            small = []
        small.append(bytes(frames.padding(len(buffer))))
    return [run for run in (*runs, b"".join(small)) if len(run)]
