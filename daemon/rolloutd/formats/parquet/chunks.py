"""The column chunks of a sealed file: fetching them, and checking their page headers, which no checksum covers."""

import io
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from zlib_ng.zlib_ng import crc32

_NUMBER = rb"\x15([\x80-\xff]{0,4}[\x00-\x7f])"
# This matches every header that our writer makes: a data page's sizes, checksum, slots and encodings.
_HEADER = re.compile(rb"\x15\x00%b%b%b\x1c%b\x15\x00\x15\x06\x15\x06\x00\x00" % ((_NUMBER,) * 4))
# On an object store, reading this many unwanted bytes costs less than another request.
_MAX_GAP = 64 << 10

# This is where some bytes of a file start and stop.
Span = tuple[int, int]


def span_of(chunk: Any) -> Span:
    return chunk.data_page_offset, chunk.data_page_offset + chunk.total_compressed_size


class StoredPage(NamedTuple):
    body: memoryview
    plain_size: int
    checksum: int
    slots: int

    def check(self) -> None:
        if crc32(self.body) != self.checksum:
            raise ValueError("a page does not match its CRC checksum")


class Fetched(io.RawIOBase):
    """A source with some chunks in memory, from where pyarrow gets them too."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._size: int = source.seek(0, os.SEEK_END)
        self._position = 0
        self._spans: list[tuple[int, memoryview]] = []

    def fetch(self, wanted: Iterable[Span], max_gap: int = _MAX_GAP) -> None:
        """Read these bytes, which are in the file's order, and drop those that were read before."""
        spans: list[list[int]] = []
        for start, stop in wanted:
            if not 0 < start < stop <= self._size:
                raise ValueError("a column lies outside the file")
            if spans and 0 <= start - spans[-1][1] <= max_gap:
                spans[-1][1] = stop
            else:
                spans.append([start, stop])
        self._spans = [(start, self._bytes(start, stop - start)) for start, stop in spans]

    def pages(self, chunk: Any) -> list[StoredPage]:
        """Raises `ValueError` unless the headers are ours, and add up to what the footer says."""
        pages, plain = self._parse(span_of(chunk))
        if (sum(page.slots for page in pages), plain) != (chunk.num_values, chunk.total_uncompressed_size):
            raise ValueError(f"a page header of {chunk.path_in_schema!r} does not agree with the footer")
        return pages

    def body(self, span: Span) -> memoryview:
        """The checked bytes of the one page that lies there."""
        (page,), _ = self._parse(span)
        page.check()
        return page.body

    def _parse(self, span: Span) -> tuple[list[StoredPage], int]:
        """The pages, and their plain size with their headers."""
        data, pages, plain = self._bytes(span[0], span[1] - span[0]), [], 0
        while header := _HEADER.match(data):
            plain_size, size, checksum, slots = map(_signed, header.groups())
            if min(plain_size, size, slots) <= 0 or header.end() + size > len(data):
                break
            pages.append(StoredPage(data[header.end() :][:size], plain_size, checksum & 0xFFFFFFFF, slots))
            data, plain = data[header.end() + size :], plain + header.end() + plain_size
        if data or not pages:
            raise ValueError("a page header does not agree with the footer")
        return pages, plain

    def _bytes(self, start: int, size: int) -> memoryview:
        for first, data in self._spans:
            if first <= start and start + size <= first + len(data):
                return data[start - first :][:size]
        self._source.seek(start)
        is_local = isinstance(self._source, pa.NativeFile)
        return memoryview(self._source.read_buffer(size) if is_local else self._source.read(size)).cast("B")

    def read(self, size: int = -1) -> bytes:
        data = self._bytes(self._position, self._size - self._position if size < 0 else size)
        self._position += len(data)
        return data.tobytes()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True


def _signed(varint: Sequence[int]) -> int:
    number = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint))
    return number >> 1 ^ -(number & 1)
