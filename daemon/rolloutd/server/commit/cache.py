"""Bodies that are in the spool and still in memory, so that an encoder that keeps up never reads the disk."""

import threading
from collections import OrderedDict
from time import monotonic

from rolloutd.columns.batch import Flat
from rolloutd.spool.records import Position

# An entry takes this much memory beside its bytes.
_OVERHEAD = 1024
# A lagging encoder needs the oldest bodies next. A body that has waited this long belongs to a quiet stream.
_STALE_SECONDS = 5.0


class BodyCache:
    """All streams and threads share the cache. When it is full it evicts stale bodies, and else takes no new ones."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 0
        self._bodies: OrderedDict[tuple[str, Position], tuple[Flat, float]] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, log: str, position: Position, body: Flat, is_next: bool = False) -> None:
        """Keep a body. One that its encoder needs next (`is_next`) may evict bodies that are not stale."""
        size, now = len(body) + _OVERHEAD, monotonic()
        with self._lock:
            if size > self._limit or (log, position) in self._bodies:
                return
            while self._size + size > self._limit:
                if not is_next and now - next(iter(self._bodies.values()))[1] < _STALE_SECONDS:
                    return
                self._size -= len(self._bodies.popitem(last=is_next)[1][0]) + _OVERHEAD
            self._bodies[log, position] = body, now
            self._size += size

    def take(self, log: str, position: Position) -> Flat | None:
        with self._lock:
            body, _ = self._bodies.pop((log, position), (None, 0.0))
            if body is not None:
                self._size -= len(body) + _OVERHEAD
            return body
