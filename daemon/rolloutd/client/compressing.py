"""Compressing large batches before they are sent. For frames that costs less than carrying them to the daemon."""

from collections.abc import Sequence
from typing import NamedTuple

import lz4.frame

from rolloutd.columns.batch import Batch, Flat, flat
from rolloutd.columns.layout import Layout
from rolloutd.protocol import frames

_WORTHWHILE_RATIO = 3
# After a batch that did not shrink so far, this many of its table go as they are.
_SKIPPED_BATCHES = 64


class Compressed(NamedTuple):
    """A frame's body as one LZ4 frame, and the sizes of the buffers in it."""

    data: bytes
    sizes: list[int]

    def batch(self, layout: Layout, rows: int) -> Batch:
        return Batch(layout, rows, frames.split_body(flat(lz4.frame.decompress(self.data)), self.sizes))


class Compressor:
    """Any thread may use it. A count that two of them get wrong only moves the next try."""

    def __init__(self) -> None:
        self._skips: dict[str, int] = {}

    def compress(self, table: str, buffers: Sequence[Flat]) -> Compressed | None:
        """None where it does not pay."""
        if skips := self._skips.get(table):
            self._skips[table] = skips - 1
            return None
        sizes = [len(buffer) for buffer in buffers]
        size = frames.body_size(sizes)
        encoder = lz4.frame.LZ4FrameCompressor(lz4.frame.BLOCKSIZE_MAX256KB, auto_flush=True)
        parts = [encoder.begin(size), *map(encoder.compress, _runs(buffers)), encoder.flush()]
        if sum(map(len, parts)) * _WORTHWHILE_RATIO > size:
            self._skips[table] = _SKIPPED_BATCHES
            return None
        return Compressed(b"".join(parts), sizes)


def _runs(buffers: Sequence[Flat]) -> list[Flat | bytes]:
    """The body in few parts, since each costs a turn of the GIL: large buffers as they are, and the rest joined."""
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
