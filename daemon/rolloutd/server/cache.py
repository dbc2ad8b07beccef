"""Bodies that are in the spool and still in memory, so that an encoder that keeps up never reads the disk."""

import threading
from collections import OrderedDict

from rolloutd.columns.batch import Flat
from rolloutd.spool.records import Position

# What an entry costs beside its bytes.
_OVERHEAD = 1024


class BodyCache:
    """Shared by all streams and threads. When it is full the oldest bodies go."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 0
        self._bodies: OrderedDict[tuple[str, Position], Flat] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, log: str, position: Position, body: Flat) -> None:
        if len(body) + _OVERHEAD > self._limit:
            return
        with self._lock:
            if (log, position) not in self._bodies:
                self._bodies[log, position] = body
                self._size += len(body) + _OVERHEAD
            while self._size > self._limit:
                self._size -= len(self._bodies.popitem(last=False)[1]) + _OVERHEAD

    def take(self, log: str, position: Position) -> Flat | None:
        with self._lock:
            body = self._bodies.pop((log, position), None)
            if body is not None:
                self._size -= len(body) + _OVERHEAD
            return body
