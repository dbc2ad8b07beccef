"""Keeps credentials out of logs, messages and printed settings."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from rolloutd.config.settings import Config

MASK = "***"
# A shorter value under a secret's name is a word such as `anon`, and masking it would garble other text.
_MIN_SECRET_LENGTH = 8

_SECRET_NAME = re.compile(
    r"secret|token|passw|passphrase|pwd|credential|auth|cookie|private|sas"
    r"|key(?!s)|signature(?!_version)|conn(ection)?_?str",
    re.IGNORECASE,
)
# Up to the last `@`, because people paste passwords that hold `/` and `@` without escaping them.
# A port and then a path is no password, whatever `@` follows: `hdfs://host:8020/cartpole@labels`.
_PASSWORD = re.compile(r"(://?[^/:?\[]*:)(?![0-9]{1,5}/).*@", re.DOTALL)
# Over HTTP a user with no password is a token. Elsewhere it is a login, or Azure's container.
_TOKEN = re.compile(r"(https?://)[^/:?@]+@", re.IGNORECASE)


def looks_secret(name: str) -> bool:
    """Whether an option or environment variable of this name may hold a credential."""
    return _SECRET_NAME.search(name) is not None


def redact_url(url: str) -> str:
    """`url` with its password and its query string masked. A local path comes back as it is."""
    # One slash is enough, since a mistyped URL is the kind that ends up in a message.
    if ":/" not in url:
        return url
    head, _, query = url.partition("?")
    password = _PASSWORD.search(url)
    if password and "@" in query:
        # Either the password holds a `?` or the query holds an `@`, so nothing after the colon is safe.
        return head[: password.end(1)] + MASK
    for credential in (_PASSWORD, _TOKEN):
        head = credential.sub(rf"\g<1>{MASK}@", head)
    return f"{head}?{MASK}" if query else head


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


def secrets_in(config: Config) -> set[str]:
    """The credentials in the settings, in the spellings that a driver's error may repeat."""
    found = {secret for output in config.outputs() for secret in _secrets([output.path, output.storage_options], False)}
    return {
        spelling for secret in found if len(secret) >= _MIN_SECRET_LENGTH for spelling in (secret, quote(secret, ""))
    }


def _secrets(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets(item, secret or looks_secret(str(key)))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, secret)
    elif isinstance(value, str) and secret:
        yield value
        # A connection string or a shared access signature holds its key beside harmless parts.
        yield from (
            part[2] for part in re.finditer(r"(\w+)=([^;&]+)", value) if looks_secret(part[1]) or part[1] == "sig"
        )
    elif isinstance(value, str) and ":/" in value:
        yield value.partition("?")[2]
        for credential in filter(None, (_PASSWORD.search(value), _TOKEN.search(value))):
            yield value[credential.end(1) : credential.end() - 1]
