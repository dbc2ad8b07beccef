"""A staged file on its way to a store, in parts that are read from the disk as they are sent."""

import asyncio
import base64
import hashlib
import io
import os
import zlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, BinaryIO, TypeVar

_T = TypeVar("_T")

# S3 takes up to 10,000 parts of at least 5 MiB, and GCS takes multiples of 256 KiB.
PART_SIZE = 8 << 20
_MAX_PARTS = 10_000
_PARTS_AT_ONCE = 4
_HASH_STEP = 1 << 20


class SeekableFile(io.RawIOBase):
    """A read-only file of a known size. A subclass does the reading."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position


class Part(SeekableFile):
    """A range of a file, as a file. Each read is a sign of life, so a slow link is not taken for a hung one."""

    def __init__(self, file: BinaryIO, start: int, size: int, alive: Callable[[], None]) -> None:
        super().__init__(size)
        self.start = start
        self._file = file
        self._alive = alive

    def __len__(self) -> int:
        return self.size

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self.size - self._position)]
        count = os.preadv(self._file.fileno(), [view], self.start + self._position)
        self._position += count
        self._alive()
        return count

    def close(self) -> None:
        """HTTP clients close a body that they have sent, and a retry needs it again."""

    def md5(self) -> str:
        """In base64, as every store wants it. It blocks."""
        digest = hashlib.md5(usedforsecurity=False)
        for chunk in self._chunks():
            digest.update(chunk)
        return base64.b64encode(digest.digest()).decode()

    def crc32(self) -> str:
        """In base64, as S3 wants it. It blocks."""
        crc = 0
        for chunk in self._chunks():
            crc = zlib.crc32(chunk, crc)
        return base64.b64encode(crc.to_bytes(4, "big")).decode()

    def _chunks(self) -> Iterator[bytes]:
        while chunk := self.read(_HASH_STEP):
            yield chunk
        self.seek(0)


class Upload:
    def __init__(self, file: BinaryIO, progress: Callable[[int], None], alive: Callable[[], None]) -> None:
        self.path = file.name
        self.size = os.fstat(file.fileno()).st_size
        self.part_size = PART_SIZE * (self.size // (PART_SIZE * _MAX_PARTS) + 1)
        self._file = file
        self._progress = progress
        self._alive = alive

    def part(self, start: int) -> Part:
        return Part(self._file, start, min(self.part_size, self.size - start), self._alive)

    def whole(self) -> Part:
        return Part(self._file, 0, self.size, self._alive)

    def reached(self, size: int) -> None:
        """The store has this many bytes."""
        self._alive()
        self._progress(size)

    async def send_parts(self, send: Callable[[int, Part], Awaitable[_T]]) -> list[_T]:
        """Send a few at a time, numbered from 1. The results are in that order."""
        waiting = enumerate(range(0, self.size, self.part_size), 1)
        results: dict[int, _T] = {}
        sent = 0

        async def work() -> None:
            nonlocal sent
            for number, start in waiting:
                part = self.part(start)
                results[number] = await send(number, part)
                sent += part.size
                self.reached(sent)

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(_PARTS_AT_ONCE):
                    tasks.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors
        return [results[number] for number in sorted(results)]
