"""What a writer's callers and its sending thread share. No I/O.

Callers only ever add to it, each in one step, so Ctrl-C finds a call either done or not begun. All that
takes several steps is done by the sending thread, which no signal interrupts.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from rolloutd import names
from rolloutd.client.changes import Changes
from rolloutd.client.packing import Parcel, Piece
from rolloutd.columns.encode import TableEncoder
from rolloutd.columns.layout import Layout
from rolloutd.errors import Error

# Queued bytes that are sent without waiting for more. Rows in lanes wait for longer runs.
_SEND_BYTES = 1 << 20
_SEND_LANE_BYTES = 32 << 20
# What Python adds to each buffer that a call has queued.
BUFFER_OVERHEAD = 64


@dataclass(slots=True)
class Declaration:
    """A question to the daemon: which layout does this table have?"""

    table: str
    proposal: Layout | None
    spaces: dict[str, dict[str, object]]
    is_answered: bool = False
    layout: Layout | None = None
    error: Error | None = None


class Outbox:
    def __init__(self, limit: int, linger: float, wake: Callable[[], None]) -> None:
        # Reentrant, so that a signal handler may flush or close.
        self.lock = threading.RLock()
        self.changed = Changes(self.lock)
        self.wake = wake
        self._limit = limit
        self._linger = linger
        self._thresholds = min(_SEND_BYTES, limit // 4), min(_SEND_LANE_BYTES, limit // 4)

        self._open: deque[tuple[str, list[Piece]]] = deque()
        self._open_bytes = 0
        self._opened_at: float | None = None
        self._is_urgent = False
        # Takes begun and takes packed, and the samples and bytes of the one in between.
        self._taken = self._packed = 0
        self._packing_samples = 0
        self._held_bytes = self._packing_bytes = 0
        self.parcels: deque[Parcel] = deque()

        self.declarations: deque[Declaration] = deque()
        self.encoders: dict[str, TableEncoder] = {}
        # Refusals that came after their call had returned. The next call raises the first.
        self.late_errors: deque[Error] = deque()
        self.dropped = 0

        # Until a daemon has said otherwise, its defaults.
        self.batch_size = 4 << 20
        self.max_frame_size = 128 << 20
        self.address: str | None = None
        # The stream's full name at the daemon.
        self.stream = ""
        # Since when, and why, there is no connection. A `refusal` is a daemon's own no.
        self.offline_since: float | None = monotonic()
        self.problem = "no daemon has answered yet"
        self.refusal: Error | None = None
        self.is_closing = False
        self.is_finished = False

    def has_room(self) -> bool:
        return self._open_bytes + self._held_bytes < self._limit

    def put(self, table: str, pieces: list[Piece], size: int) -> None:
        """With the lock held. A signal handler may flush between any two lines, so only the last one counts."""
        self._open_bytes += size
        if self._opened_at is None:
            self.wake()
            self._opened_at = monotonic()
        if not self._is_urgent and self._open_bytes >= self._thresholds[pieces[0].lanes is not None]:
            self.wake()
            self._is_urgent = True
        self._open.append((table, pieces))

    def hurry(self) -> Callable[[], bool]:
        """Have all that is queued sent now. The result tells when that much has been answered."""
        with self.lock:
            take = self._taken
            if self._open:
                take += 1
                self._is_urgent = True
                self.wake()
        return lambda: self._packed >= take and not (self.parcels and self.parcels[0].take <= take)

    def unacknowledged(self) -> int:
        with self.lock:
            return self._packing_samples + _samples(self._open) + samples_in(list(self.parcels))

    def is_empty(self) -> bool:
        return not self._open and self._packed == self._taken and not self.parcels

    # The rest is for the sending thread.

    def due_in(self) -> float | None:
        """Seconds until `take` has something. Young rows wait for the batches ahead, and grow meanwhile."""
        with self.lock:
            if not self._open:
                return None
            if self._is_urgent or self.is_closing or self._opened_at is None:
                return 0.0
            return None if self.parcels else max(0.0, self._opened_at + self._linger - monotonic())

    def take(self) -> dict[str, list[Piece]]:
        with self.lock:
            self._packing_samples = _samples(self._open)
            taken: dict[str, list[Piece]] = {}
            for table, pieces in self._open:
                taken.setdefault(table, []).extend(pieces)
            self._open.clear()
            self._taken += 1
            self._packing_bytes = self._open_bytes
            self._held_bytes += self._open_bytes
            self._open_bytes, self._opened_at, self._is_urgent = 0, None, False
            return taken

    def add(self, parcels: list[Parcel]) -> None:
        """The batches that the last take has become."""
        with self.lock:
            for parcel in parcels:
                parcel.take = self._taken
                parcel.size += BUFFER_OVERHEAD * 4 * len(parcel.batch.buffers)
            self.parcels += parcels
            self._held_bytes += sum(parcel.size for parcel in parcels) - self._packing_bytes
            self._packed, self._packing_samples = self._taken, 0
            self.changed.notify_all()

    def settle(self, sequence: int, error: Callable[[int], Error] | None = None) -> None:
        """Let go of the batches up to `sequence`. If they are not stored, `error` says so, given their samples."""
        with self.lock:
            settled = []
            while self.parcels and self.parcels[0].sequence <= sequence:
                settled.append(self.parcels.popleft())
                self._held_bytes -= settled[-1].size
            if error and settled:
                self.late_errors.append(error(samples_in(settled)))
            self.changed.notify_all()


def _samples(queued: deque[tuple[str, list[Piece]]]) -> int:
    return sum(piece.rows for table, pieces in list(queued) if table != names.LABELS for piece in pieces)


def samples_in(parcels: list[Parcel]) -> int:
    return sum(parcel.batch.rows for parcel in parcels if parcel.table != names.LABELS)
