"""A driver's exception as one line that is fit for a log and for `rolloutd status`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from rolloutd.redaction import MASK, looks_secret, redact_url

_MAX_LENGTH = 400
_URL = re.compile(r"""[a-z][\w+.-]*://[^\s'"<>]+""", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/:]*:(?![0-9]{1,5}/)(.+)@")
# The secret fields of a connection string or a signed query, which a driver may quote alone.
_FIELD = re.compile(r"(?:key|sig|signature)=([^;&]+)", re.IGNORECASE)
# A secret this short is masked only as a whole word, or it would blot out the message.
_SHORT = 8


class Causes:
    """Knows the secrets in one store's URL and options."""

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        secrets = {form for text in _secrets([root, options], False) for form in (text, unquote(text), quote(text, ""))}
        self._patterns = [
            re.compile(re.escape(secret) if len(secret) >= _SHORT else rf"(?<!\w){re.escape(secret)}(?!\w)")
            for secret in sorted(secrets, key=len, reverse=True)
        ]

    def of(self, error: BaseException) -> str:
        text = str(error)
        for pattern in self._patterns:
            text = pattern.sub(MASK, text)
        # Later lines hold request ids and times, with which every retry would look like a new trouble.
        line = text.strip().partition("\n")[0].strip()
        if not line or isinstance(error, KeyError | FileNotFoundError):
            line = f"{type(error).__name__} {line}".strip()
        return _URL.sub(lambda url: redact_url(url[0]), line)[:_MAX_LENGTH]


def _secrets(value: Any, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, is_secret or looks_secret(str(name)))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, is_secret)
    elif isinstance(value, str) and value:
        yield from [value] if is_secret else _URL_PASSWORD.findall(value)
        yield from _FIELD.findall(value)
