"""The spool's quota: what we keep on its disk, and how much more each stream may put there.

Two limits apply, `spool.max_size` and the disk's free space. Three rules keep the spool draining under both:

- Logs never take all the room, because only a staged file can empty them.
- Where room is short, a stream may hold only a part of what is still free. So some is always left for the next one.
- A staged file can be encoded again, so a table that cannot publish gives its files up when their room is needed.
"""

import contextlib
import math
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from time import monotonic

import anyio

from rolloutd.config import format_size
from rolloutd.disk import Disk
from rolloutd.output.file import ROW_GROUP_BYTES
from rolloutd.server.waiting import Signal
from rolloutd.spool.folder import Spool

# Batches leave this much of the disk to staged files, which leave the second amount to entries and checkpoints.
_DRAIN_RESERVE = 64 << 20
_ENTRY_RESERVE = 1 << 20
# Draining copies a stream's state, which holds its layouts and spaces, into a new checkpoint, the openings of new
# segments and the footers of files. The disk keeps room for this many copies.
_STATE_COPIES = 4
_MAX_GROUP_BYTES = 16 << 20
_MAX_SEGMENT_SIZE = 64 << 20
_BLOCK = 4096
# The free space is measured again after this long, and the damaged bytes after that long.
_FRESH_SECONDS = 0.25
_DAMAGE_SECONDS = 5.0
# A user's quota does not show in the free space, so room counts as short for this long after a write has found none.
_NO_ROOM_SECONDS = 30.0


