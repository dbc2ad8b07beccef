"""Which leaves of a layout have a codec: what a writer asks for, and how that meets a table's own."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from rolloutd.columns.layout import Array, Image, Layout, Node, NodePosition, Struct, describe, leaves, rewrite
from rolloutd.columns.sparse import obs_twin, observation_bytes
from rolloutd.columns.trees import KeyPath
from rolloutd.errors import ColumnError
from rolloutd.names import shorten

# This is a codec's name and its quality.
Codec = tuple[str, int | None]


@lru_cache(maxsize=1024)
def codec_leaves(node: Node) -> tuple[NodePosition, ...]:
    return tuple(at for at in leaves(node) if isinstance(at.node, Image))


def frame_count(layout: Layout, sizes: Sequence[int]) -> int:
    """How many frames buffers of these sizes hold."""
    return sum(sizes[at.buffer] // at.node.nbytes for at in codec_leaves(layout) if isinstance(at.node, Image))


def lossy_names(layout: Layout) -> list[str]:
    return [at.name for at in codec_leaves(layout) if isinstance(at.node, Image) and at.node.is_lossy]


def replace_leaves(layout: Layout, nodes: Mapping[KeyPath, Node]) -> Layout:
    order = iter(leaves(layout))
    kinds = {type(at.node) for at in leaves(layout)}
    result = rewrite(lambda node: nodes.get(next(order).path, node) if type(node) in kinds else node, layout)
    assert isinstance(result, Struct)
    return result


@lru_cache(maxsize=1024)
def without_codecs(layout: Layout) -> Layout:
    """The layout of the same buffers as plain cells."""
    plain = {at.path: at.node.as_cell() for at in codec_leaves(layout) if isinstance(at.node, Image)}
    return replace_leaves(layout, plain) if plain else layout


def with_codecs(layout: Layout, wanted: Mapping[str, Codec]) -> Layout:
    """Give these codecs to the leaves with these dotted names. A leaf of `new_obs` gets that of its twin in `obs`."""
    nodes: dict[KeyPath, Node] = {}
    for at in leaves(layout) if wanted else ():
        if codec := wanted.get(at.name) or wanted.get(obs_twin(at.name) or ""):
            if not isinstance(at.node, Array):
                raise ColumnError(
                    f"a codec is for an array, and column {shorten(at.name)} is {describe(at.node)}; where the first "
                    "frame is None, give the Column its dtype and shape too"
                )
            nodes[at.path] = Image(at.node.dtype, at.node.shape, True, *codec)
    return replace_leaves(layout, nodes) if nodes else layout


def unmatched(layout: Layout, wanted: Iterable[str]) -> list[str]:
    """The names that no leaf has."""
    return sorted(set(wanted).difference(at.name for at in leaves(layout)))


def plain_images(layout: Layout) -> list[str]:
    """The names of the arrays that a codec may have been meant for."""
    return [at.name for at in leaves(layout) if type(at.node) is Array and len(at.node.shape) > 1]


def unmatched_message(layout: Layout, names: Sequence[str]) -> str:
    return (
        f"a codec is for one array, and none is named {shorten(names[0])}; "
        f"the images without one are {shorten(plain_images(layout), 400)}"
    )


@lru_cache(maxsize=1024)
def as_stored(layout: Layout, table: Layout) -> Layout:
    """A writer's layout with its table's codecs, in each leaf of the same type."""
    stored = {at.path: at.node for at in codec_leaves(table) if isinstance(at.node, Image)}
    fitting = {
        at.path: image
        for at in leaves(layout)
        if (image := stored.get(at.path)) and isinstance(at.node, Array)
        if (at.node.dtype, at.node.shape) == (image.dtype, image.shape)
    }
    return replace_leaves(layout, fitting) if fitting else layout


def as_asked(layout: Layout, proposed: Layout | None) -> Layout:
    """A table's layout for a writer. One that names no codec may be too old to know any, and is told of none."""
    return layout if not codec_leaves(layout) or (proposed and codec_leaves(proposed)) else without_codecs(layout)


def check_request(proposed: Layout, table: Layout) -> None:
    """A writer gets each codec that it asks for, and loses nothing to one that it has not asked for."""
    stored, adopted = {at.path: at.node for at in leaves(table)}, as_stored(proposed, table)
    # A lossless codec needs no request, unless a sparse batch would then have two kinds of observation.
    is_alike = bool(observation_bytes(proposed)) == bool(observation_bytes(adopted))
    for at, twin in zip(leaves(proposed), leaves(adopted), strict=True):
        asked, there = at.node, stored.get(at.path, at.node)
        if isinstance(there, Image) and not there.is_lossy and is_alike and type(asked) is Array and twin.node == there:
            continue
        if asked != there and (isinstance(asked, Image) or isinstance(there, Image)):
            raise ColumnError(
                f"column {shorten(at.name)} is stored as {describe(there)}, and this writer has {describe(asked)}. "
                "A leaf keeps the codec of its first batch, so give the same in columns=, or record to another stream"
            )
