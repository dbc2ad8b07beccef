"""A batch's body: checked and compressed for the spool, and brought back from it.

A body with pages goes into the spool as it came, and its images go from there into the file without being decoded.
Frames with a codec are encoded before they are stored, and are only copied from then on.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from logging import getLogger
from time import monotonic
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from rolloutd.columns import paged, sparse
from rolloutd.columns.arrow import allocate
from rolloutd.columns.batch import Batch, Flat, flat, widenings
from rolloutd.columns.frames import FrameEncoding
from rolloutd.columns.images import codec_leaves, frame_count
from rolloutd.columns.layout import Array, Layout, buffer_count, image_bytes, image_leaves
from rolloutd.errors import Error, ProtocolError
from rolloutd.protocol import frames
from rolloutd.protocol.frames import body_size, check_lz4_size, split_body, split_pages, stored_sizes
from rolloutd.protocol.messages import Data, FrameSizes
from rolloutd.server.commit.cache import FrameCache
from rolloutd.server.commit.entries import Stored
from rolloutd.server.intake import padding, validate
from rolloutd.server.observe import episodes
from rolloutd.spool.records import Payload, Position

logger = getLogger(__name__)

_LZ4 = pa.Codec("lz4_frame")

# A payload that shrinks less than this is kept as it is, which spares the reader its decoding.
_WORTHWHILE = 0.9
_PROBE_BYTES = 32 << 10
# A payload that shrinks this far is cheaper to read back from the spool than to cache.
_NOT_WORTH_KEEPING = 0.25
# This covers a record's header and its entry, without the run and the buffers' sizes.
_RECORD_OVERHEAD = 256
# A None takes at most this much in each buffer while it is encoded.
_ABSENT_VALUE_BYTES = 16
# A frame takes about this much while it is encoded, however few pixels it has.
_FRAME_OVERHEAD = 1 << 10
# Few of the pages that a file takes are decoded, so their plain bytes count as this many times fewer.
_PAGE_DISCOUNT = 4


def unpack(body: Flat, entry: Data | Stored, layout: Layout, check: bool = False) -> Batch:
    """Pages that a file can take stay compressed. With `check` every page is decoded, and a corrupt one raises."""
    form = _form(entry, layout)
    encoded = entry.frames if isinstance(entry, Stored) else {}
    buffers: list[Any] = split_body(body, stored_sizes(entry.buffers, entry.pages, encoded))
    if encoded:
        buffers = frames.with_frames(buffers, form, encoded)
    for number, sizes in entry.pages.items():
        pages = split_pages(buffers[number], sizes)
        for page in pages if check else ():
            page.check()
        pairs = zip(pages, _stay_compressed(form, number, sizes), strict=True)
        buffers[number] = paged.join([page if stays else page[:] for page, stays in pairs], allocate)
    return Batch(form, entry.rows, buffers)


def _stay_compressed(form: Layout, buffer: int, sizes: list[tuple[int, int]]) -> list[bool]:
    cells = (at for at in image_leaves(form) if at not in codec_leaves(form))
    width = next((image_bytes(at.node) for at in cells if at.buffer == buffer), 0)
    has_whole_rows = width > 0 and not any(size % width for size, _ in sizes)
    return [has_whole_rows and size >= paged.MIN_PAGE_BYTES for size, _ in sizes]


def checking_size(message: Data, layout: Layout) -> int:
    """The memory that checking a batch with pages takes: one page at a time, and two copies of all that is decoded."""
    form, largest, decoded = _form(message, layout), 0, 0
    for number, sizes in message.pages.items():
        for (size, _), stays in zip(sizes, _stay_compressed(form, number, sizes), strict=True):
            largest, decoded = max(largest, size * stays), decoded + size * (not stays)
    return largest + 2 * decoded


def encoding_size(message: Data, layout: Layout) -> int:
    """The memory that frames take beside their bytes. A batch with too many is refused before it needs any."""
    return min(frame_count(_form(message, layout), message.buffers), validate.MAX_FRAMES) * _FRAME_OVERHEAD


def _form(entry: Data | Stored, layout: Layout) -> Layout:
    return sparse.sparse_form(layout) if entry.sparse else layout


def body_of(entry: Stored, payload: Any) -> Flat:
    if entry.codec != "lz4":
        return flat(payload)
    return flat(_LZ4.decompress(payload, body_size(entry.buffers)))


def encoded_size(entry: Stored, layout: Layout, stays_sparse: bool = False, keeps_pages: bool = False) -> int:
    """Estimate the bytes that a batch takes while it is encoded, with padding for absent values."""
    form, sizes = _form(entry, layout), list(entry.buffers)
    is_restored = entry.sparse and not stays_sparse
    for number, files in entry.frames.items():
        sizes[number] = paged.frames_size(sizes[number], sum(files))
    for number, pages in entry.pages.items() if keeps_pages else ():
        for (plain, stored), stays in zip(pages, _stay_compressed(form, number, pages), strict=True):
            # The page counts the same in a full file, in which `new_obs` has it too.
            sizes[number] += (max(plain // _PAGE_DISCOUNT, 2 * stored) // (1 + is_restored) - plain) * stays
    if is_restored:
        columns = Batch(form, entry.rows, sizes).columns()
        form, sizes = layout, Batch.from_columns(layout, 0, columns | {sparse.NEW_OBS: columns[sparse.OBS]}).buffers
    return sum(sizes) + padding.most(form, sizes) + entry.rows * (16 + 2 * len(sizes))


def added_size(entry: Stored, layout: Layout, wider: Layout, stays_sparse: bool) -> int:
    """Estimate the bytes that a batch gains in a file with a wider layout than its own."""
    if layout == wider:
        return 0
    widened = 0
    for at, factor in widenings(_form(entry, layout), wider):
        is_filled_in = entry.sparse and not stays_sparse and at.path[0] == sparse.NEW_OBS
        size = entry.rows * at.node.nbytes if is_filled_in and isinstance(at.node, Array) else entry.buffers[at.buffer]
        widened += size * (factor - 1)
    return widened + entry.rows * _ABSENT_VALUE_BYTES * (buffer_count(wider) - buffer_count(layout))


def _may_shrink(batch: Batch) -> bool:
    """Most batches of numbers hardly shrink, which a part of the largest buffer tells at a fraction of the cost."""
    largest = max(batch.buffers, key=len, default=b"")
    return len(largest) <= 2 * _PROBE_BYTES or _shrinks(probe := largest[-_PROBE_BYTES:], _LZ4.compress(probe))


def _shrinks(plain: Any, compressed: Any) -> bool:
    return len(compressed) < _WORTHWHILE * len(plain)


@dataclass(slots=True)
class IncomingBatch:
    """A batch on its way to the log. After its commit it has a `refusal`, a `position`, or neither if resent."""

    producer: int
    run: bytes
    message: Data
    layout: Layout
    body: Flat
    # The same layout, as the log names it.
    packed_layout: bytes = b""
    known_frames: FrameCache | None = None
    # This is the work on the frames, from the batch's check until they are in `body`, with their sizes in `frames`.
    encoding: FrameEncoding | None = None
    frames: FrameSizes = field(default_factory=dict)
    received_at: float = field(default_factory=monotonic)
    codec: str = "none"
    # Episodes are counted from these columns, after the acknowledgement.
    excerpt: Batch | None = None
    payload: Payload | None = None
    refusal: Error | None = None
    position: Position | None = None

    def prepare(self) -> None:
        """Validate, encode and compress, as far as that is not done. It blocks, and mostly without the GIL."""
        self.check()
        with self._refusing():
            if self.encoding and not self.refusal:
                self._take_frames(self.encoding)
        self.encoding = None

    def check(self) -> None:
        """This is all of `prepare` for a batch without codecs. Otherwise `encode` can follow, in several threads."""
        if self.payload or self.refusal or self.encoding:
            return
        with self._refusing():
            body = self._plain_body()
            batch = unpack(body, self.message, self.layout, check=True)
            validate.check_batch(batch, self.message)
            self.codec, data, self.excerpt = self.message.codec, self.body, episodes.excerpt(batch)
            if self.known_frames:
                known = partial(self.known_frames.take, self.producer)
                self.body, self.encoding = body, FrameEncoding(codec_leaves(batch.layout), batch.buffers, known)
                return
            if self.codec == "none" and _may_shrink(batch) and _shrinks(data, compressed := _LZ4.compress(data)):
                self.codec, data = "lz4", flat(compressed)
            self.payload = Payload.of(data)

    def encode(self) -> None:
        with self._refusing():
            if self.encoding:
                self.encoding.work()

    def _take_frames(self, encoding: FrameEncoding) -> None:
        assert self.known_frames is not None
        encoding.work()
        message, encoded = self.message, encoding.result()
        parts: list[Any] = []
        for number, buffer in enumerate(split_body(self.body, stored_sizes(message.buffers, message.pages, {}))):
            own = encoded[number].items.tolist() if number in encoded else [buffer]
            parts += *own, bytes(frames.padding(sum(map(len, own))))
        self.frames = {number: list(map(len, own.items)) for number, own in encoded.items()}
        pages = {number: sizes for number, sizes in message.pages.items() if number not in encoded}
        self.message = replace(message, pages=pages, codec="zstd" if pages else "none")
        self.codec, self.body = self.message.codec, flat(b"".join(parts))
        self.payload = Payload.of(self.body)
        self.known_frames.keep(self.producer, encoding)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            # The cause's traceback would keep the decoded body until the next collection of cycles.
            error.__cause__ = error.__context__ = None
            self.refusal = error.with_traceback(None)
        except Exception as error:
            # Other producers' batches are in the same commit, and must not fail with this one.
            logger.exception("a batch could not be checked")
            self.refusal = ProtocolError(f"the daemon could not check the batch: {error!r}")

    def _plain_body(self) -> Flat:
        if self.message.codec != "lz4":
            return self.body
        check_lz4_size(self.body, self.size)
        try:
            return flat(_LZ4.decompress(self.body, self.size))
        except (OSError, pa.ArrowInvalid) as error:
            raise ProtocolError(f"the client sent an LZ4 frame that cannot be decoded: {error}") from None

    @property
    def size(self) -> int:
        """The size of the uncompressed body."""
        return body_size(self.message.buffers)

    @property
    def work(self) -> int:
        """The size of a plain body that takes as long to prepare."""
        return self.size // _PAGE_DISCOUNT if self.message.pages else self.size

    @property
    def record_size(self) -> int:
        """An upper estimate of the bytes that the batch takes in the log."""
        payload = self.payload.data if self.payload else self.body
        entry = len(self.run) + len(self.packed_layout) + 5 * len(self.message.buffers + self.message.delays)
        entry += 16 * sum(map(len, self.message.pages.values())) + 5 * sum(map(len, self.frames.values()))
        return len(payload) + entry + _RECORD_OVERHEAD

    @property
    def is_worth_keeping(self) -> bool:
        """Whether the encoder should get its body from memory, and not from the spool."""
        assert self.payload is not None
        return self.message.codec == "none" and len(self.payload.data) >= _NOT_WORTH_KEEPING * len(self.body)

    def entry(self, first_row: int) -> Stored:
        message = self.message
        return Stored(
            table=message.table,
            first_row=first_row,
            rows=message.rows,
            producer=self.producer,
            sequence=message.sequence,
            written_at=message.written_at,
            run=self.run,
            sparse=message.sparse,
            buffers=message.buffers,
            codec=self.codec,
            delays=message.delays,
            layout=self.packed_layout,
            pages=message.pages,
            frames=self.frames,
        )
