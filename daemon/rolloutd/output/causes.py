"""A driver's exception as one line that is fit for a log and for `rolloutd status`."""

from collections.abc import Mapping
from typing import Any

from rolloutd.redaction import find_secrets, redact_text

_MAX_LENGTH = 400


class Causes:
    """Describes the errors of one store, without the secrets in its URL and options."""

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        self._secrets = find_secrets(root, options)

    def of(self, error: BaseException) -> str:
        # Later lines hold request ids and times, with which every retry would look like a new failure.
        line = redact_text(str(error), self._secrets).strip().partition("\n")[0].strip()
        if not line or isinstance(error, KeyError | FileNotFoundError):
            line = f"{type(error).__name__} {line}".strip()
        return line[:_MAX_LENGTH]
