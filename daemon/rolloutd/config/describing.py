"""The effective settings as YAML, for people to read and for `load` to read back."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import yaml
from msgspec import Struct, structs

from rolloutd.config.settings import Config
from rolloutd.redaction import redact_options, redact_url
from rolloutd.units import exact_duration, exact_size

_SPELLINGS: dict[str, Callable[[Any], Any]] = {
    "socket_mode": lambda mode: f"{mode:04o}",
    "path": redact_url,
    "storage_options": redact_options,
    "max_size": exact_size,
    "max_file_size": exact_size,
    "max_memory": exact_size,
    "max_frame_size": exact_size,
    "max_file_age": exact_duration,
    "timeout": exact_duration,
    "shutdown_timeout": exact_duration,
    "streams": lambda streams: {pattern: _spell(changes) for pattern, changes in streams.items()},
}


def describe(config: Config) -> str:
    """`config` as YAML in human units, with secrets masked."""
    return yaml.dump(
        _escape(_spell(structs.asdict(config))),
        Dumper=_Dumper,
        sort_keys=False,
        allow_unicode=True,
        width=4096,
    )


def _spell(settings: Mapping[str, Any]) -> dict[str, Any]:
    spelled = {}
    for key, value in settings.items():
        if isinstance(value, Struct):
            spelled[key] = _spell(structs.asdict(value))
        else:
            spelled[key] = _SPELLINGS[key](value) if key in _SPELLINGS else value
    return spelled


def _escape(value: Any) -> Any:
    """Keep `load` from taking a literal `${` for a variable."""
    if isinstance(value, dict):
        return {key: _escape(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escape(item) for item in value]
    return value.replace("${", "$${") if isinstance(value, str) else value


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as `1e5` and `oN`, which is a number or a switch to `load` but not to PyYAML."""


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    ambiguous = re.fullmatch(r"[0-9_.+-]+e[0-9+-]+|true|false|yes|no|on|off", text, re.IGNORECASE)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style="'" if ambiguous else None)


_Dumper.add_representer(str, _represent_text)
