"""The daemon's log: one line an event, on standard error."""

import logging
import re

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a client, a file or a store can neither start a line nor steer a terminal."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def log_to_stderr(level: int, prefix: str = "%(asctime)s") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine(f"{prefix} %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    logger = logging.getLogger("rolloutd")
    logger.addHandler(handler)
    logger.setLevel(level)
