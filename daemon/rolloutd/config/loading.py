"""From a file and flags to a `Config`, from a running one to the next, and from a `Config` back to YAML."""

import ipaddress
import os
import re
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from pathlib import PurePath
from typing import Any

from msgspec import structs

from rolloutd.config import document
from rolloutd.config.document import RawValue
from rolloutd.config.rules import split_host_port
from rolloutd.config.settings import SETTINGS, Config, Listen
from rolloutd.errors import ConfigError

_SECTIONS = tuple(dict.fromkeys(name.partition(".")[0] for name in SETTINGS if "." in name))
_NAMES = (*_SECTIONS, "streams", *SETTINGS)

_STREAM_PART = r"[A-Za-z0-9*?\[][A-Za-z0-9_.*?\[\]!-]*"
_STREAM_PATTERN = re.compile(rf"{_STREAM_PART}(?:/{_STREAM_PART})*")

# The similarity, from 0 to 1, below which a suggestion would mislead more than help.
_NEAR = 0.65


def load(path: str | os.PathLike[str] | None, overrides: Mapping[str, Any] | None = None) -> Config:
    """The settings in the file at `path`, if any, under `overrides`: flags' values by dotted key.

    Every local path in the result is absolute. Anything wrong raises `ConfigError`.
    """
    given: dict[str, RawValue] = {}
    if path is not None:
        for key, node in _entries(document.from_file(os.fspath(path)), "the file", "output").items():
            given.update(_settings("", key, node))
    for name, value in (overrides or {}).items():
        section, _, key = name.rpartition(".")
        given.update(_settings(section, key, document.from_flag(value)))
    # A default that is text goes through its rule too, which makes the default paths absolute.
    nodes, defaults = dict(given), Config()
    for name, setting in SETTINGS.items():
        if isinstance(default := setting.value_in(defaults), str):
            nodes.setdefault(name, RawValue(document.escape(default), "the defaults"))

    streams = _entries(nodes.pop("streams"), "streams", "cartpole") if "streams" in nodes else {}
    values = {name: SETTINGS[name].rule.read(node, name) for name, node in nodes.items()}
    values["streams"] = {pattern: _stream(pattern, node) for pattern, node in streams.items()}
    config = _with_values(defaults, values)

    _check_tcp(config.listen, given)
    culprit = given.get("output.path") or nodes["spool.path"]
    _keep_apart(config.spool.path, config.output.path, "output.path", culprit)
    for pattern, changes in config.streams.items():
        if "path" in changes:
            _keep_apart(config.spool.path, changes["path"], f"streams.{pattern}.path", streams[pattern])
    return config


def reloaded(running: Config, wanted: Config) -> tuple[Config, list[str]]:
    """The settings to go on with, and the names of those that differ and need a restart."""
    pending = [name for name, s in SETTINGS.items() if s.needs_restart and s.value_in(running) != s.value_in(wanted)]
    # The token and TLS files were checked for the wanted address, and may not do for the running one.
    guards = ["listen.token_file", "listen.tls_certificate", "listen.tls_key"] if "listen.tcp" in pending else []
    config = _with_values(wanted, {name: SETTINGS[name].value_in(running) for name in pending + guards})
    for output in config.outputs():
        if reason := _overlap(config.spool.path, output.path):
            raise ConfigError(f"the running spool {config.spool.path} and {output.path} must be apart, but {reason}")
    return config, pending


def describe(config: Config) -> str:
    """`config` as YAML in human units, with secrets masked."""

    def shown(section: str, values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: SETTINGS[f"{section}.{key}"].rule.show(value) for key, value in values.items()}

    tree = structs.asdict(config)
    for name, value in tree.items():
        if name == "streams":
            tree[name] = {pattern: shown("output", changes) for pattern, changes in value.items()}
        else:
            tree[name] = shown(name, structs.asdict(value)) if name in _SECTIONS else SETTINGS[name].rule.show(value)
    return document.dump(tree)