class SpoolQuota:
    """The totals of all streams. Any thread may measure, and count staged bytes. The rest is for the loop."""

    def __init__(self, spool: Spool, max_size: int, disk: Disk) -> None:
        self.max_size = max_size
        self.max_file_size = max_size // 8
        self.log_bytes = self.staged_bytes = self.checkpoint_bytes = self.damaged_bytes = 0
        self.disk_free = self.disk_size = 0
        # The streams whose logs have segments, and the largest row that any of them has had.
        self.holders: set[StreamQuota] = set()
        self.largest_row = 0
        self.lock = threading.Lock()
        # A file whose cut is in the log cannot be cut early, so only one such file is encoded at a time.
        self.whole_file = anyio.Lock()
        self.released = Signal()
        self._spool = spool
        self._disk = disk
        self._measured_at = self._damage_measured_at = self._no_room_at = -math.inf
        self.measure()

    def measure(self) -> None:
        """Ask the disk how much is free. It blocks."""
        self._measured_at = now = monotonic()
        # Where the folder is gone or the disk fails, the last figures stand. The next write reports the error.
        with contextlib.suppress(OSError):
            self.disk_free, self.disk_size = self._disk.free_and_total(self._spool.path)
            if now - self._damage_measured_at > _DAMAGE_SECONDS:
                self._damage_measured_at, self.damaged_bytes = now, folder_size(self._spool.damaged)

    @property
    def is_stale(self) -> bool:
        return monotonic() - self._measured_at > _FRESH_SECONDS

    @property
    def used(self) -> int:
        return self.log_bytes + self.staged_bytes + self.checkpoint_bytes + self.damaged_bytes

    @property
    def _free(self) -> int:
        """Some network filesystems report no size. Only `max_size` limits the spool there."""
        return max(self.disk_free, 0) if self.disk_size else 1 << 62

    @property
    def _allowed(self) -> int:
        """What `max_size` leaves for logs and staged files."""
        return max(self.max_size - self.checkpoint_bytes - self.damaged_bytes, 0)

    @property
    def _volume(self) -> int:
        """What the disk has for logs and staged files."""
        return self.log_bytes + self.staged_bytes + self._free

    @property
    def capacity(self) -> int:
        return min(self._allowed, self._volume)

    @property
    def segment_size(self) -> int:
        """Room comes back a segment at a time, so a small spool needs small ones."""
        return max(_BLOCK, min(_MAX_SEGMENT_SIZE, self.capacity // 16))

    @property
    def _reserve(self) -> int:
        return min(_DRAIN_RESERVE, self.disk_size // 4)

    def has_room_for_copy(self, size: int) -> bool:
        """Whether damaged bytes can be copied aside and leave half of the reserve. It blocks."""
        self.measure()
        return self._free - size > self._reserve // 2

    def _log_ceiling(self, row_size: int = 0) -> int:
        """Logs never pass this. The rest of the disk is kept for draining, and holds a file of the largest row."""
        for_files = max(self._reserve, self._volume // 8, 2 * max(row_size, self.largest_row))
        return self._volume - for_files - _STATE_COPIES * self.checkpoint_bytes

    @property
    def _log_limits(self) -> tuple[int, int]:
        """Where logs are full, by `max_size` and by the disk."""
        return self._allowed * 13 // 16, self._log_ceiling() * 7 // 8

    @property
    def _staging_rooms(self) -> tuple[int, int]:
        """What staged files may still take, by `max_size` and by the disk."""
        by_size = max(self._allowed * 15 // 16 - self.log_bytes, self.max_file_size) - self.staged_bytes
        return by_size, self._free - min(_ENTRY_RESERVE, (self._free + self.staged_bytes) // 4)

    @property
    def staging_room(self) -> int:
        return min(self._staging_rooms)

    @property
    def log_limit(self) -> int:
        return min(self._log_limits)

    @property
    def log_room(self) -> int:
        return min(self.log_limit - self.log_bytes, self.staging_room)

    @property
    def group_bytes(self) -> int:
        """How much one commit may take, unless it is a single batch."""
        return min(_MAX_GROUP_BYTES, self.capacity // 32, self.log_room // 8)

    def fits_on_disk(self, size: int, row_size: int) -> bool:
        return size <= min(self._log_ceiling(row_size) - self.log_bytes, self._staging_rooms[1])

    def found_no_room(self) -> None:
        self._no_room_at = monotonic()

    @property
    def is_short(self) -> bool:
        return self.staging_room < self.capacity // 8 or monotonic() - self._no_room_at < _NO_ROOM_SECONDS

    def cut_larger(self, part: str = "log_bytes") -> None:
        """Cut the files of the streams that hold more than the mean. A long outage would leave the others in crumbs."""
        total, held = getattr(self, part), attrgetter(part)
        for holder in self.holders:
            if held(holder) and held(holder) * len(self.holders) >= total:
                holder.cut_early()

    def why_full(self, is_disk: bool, error: OSError | None = None) -> str:
        """Which limit is reached, and what takes the room."""
        causes = []
        if holder := max(self.holders, key=lambda holder: holder.used, default=None):
            stuck = " and cannot publish" if holder.is_failing() else ""
            causes.append(f"stream {holder.stream!r} holds {format_size(holder.used)}{stuck}")
        if self.damaged_bytes > self.used // 8:
            causes.append(f"{self._spool.damaged} holds {format_size(self.damaged_bytes)}")
        if is_disk or self._log_limits[1] < self._log_limits[0]:
            if (others := self.disk_size - self.disk_free - self.used) > self.disk_size // 8:
                causes.append(f"other files take {format_size(others)}")
            free = (
                f"{self._spool.path} has {format_size(max(self.disk_free, 0))} free, of {format_size(self.disk_size)}"
            )
            limit = f"the spool's disk is full ({f'{error.strerror}; ' if error else ''}{free})"
        else:
            limit = f"the spool is full (spool.max_size is {format_size(self.max_size)})"
        return f"{', and '.join(causes)}, so {limit}" if causes else limit


@dataclass(eq=False)
class StreamQuota:
    """One stream's part of the quota.

    `cut_early` ends its open files, `is_failing` tells whether publishing is stuck, and `place` names its output.
    """

    total: SpoolQuota
    stream: str
    cut_early: Callable[[], None]
    is_failing: Callable[[], bool]
    place: Callable[[], int]

    def __post_init__(self) -> None:
        self.log_bytes = self.staged_bytes = self._checkpoint_bytes = 0
        # How many of its staged files are cut, and so give their room back once they are published.
        self.leaving_files = 0
        # The last write to the stream's log has failed for lack of room.
        self.log_has_no_room = False

    @property
    def used(self) -> int:
        return self.log_bytes + self.staged_bytes

    def may_store(self, size: int) -> bool:
        """Any stream may fill the logs to 12/13 of their limit. Those that can publish share the rest."""
        left = self.total.log_room - size
        return left > max(self.total.log_limit // 13, 0) or (self.log_bytes < left // 2 and not self.is_failing())

    def may_pass_through(self, size: int) -> bool:
        """An output can answer and still refuse files, so streams beside a failing one leave half of the last room."""
        total = self.total
        is_suspect = any(other.is_failing() and other.place() == self.place() for other in total.holders)
        return not is_suspect or total.fits_on_disk(size + total.log_limit // 14, 0)

    def reserve(self, size: int) -> None:
        """Count a commit before it is written, since other streams commit at the same time."""
        with self.total.lock:
            self.total.disk_free -= size
        self.update(self.log_bytes + size, self._checkpoint_bytes, 0)

    def update(self, log_bytes: int, checkpoint_bytes: int, largest_row: int) -> None:
        """Note the log's size. From about half of the limit on, the larger logs are cut, to keep intake going."""
        total, growth = self.total, log_bytes - self.log_bytes
        total.log_bytes += growth
        total.checkpoint_bytes += checkpoint_bytes - self._checkpoint_bytes
        self.log_bytes, self._checkpoint_bytes = log_bytes, checkpoint_bytes
        (total.holders.add if log_bytes else total.holders.discard)(self)
        total.largest_row = max(total.largest_row, largest_row) if total.holders else 0
        if growth < 0:
            total.released.notify()
        elif growth and total.log_bytes >= total.log_limit * 6 // 13:
            total.cut_larger()

    def staging_allowance(self) -> int:
        """How many bytes the stream may add to its staged files: until it has as much as is left for all others."""
        room, staged = self.total.staging_room, self.total.staged_bytes
        allowance = (room - self.staged_bytes) // 2
        if allowance >= max(_BLOCK, min(ROW_GROUP_BYTES, (room + staged) // 16)):
            return allowance
        # A stream that holds nothing takes a small part. If no stream holds any, waiting frees nothing, so it tries.
        return max(allowance, _BLOCK) if not self.staged_bytes and (room > 0 or not staged) else 0

    def stage(self, size: int) -> None:
        """Count bytes that a staged file has gained or, if negative, that were deleted."""
        with self.total.lock:
            self.staged_bytes += size
            self.total.staged_bytes += size
            self.total.disk_free -= max(size, 0)

    @property
    def is_short(self) -> bool:
        """Whether the room of the stream's staged files is needed, by other streams or by its other tables."""
        return self.total.is_short or not self.staging_allowance()


def folder_size(folder: str) -> int:
    """The bytes of the files in a folder, as far as they can be seen."""
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                size += os.path.getsize(os.path.join(parent, name))
    return size
