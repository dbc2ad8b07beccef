"""The rule for each setting: from a node of the file to the value that the daemon uses."""

import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from rolloutd.config import places
from rolloutd.config.document import Node
from rolloutd.config.settings import Metrics, automatic_workers
from rolloutd.redaction import looks_secret, redact_url
from rolloutd.units import (
    GIB,
    KIB,
    MIB,
    RuleError,
    format_size,
    parse_count,
    parse_duration,
    parse_size,
)

# Takes the node and the setting's full name, for messages.
Reader = Callable[[Node, str], Any]

# Counts and sizes end up in 64-bit fields.
_MAX_COUNT = 2**63 - 1
_MAX_SIZE = 2**60
# Timed waits overflow on far larger values, and ten years serves as "never".
_MAX_DAYS = 3650
_MIN_SECONDS = 0.001
_MAX_SHOWN = 200

_TRUE = ("true", "yes", "on")
_FALSE = ("false", "no", "off")
_NULL = ("", "~", "null")
_OFF = (*_FALSE, *_NULL, "none")


def shown(node: Node, setting: str) -> str:
    """The value as a message may show it."""
    if not isinstance(node.value, str):
        return "a list" if isinstance(node.value, list) else "a mapping"
    text = node.text(setting)
    if text != node.value and looks_secret(node.value):
        return "a value that comes from a secret variable"
    if not text:
        return "an empty value"
    text = redact_url(text)
    return repr(text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}...")


def _scalar(parse: Callable[[str], Any]) -> Reader:
    def read(node: Node, setting: str) -> Any:
        if not isinstance(node.value, str):
            raise node.error(f"{setting} must be a single value, not {shown(node, setting)}")
        try:
            return parse(node.text(setting).strip())
        except RuleError as error:
            raise node.error(f"{setting} {error.rule}; got {shown(node, setting)}") from None

    return read


def _path(parse: Callable[[str], str]) -> Reader:
    def read(node: Node, setting: str) -> Any:
        # A lone `~` is null to YAML, but the home folder to whoever wrote it as a path.
        if node.is_null and node.value != "~":
            raise node.error(f"{setting} must be a path; leave the setting out for the default")
        return _scalar(parse)(node, setting)

    return read


def _optional(read: Reader) -> Reader:
    return lambda node, setting: None if node.is_null else read(node, setting)


def _within(value: int, least: int, most: int, show: Callable[[int], str]) -> int:
    if value < least:
        raise RuleError(f"must be at least {show(least)}")
    if value > most:
        raise RuleError(f"must be at most {show(most)}")
    return value


def _count(most: int = _MAX_COUNT) -> Reader:
    return _scalar(lambda text: _within(parse_count(text), 1, most, str))


def _size(least: int, most: int = _MAX_SIZE) -> Reader:
    return _scalar(lambda text: _within(parse_size(text), least, most, format_size))


@_scalar
def _duration(text: str) -> float:
    seconds = parse_duration(text)
    if not _MIN_SECONDS <= seconds <= _MAX_DAYS * 86400:
        raise RuleError(f"must be positive, from 1ms to {_MAX_DAYS}d")
    return seconds


def _choose(text: str, *choices: str) -> str:
    if text.lower() in choices:
        return text.lower()
    rule = f"must be {', '.join(choices[:-1])} or {choices[-1]}" if choices[1:] else f"must be {choices[0]}"
    nearest = get_close_matches(text.lower(), choices, n=1)
    raise RuleError(f"{rule} (did you mean {nearest[0]}?)" if nearest else rule)


@_scalar
def _format(text: str) -> str:
    return "json" if text.lower() == "jsonl" else _choose(text, "parquet", "json")


@_scalar
def _compression(text: str) -> str:
    return "none" if text.lower() in _OFF else _choose(text, "auto", "lz4", "zstd", "none")


@_scalar
def _mode(text: str) -> int:
    digits = re.fullmatch(r"(?:0o?)?([0-7]{3})", text.lower())
    if not digits:
        raise RuleError("must be three octal digits, such as 0660")
    mode = int(digits[1], 8)
    # This also catches 432, which is what 0660 becomes when another program rewrites the file.
    if mode & 0o600 != 0o600:
        raise RuleError("is octal and must let the owner read and write, as 0600, 0660 and 0666 do")
    return mode


@_scalar
def _workers(text: str) -> int:
    if text.lower() in ("auto", *_NULL):
        return automatic_workers()
    try:
        return _within(parse_count(text), 1, 1024, str)
    except RuleError:
        raise RuleError("must be auto or a whole number from 1 to 1024") from None


