"""Choosing columns by name. A dotted name, such as `obs.top`, picks one part of a dict or tuple as a column."""

from collections.abc import Iterable
from functools import lru_cache

from rolloutd.columns.batch import Batch
from rolloutd.columns.layout import Field, Layout, Node, NodePosition, Optional, Struct, is_tree, positions
from rolloutd.columns.trees import KeyPath


@lru_cache(maxsize=1024)
def named(layout: Layout) -> dict[str, NodePosition]:
    """All that a name can pick. Where keys have dots of their own and two names are alike, the outer one is meant."""
    found: dict[KeyPath, NodePosition] = {}
    is_open: dict[KeyPath, bool] = {(): True}
    for at in positions(layout)[1:]:
        if at.path not in found and is_open.get(at.path[:-1]):
            found[at.path] = at
            is_open[at.path] = is_tree(at.node.item if isinstance(at.node, Optional) else at.node)
    return {at.name: at for at in sorted(found.values(), key=lambda at: -len(at.path))}


def paths(layout: Layout, names: Iterable[str]) -> frozenset[KeyPath]:
    """Names that the layout lacks are passed over."""
    known = named(layout)
    return frozenset(known[name].path for name in names if name in known)


def columns_of(layout: Layout, names: Iterable[str]) -> frozenset[str | int]:
    """The whole columns in which these names lie."""
    return frozenset(path[0] for path in paths(layout, names))


@lru_cache(maxsize=1024)
def pruned(layout: Layout, wanted: frozenset[KeyPath]) -> Layout:
    """The layout with only what lies at these paths, nested as it was."""

    def inside(node: Node, path: KeyPath) -> Node:
        if path in wanted:
            return node
        if isinstance(node, Optional):
            return Optional(inside(node.item, path))
        assert isinstance(node, Struct)
        return fields(node, path)

    def fields(node: Struct, path: KeyPath) -> Struct:
        kept = {other[len(path)] for other in wanted if other[: len(path)] == path}
        return Struct(
            tuple(Field(f.key, inside(f.node, (*path, f.key))) for f in node.fields if f.key in kept), node.form
        )

    return fields(layout, ())


def prune(batch: Batch, wanted: frozenset[KeyPath]) -> Batch:
    """The batch's buffers for `pruned`, uncopied."""
    layout, numbers = _pruning(batch.layout, wanted)
    return batch if layout == batch.layout else Batch(layout, batch.rows, [batch.buffers[n] for n in numbers])


@lru_cache(maxsize=1024)
def _pruning(layout: Layout, wanted: frozenset[KeyPath]) -> tuple[Layout, list[int]]:
    chosen = [at for at in positions(layout) if at.path in wanted]
    above = {outer.buffer for at in chosen for outer in at.above}
    return pruned(layout, wanted), sorted(above.union(*(range(at.buffers.start, at.buffers.stop) for at in chosen)))


def picked(layout: Layout, names: Iterable[str]) -> Layout:
    """A column for each name, in the layout's order. A part of an optional column is optional itself."""
    return _picking(layout, frozenset(names))[0]


def pick(batch: Batch, names: Iterable[str]) -> Batch:
    """The batch's buffers for `picked`, uncopied."""
    layout, numbers = _picking(batch.layout, frozenset(names))
    return batch if layout == batch.layout else Batch(layout, batch.rows, [batch.buffers[n] for n in numbers])


@lru_cache(maxsize=1024)
def _picking(layout: Layout, names: frozenset[str]) -> tuple[Layout, list[int]]:
    known, order = named(layout), positions(layout)
    fields, numbers = [], list[int]()
    for at in (at for at in order if at.name in names and known[at.name] == at):
        node = at.node
        for _ in at.above:
            node = Optional(node)
        fields.append(Field(at.name, node))
        numbers += (*(outer.buffer for outer in at.above), *range(at.buffers.start, at.buffers.stop))
    return Struct(tuple(fields)), numbers
