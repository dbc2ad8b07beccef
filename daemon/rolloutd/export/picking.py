"""What dotted names in `--columns` pick. A column keeps its form and loses the other leaves, as trainers expect it."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from gymnasium import spaces

from rolloutd.columns import selection, trees
from rolloutd.columns.layout import Field, Layout, Node, NodePosition, Struct, is_tree, tree_leaves
from rolloutd.columns.sparse import NEW_OBS, OBS
from rolloutd.columns.trees import KeyPath
from rolloutd.dataset.passes import Columns
from rolloutd.export.spaces import fits


def leaves_named(layout: Layout, names: Iterable[str]) -> list[NodePosition]:
    """The leaves that have these names, or lie in dicts or tuples that do, in the order of the names."""
    wanted = [path for name in names for path in selection.paths(layout, [name])]
    return list(dict.fromkeys(at for path in wanted for at in tree_leaves(layout) if at.path[: len(path)] == path))


class PickedLeaves:
    """The columns of which only some leaves are wanted. Those of `obs` and `new_obs` are picked from both."""

    def __init__(self, layout: Layout, names: Collection[str]) -> None:
        self._nodes = layout.nodes()
        paths = {leaf.path for leaf in leaves_named(layout, (name for name in names if name not in self._nodes))}
        self.named = {str(path[0]) for path in paths}
        paths |= {(column, *path[1:]) for path in paths if path[0] in (OBS, NEW_OBS) for column in (OBS, NEW_OBS)}
        self._leaves = {leaf.path: leaf for leaf in tree_leaves(layout) if leaf.path in paths}
        self._columns = {str(path[0]) for path in self._leaves}

    def __bool__(self) -> bool:
        return bool(self._columns)

    def to_read(self, columns: Collection[str]) -> list[str]:
        """The columns, with the picked leaves in place of those that have some."""
        leaves = [leaf.name for path, leaf in self._leaves.items() if path[0] in columns]
        return [name for name in columns if name not in self._columns] + leaves

    def node(self, column: str) -> Node:
        def struct(inner: dict[Any, Node], form: Any) -> Node:
            keys = range(len(inner)) if form == "tuple" else inner
            return Struct(tuple(map(Field, keys, inner.values())), form)

        node: Node = self._nodes[column]
        return self._built((column,), node, lambda leaf: leaf.node, struct) if column in self._columns else node

    def space(self, column: str, recorded: Any) -> Any:
        """None unless the recorded space has the leaves."""

        def composite(inner: dict[Any, Any], form: str) -> Any:
            return spaces.Tuple(inner.values()) if form == "tuple" else spaces.Dict(list(inner.items()))

        if column not in self._columns:
            return recorded
        if not isinstance(recorded, spaces.Dict | spaces.Tuple) or not fits(recorded, self._nodes[column]):
            return None
        return self._built((column,), self._nodes[column], lambda leaf: trees.at(recorded, leaf.path[1:]), composite)

    def values(self, stored: Columns) -> Columns:
        """`stored` has either whole columns, or what `to_read` names."""

        def value(leaf: NodePosition) -> Any:
            return stored[leaf.name] if leaf.name in stored else trees.at(stored, leaf.path)

        def tree(inner: dict[Any, Any], form: str) -> Any:
            return tuple(inner.values()) if form == "tuple" else inner

        there = {str(path[0]) for path, leaf in self._leaves.items() if leaf.name in stored or path[0] in stored}
        flat = {leaf.name for leaf in self._leaves.values()}
        others = {name: values for name, values in stored.items() if name not in flat}
        return others | {name: self._built((name,), self._nodes[name], value, tree) for name in there}

    def _built(
        self, path: KeyPath, node: Node, of_leaf: Callable[[NodePosition], Any], join: Callable[[Any, str], Any]
    ) -> Any:
        """The picked part of a node, or None if it has none."""
        if not (isinstance(node, Struct) and is_tree(node)):
            return of_leaf(self._leaves[path]) if path in self._leaves else None
        inner = {key: self._built((*path, key), child, of_leaf, join) for key, child in node.nodes().items()}
        kept = {key: part for key, part in inner.items() if part is not None}
        return join(kept, node.form) if kept else None
