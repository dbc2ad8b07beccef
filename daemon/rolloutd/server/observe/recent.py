"""What has happened lately, in a few numbers: how fast rows come, and how long they have waited."""

from bisect import bisect_right
from collections import deque
from time import monotonic

_WINDOW_SECONDS = 10
_MARK_SECONDS = 1.0
_MAX_MARKS = 128


class Rate:
    """Samples a second over the last ten seconds, or since the first sample if that was more recent."""

    def __init__(self) -> None:
        self._seconds: deque[list[int]] = deque(maxlen=_WINDOW_SECONDS + 1)
        self._began = 0.0

    def add(self, samples: int) -> None:
        now = monotonic()
        self._began = self._began or now
        if self._seconds and self._seconds[-1][0] == int(now):
            self._seconds[-1][1] += samples
        else:
            self._seconds.append([int(now), samples])

    def per_second(self) -> float:
        now = monotonic()
        oldest = int(now) - _WINDOW_SECONDS
        samples = sum(count for second, count in self._seconds if second >= oldest)
        return samples / max(1.0, now - max(oldest, self._began))


class Ages:
    """When a table's rows were acknowledged, as marks of a row and a time. Any thread may ask.

    A long backlog keeps fewer of its old marks, so a row may seem older than it is, and never younger.
    """

    def __init__(self) -> None:
        # Recovered rows count from the daemon's start.
        self._marks = [(0, monotonic())]

    def note(self, row: int, published: int) -> None:
        """The rows from `row` on are acknowledged now or later."""
        now = monotonic()
        if row == published:
            self._marks = [(row, now)]
        elif now - self._marks[-1][1] >= _MARK_SECONDS:
            marks = self._from(published)
            self._marks = [*(marks if len(marks) < _MAX_MARKS else marks[::2]), (row, now)]

    def of(self, row: int) -> float:
        return monotonic() - self._from(row)[0][1]

    def _from(self, row: int) -> list[tuple[int, float]]:
        marks = self._marks
        return marks[max(0, bisect_right(marks, row, key=lambda mark: mark[0]) - 1) :]
