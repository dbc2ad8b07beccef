"""From a file and flags to a `Config`: which keys exist, which source wins and what must agree."""

import os
import re
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

import msgspec

from rolloutd.config import document, places
from rolloutd.config.document import Node
from rolloutd.config.rules import READERS
from rolloutd.config.settings import Config, Listen, Output, SpoolSettings

_SECTIONS = tuple(dict.fromkeys(name.partition(".")[0] for name in READERS if "." in name))
_NAMES = (*_SECTIONS, "streams", *READERS)

_STREAM_PART = r"[A-Za-z0-9*?\[][A-Za-z0-9_.*?\[\]!-]*"
_STREAM_PATTERN = re.compile(rf"{_STREAM_PART}(?:/{_STREAM_PART})*")

# The similarity, from 0 to 1, below which a suggestion would mislead more than help.
_NEAR = 0.65


def load(path: str | os.PathLike[str] | None, overrides: Mapping[str, Any] | None = None) -> Config:
    """The settings in the file at `path`, if any, under `overrides`: flags' values by dotted key.

    Every local path in the result is absolute. Anything wrong raises `ConfigError`.
    """
    # The default paths go through the same rules as any other.
    defaults = {
        "listen.socket": Listen().socket,
        "spool.path": SpoolSettings().path,
        "output.path": Output().path,
    }
    nodes = {name: Node(text.replace("${", "$${"), "the defaults") for name, text in defaults.items()}
    given: dict[str, Node] = {}
    if path is not None:
        for key, node in _entries(document.from_file(os.fspath(path)), "the file", "output").items():
            given.update(_settings("", key, node))
    for name, value in (overrides or {}).items():
        section, _, key = name.rpartition(".")
        given.update(_settings(section, key, document.from_flag(value)))
    nodes |= given

    streams = _entries(nodes.pop("streams"), "streams", "cartpole") if "streams" in nodes else {}
    fields: dict[str, Any] = {section: {} for section in _SECTIONS}
    for name, node in nodes.items():
        section, _, key = name.rpartition(".")
        (fields[section] if section else fields)[key] = READERS[name](node, name)
    fields["streams"] = {pattern: _stream(pattern, node) for pattern, node in streams.items()}
    config = msgspec.convert(fields, Config)

    _check_guards(config.listen, given)
    culprit = given.get("output.path") or nodes["spool.path"]
    _keep_apart(config.spool.path, config.output.path, "output.path", culprit)
    for pattern, changes in config.streams.items():
        if "path" in changes:
            _keep_apart(config.spool.path, changes["path"], f"streams.{pattern}.path", streams[pattern])
    return config


def _entries(node: Node, what: str, example: str) -> dict[str, Node]:
    if node.is_null:
        return {}
    if not isinstance(node.value, dict):
        # The value is not shown: settings that ran together into one text may hold a secret.
        found = "a list" if isinstance(node.value, list) else "a single value"
        raise node.error(f"{what} must hold lines of the form `{example}: ...`, not {found}")
    return node.value


def _settings(section: str, key: str, node: Node) -> Iterator[tuple[str, Node]]:
    """Each setting at or below `key`, by its dotted name."""
    name = f"{section}.{key}" if section else key
    if "." in key or name not in _NAMES:
        raise node.error(f"unknown setting {name}; {_advice(section, key)}")
    if name not in _SECTIONS:
        yield name, node
    elif name == "metrics" and isinstance(node.value, str) and node.value:
        yield "metrics.listen", node
    else:
        for child_key, child in _entries(node, name, _keys(name)[0]).items():
            yield from _settings(name, child_key, child)


def _stream(pattern: str, node: Node) -> dict[str, Any]:
    if not _STREAM_PATTERN.fullmatch(pattern):
        raise node.error(
            f"streams has the key {pattern!r}, which no stream can match; a name is /-separated parts of "
            "letters, digits, _, . and -, each starting with a letter or digit, and a glob adds *, ? and [ ]"
        )
    if f"output.{pattern}" in READERS and isinstance(node.value, str):
        raise node.error(f"streams.{pattern} lacks a stream; put it under a stream's name, or under output")
    changes = {}
    for key, child in _entries(node, f"streams.{pattern}", "new_obs").items():
        setting = f"streams.{pattern}.{key}"
        if f"output.{key}" not in READERS:
            advice = _advice("output", key)
            raise child.error(f"unknown setting {setting}; a stream takes the settings of output; {advice}")
        if key == "per_user":
            raise child.error(
                f"{setting} cannot differ between streams, since it decides their names; set output.{key}"
            )
        changes[key] = READERS[f"output.{key}"](child, setting)
    return changes


def _check_guards(listen: Listen, given: dict[str, Node]) -> None:
    if bool(listen.tls_certificate) != bool(listen.tls_key):
        node = given["listen.tls_key" if listen.tls_key else "listen.tls_certificate"]
        raise node.error("listen.tls_certificate and listen.tls_key go together; set both or neither")
    if listen.tcp and not listen.token_file:
        raise given["listen.tcp"].error(
            "listen.tcp needs listen.token_file, since anyone can reach a port; make one with `openssl rand -hex 32`"
        )
    if listen.tcp and not (listen.tls_key or places.is_loopback(places.split_host_port(listen.tcp)[0])):
        raise given["listen.tcp"].error(
            f"listen.tcp ({listen.tcp}) is not on loopback, so it needs listen.tls_certificate and listen.tls_key"
        )


def _keep_apart(spool: str, output: str, setting: str, node: Node) -> None:
    if reason := places.overlap(spool, output):
        raise node.error(f"spool.path ({spool}) and {setting} ({output}) must be apart, but {reason}; move one of them")


def _keys(section: str) -> list[str]:
    return [name.rpartition(".")[2] for name in _NAMES if name.rpartition(".")[0] == section]


def _advice(section: str, key: str) -> str:
    """The nearest valid name, from any section, or else the names that this section has."""
    if not section and key in _NAMES:
        return "write it as {1}, indented under {0}".format(*key.split("."))
    typed = key.lower().replace("-", "_")

    def likeness(name: str) -> float:
        home, _, candidate = name.rpartition(".")
        ratio = max(SequenceMatcher(None, typed, spelling).ratio() for spelling in (candidate, name))
        # A slip of the fingers is likelier than a slip of both the fingers and the section.
        return ratio + (0.05 if home == section else 0)

    best = max(map(likeness, _NAMES))
    if best < _NEAR:
        return f"{section or 'the top level'} has {', '.join(_keys(section) or _keys(''))}"
    nearest = [name for name in _NAMES if likeness(name) == best]
    names = [name if "." in name or not section else f"{name}, at the top level" for name in nearest]
    return f"did you mean {' or '.join(names)}?"
