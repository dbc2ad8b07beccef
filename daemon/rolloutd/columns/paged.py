"""Buffers that stay compressed from the writer to the file.

A *compressed page* is one zstd frame with a part of one buffer. With whole rows of an image it is the body of a Parquet
page, so a file can take a copy of it. A `PagedBuffer` stands in a batch's `buffers` for a plain array. It can be
measured, sliced and joined, and is decoded only where a slice ends inside a page, or when NumPy asks for it.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from rolloutd.columns.frames import Frames
from rolloutd.errors import ColumnError

# A page starts with no history, which for Atari's frames costs as much as ten rows. A shorter page than this is
# therefore joined with its neighbours, and compressed again.
MIN_PAGE_BYTES = 1 << 20
# zstd's streaming decoders refuse a larger window than this, and a page is one window.
_WINDOW_LOG = 27
MAX_PAGE_BYTES = 1 << _WINDOW_LOG

# A row group holds encoded frames of up to this many times its size as pixels, which bounds a reader's memory.
_FRAME_DISCOUNT = 16

_NOTHING = np.empty(0, np.uint8)


class _Codecs(threading.local):
    """A context serves one thread at a time."""

    def __init__(self) -> None:
        parameters = zstandard.ZstdCompressionParameters.from_level(1, window_log=_WINDOW_LOG, write_content_size=True)
        self.compress = zstandard.ZstdCompressor(compression_params=parameters).compress
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


def compress(plain: Any) -> bytes:
    # The result is copied, because zstandard keeps the whole of the buffer that it has allocated for the worst case.
    return memoryview(_codecs.compress(plain)).tobytes()


class CompressedPage:
    """Its length is that of its plain bytes. `known` are those of them that need no decoding, from the start."""

    __slots__ = ("_size", "data", "known")

    def __init__(self, data: Any, size: int, known: NDArray[np.uint8] = _NOTHING) -> None:
        self.data = data
        self._size = size
        self.known = known

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> NDArray[np.uint8]:
        if (stop := span.indices(self._size)[1]) > len(self.known):
            self.known = self._decode(stop if 4 * stop < 3 * self._size else None)
        return self.known[span]

    def _decode(self, stop: int | None = None) -> NDArray[np.uint8]:
        """All of the page, or only its first bytes."""
        if stop is not None:
            self.decode_into(start := empty(stop))
            return start
        with self._decoding() as decompressor:
            return np.frombuffer(decompressor.decompress(self.data, allow_extra_data=False), np.uint8)

    def decode_into(self, target: NDArray[np.uint8]) -> None:
        if len(self.known) >= len(target):
            target[:] = self.known[: len(target)]
            return
        with self._decoding() as decompressor:
            if decompressor.stream_reader(self.data, read_size=len(self.data)).readinto(target) < len(target):
                raise ColumnError("a page is corrupt: it is cut short")

    @contextmanager
    def _decoding(self) -> Iterator[Any]:
        try:
            if (size := zstandard.frame_content_size(self.data)) != self._size:
                raise ColumnError(f"a page is corrupt: it should have {self._size} bytes, and its header says {size}")
            yield _codecs.decompressor
        except zstandard.ZstdError as error:
            raise ColumnError(f"a page is corrupt: {error}") from None

    def check(self) -> None:
        """Decode a page that came from outside. What passes is the same bytes to every reader's zstd."""
        self._decode()
        if not zstandard.get_frame_parameters(self.data).window_size == self._size <= MAX_PAGE_BYTES:
            raise ColumnError(f"a page must be a single segment of zstd, of at most {MAX_PAGE_BYTES} bytes")


class PagedBuffer:
    """`parts` are compressed pages and plain arrays. Make one with `join`."""

    __slots__ = ("_size", "parts")

    def __init__(self, parts: list[Any]) -> None:
        self.parts = parts
        self._size = sum(map(len, parts))

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> Any:
        start, stop, _ = span.indices(self._size)
        parts = []
        for part in self.parts:
            size = len(part)
            if start < size and stop > max(start, 0):
                parts.append(part if start <= 0 and stop >= size else part[max(start, 0) : stop])
            start, stop = start - size, stop - size
        return parts[0] if len(parts) == 1 and isinstance(parts[0], np.ndarray) else join(parts)

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[np.uint8]:
        return self.plain(empty)

    def plain(self, allocate: Callable[[int], NDArray[np.uint8]]) -> NDArray[np.uint8]:
        result, start = allocate(self._size), 0
        for part in self.parts:
            if isinstance(part, CompressedPage):
                part.decode_into(result[start : start + len(part)])
            else:
                result[start : start + len(part)] = part
            start += len(part)
        return result


def empty(size: int) -> NDArray[np.uint8]:
    return np.empty(size, np.uint8)


def join(parts: Sequence[Any], allocate: Callable[[int], NDArray[np.uint8]] = empty) -> Any:
    """Arrays, pages, paged buffers and frames as one buffer. With nothing but arrays, that is a new array.

    Frames stay encoded unless they meet another codec's, or pixels.
    """
    kinds = set(map(type, parts))
    if Frames in kinds:
        filled = [part for part in parts if len(part) or type(part) is Frames]
        if len({getattr(part, "node", None) for part in filled}) == 1:
            return Frames(filled[0].node, np.concatenate([part.items for part in filled]))
        parts = [np.asarray(part) if type(part) is Frames else part for part in parts]
    if not any(issubclass(kind, CompressedPage | PagedBuffer) for kind in kinds):
        return np.concatenate(parts, out=allocate(sum(map(len, parts)))) if parts else _NOTHING
    return PagedBuffer([inner for part in parts for inner in getattr(part, "parts", (part,)) if len(inner)])


def take(buffer: Any, rows: NDArray[np.int64], width: int) -> Any:
    """These rows of `width` bytes. Only the pages that have some are decoded."""
    if isinstance(buffer, Frames):
        return buffer.take(rows)
    if isinstance(buffer, PagedBuffer):
        spans = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1) if len(rows) else []
        # A page is decoded as far as its last row that is asked for, so that one goes first.
        parts = [buffer[int(span[0]) * width : int(span[-1] + 1) * width] for span in reversed(spans)]
        return join(parts[::-1])
    return buffer.reshape(-1, width).take(rows, axis=0).reshape(-1)


def are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, Frames) and isinstance(other, Frames):
        return one.items.tolist() == other.items.tolist()  # type: ignore[no-any-return]
    return np.asarray(one).tobytes() == np.asarray(other).tobytes()


def frames_size(plain: int, stored: int) -> int:
    """What encoded frames count for in a row group."""
    return max(stored, plain // _FRAME_DISCOUNT)


def memory(buffer: Any) -> int:
    """The bytes that a buffer of any kind takes."""
    if isinstance(buffer, PagedBuffer):
        return sum(map(memory, buffer.parts))
    return len(buffer.data) + len(buffer.known) if isinstance(buffer, CompressedPage) else len(buffer)


def runs(buffer: Any, allocate: Callable[[int], NDArray[np.uint8]] = empty) -> Iterable[Any]:
    """A buffer's compressed pages, and between them its plain parts, each run of which is joined into one."""
    plain: list[Any] = []
    for part in [*getattr(buffer, "parts", (buffer,)), None]:
        if isinstance(part, np.ndarray):
            plain.append(part)
            continue
        if plain:
            yield plain[0] if len(plain) == 1 else join(plain, allocate)
            plain = []
        if part is not None:
            yield part
