"""A YAML file as a tree of raw text with line numbers.

Nothing is constructed from the YAML. What a scalar means depends on its setting, and PyYAML's own guesses
(`0660` is 432, `1:30` is 90, `1e5` is text, the last duplicate wins) would be made before that is known.
"""

import codecs
import os
import re
from collections.abc import Mapping
from typing import Any

import yaml
from msgspec import Struct

from rolloutd.errors import ConfigError

# Far beyond any real configuration, and small enough that a wrong file or nested aliases fail at once.
_MAX_FILE_SIZE = 1 << 20
_MAX_EXPANDED_SIZE = 2 * _MAX_FILE_SIZE
_NODE_SIZE = 32
_MAX_DEPTH = 32

_UNTAGGED = "?"
_CORE = "tag:yaml.org,2002:"
_TAGS = {_UNTAGGED} | {_CORE + name for name in ("str", "int", "float", "bool", "null", "seq", "map")}

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_VARIABLE = re.compile(r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?::-(?P<fallback>[^{}]*))?\})?")
# A line's indentation, key and colon. Pasted from a web page, they hold no-break spaces that nobody can see.
_LAYOUT = re.compile(r"^[ \xa0]*(?:[\w./*-]+:[ \xa0]*)?", re.MULTILINE)
_CURLY_QUOTES = ("\u201c", "\u201d", "\u201e", "\u2018", "\u2019")

COMMAND_LINE = "the command line"


class Node(Struct, frozen=True):
    """A scalar's text, a list or a mapping, and where it was written."""

    value: "str | list[Node] | dict[str, Node]"
    origin: str
    quoted: bool = False

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.value in ("", "~", "null", "Null", "NULL")

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.origin}: {message}")

    def text(self, setting: str) -> str:
        """A scalar's text with each `${VARIABLE}` replaced. A flag's has been through a shell already."""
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


def from_flag(value: Any) -> Node:
    """The node for a flag's value."""
    if isinstance(value, Mapping):
        return Node({str(key): from_flag(item) for key, item in value.items()}, COMMAND_LINE)
    if isinstance(value, list | tuple):
        return Node([from_flag(item) for item in value], COMMAND_LINE)
    return Node("null" if value is None else str(value), COMMAND_LINE)


def from_file(path: str) -> Node:
    """The root of the file at `path`, with aliases and merge keys resolved."""
    text = _read(path)
    try:
        documents = [root for root in yaml.compose_all(text, _Composer) if root.value != ""]
    # PyYAML's own messages quote the line, which may hold a secret, so none of them is chained.
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: YAML allows no control characters; is this text?") from None
    except RecursionError:
        raise ConfigError(f"{path}: values are nested more than {_MAX_DEPTH} deep") from None
    tree = _Tree(path)
    if len(documents) > 1:
        raise tree.error(documents[1], "a second YAML document starts here; remove the --- above it")
    return tree.build(documents[0], documents[0], ()) if documents else Node("", path)


def _read(path: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MAX_FILE_SIZE + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the configuration file {path}: {error.strerror}") from error
    if len(data) > _MAX_FILE_SIZE:
        raise ConfigError(f"{path} is larger than 1 MiB, which is too much for a configuration file")
    # A stray byte in a comment does no harm. One in a value is refused where that value is read.
    text = data.decode(_encoding(data), errors="replace")
    return _LAYOUT.sub(lambda match: match[0].replace("\N{NO-BREAK SPACE}", " "), text)


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if b"\0" in data[:2]:
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8-sig"


def _syntax_error(path: str, text: str, error: yaml.MarkedYAMLError) -> ConfigError:
    problem = error.problem or "it cannot be parsed"
    mark = error.problem_mark
    if error.context_mark and re.search("quoted scalar|simple key", error.context or ""):
        mark = error.context_mark
    number = mark.line if mark else 0
    line = "".join(text.splitlines()[number : number + 1])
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
    return ConfigError(f"{path}, line {number + 1}: this is not valid YAML: {problem}")


class _Composer(yaml.BaseLoader):
    """Marks values that have no tag, so that `123` can be told from `!!str 123`."""

    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> str:
        return _UNTAGGED


class _Tree:
    """Copies PyYAML's graph, in which aliases share nodes, into a tree of bounded size."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._size = 0

    def _origin(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"

    def error(self, node: yaml.Node, message: str) -> ConfigError:
        return ConfigError(f"{self._origin(node)}: {message}")

    def build(self, node: yaml.Node, place: yaml.Node, parents: tuple[yaml.Node, ...]) -> Node:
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
            return Node(self._mapping(node, parents), self._origin(place))
        if isinstance(node, yaml.SequenceNode):
            return Node([self.build(item, item, parents) for item in node.value], self._origin(place))
        assert isinstance(node, yaml.ScalarNode)
        return self._scalar(node, place)

    def _scalar(self, node: yaml.ScalarNode, place: yaml.Node) -> Node:
        quoted = node.style is not None if node.tag == _UNTAGGED else node.tag == _CORE + "str"
        if "\N{REPLACEMENT CHARACTER}" in node.value:
            raise self.error(place, "this line is not valid UTF-8; save the file as UTF-8")
        if not quoted and node.value.startswith(_CURLY_QUOTES):
            raise self.error(place, 'YAML does not know curly quotes; use straight ones (")')
        return Node(node.value, self._origin(place), quoted)

    def _mapping(self, node: yaml.MappingNode, parents: tuple[yaml.Node, ...]) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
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


def _merge(sources: Node) -> dict[str, Node]:
    merged: dict[str, Node] = {}
    for source in sources.value if isinstance(sources.value, list) else [sources]:
        if not isinstance(source.value, dict):
            raise sources.error("<< must be followed by a mapping or a list of mappings")
        for name, child in source.value.items():
            merged.setdefault(name, child)
    return merged
