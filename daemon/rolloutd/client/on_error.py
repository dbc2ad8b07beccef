"""What becomes of an error in recording: it is raised into the loop, or what it has lost is counted and told."""

import warnings
from collections.abc import Iterable
from typing import Any

from rolloutd.client.writer import Writer
from rolloutd.errors import Error, RecordingWarning, UsageError
from rolloutd.names import shorten

_MAX_CAUSES = 5


class ErrorPolicy:
    """Callers catch `Exception` around their own work, never around the environment's, and pass it to `handle`."""

    def __init__(self, writer: Writer, on_error: str = "raise") -> None:
        self.warns = on_error == "warn"
        self._writer = writer
        # The first message for each of the first few kinds of loss.
        self._causes: dict[str, str] = {}
        self._told: set[tuple[str, type]] = set()
        self._told_total = 0

    @classmethod
    def open(cls, stream: str, *, on_error: str = "raise", **options: Any) -> tuple[Writer, "ErrorPolicy"]:
        """Make a writer from `options`, and its policy. Wrong options raise here, before any loop has begun."""
        if on_error not in ("raise", "warn"):
            raise UsageError(f'on_error is "raise" or "warn"; got {shorten(on_error)}')
        if on_error == "warn":
            options.setdefault("on_full", "wait_then_drop")
        writer = Writer(stream, **options)
        return writer, cls(writer, on_error)

    def handle(self, error: Exception, outcome: str = "", samples: int = 0, episodes: Iterable[int] = ()) -> None:
        """Raise `error`, or else count the `samples` that it has cost `episodes`, or tell its other `outcome`."""
        # A warning arrives here only if the user has asked for warnings to be raised.
        if not self.warns or isinstance(error, Warning):
            raise error
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        samples += getattr(error, "refused_samples", 0)
        if samples:
            self.count(samples, episodes, cause, type(error).__name__)
        elif (outcome, type(error)) not in self._told:
            self._told.add((outcome, type(error)))
            self._warn(f"{outcome or 'recording has failed'}, because {cause}")

    def count(self, samples: int, episodes: Iterable[int], cause: str, kind: str = "") -> None:
        """Under "warn", add samples to the writer's `dropped`, and mark their episodes as having holes."""
        if not self.warns:
            return
        if len(self._causes) < _MAX_CAUSES:
            self._causes.setdefault(kind or cause, cause)
        try:
            self._writer._producer.count_dropped(samples, episodes, cause)
        except Exception as error:  # noqa: BLE001
            self.handle(error, "episodes that have lost steps are not marked")

    def close(self, publish: bool = False) -> None:
        """Close the writer. Under "warn", also tell the total of what is lost."""
        writer = self._writer
        while True:
            try:
                writer.close(publish=publish)
                break
            except Exception as error:  # noqa: BLE001
                self.handle(error, "the writer did not close cleanly")
                # Each call reports one late refusal, and publishes only once there is none.
                if not getattr(error, "refused_samples", 0):
                    break
        if self.warns and writer.dropped > self._told_total:
            self._told_total = writer.dropped
            causes = "".join(f"\n- {cause}" for cause in self._causes.values())
            self._warn(f"{writer.dropped} samples were dropped in all{causes}")

    def _warn(self, text: str) -> None:
        warnings.warn(f"stream {self._writer.stream!r}: {text}", RecordingWarning, stacklevel=4)
