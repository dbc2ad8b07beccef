"""Which of a file's Parquet columns, here called leaves, hold a pruned layout, and who reads each."""

from functools import lru_cache
from typing import NamedTuple

from rolloutd.columns import arrow
from rolloutd.columns.layout import (
    Array,
    Image,
    Layout,
    Node,
    Optional,
    Ragged,
    Struct,
    fixed_arrays,
    has_no_elements,
    image_leaves,
    walk,
)


class ReadPlan(NamedTuple):
    leaves: list[int]
    # By column, the leaves and nodes of those that have nothing but arrays.
    arrays: dict[str | int, list[tuple[int, Array]]]
    # These hold the files of `Image` nodes. Each is followed by a leaf of nulls, from which pyarrow tells their rows.
    frames: list[int]
    for_arrow: list[int]
    has_images: bool


def leaf_count(node: Node) -> int:
    """What has no elements takes a leaf only as the item of a list or optional."""
    if has_no_elements(node):
        return 1
    if isinstance(node, Struct):
        return sum(leaf_count(field.node) for field in arrow.stored_fields(node))
    return leaf_count(node.item) if isinstance(node, Optional | Ragged) else 1 + isinstance(node, Image)


@lru_cache(maxsize=1024)
def plan_read(stored: Layout, wanted: Layout, is_sealed: bool) -> ReadPlan:
    plan, first = ReadPlan([], {}, [], [], False), 0
    for field in arrow.stored_fields(stored):
        if (node := wanted.nodes().get(field.key)) is not None and not has_no_elements(node):
            leaves = _leaves(field.node, node, first)
            plan.leaves.extend(number for number, _ in leaves)
            is_plain = is_sealed and not (arrow.is_loose(stored, field.node) or any(map(has_no_elements, walk(node))))
            if is_plain and (arrays := fixed_arrays(node)):
                plan.arrays[field.key] = [(number, array) for (number, _), array in zip(leaves, arrays, strict=True)]
            else:
                for number, has_frames in leaves:
                    (plan.frames if has_frames and is_sealed else plan.for_arrow).append(number)
        first += leaf_count(field.node)
    return plan._replace(has_images=bool(plan.frames or image_leaves(wanted)))


def _leaves(stored: Node, wanted: Node, first: int) -> list[tuple[int, bool]]:
    """Each leaf's number, and whether it holds frames."""
    if has_no_elements(wanted):
        # An optional's presence is in every leaf below it, and the last never holds frames.
        return [(first + leaf_count(stored) - 1, False)]
    if isinstance(stored, Optional | Ragged) and isinstance(wanted, Optional | Ragged):
        return _leaves(stored.item, wanted.item, first)
    if not (isinstance(stored, Struct) and isinstance(wanted, Struct)):
        return [(first, True), (first + 1, False)] if isinstance(stored, Image) else [(first, False)]
    found, inner = [], {field.key: field.node for field in arrow.stored_fields(wanted)}
    for field in arrow.stored_fields(stored):
        if field.key in inner:
            found += _leaves(field.node, inner[field.key], first)
        first += leaf_count(field.node)
    return found
