"""The kinds of value that settings have. A `Rule` reads one kind from a file or a flag, and shows it again."""

import ipaddress
import os
import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any, NamedTuple, get_args

from rolloutd import system
from rolloutd.addresses import MAX_SOCKET_PATH, TCP
from rolloutd.config.document import RawValue
from rolloutd.redaction import looks_secret, redact_options, redact_url
from rolloutd.units import RuleError, exact_duration, exact_size, format_size, parse_count, parse_duration, parse_size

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

_LOOPBACK = "127.0.0.1"
_FILE_URL = re.compile(r"(?:file|local):(?://(?:localhost(?=/))?|(?=/))", re.IGNORECASE)
_URL = re.compile(r"((?:[\w+.-]+::)*[a-z][\w+.-]*)://(.*)", re.IGNORECASE)
_BROKEN_URL = re.compile(r"[a-z][a-z0-9+]+:[/\\]|.*://", re.IGNORECASE)
_HOST_PORT = re.compile(r"(?:(?:\[(?P<v6>[^\]]+)\]|(?P<host>[\w.-]*)):)?(?P<port>[0-9]{1,5})")


class Rule(NamedTuple):
    """`read` takes what was written, and the setting's name for messages. `show` gives what `read` would take back."""

    read: Callable[[RawValue, str], Any]
    metavar: str = "VALUE"
    show: Callable[[Any], Any] = lambda value: value


def _shown(node: RawValue, setting: str) -> str:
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


def _scalar(parse: Callable[[str], Any], **fields: Any) -> Rule:
    """The rule for a single value. `parse` raises `RuleError`, to which this adds the setting and its place."""

    def read(node: RawValue, setting: str) -> Any:
        if not isinstance(node.value, str):
            raise node.error(f"{setting} must be a single value, not {_shown(node, setting)}")
        try:
            return parse(node.text(setting).strip())
        except RuleError as error:
            raise node.error(f"{setting} {error.rule}; got {_shown(node, setting)}") from None

    return Rule(read, **fields)


def _within(value: int, least: int, most: int, show: Callable[[int], str]) -> int:
    if value < least:
        raise RuleError(f"must be at least {show(least)}")
    if value > most:
        raise RuleError(f"must be at most {show(most)}")
    return value


def count(most: int = _MAX_COUNT) -> Rule:
    return _scalar(lambda text: _within(parse_count(text), 1, most, str), metavar="N")


def size(least: int, most: int = _MAX_SIZE) -> Rule:
    return _scalar(lambda text: _within(parse_size(text), least, most, format_size), metavar="SIZE", show=exact_size)


def choice(literal: Any, **aliases: str) -> Rule:
    """One of the values of a `Literal`, in any case, or an alias of one. Each word for off is an alias of `none`."""
    choices = get_args(literal)
    words = {word: word for word in choices} | aliases | dict.fromkeys(_OFF if "none" in choices else (), "none")

    def parse(text: str) -> Any:
        if text.lower() in words:
            return words[text.lower()]
        rule = f"must be {', '.join(choices[:-1])} or {choices[-1]}"
        nearest = get_close_matches(text.lower(), choices, n=1)
        raise RuleError(f"{rule} (did you mean {nearest[0]}?)" if nearest else rule)

    return _scalar(parse, metavar=f"[{'|'.join(choices)}]")


def _duration(text: str) -> float:
    seconds = parse_duration(text)
    if not _MIN_SECONDS <= seconds <= _MAX_DAYS * 86400:
        raise RuleError(f"must be positive, from 1ms to {_MAX_DAYS}d")
    return seconds


