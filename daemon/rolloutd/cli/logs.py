"""The daemon's log: one line an event, on standard error."""

import json
import logging
import os
import re
import sys
from collections.abc import Collection
from datetime import UTC, datetime

from rolloutd.redaction import redact_text

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PRIORITIES = {"CRITICAL": 2, "ERROR": 3, "WARNING": 4, "INFO": 6}
# journald splits lines at 48 KiB, and the second part would start with whatever a client chose.
_MAX_JOURNAL_LINE = 10_000


def printable(text: str) -> str:
    """Escape control characters, so that text from outside can neither start a line nor steer a terminal."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


class _OneLine(logging.Formatter):
    """`form` is `text`, `journal` or `json`. Lines of text start with the time, or else with `prefix`."""

    def __init__(self) -> None:
        super().__init__()
        self.form = "text"
        self.prefix: str | None = None
        self.secrets: frozenset[str] = frozenset()

    def format(self, record: logging.LogRecord) -> str:
        message = redact_text(super().format(record), self.secrets)
        if self.form == "journal":
            return f"<{_PRIORITIES.get(record.levelname, 7)}>{printable(message)[:_MAX_JOURNAL_LINE]}"
        time = datetime.fromtimestamp(record.created, UTC)
        if self.form == "json":
            stamp = time.isoformat(timespec="milliseconds")
            event = {"time": stamp, "level": record.levelname.lower(), "logger": record.name, "message": message}
            return json.dumps(event)
        start = self.prefix or f"{time.astimezone():%Y-%m-%dT%H:%M:%S%z}"
        return f"{start} {record.levelname} {printable(message)}"


_formatter = _OneLine()
_handler = logging.StreamHandler()
_handler.setFormatter(_formatter)


def log_to_stderr(level: int | str, form: str = "auto", prefix: str | None = None) -> str:
    """Set up the log, or change it. Libraries' warnings go there too. Returns the form, with `auto` resolved."""
    _formatter.form = form if form != "auto" else "journal" if _is_journal() else "text"
    _formatter.prefix = prefix
    logging.getLogger().addHandler(_handler)
    logging.getLogger("rolloutd").setLevel(level)
    logging.captureWarnings(True)
    return _formatter.form


def hide(secrets: Collection[str]) -> None:
    """Mask these in every line from now on, as a store's own error may repeat one."""
    _formatter.secrets |= frozenset(secrets)


def _is_journal() -> bool:
    if "JOURNAL_STREAM" not in os.environ or sys.stderr is None:
        return False
    stream = os.fstat(sys.stderr.fileno())
    return os.environ["JOURNAL_STREAM"] == f"{stream.st_dev}:{stream.st_ino}"
