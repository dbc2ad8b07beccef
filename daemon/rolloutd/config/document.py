"""A YAML file as a tree of raw text with line numbers, and values as YAML again.

Nothing is constructed from the YAML. What a scalar means depends on its setting, and PyYAML's own guesses
(`0660` is 432, `1:30` is 90, `1e5` is text, the last duplicate wins) would be made before that is known.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

import yaml
from msgspec import Struct

from rolloutd.errors import ConfigError
from rolloutd.redaction import map_options

# These are far beyond any real configuration, and small enough that a wrong file or nested aliases fail at once.
_MAX_FILE_SIZE = 1 << 20
_MAX_EXPANDED_SIZE = 2 * _MAX_FILE_SIZE
_NODE_SIZE = 32
_MAX_DEPTH = 32

_UNTAGGED = "?"
_CORE = "tag:yaml.org,2002:"
_TAGS = {_UNTAGGED} | {_CORE + name for name in ("str", "int", "float", "bool", "null", "seq", "map")}

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?::-(?P<fallback>[^{}]*))?\})?")
# Text from a web page or a word processor has these where YAML needs a space or a quote, and YAML takes them for text.
_FALSE_SYNTAX = re.compile(r"^[\xa0\u2018\u2019\u201c-\u201e]|:\xa0|\xa0#")

COMMAND_LINE = "the command line"


class RawValue(Struct, frozen=True):
    """A scalar's text, a list or a mapping, and where it was written."""

    value: "str | list[RawValue] | dict[str, RawValue]"
    origin: str
    quoted: bool = False

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.value in ("", "~", "null", "Null", "NULL")

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.origin}: {message}")

    def text(self, setting: str) -> str:
        """A scalar's text with each `${VARIABLE}` replaced. A flag's text is left alone, since a shell has seen it."""
        assert isinstance(self.value, str)
        if self.origin == COMMAND_LINE:
            return self.value

        def replace(match: re.Match[str]) -> str:
            name, fallback = match["name"], match["fallback"]
            if match[0] == "$${":
                return "${"
            if name is None:
                raise self.error(f"{setting} has a ${{ that starts no ${{VARIABLE}}; write $${{ to keep it")
            if fallback is not None:
                return os.environ.get(name) or fallback
            if name not in os.environ:
                raise self.error(f"{setting} uses the environment variable {name}, which is not set")
            return os.environ[name]

        return _VARIABLE.sub(replace, self.value)


def from_flag(value: Any) -> RawValue:
    """The node for a flag's value."""
    if isinstance(value, Mapping):
        return RawValue({str(key): from_flag(item) for key, item in value.items()}, COMMAND_LINE)
    if isinstance(value, list | tuple):
        return RawValue([from_flag(item) for item in value], COMMAND_LINE)
    return RawValue("null" if value is None else str(value), COMMAND_LINE)


def from_file(path: str) -> RawValue:
    """The root of the file at `path`, with aliases and merge keys resolved."""
    data = _read(path)
    try:
        # PyYAML reads UTF-8, and UTF-16 with its mark.
        documents = [root for root in yaml.compose_all(data, _Composer) if root.value != ""]
    # PyYAML's own messages quote the line, which may hold a secret, so none of them is chained.
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from None
    except yaml.reader.ReaderError as error:
        raise _text_error(path, data, error) from None
    except (ValueError, OverflowError):
        raise ConfigError(f"{path}: this is not valid YAML; put single quotes around text with a backslash") from None
    except RecursionError:
        raise ConfigError(f"{path}: values are nested more than {_MAX_DEPTH} deep") from None
    tree = _TreeBuilder(path)
    if len(documents) > 1:
        raise tree.error(documents[1], "a second YAML document starts here; remove the --- above it")
    return tree.build(documents[0], documents[0], ()) if documents else RawValue("", path)


