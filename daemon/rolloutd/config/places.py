"""Paths, URLs and network addresses, each brought to one spelling."""

import ipaddress
import os
import re
from pathlib import PurePath

from rolloutd.addresses import MAX_SOCKET_PATH
from rolloutd.redaction import redact_url
from rolloutd.units import RuleError

_LOOPBACK = "127.0.0.1"

_FILE_URL = re.compile(r"(?:file|local):(?://(?:localhost(?=/))?|(?=/))", re.IGNORECASE)
_URL = re.compile(r"((?:[\w+.-]+::)*[a-z][\w+.-]*)://(.*)", re.IGNORECASE)
_BROKEN_URL = re.compile(r"[a-z][a-z0-9+]+:[/\\]|.*://", re.IGNORECASE)
_HOST_PORT = re.compile(r"(?:(?:\[(?P<v6>[^\]]+)\]|(?P<host>[\w.-]*)):)?(?P<port>[0-9]{1,5})")


def local_path(text: str) -> str:
    """The absolute form of a path or a `file://` URL."""
    if prefix := _FILE_URL.match(text):
        text = text[prefix.end() :]
    if not text:
        raise RuleError("must be a path")
    if not text.replace("\N{NO-BREAK SPACE}", " ").isprintable():
        raise RuleError("must be a path with no line breaks or other control characters")
    if _BROKEN_URL.match(text):
        raise RuleError("must be a path on this machine")
    if variable := re.match(r"\$([A-Za-z_]\w*)", text):
        raise RuleError(f"must have braces around a variable, as in ${{{variable[1]}}}")
    path = os.path.expanduser(text)
    if path.startswith("~"):
        raise RuleError("must name the home folder of a user who exists")
    try:
        return os.path.abspath(path)
    except FileNotFoundError:
        raise RuleError("must be absolute, since the working directory has been deleted") from None


def socket_path(text: str) -> str:
    """The absolute path of a Unix socket."""
    path = local_path(text.removeprefix("unix://"))
    if (length := len(os.fsencode(path))) > MAX_SOCKET_PATH:
        raise RuleError(
            f"must fit in the {MAX_SOCKET_PATH} bytes that a Unix socket allows (its full path has {length})"
        )
    return path


def output_path(text: str) -> str:
    """An absolute local path, or a URL with no trailing slash."""
    if _FILE_URL.match(text) or not _BROKEN_URL.match(text):
        return local_path(text)
    url = _URL.fullmatch(text)
    if not url:
        raise RuleError("must be a local path or a URL such as s3://bucket/rollouts")
    path, mark, query = url[2].partition("?")
    return f"{url[1].lower()}://{path.rstrip('/')}{mark}{query}"


def overlap(spool: str, output: str) -> str | None:
    """Why this spool and this output path cannot be used together, if they cannot."""
    if "://" in output:
        return None
    real_spool, real_output = PurePath(os.path.realpath(spool)), PurePath(os.path.realpath(output))
    if real_spool == real_output:
        return "they are the same folder"
    if real_output.is_relative_to(real_spool):
        return "the output path lies inside the spool"
    # A stream's name starts with a letter or a digit, so any other folder there is out of harm's way.
    if real_spool.is_relative_to(real_output) and str(real_spool.relative_to(real_output))[0].isalnum():
        return "the spool lies where a stream's folder could be"
    return None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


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
