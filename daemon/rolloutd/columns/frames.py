"""Buffers of frames that stay encoded from the daemon's pool to whoever asks for their pixels.

Between the two, equal frames are told by their encoded bytes, so that no step decodes one or loses anything more.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import codecs
from rolloutd.columns.layout import Image, NodePosition
from rolloutd.threads import in_threads

# A frame is known by its node and the digest of its pixels.
FrameKey: TypeAlias = tuple[Image, bytes]

# A thread is woken for no fewer bytes of pixels than this.
_BYTES_A_THREAD = 256 << 10


class Frames:
    """It stands in a batch's `buffers` for an `Image` leaf's pixels, and has their length. `items` are its files."""

    __slots__ = ("items", "node")

    def __init__(self, node: Image, items: NDArray[Any]) -> None:
        self.node = node
        self.items = items

    @classmethod
    def of(cls, node: Image, files: Sequence[bytes]) -> "Frames":
        return cls(node, np.fromiter(files, object, len(files)))

    def __len__(self) -> int:
        return len(self.items) * self.node.nbytes

    def __getitem__(self, span: slice) -> "Frames":
        """The span is in bytes of pixels, and has whole frames."""
        start, stop, _ = span.indices(len(self))
        return Frames(self.node, self.items[start // self.node.nbytes : stop // self.node.nbytes])

    def take(self, rows: NDArray[np.int64]) -> "Frames":
        return Frames(self.node, self.items.take(rows))

    @property
    def stored_size(self) -> int:
        return sum(map(len, self.items))

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[np.uint8]:
        return decode([self], lambda size: np.empty(size, np.uint8))[0]


def decode(buffers: Sequence[Frames], allocate: Callable[[int], NDArray[np.uint8]]) -> list[NDArray[np.uint8]]:
    """The pixels of each buffer, decoded in threads. A frame that is there several times is decoded once."""
    results = [allocate(len(buffer)) for buffer in buffers]
    targets: dict[tuple[Image, bytes], list[NDArray[np.uint8]]] = {}
    for buffer, result in zip(buffers, results, strict=True):
        for data, row in zip(buffer.items, result.reshape(-1, buffer.node.nbytes), strict=True):
            targets.setdefault((buffer.node, data), []).append(row)

    def fill(frame: tuple[Image, bytes]) -> None:
        first, *others = targets[frame]
        codecs.decode(*frame, first)
        for other in others:
            other[:] = first

    in_threads(fill, list(targets), sum(map(len, buffers)) // _BYTES_A_THREAD)
    return results


class FrameEncoding:
    """The work of encoding some leaves' buffers. Equal frames are encoded once, and those that are `known` never.

    Attributes:
        keys: For each leaf that was not encoded already, the key of each of its frames.
        files: The frames that are known or have been encoded.
    """

    def __init__(
        self, leaves: Sequence[NodePosition], buffers: Sequence[Any], known: Callable[[FrameKey], bytes | None]
    ) -> None:
        self.keys: dict[NodePosition, list[FrameKey]] = {}
        pixels: dict[FrameKey, NDArray[np.uint8]] = {}
        for at in leaves:
            node, buffer = at.node, buffers[at.buffer]
            if isinstance(node, Image) and not (isinstance(buffer, Frames) and buffer.node == node):
                rows = np.asarray(buffer).reshape(-1, node.nbytes)
                self.keys[at] = [(node, codecs.digest(row)) for row in rows]
                pixels.update(zip(self.keys[at], rows, strict=True))
        self.files = {key: data for key in pixels if (data := known(key)) is not None}
        self._left = deque((key, row) for key, row in pixels.items() if key not in self.files)

    @property
    def threads(self) -> int:
        """How many threads the frames that are left could keep busy."""
        return min(len(self._left), sum(len(row) for _, row in self._left) // _BYTES_A_THREAD + 1)

    def work(self) -> None:
        """Encode frames until none is left. Any number of threads may call this at once."""
        while frame := self._next():
            key, row = frame
            self.files[key] = codecs.encode(key[0], row)

    def _next(self) -> tuple[FrameKey, NDArray[np.uint8]] | None:
        with suppress(IndexError):
            return self._left.popleft()
        return None

    def result(self) -> Mapping[int, Frames]:
        """By buffer, the leaves of `keys`. It shares out whatever work is left."""
        in_threads(lambda _: self.work(), range(self.threads))
        return {
            at.buffer: Frames.of(at.node, [self.files[key] for key in keys])
            for at, keys in self.keys.items()
            if isinstance(at.node, Image)
        }