def _switch(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise RuleError("must be true or false")
    return text.lower() in _TRUE


def _mode(text: str) -> int:
    digits = re.fullmatch(r"(?:0o?)?([0-7]{3})", text.lower())
    if not digits:
        raise RuleError("must be three octal digits, such as 0660")
    mode = int(digits[1], 8)
    # This also catches 432, which is what 0660 becomes when another program rewrites the file.
    if mode & 0o600 != 0o600:
        raise RuleError("is octal and must let the owner read and write, as 0600, 0660 and 0666 do")
    return mode


def automatic_workers() -> int:
    """One for each CPU that this process may use, and at least two, so that one long job cannot stop the rest."""
    return min(max(system.usable_cpus(), 2), 16)


def _workers(text: str) -> int:
    if text.lower() in ("auto", *_NULL):
        return automatic_workers()
    try:
        return _within(parse_count(text), 1, 1024, str)
    except RuleError:
        raise RuleError("must be auto or a whole number from 1 to 1024") from None


def _path(parse: Callable[[str], str]) -> Rule:
    def read(node: RawValue, setting: str) -> Any:
        # A lone `~` is null to YAML, but the home folder to whoever wrote it as a path.
        if node.is_null and node.value != "~":
            raise node.error(f"{setting} must be a path; leave the setting out for the default")
        return _scalar(parse).read(node, setting)

    return Rule(read, "PATH", redact_url)


def _local_path(text: str) -> str:
    """The absolute form of a path or a `file://` URL."""
    if prefix := _FILE_URL.match(text):
        text = text[prefix.end() :]
    if not text:
        raise RuleError("must be a path")
    if not text.replace("\N{NO-BREAK SPACE}", " ").isprintable():
        raise RuleError("must be a path with no line breaks or other control characters")
    try:
        os.fsencode(text)
    except UnicodeEncodeError as error:
        raise RuleError(f"must fit the locale's encoding, {error.encoding}, unless you set PYTHONUTF8=1") from None
    if _BROKEN_URL.match(text):
        raise RuleError("must be a path on this machine")
    if variable := re.match(r"\$([A-Za-z_]\w*)", text):
        raise RuleError(f"must have braces around a variable, as in ${{{variable[1]}}}")
    full = os.path.expanduser(text)
    if full.startswith("~"):
        raise RuleError("must name the home folder of a user who exists")
    try:
        return os.path.abspath(full)
    except FileNotFoundError:
        raise RuleError("must be absolute, since the working directory has been deleted") from None


def _socket_path(text: str) -> str:
    """The absolute path of a Unix socket."""
    full = _local_path(text.removeprefix("unix://"))
    if (length := len(os.fsencode(full))) > MAX_SOCKET_PATH:
        raise RuleError(
            f"must fit in the {MAX_SOCKET_PATH} bytes that a Unix socket allows (its full path has {length})"
        )
    return full


def output_path(text: str) -> str:
    """An absolute local path, or a URL with no trailing slash."""
    if _FILE_URL.match(text) or not _BROKEN_URL.match(text):
        return _local_path(text)
    url = _URL.fullmatch(text)
    if not url:
        raise RuleError("must be a local path or a URL such as s3://bucket/rollouts")
    folder, mark, query = url[2].partition("?")
    return f"{url[1].lower()}://{folder.rstrip('/')}{mark}{query}"


def split_host_port(text: str) -> tuple[str, int]:
    """The host and port of `host:port` or `[v6]:port`. With `port` or `:port` the host is loopback."""
    match = _HOST_PORT.fullmatch(text.strip())
    if not match or int(match["port"]) > 65535:
        raise RuleError(
            "must be host:port, [IPv6 address]:port or a port, with a port from 0 to 65535", redact_url(text)
        )
    if match["v6"]:
        try:
            ipaddress.IPv6Address(match["v6"])
        except ValueError:
            raise RuleError("must have an IPv6 address between its brackets", text) from None
    return match["v6"] or match["host"] or _LOOPBACK, int(match["port"])


def _address(text: str) -> str:
    host, port = split_host_port(text)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def address_or_switch(default: str) -> Rule:
    """A host and port, or on for `default`, or off for None."""
    words = dict.fromkeys(_OFF) | dict.fromkeys(_TRUE, default)
    return _scalar(lambda text: words[text.lower()] if text.lower() in words else _address(text), metavar="ADDRESS")


def _admin(text: str) -> str:
    if not text.removeprefix("@") or "," in text:
        raise RuleError('must be a list of users and groups, such as [ops, "@wheel"]')
    return text


def _admins(node: RawValue, setting: str) -> Any:
    items = node.value if isinstance(node.value, list) else [node]
    return () if node.is_null else tuple(_scalar(_admin).read(item, setting) for item in items)


def _column(text: str) -> str:
    if not text:
        raise RuleError("must hold no empty column name")
    return text


def _bare_columns(text: str) -> tuple[str, ...]:
    names = tuple(re.findall(r"[^,\s]+", text))
    # As column names these words would match nothing, and so turn compression off unnoticed.
    if not names or text.lower() in (*_TRUE, *_OFF, "all", "auto", "*"):
        raise RuleError("must be a list such as [obs, new_obs], or null for every column")
    return names


def _columns(node: RawValue, setting: str) -> Any:
    if node.is_null:
        return None
    if isinstance(node.value, dict):
        raise node.error(f"{setting} must be a list such as [obs, new_obs], not a mapping")
    if isinstance(node.value, list):
        return tuple(_scalar(_column).read(item, setting) for item in node.value)
    return _scalar(_bare_columns).read(node, setting)


class Retention(NamedTuple):
    """None is no limit."""

    max_age: float | None = None
    max_size: int | None = None


def with_unit(parse: Callable[[str], Any], example: str) -> Callable[[str], Any]:
    """For a limit beyond which data is deleted, where 30 must not be taken for seconds or bytes."""

    def checked(text: str) -> Any:
        if not text.strip()[-1:].isalpha():
            raise RuleError(f"must have a unit, as in {example}", text)
        return parse(text)

    return checked


parse_age = with_unit(_duration, "30d")
_RETENTION = {
    "max_age": _scalar(parse_age, show=exact_duration),
    "max_size": _scalar(
        with_unit(lambda text: _within(parse_size(text), 1, _MAX_SIZE, format_size), "500GiB"), show=exact_size
    ),
}


def _is_off(node: RawValue, setting: str) -> bool:
    return isinstance(node.value, str) and node.text(setting).strip().lower() in _OFF


def _retention(node: RawValue, setting: str) -> Any:
    if _is_off(node, setting):
        return Retention()
    if not isinstance(node.value, dict):
        raise node.error(f"{setting} must be off, or a mapping such as {{max_age: 30d, max_size: 500GiB}}")
    limits = {}
    for key, child in node.value.items():
        if key not in _RETENTION:
            raise child.error(f"unknown setting {setting}.{key}; {setting} has max_age and max_size")
        limits[key] = None if _is_off(child, setting) else _RETENTION[key].read(child, f"{setting}.{key}")
    return Retention(**limits)


def _show_retention(retention: Retention) -> Any:
    return {key: _RETENTION[key].show(limit) for key, limit in retention._asdict().items() if limit} or None


def _storage_options(node: RawValue, setting: str) -> Any:
    if node.is_null:
        return {}
    if not isinstance(node.value, dict):
        raise node.error(f"{setting} must be a mapping, with a `name: value` line for each option")
    return _option(node, setting, secret=False)


def _option(node: RawValue, setting: str, secret: bool) -> Any:
    """A storage driver's option. Only the driver knows its type, so it is taken from the spelling."""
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


DURATION = _scalar(_duration, metavar="TIME", show=exact_duration)
SWITCH = _scalar(_switch)
MODE = _scalar(_mode, show=lambda mode: f"{mode:04o}")
WORKERS = _scalar(_workers)
SOCKET = _path(_socket_path)
FOLDER = _path(_local_path)
FOLDER_OR_URL = _path(output_path)
FILE = Rule(lambda node, setting: None if node.is_null else FOLDER.read(node, setting), "FILE")
TCP_ADDRESS = _scalar(
    lambda text: None if text.lower() in _OFF else _address(text.removeprefix(TCP)), metavar="ADDRESS"
)
USERS = Rule(_admins)
COLUMNS = Rule(_columns)
STORAGE_OPTIONS = Rule(_storage_options, show=redact_options)
RETENTION = Rule(_retention, show=_show_retention)
