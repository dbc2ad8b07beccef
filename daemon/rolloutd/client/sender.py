"""A writer's thread: it connects, agrees layouts, sends batches, and resends them after any break."""

import contextlib
import os
import select
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rolloutd import names
from rolloutd.client import clock, losses
from rolloutd.client.channel import Channel
from rolloutd.client.outbox import Declaration, Outbox
from rolloutd.client.packing import PendingBatch
from rolloutd.columns import sparse
from rolloutd.columns.batch import Batch
from rolloutd.columns.decode import decode
from rolloutd.columns.encode import INFO_COLUMNS, TableEncoder
from rolloutd.columns.evolving import needed_layout
from rolloutd.columns.images import codec_leaves
from rolloutd.columns.layout import Layout, holds, narrow
from rolloutd.errors import ColumnError, Error, InDoubtError, LimitError, RefusedError, VersionError
from rolloutd.protocol import messages
from rolloutd.protocol.frames import body_size, to_wire
from rolloutd.protocol.messages import Refused, Reply, Request
from rolloutd.protocol.states import SendWindow

_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 0.25
# A closed writer with nothing to lose waits only this long for a daemon that is stuck.
_GOODBYE_SECONDS = 2.0


class _Finished(Exception):
    """The writer is closed, and nothing is left to send."""


class _Reconnect(Exception):
    """A batch was given up. The next hello tells the daemon to expect the one after it."""