def _with_values(config: Config, values: Mapping[str, Any]) -> Config:
    for name, value in values.items():
        top, _, key = name.partition(".")
        changed = structs.replace(getattr(config, top), **{key: value}) if key else value
        config = structs.replace(config, **{top: changed})
    return config


def _entries(node: RawValue, what: str, example: str) -> dict[str, RawValue]:
    if node.is_null:
        return {}
    if not isinstance(node.value, dict):
        # The value is not shown: settings that ran together into one text may hold a secret.
        found = "a list" if isinstance(node.value, list) else "a single value"
        raise node.error(f"{what} must hold lines of the form `{example}: ...`, not {found}")
    return node.value


def _settings(section: str, key: str, node: RawValue) -> Iterator[tuple[str, RawValue]]:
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


def _stream(pattern: str, node: RawValue) -> dict[str, Any]:
    if not _STREAM_PATTERN.fullmatch(pattern):
        raise node.error(
            f"streams has the key {pattern!r}, which no stream can match; a name is /-separated parts of "
            "letters, digits, _, . and -, each starting with a letter or digit, and a glob adds *, ? and [ ]"
        )
    if f"output.{pattern}" in SETTINGS and isinstance(node.value, str):
        raise node.error(f"streams.{pattern} lacks a stream; put it under a stream's name, or under output")
    changes = {}
    for key, child in _entries(node, f"streams.{pattern}", "new_obs").items():
        setting = f"streams.{pattern}.{key}"
        if f"output.{key}" not in SETTINGS:
            advice = _advice("output", key)
            raise child.error(f"unknown setting {setting}; a stream takes the settings of output; {advice}")
        if key == "per_user":
            raise child.error(
                f"{setting} cannot differ between streams, since it decides their names; set output.{key}"
            )
        changes[key] = SETTINGS[f"output.{key}"].rule.read(child, setting)
    return changes


def _check_tcp(listen: Listen, given: dict[str, RawValue]) -> None:
    if bool(listen.tls_certificate) != bool(listen.tls_key):
        node = given["listen.tls_key" if listen.tls_key else "listen.tls_certificate"]
        raise node.error("listen.tls_certificate and listen.tls_key go together; set both or neither")
    if listen.tcp and not listen.token_file:
        raise given["listen.tcp"].error(
            "listen.tcp needs listen.token_file, since anyone can reach a port; make one with `openssl rand -hex 32`"
        )
    if listen.tcp and not (listen.tls_key or _is_loopback(split_host_port(listen.tcp)[0])):
        raise given["listen.tcp"].error(
            f"listen.tcp ({listen.tcp}) is not on loopback, so it needs listen.tls_certificate and listen.tls_key"
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _overlap(spool: str, output: str) -> str | None:
    """Why this spool and this output path cannot be used together, if they cannot."""
    if "://" in output:
        return None
    real_spool, real_output = PurePath(os.path.realpath(spool)), PurePath(os.path.realpath(output))
    if real_spool == real_output:
        return "they are the same folder"
    if real_output.is_relative_to(real_spool):
        return "the output path lies inside the spool"
    # A stream's name starts with a letter or a digit, so a folder that starts otherwise can be no stream's.
    if real_spool.is_relative_to(real_output) and str(real_spool.relative_to(real_output))[0].isalnum():
        return "the spool lies where a stream's folder could be"
    return None


def _keep_apart(spool: str, output: str, setting: str, node: RawValue) -> None:
    if reason := _overlap(spool, output):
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
        # A misspelt key is likelier than one that is both misspelt and in the wrong section.
        return ratio + (0.05 if home == section else 0)

    best = max(map(likeness, _NAMES))
    if best < _NEAR:
        return f"{section or 'the top level'} has {', '.join(_keys(section) or _keys(''))}"
    nearest = [name for name in _NAMES if likeness(name) == best]
    names = [name if "." in name or not section else f"{name}, at the top level" for name in nearest]
    return f"did you mean {' or '.join(names)}?"