@_scalar
def _metrics_address(text: str) -> str | None:
    if text.lower() in _OFF:
        return None
    if text.lower() in _TRUE:
        return Metrics().listen
    return _host_and_port(text)


@_scalar
def _tcp_address(text: str) -> str | None:
    return None if text.lower() in _OFF else _host_and_port(text.removeprefix("tcp://"))


def _host_and_port(text: str) -> str:
    host, port = places.split_host_port(text)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@_scalar
def _switch(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise RuleError("must be true or false")
    return text.lower() in _TRUE


@_scalar
def _level(text: str) -> str:
    return "warning" if text.lower() == "warn" else _choose(text, "debug", "info", "warning", "error")


@_scalar
def _admin(text: str) -> str:
    if not text.removeprefix("@") or "," in text:
        raise RuleError('must be a list of users and groups, such as [ops, "@wheel"]')
    return text


def _admins(node: Node, setting: str) -> Any:
    return tuple(_admin(item, setting) for item in (node.value if isinstance(node.value, list) else [node]))


@_scalar
def _column(text: str) -> str:
    if not text:
        raise RuleError("must hold no empty column name")
    return text


@_scalar
def _bare_columns(text: str) -> tuple[str, ...]:
    names = tuple(re.findall(r"[^,\s]+", text))
    # As column names these words would match nothing, and so turn compression off unnoticed.
    if not names or text.lower() in (*_TRUE, *_OFF, "all", "auto", "*"):
        raise RuleError("must be a list such as [obs, new_obs], or null for every column")
    return names


def _columns(node: Node, setting: str) -> Any:
    if node.is_null:
        return None
    if isinstance(node.value, dict):
        raise node.error(f"{setting} must be a list such as [obs, new_obs], not a mapping")
    if isinstance(node.value, list):
        return tuple(_column(item, setting) for item in node.value)
    return _bare_columns(node, setting)


def _storage_options(node: Node, setting: str) -> Any:
    if node.is_null:
        return {}
    if not isinstance(node.value, dict):
        raise node.error(f"{setting} must be a mapping, with a `name: value` line for each option")
    return _option(node, setting, secret=False)


def _option(node: Node, setting: str, secret: bool) -> Any:
    """A storage driver's option. Its type is the driver's business, so the spelling has to decide."""
    if isinstance(node.value, dict):
        return {
            key: _option(child, f"{setting}.{key}", secret or looks_secret(key)) for key, child in node.value.items()
        }
    if isinstance(node.value, list):
        return [_option(child, setting, secret) for child in node.value]
    if node.is_null:
        return None
    text = node.text(setting)
    if node.quoted:
        return text
    if text.lower() in _TRUE + _FALSE:
        return text.lower() in _TRUE
    # A password made of digits is still text, and so is an account number with a leading zero.
    number = re.fullmatch(r"[+-]?(?:0|[1-9](?:_?[0-9]){0,18})((?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,2})?)", text)
    if secret or not number:
        return text
    return float(text) if number[1] else int(text)


READERS: dict[str, Reader] = {
    "listen.socket": _path(places.socket_path),
    "listen.socket_mode": _mode,
    "listen.admins": lambda node, setting: () if node.is_null else _admins(node, setting),
    "listen.tcp": _tcp_address,
    "listen.token_file": _optional(_scalar(places.local_path)),
    "listen.tls_certificate": _optional(_scalar(places.local_path)),
    "listen.tls_key": _optional(_scalar(places.local_path)),
    "spool.path": _path(places.local_path),
    "spool.max_size": _size(MIB),
    "output.path": _path(places.output_path),
    "output.storage_options": _storage_options,
    "output.format": _format,
    "output.max_num_samples_per_file": _count(),
    "output.max_file_size": _size(KIB),
    "output.max_file_age": _duration,
    "output.compression": _compression,
    "output.compress_columns": _columns,
    "output.new_obs": _scalar(lambda text: _choose(text, "full", "sparse")),
    "output.timeout": _duration,
    "output.per_user": _switch,
    "workers": _workers,
    "max_memory": _size(MIB),
    "metrics.listen": _metrics_address,
    "log.format": _scalar(lambda text: _choose(text, "auto", "text", "journal", "json")),
    "log.level": _level,
    "limits.max_frame_size": _size(MIB, GIB),
    # Parquet that is nested deeper is written without complaint and cannot be read back.
    "limits.max_nesting": _count(24),
    "limits.max_columns": _count(),
    "limits.max_streams": _count(),
    "limits.max_modules": _count(),
    "limits.max_connections": _count(),
    "shutdown_timeout": _duration,
}
