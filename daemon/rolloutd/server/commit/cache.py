"""What is in the spool and still in memory, so that it need not be read or encoded again."""

import threading
from collections import Counter, OrderedDict
from time import monotonic

from rolloutd.columns.batch import Flat
from rolloutd.columns.frames import FrameEncoding, FrameKey
from rolloutd.columns.sparse import NEW_OBS, OBS
from rolloutd.spool.records import Position

# An entry takes this much memory beside its bytes.
_OVERHEAD = 1024
# A lagging encoder needs the oldest bodies next. A body that has waited this long belongs to a quiet stream.
_STALE_SECONDS = 5.0


class BodyCache:
    """An encoder that keeps up gets its bodies from here, and never reads the disk.

    All streams and threads share the cache. When it is full it evicts stale bodies, and else takes no new ones.
    """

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


class FrameCache:
    """The encoded frames of each `new_obs` that its producer is yet to send as an `obs`. The oldest are evicted."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 0
        self._files: OrderedDict[tuple[int, FrameKey], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def keep(self, producer: int, encoding: FrameEncoding) -> None:
        keys = {
            name: [k for at, own in encoding.keys.items() if at.path[0] == name for k in own] for name in (OBS, NEW_OBS)
        }
        with self._lock:
            for key in Counter(keys[NEW_OBS]) - Counter(keys[OBS]):
                if (producer, key) not in self._files:
                    self._files[producer, key] = encoding.files[key]
                    self._size += len(encoding.files[key]) + _OVERHEAD
            while self._size > self._limit:
                self._size -= len(self._files.popitem(last=False)[1]) + _OVERHEAD

    def take(self, producer: int, key: FrameKey) -> bytes | None:
        with self._lock:
            if (file := self._files.pop((producer, key), None)) is not None:
                self._size -= len(file) + _OVERHEAD
            return file
