"""Keeps credentials out of logs, messages and printed settings."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
# A shorter secret is masked only as a whole word, or it would blot out the rest of the message.
_SHORT = 8

_SECRET_NAME = re.compile(
    r"secret|token|passw|passphrase|pwd|credential|auth|cookie|private|sas"
    r"|key(?!s)|signature(?!_version)|conn(ection)?_?str",
    re.IGNORECASE,
)
_URL = re.compile(r"""(?<![\w+.-])[\w+.-]+://[^\s'"<>]+""")
# A password reaches to the last `@`, because people paste passwords that hold `/` and `@` without escaping them.
# A port and then a path is no password, whatever `@` follows: `hdfs://host:8020/cartpole@labels`.
_PASSWORD = re.compile(r"(://?(?!\[)[^/:?]*:)(?![0-9]{1,5}/).*@", re.DOTALL)
# Over HTTP a user with no password is a token. Elsewhere it is a login, or Azure's container.
_TOKEN = re.compile(r"(https?://)[^/:?@]+@", re.IGNORECASE)
# A connection string or a signed query holds secret fields beside harmless ones, and a driver may quote one alone.
_FIELD = re.compile(r"(\w+)=(?=([^;&]+))")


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


def map_options(change: Callable[[Any, bool], Any], options: Any, is_secret: bool = False) -> Any:
    """A copy of nested options. `change` gets each single value, and whether a key above it looks secret."""
    if isinstance(options, Mapping):
        return {key: map_options(change, item, is_secret or looks_secret(str(key))) for key, item in options.items()}
    if isinstance(options, list | tuple):
        return [map_options(change, item, is_secret) for item in options]
    return change(options, is_secret)


def redact_options(options: Mapping[str, Any]) -> Any:
    """A copy of `storage_options` with its URLs redacted, and every value below a secret-looking key masked."""

    def redact(value: Any, is_secret: bool) -> Any:
        if is_secret and not isinstance(value, bool | None):
            return MASK
        return redact_url(value) if isinstance(value, str) else value

    return map_options(redact, options)


def find_secrets(path: str, options: Mapping[str, Any]) -> set[str]:
    """The credentials in a store's URL and options, in each spelling that a driver's error may repeat."""
    found: set[str] = set()

    def search(text: Any, is_secret: bool) -> None:
        if not isinstance(text, str):
            return
        if is_secret:
            found.add(text)
        if ":/" in text:
            found.add(text.partition("?")[2])
            for credential in filter(None, (_PASSWORD.search(text), _TOKEN.search(text))):
                found.add(text[credential.end(1) : credential.end() - 1])
        found.update(value for name, value in _FIELD.findall(text) if looks_secret(name) or name[-3:].lower() == "sig")

    map_options(search, [path, options] if ":/" in path else options)
    return {spelling for secret in found if secret for spelling in (secret, quote(secret, ""), unquote(secret))}


def redact_text(text: str, secrets: Iterable[str]) -> str:
    """`text` with these secrets masked, and with every URL in it redacted."""
    # The longest goes first, since one secret may hold another.
    for secret in sorted((secret for secret in secrets if secret in text), key=len, reverse=True):
        pattern = re.escape(secret) if len(secret) >= _SHORT else rf"(?<!\w){re.escape(secret)}(?!\w)"
        text = re.sub(pattern, MASK, text)
    return _URL.sub(lambda url: redact_url(url[0]), text)
