"""A writer's state in one process: its id, its outbox and its thread. All waits and their timeouts are here."""

import itertools
import os
import socket
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic
from typing import Any

from rolloutd import names
from rolloutd.client import clock, control, losses
from rolloutd.client.link import DaemonLink, PrivateLink
from rolloutd.client.locking import start_thread
from rolloutd.client.options import WriterOptions
from rolloutd.client.outbox import Declaration, Outbox, Row, TableRows
from rolloutd.client.packing import QueuedRows
from rolloutd.client.sender import Sender
from rolloutd.columns.declared import split_codecs
from rolloutd.columns.encode import TableEncoder
from rolloutd.columns.layout import Layout
from rolloutd.errors import Error, InDoubtError, RecordingWarning, UnavailableError, UsageError
from rolloutd.protocol import messages

_ID_MASK = (1 << 63) - 1
_DROP_WARNING_SECONDS = 60.0
# This bounds the memory for warnings that have been given, since some infos never repeat a key.
_MAX_WARNINGS = 1000


class Producer:
    """A producer starts its thread, and connects, when it is first used. `declared` is the caller's `columns=`."""

    def __init__(
        self, options: WriterOptions, declared: dict[Any, Any], on_start: Callable[["Producer"], None]
    ) -> None:
        self.options = options
        self.declared, self.codecs = split_codecs(declared)
        # The id does not come from `random`, because rollouts seed that.
        self.id = int.from_bytes(os.urandom(8), "little") & _ID_MASK
        self.outbox = Outbox(options.buffer_size, options.linger, self._wake, options.evolve)
        self._started_at = time.time_ns()
        self._episodes = itertools.count(1)
        self._on_start = on_start
        self._is_started = False
        self._sender: Sender | None = None
        self._wake_fd: int | None = None
        self._warnings: set[str] = set()
        self._warned_at = -_DROP_WARNING_SECONDS
        # The outbox's `resolved` when a wait last timed out, under `drops_late`.
        self._timed_out_at: int | None = None
        self._link = (
            PrivateLink(options, self.outbox, self.warn_once)
            if options.output
            else DaemonLink(options.stream, options.candidates, self.outbox)
        )
        # Whether the thread gives up a private daemon's lease when it ends, because no later `close` will.
        self._is_leaving = False

    def start_private_daemon(self) -> None:
        """Start or join the daemon of `output=`, if there is one. A copy of a writer does that at its first call."""
        if self.options.output:
            self._on_start(self)
            self._link.open()

    def new_episode_id(self) -> int:
        return (self.id + next(self._episodes)) & _ID_MASK

    @property
    def is_lenient(self) -> bool:
        return self.options.evolve or self.outbox.evolves

    @property
    def _drops(self) -> bool:
        """Whether calls do without waiting for now."""
        return self.options.drops or self._timed_out_at == self.outbox.resolved

    def make_encoder(self, layout: Layout, is_lenient: bool = False) -> TableEncoder:
        return TableEncoder(layout, self._warn_unstorable, self.declared, is_lenient or self.is_lenient)

    def _warn_unstorable(self, key: str, value: object) -> None:
        self.warn_once(f"{key!r} holds a {type(value).__name__}, which cannot be stored, so its repr is")

    def warn_once(self, text: str) -> None:
        if text not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.add(text)
            warnings.warn(f"stream {self.options.stream!r}: {text}", RecordingWarning, stacklevel=3)

    def _start(self) -> None:
        """Start the sending thread if it has not started. The caller holds the lock."""
        if self.outbox.is_closing:
            raise UsageError(f"the writer of stream {self.options.stream!r} is closed; open another")
        if not self._is_started:
            # Ctrl-C may end this anywhere, so each step can be repeated.
            if self._wake_fd is None:
                self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            if self._sender is None:
                self.outbox.offline_since = clock.now()
            self._on_start(self)
            start_thread(threading.Thread(target=self._send, name=f"rolloutd {self.options.stream}", daemon=True))
            self._is_started = True

    def _send(self) -> None:
        outbox, options = self.outbox, self.options
        hello = messages.Hello(
            options.stream, self.id, 0, 0, self._started_at, socket.gethostname(), os.getpid(), options.metadata
        )
        with outbox.lock:
            if self._sender is not None or self._wake_fd is None:
                return
            sender = self._sender = Sender(
                outbox, self._link.connect, hello, self._wake_fd, self.make_encoder, options.evolve
            )
        try:
            sender.run()
        except Exception as error:
            outbox.refusal = Error(f"the writer's thread has failed: {error!r}")
            raise
        finally:
            with outbox.lock:
                outbox.is_finished = True
                self._close_connection()
                outbox.changed.notify_all()
            if self._is_leaving:
                self._link.leave()

    def close_descriptors(self) -> None:
        """This sends nothing to the daemon, so a forked child can use it on its parent's descriptors."""
        self._close_connection()
        self._link.close_descriptors()

    def _close_connection(self) -> None:
        if self._wake_fd is not None:
            fd, self._wake_fd = self._wake_fd, None
            os.close(fd)
        if self._sender and self._sender.channel:
            self._sender.channel.close()

    def _wake(self) -> None:
        if self._wake_fd is not None:
            os.eventfd_write(self._wake_fd, 1)

    def agree(
        self, table: str, proposal: Layout | None, spaces: dict[str, Any], is_change: bool = False
    ) -> TableEncoder | None:
        """Declare a table and return its encoder, or None if it has no layout and none was proposed."""
        declaration = Declaration(table, proposal, spaces, is_change)
        outbox, drops = self.outbox, self._drops
        with outbox.lock:
            self._start()
            if proposal is not None or not drops:
                outbox.declarations.append(declaration)
                self._wake()
            if drops:
                return outbox.encoders.get(table) if proposal is None else self.use_layout(table, proposal)
        try:
            is_answered = self._wait_or_drop(lambda: declaration.is_answered)
        except BaseException:
            declaration.proposal = None  # a call that raised fixes no layout
            raise
        if not is_answered:
            return self.agree(table, proposal, spaces, is_change)
        if declaration.error:
            raise declaration.error
        return outbox.encoders.get(table)

    def use_layout(self, table: str, layout: Layout) -> TableEncoder:
        encoder = self.outbox.encoders[table] = self.make_encoder(layout)
        return encoder

    def put(self, tables: list[TableRows]) -> None:
        """Queue the rows of all these tables, or else raise or drop and queue none of them."""
        if not self._queue(tables[0][0], partial(self.outbox.put, tables)):
            self._drop([part for _, parts, _ in tables for part in parts])

    def put_row(self, row: Row, size: int) -> None:
        """Do the same for a row that the outbox had no credit for."""
        if not self._queue(names.MAIN, partial(self.outbox.put_row_locked, row, size)):
            self._drop(list(self.outbox.convert(row)))

    def _queue(self, table: str, put: Callable[[], None]) -> bool:
        outbox = self.outbox
        with outbox.lock:
            if outbox.can_queue():
                put()
                return True
        has_room = self.wait_for_room(table)
        with outbox.lock:
            self._start()
            if has_room:
                put()
        return has_room

    def _drop(self, parts: list[QueuedRows]) -> None:
        episodes = losses.episodes_in(part.batch() for part in parts)
        self.count_dropped(sum(part.rows for part in parts), episodes, self._link.trouble())

    def count_dropped(self, samples: int, episodes: Iterable[int], cause: str) -> None:
        """Count samples that are not stored, label their episodes, and warn at most once a minute."""
        outbox = self.outbox
        with outbox.lock:
            outbox.dropped += samples
            if not outbox.is_closing:
                self._start()
                losses.mark_incomplete(outbox, episodes)
                self._wake()
        if monotonic() - self._warned_at >= _DROP_WARNING_SECONDS:
            self._warned_at = monotonic()
            text = f"{outbox.dropped} samples dropped so far, because {cause}"
            warnings.warn(f"stream {self.options.stream!r}: {text}", RecordingWarning, stacklevel=5)

    def wait_for_room(self, table: str) -> bool:
        """Wait until a call can be queued. Returns False if the call is to be dropped instead."""
        outbox, timeout = self.outbox, self.options.timeout
        with outbox.lock:
            self._start()
        self._raise_late_error()
        if not self._drops:
            if outbox.offline_for() > timeout and not self.options.drops_late:
                self._wait(lambda: outbox.offline_since is None, 0.5, reported=timeout)
            if outbox.has_room():
                return True
            outbox.request_flush()
            if self._wait_or_drop(outbox.has_room):
                return True
        # Labels are never dropped. They are small, and a lost `discard` would leave a bad episode visible.
        return outbox.has_room() or table == names.LABELS

    def _wait_or_drop(self, is_done: Callable[[], bool]) -> bool:
        """Returns False if the wait has timed out, and calls are to drop from now on."""
        try:
            self._wait(is_done, self.options.timeout)
        except UnavailableError as error:
            if not self.options.drops_late:
                raise
            self._timed_out_at = self.outbox.resolved
            text = f"{error}. Until it is back, samples are kept as far as the buffer holds them, and then dropped"
            warnings.warn(text, RecordingWarning, stacklevel=6)
            return False
        return True

    def _raise_late_error(self) -> None:
        with self.outbox.lock:
            error = self.outbox.late_errors.popleft() if self.outbox.late_errors else None
        if error:
            if not (self.options.may_drop and isinstance(error, InDoubtError)):
                raise error
            warnings.warn(str(error), RecordingWarning, stacklevel=6)

    def flush(self, timeout: float) -> None:
        self._wait(self.outbox.request_flush(), timeout)
        self._raise_late_error()

    def publish(self, timeout: float) -> None:
        deadline = clock.Deadline(timeout)
        outbox = self.outbox
        self.flush(timeout)
        with outbox.lock:
            self._start()
        self._wait(lambda: outbox.offline_since is None, deadline.left(), reported=timeout)
        self._link.publish(deadline)

    def finish(self) -> None:
        """Take no more calls. The thread sends what is left, says goodbye and ends."""
        with self.outbox.lock:
            self.outbox.is_closing = True
            self.outbox.end_credit()
            self.outbox.is_finished |= not self._is_started
            self._wake()

    def abandon(self) -> None:
        """Finish for a writer that nobody can close any more."""
        self._is_leaving = True
        self.finish()
        if self.outbox.is_finished:
            self._link.leave()

    @property
    def needs_closing(self) -> bool:
        outbox = self.outbox
        return not outbox.is_finished or bool(outbox.late_errors) or self._link.has_lease

    def offline_for(self) -> float:
        return self.outbox.offline_for() if self._is_started else 0.0

    def close(self, timeout: float, publish: bool = False) -> None:
        """If the flush fails, the thread goes on trying for as long as the process lives."""
        deadline = clock.Deadline(timeout)
        with self.outbox.lock:
            if publish and not (self.options.output or self.outbox.is_closing):
                self._start()  # an unused writer must find the daemon too, since its copies may have written
        self.finish()
        try:
            self._wait(self.outbox.request_flush(), timeout)
            # Every sample is safe by now. The goodbye only lets the daemon forget this producer, so the wait is short.
            self.outbox.changed.wait_for(lambda: self.outbox.is_finished, min(timeout, 2.0))
            self._is_leaving = True
            self._link.close(publish, deadline)
        except UnavailableError as error:
            if not self.options.may_drop:
                raise
            warnings.warn(str(error), RecordingWarning, stacklevel=3)
            return
        self._raise_late_error()

    def _wait(self, is_done: Callable[[], bool], timeout: float, reported: float | None = None) -> None:
        outbox = self.outbox

        def is_over() -> bool:
            if self._is_started:
                self._link.give_notice()  # the sending thread cannot, while a TCP address keeps it waiting
            return is_done() or outbox.refusal is not None

        if not outbox.changed.wait_for(is_over, timeout) or outbox.refusal:
            waited, cause = reported or timeout, None
            if waited and outbox.reached and not outbox.refusal:
                cause = control.why_held_up(outbox.reached, outbox.stream or self.options.stream, waited)
            with outbox.lock:
                if not is_done():
                    raise self._timeout_error(waited, cause)

    def _timeout_error(self, waited: float, cause: str | None) -> Error:
        outbox = self.outbox
        count = outbox.unacknowledged()
        held = f"{count} samples of stream {self.options.stream!r} are unacknowledged"
        if outbox.refusal is not None:
            return type(outbox.refusal)(f"{outbox.refusal}" + (f"; {held}" if count else ""))
        advice = cause or self._link.advice()
        return UnavailableError(f"gave up after {waited:g} s: {self._link.trouble()}; {held}. {advice}", count)


# Version 1's pickled writers name this class.
Terms = WriterOptions
