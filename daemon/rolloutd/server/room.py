"""How much of `spool.max_size` is in use, and which streams may add to it."""

from collections.abc import Callable

from rolloutd.config import format_size


class Room:
    """Logs may take three quarters of the spool. The rest is for the files that drain them."""

    def __init__(self, max_size: int) -> None:
        self.max_size = max_size
        self.max_file_size = max_size // 8
        self.log_bytes = 0
        self.staged_bytes = 0
        self._limit = max_size * 3 // 4
        self._logs: dict[str, tuple[int, Callable[[], None]]] = {}

    @property
    def used(self) -> int:
        return self.log_bytes + self.staged_bytes

    def update(self, stream: str, size: int, cut_early: Callable[[], None]) -> None:
        """Note a log's size. From half of the limit on, the larger logs are cut, so that intake need not stop."""
        before = self._logs.pop(stream, (0, None))[0]
        self.log_bytes += size - before
        if size:
            self._logs[stream] = size, cut_early
        if size > before and self.log_bytes >= self._limit // 2:
            self.cut_larger()

    def cut_larger(self) -> None:
        """Cutting the others too would free little, and a long outage would leave them in crumbs."""
        for held, cut in self._logs.values():
            if held * len(self._logs) >= self.log_bytes:
                cut()

    def refusal(self, stream: str) -> str | None:
        """Why the stream may store no batch now, if so.

        One whose store is down fills the spool. The others go on within a small share each.
        """
        if self.log_bytes < self._limit and self.used < self.max_size:
            return None
        held = self._logs.get(stream, (0, None))[0]
        if held < self.max_size // 16 // len(self._logs or [stream]) and self.used < self.max_size * 17 // 16:
            return None
        return f"the spool is full (spool.max_size is {format_size(self.max_size)})"
