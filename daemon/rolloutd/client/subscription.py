"""One connection on which a daemon sends a stream's synced batches."""

from functools import lru_cache
from typing import Any, NamedTuple

import lz4.frame
import msgspec
import numpy as np
from zlib_ng.zlib_ng import crc32

from rolloutd.client.clock import Deadline
from rolloutd.client.connecting import connect
from rolloutd.columns import layout as layouts
from rolloutd.columns import sparse
from rolloutd.columns.batch import Batch, flat, validate
from rolloutd.columns.checking import MAX_NESTING, check_layout
from rolloutd.columns.layout import Layout
from rolloutd.columns.paged import PagedBuffer
from rolloutd.errors import ColumnError, Error, LimitError, ProtocolError, UsageError, VersionError
from rolloutd.protocol import frames
from rolloutd.protocol.messages import CatchUp, Done, Refused, Reply, Rows, Subscribe, Subscribed

# A daemon that is silent for this long, when it owes an answer, counts as away.
PATIENCE_SECONDS = 5.0
_MAX_BODY_SIZE = 1 << 31


class LiveBatch(NamedTuple):
    """`batch` has `layout` or its sparse form. `table_layout` is None unless the table may evolve."""

    message: Rows
    layout: Layout
    table_layout: Layout | None
    batch: Batch


class Subscription:
    """It raises `ConnectionError` where trying again may help, and otherwise an error of ours."""

    def __init__(self, address: str, request: Subscribe) -> None:
        self._channel, self.address = connect([address], PATIENCE_SECONDS)
        self._has_asked = self._must_ask = False
        # These came with the answer to the request.
        self.first_rows: list[Rows] = []
        try:
            self._channel.send(request)
            self.answer = self._await_answer()
        except BaseException:
            self.close()
            raise

    @classmethod
    def open(cls, candidates: list[str], request: Subscribe) -> "Subscription":
        """Subscribe at the first of these daemons that answers and publishes to the folder."""
        failures: list[Exception] = []
        for address in candidates:
            try:
                return cls(address, request)
            except (OSError, UsageError) as error:
                failures.append(error)
        absence = ConnectionError("; ".join(map(str, failures)))
        raise next((error for error in failures if isinstance(error, UsageError)), absence)

    def _await_answer(self) -> Subscribed:
        answer = None
        while answer is None:
            steps = Deadline(PATIENCE_SECONDS).steps()
            if not (replies := next(filter(None, map(self._replies, steps)), None)):
                raise ConnectionError(f"the daemon at {self.address} does not answer")
            self.first_rows += [reply for reply in replies if isinstance(reply, Rows)]
            answer = next((reply for reply in replies if isinstance(reply, Subscribed)), None)
        return answer

    def _replies(self, timeout: float) -> list[Reply]:
        replies = self._channel.receive(timeout)
        if refusal := next((reply for reply in replies if isinstance(reply, Refused)), None):
            raise self._error(refusal)
        return replies

    def _error(self, refusal: Refused) -> Error:
        if refusal.reason == "protocol" and "'subscribe'" in refusal.message:
            return VersionError(
                f"the daemon at {self.address} is too old to be followed live; upgrade it, or leave `live` out to "
                "follow its files"
            )
        return type(refusal.error())(f"the daemon at {self.address} gives no live rows: {refusal.message}")

    def fileno(self) -> int:
        return self._channel.fileno()

    def close(self) -> None:
        self._channel.close()

    def catch_up(self) -> None:
        """Have `is_caught_up` tell when all rows that are synced by now have been received."""
        if self._has_asked:
            self._must_ask = True  # the answer that is due is about an earlier moment
        else:
            self._channel.send(CatchUp())
            self._has_asked, self._must_ask = True, False

    @property
    def is_caught_up(self) -> bool:
        return not self._has_asked

    def receive(self) -> list[Rows]:
        """The batches that one read completes. It does not wait."""
        replies = self._replies(0)
        if any(isinstance(reply, Done) for reply in replies):
            self._has_asked = False
            if self._must_ask:
                self.catch_up()
        return [reply for reply in replies if isinstance(reply, Rows)]


def unpack(message: Rows) -> LiveBatch | None:
    """None if the spool has damaged the batch. An image's pages are decoded only when its rows are read."""
    body = flat(message.body)
    if crc32(body.data) != message.checksum:
        return None
    try:
        layout, table_layout = _layout(bytes(message.layout)), _layout(bytes(message.table_layout))
        if layout is None or not layouts.holds(table_layout or layout, layout):
            raise ColumnError("its table's layout does not hold it")
        if len(message.delays) not in (0, message.rows) or message.first_row < 0:
            raise ColumnError("its rows are misnumbered")
        batch = _batch(message, sparse.sparse_form(layout) if message.sparse else layout)
        validate(batch)
        if message.sparse:
            sparse.check_end(batch)
    except (ColumnError, LimitError, ProtocolError, msgspec.DecodeError, RuntimeError, UnicodeDecodeError) as error:
        raise ProtocolError(f"the daemon sent a batch that cannot be read: {error}") from error
    return LiveBatch(message, layout, table_layout, batch)


def _batch(message: Rows, form: Layout) -> Batch:
    body, size = flat(message.body), frames.plain_size(message, _MAX_BODY_SIZE)
    frames.check_pages(message)
    if message.codec == "lz4":
        body = flat(lz4.frame.LZ4FrameDecompressor().decompress(body.tobytes(), max_length=size + 1))
    buffers: list[Any] = frames.split_body(body, frames.stored_sizes(message.buffers, message.pages, message.frames))
    buffers = frames.with_frames(buffers, form, message.frames)
    images = {at.buffer for at in layouts.image_leaves(form)}
    for number, sizes in message.pages.items():
        pages = PagedBuffer(frames.split_pages(buffers[number], sizes))
        buffers[number] = pages if number in images else np.asarray(pages)
    return Batch(form, message.rows, buffers)


@lru_cache(maxsize=1024)
def _layout(text: bytes) -> Layout | None:
    layout: Layout | None = msgspec.json.decode(text, type=Layout | None)
    if layout is not None:
        check_layout(layout, MAX_NESTING, max_columns=1 << 30)
    return layout
