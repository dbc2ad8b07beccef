"""A batch's body: checked and compressed for the spool, and brought back from it."""

from dataclasses import dataclass, field
from logging import getLogger
from time import monotonic
from typing import Any

import pyarrow as pa

from rolloutd.columns import sparse
from rolloutd.columns.batch import Batch, Flat, flat, widenings
from rolloutd.columns.layout import Array, Layout, buffer_count
from rolloutd.errors import Error, ProtocolError
from rolloutd.protocol.frames import body_size, check_lz4_size, split_body
from rolloutd.protocol.messages import Data
from rolloutd.server.commit.entries import Stored
from rolloutd.server.intake import padding, validate
from rolloutd.server.observe import episodes
from rolloutd.spool.records import Payload, Position

logger = getLogger(__name__)

_LZ4 = pa.Codec("lz4_frame")

# A payload that shrinks less than this is kept as it is, which spares the reader its decoding.
_WORTHWHILE = 0.9
# A payload that shrinks this far is cheaper to read back from the spool than to cache.
_NOT_WORTH_KEEPING = 0.25
# This covers a record's header and its entry, without the run and the buffers' sizes.
_RECORD_OVERHEAD = 256
# A None takes at most this much in each buffer while it is encoded.
_ABSENT_VALUE_BYTES = 16


def unpack(body: Flat, entry: Data | Stored, layout: Layout) -> Batch:
    return Batch(_form(entry, layout), entry.rows, split_body(body, entry.buffers))


def _form(entry: Data | Stored, layout: Layout) -> Layout:
    return sparse.sparse_form(layout) if entry.sparse else layout


def body_of(entry: Stored, payload: Any) -> Flat:
    if entry.codec == "none":
        return flat(payload)
    return flat(_LZ4.decompress(payload, body_size(entry.buffers)))


def encoded_size(entry: Data | Stored, layout: Layout, stays_sparse: bool = False) -> int:
    """Estimate the bytes that a batch takes while it is encoded, with padding for absent values."""
    elided = sparse.observation_bytes(layout) if entry.sparse and not stays_sparse else 0
    absent = padding.most(_form(entry, layout), entry.buffers)
    return sum(entry.buffers) + absent + entry.rows * (elided + 16 + 2 * len(entry.buffers))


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
    received_at: float = field(default_factory=monotonic)
    codec: str = "none"
    # Episodes are counted from these columns, after the acknowledgement.
    excerpt: Batch | None = None
    payload: Payload | None = None
    refusal: Error | None = None
    position: Position | None = None

    def prepare(self) -> None:
        """Validate and compress, unless that is done. It blocks, and mostly without the GIL."""
        if self.payload or self.refusal:
            return
        try:
            batch = unpack(self._plain_body(), self.message, self.layout)
            validate.check_batch(batch, self.message)
        except Error as error:
            # The cause's traceback would keep the decoded body until the next collection of cycles.
            error.__cause__ = error.__context__ = None
            self.refusal = error.with_traceback(None)
            return
        except Exception as error:
            # Other producers' batches are in the same commit, and must not fail with this one.
            logger.exception("a batch could not be checked")
            self.refusal = ProtocolError(f"the daemon could not check the batch: {error!r}")
            return
        self.codec, data = self.message.codec, self.body
        if self.codec == "none" and len(compressed := _LZ4.compress(data)) < _WORTHWHILE * len(data):
            self.codec, data = "lz4", flat(compressed)
        self.excerpt, self.payload = episodes.excerpt(batch), Payload.of(data)

    def _plain_body(self) -> Flat:
        if self.message.codec == "none":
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
    def record_size(self) -> int:
        """An upper estimate of the bytes that the batch takes in the log."""
        payload = self.payload.data if self.payload else self.body
        entry = len(self.run) + len(self.packed_layout) + 5 * len(self.message.buffers + self.message.delays)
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
        )
