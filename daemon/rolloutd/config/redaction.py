"""Keeps credentials out of logs, messages and printed settings."""

import re
from collections.abc import Mapping
from typing import Any

MASK = "***"

_SECRET_NAME = re.compile(
    r"secret|token|passw|passphrase|pwd|credential|auth|cookie|private|sas"
    r"|key(?!s)|signature(?!_version)|conn(ection)?_?str",
    re.IGNORECASE,
)
# Up to the last `@`, because people paste passwords that hold `/` and `@` without escaping them.
_PASSWORD = re.compile(r"(://[^/:?\[]*:).*@", re.DOTALL)


def looks_secret(name: str) -> bool:
    """Whether an option or environment variable of this name may hold a credential."""
    return _SECRET_NAME.search(name) is not None


def redact_url(url: str) -> str:
    """`url` with its password and its query string masked. A local path comes back as it is."""
    if "://" not in url:
        return url
    head, _, query = url.partition("?")
    password = _PASSWORD.search(url)
    if password and "@" in query:
        # Either the password holds a `?` or the query holds an `@`, so nothing after the colon is safe.
        return head[: password.end(1)] + MASK
    return _PASSWORD.sub(rf"\g<1>{MASK}@", head) + (f"?{MASK}" if query else "")


def redact_options(value: Any, secret: bool = False) -> Any:
    """A copy of `storage_options` with every value below a secret-looking key masked."""
    if isinstance(value, Mapping):
        return {key: redact_options(item, secret or looks_secret(str(key))) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_options(item, secret) for item in value]
    if value is None or isinstance(value, bool):
        return value
    if secret:
        return MASK
    return redact_url(value) if isinstance(value, str) else value