def _read(path: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MAX_FILE_SIZE + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the configuration file {path}: {error.strerror}") from error
    if len(data) > _MAX_FILE_SIZE:
        raise ConfigError(f"{path} is larger than 1 MiB, which is too much for a configuration file")
    return data


def _text_error(path: str, data: bytes, error: yaml.reader.ReaderError) -> ConfigError:
    if error.encoding == "unicode":
        # Here PyYAML's position counts characters, so the character itself is looked for.
        offset = data.find(chr(error.character).encode())
        problem = f"YAML allows no control characters (U+{error.character:04X}); remove it, or save the file as UTF-8"
    else:
        offset, problem = error.position, f"this line is not valid {error.encoding.upper()}; save the file as UTF-8"
    line = data.count(b"\n", 0, offset) + 1
    return ConfigError(f"{path}, line {line}: {problem}")


def _syntax_error(path: str, error: yaml.MarkedYAMLError) -> ConfigError:
    problem = error.problem or "it cannot be parsed"
    mark = error.problem_mark
    if error.context_mark and re.search("quoted scalar|simple key", error.context or ""):
        mark = error.context_mark
    number, lines = (mark.line, (mark.buffer or "").splitlines()) if mark else (0, [])
    line = "".join(lines[number : number + 1])
    # An unquoted password that starts with `*`, `&` or `!` would be quoted back as a name.
    problem = re.sub(r"(alias|anchor|handle) ['\"].*", r"\1", problem)
    if "\t" in line:
        problem += "; use spaces, not tabs"
    elif line.startswith("```"):
        problem += "; remove the Markdown fence"
    elif re.search(r"[*\[@%]|\$\{", line):
        problem += "; put quotes around text that starts with *, [, @ or %, and around a ${VARIABLE}"
    else:
        problem += "; check the indentation, the quotes and the space after each colon"
    # PyYAML takes a no-break space for text, and may fail only some lines later.
    if suspects := [index + 1 for index, text in enumerate(lines[: number + 1]) if "\N{NO-BREAK SPACE}" in text]:
        problem += f". Line {suspects[-1]} has no-break spaces, which YAML does not take for spaces"
    return ConfigError(f"{path}, line {number + 1}: this is not valid YAML: {problem}")


class _Composer(yaml.BaseLoader):
    """Marks values that have no tag, so that `123` can be told from `!!str 123`."""

    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> str:
        return _UNTAGGED


class _TreeBuilder:
    """Copies PyYAML's graph, in which aliases share nodes, into a tree of bounded size."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._size = 0

    def _origin(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"

    def error(self, node: yaml.Node, message: str) -> ConfigError:
        return ConfigError(f"{self._origin(node)}: {message}")

    def build(self, node: yaml.Node, place: yaml.Node, parents: tuple[yaml.Node, ...]) -> RawValue:
        """The tree of `node`, which reports the line of `place`: its key, where it has one."""
        self._size += _NODE_SIZE + len(node.value)
        if self._size > _MAX_EXPANDED_SIZE:
            raise self.error(place, "the file holds too many values once its aliases are expanded")
        if node in parents:
            raise self.error(place, "an alias refers to a value that contains it")
        if len(parents) > _MAX_DEPTH:
            raise self.error(place, f"values are nested more than {_MAX_DEPTH} deep")
        if node.tag not in _TAGS:
            raise self.error(place, "YAML tags are not supported; put quotes around text that starts with !")
        parents = (*parents, node)
        if isinstance(node, yaml.MappingNode):
            return RawValue(self._mapping(node, parents), self._origin(place))
        if isinstance(node, yaml.SequenceNode):
            return RawValue([self.build(item, item, parents) for item in node.value], self._origin(place))
        assert isinstance(node, yaml.ScalarNode)
        return self._scalar(node, place)

    def _scalar(self, node: yaml.ScalarNode, place: yaml.Node) -> RawValue:
        quoted = node.style is not None if node.tag == _UNTAGGED else node.tag == _CORE + "str"
        if not quoted and _FALSE_SYNTAX.search(node.value):
            raise self.error(place, 'YAML does not know curly quotes or no-break spaces; type plain ones (" and space)')
        return RawValue(node.value, self._origin(place), quoted)

    def _mapping(self, node: yaml.MappingNode, parents: tuple[yaml.Node, ...]) -> dict[str, RawValue]:
        merged: dict[str, RawValue] = {}
        own: dict[str, RawValue] = {}
        lines: dict[str, int] = {}
        for key, value in node.value:
            name = self.build(key, key, parents).value
            if not isinstance(name, str):
                raise self.error(key, "a key must be text; put quotes around one that starts with [ or {")
            if value.value == "" and (joined := re.match(r"([\w.-]+)[:=].", name)):
                raise self.error(key, f"{joined[1]} must be followed by a colon and a space")
            if name in lines:
                raise self.error(key, f"{name} is set twice, here and on line {lines[name]}; keep one")
            lines[name] = key.start_mark.line + 1
            child = self.build(value, key, parents)
            if name == "<<" and key.style is None:
                merged = _merge(child)
            else:
                own[name] = child
        return {name: child for name, child in merged.items() if name not in own} | own


def _merge(sources: RawValue) -> dict[str, RawValue]:
    merged: dict[str, RawValue] = {}
    for source in sources.value if isinstance(sources.value, list) else [sources]:
        if not isinstance(source.value, dict):
            raise sources.error("<< must be followed by a mapping or a list of mappings")
        for name, child in source.value.items():
            merged.setdefault(name, child)
    return merged


def escape(text: str) -> str:
    """Keep a literal `${` from being read as a variable."""
    return text.replace("${", "$${")


def dump(tree: Mapping[str, Any]) -> str:
    """YAML that `from_file` reads back as these values."""
    escaped = map_options(lambda value, _: escape(value) if isinstance(value, str) else value, tree)
    return yaml.dump(escaped, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=4096)


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as `1e5` and `oN`, which is a number or a switch to `load` but not to PyYAML."""


_Dumper.add_implicit_resolver(_UNTAGGED, re.compile(r"(?i)([0-9_.+-]+e[0-9+-]+|true|false|yes|no|on|off)\Z"), None)
