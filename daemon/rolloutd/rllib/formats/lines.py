"""JSON lines, plain or in gzip or zip, read a line at a time."""

import codecs
import gzip
import io
import lzma
import os
import posixpath
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from rolloutd.errors import DatasetError
from rolloutd.rllib.formats import joining, parsing
from rolloutd.rllib.formats.entries import Entry, EntryPosition, Problem, RllibRecord

SUFFIXES = (".json", ".jsonl", ".ndjson", ".gz", ".zip")
MAX_LINE_BYTES = 256 << 20

_BLOCK = 1 << 20
_RECORD_KEYS = re.compile(rb'"(?:SampleBatch|MultiAgentBatch)"|"(?:policy_batches|obs|new_obs|actions|rewards)"\s*:')
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_UNREADABLE = (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, lzma.LZMAError, NotImplementedError)
_ENCRYPTED = 0x1


class _Raw(io.RawIOBase):
    """Any library's file as one of the standard library's, which buffers lines."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            self._source.seek(0, whence)
        self._source.seek(max(0, offset + (0 if whence == os.SEEK_SET else self._source.tell())))
        return int(self._source.tell())

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Lines:
    """Reads JSON lines. The first bytes decide the compression, since an unpacked download may keep its name."""

    stamp = 0

    def __init__(self, source: Any, name: str) -> None:
        self._name = name
        self._file = io.BufferedReader(_Raw(source), _BLOCK)
        self._size = self._file.seek(0, os.SEEK_END)
        self._file.seek(0)
        self._archive: zipfile.ZipFile | None = None
        self._members: list[Any] = [None]
        self._open: tuple[int, Any] | None = None
        if self._file.peek(2).startswith(b"PK"):
            try:
                self._archive = zipfile.ZipFile(self._file)
            except (*_UNREADABLE, ValueError) as error:
                raise DatasetError(f"{name} is a damaged zip archive: {error}") from error
            self._members = sorted(filter(_is_content, self._archive.infolist()), key=lambda info: info.filename)

    def digest(self) -> bytes:
        return b""

    def fraction(self, reached: EntryPosition) -> float:
        return self._file.tell() / max(self._size, 1)

    def is_unrelated(self) -> bool:
        """Whether it holds something, and nothing like RLlib's records."""
        return bool(self._members) and all(map(self._is_unrelated, range(len(self._members))))

    def _is_unrelated(self, member: int) -> bool:
        try:
            head = self._stream(member, 0).read(_BLOCK)
        except (*_UNREADABLE, EOFError):
            self._open = None
            return False  # reading it will say what is wrong
        is_torn = len(head) < _BLOCK and parsing.is_cut_short(head.strip())
        # The zeros of UTF-16 are dropped, so that such a file is refused and not skipped.
        return not is_torn and not _RECORD_KEYS.search(head.replace(b"\0", b""))

    def _stream(self, member: int, offset: int) -> Any:
        """The member's stream stays open, because seeking back in compressed data means starting over."""
        if self._open is None or self._open[0] != member:
            self._open = member, self._unpacked(self._members[member])
        self._open[1].seek(offset)
        return self._open[1]

    def _unpacked(self, info: Any) -> Any:
        stream: Any = self._file
        stream.seek(0)
        if self._archive is not None:
            if info.flag_bits & _ENCRYPTED or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                # With the other methods, the standard library unpacks a block without a bound.
                raise NotImplementedError("it is encrypted, or compressed otherwise than by deflate; unzip it first")
            stream = io.BufferedReader(self._archive.open(info), _BLOCK)
        return gzip.GzipFile(fileobj=stream, mode="rb") if stream.peek(2).startswith(b"\x1f\x8b") else stream

    def entries(self, start: EntryPosition, stop: EntryPosition | None = None) -> Iterator[Entry | Problem]:
        for member in range(start.member, len(self._members) if stop is None else stop.member + 1):
            name = self._name + (f" ({self._members[member].filename})" if self._archive else "")
            if stop is None and self._archive and self._is_unrelated(member) and not self.is_unrelated():
                continue  # such as a README
            yield from joining.joined(
                self._member(name, start if member == start.member else EntryPosition(member), stop)
            )

    def _member(self, name: str, start: EntryPosition, stop: EntryPosition | None) -> Iterator[Entry | Problem]:
        at = start
        try:
            for at, found in self._lines(name, start, stop):  # noqa: B007 (the handlers use it)
                yield found
        except EOFError:
            yield Problem(f"{name}, line {at.number}", "the compressed data ends here, unfinished", is_torn=True)
        except _UNREADABLE as error:
            yield Problem(f"{name}, from line {at.number} on", f"it cannot be unpacked: {error}")

    def _lines(
        self, name: str, at: EntryPosition, stop: EntryPosition | None
    ) -> Iterator[tuple[EntryPosition, Entry | Problem]]:
        """Each line's entry or problem, with the position after it."""
        stream = self._stream(at.member, at.offset)
        # Only what follows tells a torn line from a bad one.
        short: tuple[EntryPosition, Entry] | None = None
        while (stop is None or at < stop) and (line := stream.readline(MAX_LINE_BYTES + 1)):
            where, is_long = f"{name}, line {at.number}", len(line) > MAX_LINE_BYTES
            if not at.offset and line.startswith(_WIDE_MARKS):
                yield at, Problem(name, "it is UTF-16 or UTF-32; save it as UTF-8")
                return
            while is_long and line and not line.endswith(b"\n"):
                line = stream.readline(_BLOCK)
            start, at = at, EntryPosition(at.member, at.number + 1, stream.tell() if is_long else at.offset + len(line))
            # This test spares nearly every line a second parsing.
            is_whole = line.endswith((b"}\n", b"}\r\n")) and line.count(b"{") == line.count(b"}")
            # Files that were joined have a byte order mark each.
            line = line.removeprefix(codecs.BOM_UTF8).strip()
            if not line and not is_long:
                continue
            if short:
                yield short
                short = None
            entry = Entry(start, at, where, partial(_decode, line), (line,))
            if is_long:
                yield at, Problem(where, f"it is longer than {MAX_LINE_BYTES >> 20} MiB; write smaller batches")
            elif stop is None and not is_whole and parsing.is_cut_short(line):
                short = at, entry
            else:
                yield at, entry
        if short:
            yield at, Problem(short[1].where, "the last line is cut short", is_torn=True)


def _decode(line: bytes, unwanted: Collection[str]) -> RllibRecord:
    return RllibRecord(parsing.policies_of(parsing.unwrapped(parsing.parse(line))))


def _is_content(info: zipfile.ZipInfo) -> bool:
    """macOS adds hidden files to the archives that it makes."""
    return not info.is_dir() and not posixpath.basename(info.filename).startswith(".")