class Sender:
    def __init__(
        self,
        outbox: Outbox,
        connect: Callable[[], tuple[Channel, str]],
        hello: messages.Hello,
        wake_fd: int,
        make_encoder: Callable[[Layout], TableEncoder],
        evolve: bool,
    ) -> None:
        self._evolve = evolve
        self._outbox = outbox
        self._connect = connect
        self._hello = hello
        self._wake_fd = wake_fd
        self._make_encoder = make_encoder
        self._window = SendWindow()
        self._declared: dict[str, Declaration] = {}
        self._reported_drops = 0
        self.channel: Channel | None = None
        # The rest is reset for each connection.
        self._unsent: deque[PendingBatch] = deque()
        self._agreed: dict[str, Layout | Error] = {}
        self._replies: deque[Reply] = deque()
        self._takes_pages = self._takes_codecs = False

    def run(self) -> None:
        pause = _FIRST_PAUSE
        with contextlib.suppress(_Finished):
            while True:
                resolved = self._window.resolved
                try:
                    self._run_connection()
                except _Reconnect:
                    continue
                except (OSError, Error) as error:
                    self._went_offline(error)
                pause = _FIRST_PAUSE if self._window.resolved > resolved else min(2 * pause, _LONGEST_PAUSE)
                self._idle(pause)

    def _went_offline(self, error: OSError | Error) -> None:
        outbox = self._outbox
        with outbox.lock:
            was_online = outbox.offline_since is None
            if was_online:
                outbox.offline_since = clock.now()
                outbox.end_credit()
            outbox.problem = str(error)
            # A daemon that refuses a hello will refuse the next one too, so callers get its error without waiting.
            outbox.refusal = error if isinstance(error, Error) and not was_online else None
            outbox.changed.notify_all()

    def _idle(self, pause: float) -> None:
        poll = select.poll()
        poll.register(self._wake_fd, select.POLLIN)
        for step in clock.Deadline(pause).steps():
            self._pack_due_rows()
            if self._outbox.is_done():
                raise _Finished
            poll.poll(step * 1000)

    def _pack_due_rows(self) -> None:
        """Turn what callers have queued into batches, if it is time."""
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._wake_fd)
        if self._outbox.due_in() == 0:
            self._unsent += self._outbox.pack(self._window.next_sequence)

    def _run_connection(self) -> None:
        self._unsent.clear()
        outbox = self._outbox
        channel, address = self._connect()
        self._agreed.clear()
        self._replies.clear()
        with contextlib.closing(channel) as self.channel:
            outbox.reached, outbox.problem = address, f"the daemon at {address} does not answer"
            self._say_hello(address)
            while True:
                self._pack_due_rows()
                if not self._send_next():
                    self._receive(outbox.due_in())

    def _say_hello(self, address: str) -> None:
        outbox, welcome = self._outbox, self._ask(self._window.hello(self._hello))
        if isinstance(welcome, Refused):
            raise welcome.error()
        assert isinstance(welcome, messages.Welcome)
        self._window.on_welcome(welcome.stored)
        self._takes_pages, self._takes_codecs = welcome.paged_batch_size > 0, welcome.takes_codecs
        outbox.release(self._window.resolved)
        with outbox.lock:
            self._unsent = deque(outbox.pending)
            outbox.address, outbox.offline_since, outbox.refusal = address, None, None
            outbox.stream = welcome.stream
            outbox.batch_size, outbox.max_frame_size = welcome.batch_size, welcome.max_frame_size
            outbox.paged_batch_size = max(welcome.paged_batch_size, welcome.batch_size)
            outbox.changed.notify_all()

    def _send_next(self) -> bool:
        """Send the most urgent message. Returns False if there is nothing to do but wait."""
        outbox = self._outbox
        if outbox.declarations:
            self._declare(outbox.declarations[0])
            outbox.declarations.popleft()
        elif (dropped := outbox.dropped) > self._reported_drops:
            self._send(messages.Dropped(dropped - self._reported_drops))
            self._reported_drops = dropped
        elif self._unsent:
            return self._send_batch(self._unsent[0])
        elif outbox.is_done():
            self._ask(messages.Goodbye())
            raise _Finished
        else:
            return False
        return True

    def _declare(self, declaration: Declaration) -> None:
        table = declaration.table
        if (proposal := declaration.proposal) and codec_leaves(proposal) and not self._takes_codecs:
            reply: Reply = Refused.of(VersionError("the daemon is too old for columns with a codec; upgrade it"))
        else:
            reply = self._ask(messages.Declare(table, proposal, declaration.spaces, self._evolve))
        assert isinstance(reply, messages.Agreed | Refused)
        outbox = self._outbox
        with outbox.lock:
            if isinstance(reply, messages.Agreed):
                outbox.evolves = outbox.evolves if table == names.LABELS else reply.evolve
                if reply.layout is not None:
                    self._agreed[table] = reply.layout
                    self._declared[table] = Declaration(table, reply.layout, declaration.spaces)
                    outbox.encoders[table] = self._make_encoder(reply.layout)
            elif declaration.is_change and table in self._declared and (kept := self._declared[table].proposal):
                declaration.error, outbox.encoders[table] = reply.error(), self._make_encoder(kept)
            else:
                declaration.error = self._agreed[table] = reply.error()
                outbox.encoders.pop(table, None)
            declaration.is_answered = True
            outbox.changed.notify_all()

    def _send_batch(self, batch: PendingBatch) -> bool:
        if batch.table not in self._agreed:
            self._declare(self._declared.get(batch.table) or Declaration(batch.table, batch.layout, {}))
        if refusal := self._conform(batch, self._agreed[batch.table]):
            self._give_up(refusal, batch.sequence)
            return False  # earlier batches have yet to be resolved
        body, is_sparse = batch.body, batch.body.layout != batch.layout
        buffers, pages = to_wire((body if self._takes_pages else body.plain()).buffers)
        message = messages.Data(batch.table, batch.sequence, body.rows, batch.written_at, batch.sizes, is_sparse)
        message.codec, message.delays, message.pages = "zstd" if pages else "none", batch.delays, pages
        self._window.on_send(batch.sequence)
        self._unsent.popleft()
        self._send(message, buffers)
        return True

    def _conform(self, batch: PendingBatch, agreed: Layout | Error) -> Error | None:
        """Rows that were queued before the table's layout was known, or before it evolved, are fitted to it now."""
        if isinstance(agreed, Error):
            return agreed
        if agreed is not batch.layout and agreed != batch.layout:
            try:
                batch.body, batch.layout = self._converted(batch, agreed)
            except (ColumnError, RefusedError) as error:
                return error
        size, limit = body_size(batch.sizes), self._outbox.max_frame_size
        if size > limit:
            return LimitError(f"they take {size} bytes, and the daemon's limits.max_frame_size is now {limit}")
        return None

    def _converted(self, batch: PendingBatch, agreed: Layout) -> tuple[Batch, Layout]:
        """The rows, full or sparse, and the layout in which they go. The table evolves for them if it must and may."""
        lacks_infos = any(name in agreed.nodes() and name not in batch.layout.nodes() for name in INFO_COLUMNS)
        if holds(agreed, batch.layout) and not lacks_infos:
            return sparse.conform(batch.body.plain(), batch.layout, agreed), agreed
        columns = decode(batch.full_batch())
        if self._outbox.evolves:
            needed = needed_layout(
                agreed, columns, lambda new: narrow(batch.layout, frozenset(new)), self._make_encoder
            )
            if needed != agreed:
                self._declare(change := Declaration(batch.table, needed, self._declared[batch.table].spaces, True))
                if change.error:
                    raise change.error
        converted = self._make_encoder(self._declared[batch.table].proposal or agreed).batch(columns)
        return converted, converted.layout

    def _give_up(self, cause: Error, sequence: int | None) -> None:
        """If `cause` resolves batches, leave an error for the writer's next call, and reconnect."""
        if self._window.give_up(cause, sequence):
            if not isinstance(cause, InDoubtError):
                # A table that has never been agreed has no earlier steps that could pass for a whole episode.
                refused = [b for b in self._outbox.pending if b.sequence == sequence and b.table in self._declared]
                episodes = losses.episodes_in(b.body for b in refused if b.table != names.LABELS)
                losses.mark_incomplete(self._outbox, episodes)
            self._outbox.release(self._window.resolved, partial(_late_error, cause))
            raise _Reconnect

    def _send(self, message: Request, buffers: Sequence[Any] = ()) -> None:
        assert self.channel is not None

        def meanwhile() -> None:
            self._pack_due_rows()
            self._receive(0)

        self.channel.send(message, buffers, meanwhile)
        self._receive(0)

    def _ask(self, request: Request) -> Reply:
        self._send(request)
        needed_at = clock.now()
        while not self._replies:
            self._pack_due_rows()
            now = clock.now()
            if not self._outbox.is_done():
                needed_at = now
            elif now - needed_at > _GOODBYE_SECONDS:
                raise _Finished
            # `clock` must be read every step, or the time in which a daemon ignores a hello would not count.
            self._receive(clock.STEP)
        return self._replies.popleft()

    def _receive(self, timeout: float | None) -> None:
        """Take the replies that come before the timeout, or before a caller wakes us."""
        assert self.channel is not None
        for reply in self.channel.receive(timeout, self._wake_fd):
            if isinstance(reply, messages.Ack):
                self._window.on_ack(reply.sequence)
                self._outbox.release(self._window.resolved)
            elif isinstance(reply, Refused) and reply.closing:
                self._give_up(reply.error(), reply.sequence)
                raise reply.error()
            else:
                self._replies.append(reply)


def _late_error(cause: Error, samples: int) -> Error:
    if not isinstance(cause, InDoubtError):
        error = type(cause)(f"{samples} samples from earlier calls were refused, and are not stored: {cause}")
        error.refused_samples = samples
        return error
    return InDoubtError(
        f"{samples} samples were sent and never acknowledged, and {cause}. They may or may not be stored, so "
        "they are not sent again. The writer goes on with the samples after them",
        samples,
    )
