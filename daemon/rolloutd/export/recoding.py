"""The codecs of a saved stream. A frame whose pixels are unchanged is copied, so that it loses nothing more."""

from collections.abc import Iterator, Mapping
from typing import Any

from rolloutd.columns import codecs, images
from rolloutd.columns.batch import Batch
from rolloutd.columns.checking import MAX_NESTING, check_layout
from rolloutd.columns.declared import parse, split_codecs
from rolloutd.columns.frames import FrameEncoding, FrameKey, Frames
from rolloutd.columns.images import Codec
from rolloutd.columns.layout import Array, Image, Layout, Node, Struct, leaves
from rolloutd.columns.sparse import obs_twin
from rolloutd.columns.trees import KeyPath
from rolloutd.dataset.files import Chunk
from rolloutd.dataset.readers import with_pixels
from rolloutd.errors import ColumnError, UsageError
from rolloutd.export.transforming import Transform
from rolloutd.formats.metadata import stored_layout
from rolloutd.names import shorten


def parse_codecs(given: Any) -> dict[str, Codec]:
    others, wanted = split_codecs(parse(given)) if isinstance(given, Mapping) else (given, {})
    if others:
        raise UsageError(
            f'codecs maps names to columns such as Column(codec="png"), and no more; got {shorten(others)}'
        )
    return wanted


class Recoder:
    """The first rows settle the layout. With no `holds_codecs`, all frames are decoded.

    Attributes:
        unmatched: The wanted names that no leaf of this module has.
        notes: What the user is to be warned of.
    """

    def __init__(
        self, wanted: Mapping[str, Codec], holds_codecs: bool, transform: Transform | None, is_module: bool
    ) -> None:
        self._is_module = is_module
        self.unmatched: list[str] = []
        self._wanted, self._holds_codecs, self._transform = wanted, holds_codecs, transform
        self._layout: Layout | None = None
        # The last batch's `new_obs` is mostly the next one's `obs`.
        self._last: dict[FrameKey, bytes] = {}
        # These are the frames of the chunk that was decoded last.
        self._known: dict[FrameKey, bytes] = {}
        self.notes: set[str] = set()

    def __call__(self, chunk: Chunk, batch: Batch) -> Iterator[Batch]:
        if self._transform is None:
            layout = batch.layout if self._holds_codecs else images.without_codecs(batch.layout)
            self._layout = self._layout or self._with_wanted(layout)
            nodes = {at.buffer: at.node for at in images.codec_leaves(self._layout)}
            stays = all(nodes.get(n) == own.node for n, own in enumerate(batch.buffers) if isinstance(own, Frames))
            yield self._encoded(batch if stays else self._decoded(chunk, batch))
            return
        plain = self._decoded(chunk, batch)
        for result in self._transform(Batch(images.without_codecs(plain.layout), plain.rows, plain.buffers)):
            self._layout = self._layout or self._with_wanted(self._inherited(result, batch.layout))
            yield self._encoded(result)

    def _decoded(self, chunk: Chunk, batch: Batch) -> Batch:
        plain = with_pixels(batch, chunk.file.place)
        self._known = {
            (own.node, codecs.digest(row)): file
            for own, pixels in zip(batch.buffers, plain.buffers, strict=True)
            if isinstance(own, Frames) and self._holds_codecs
            for file, row in zip(own.items, pixels.reshape(-1, own.node.nbytes), strict=True)
        }
        return plain

    def _with_wanted(self, stored: Layout) -> Layout:
        layout = images.with_codecs(Struct(stored.fields[:-2]), self._wanted)
        self.unmatched = images.unmatched(layout, self._wanted)
        if self.unmatched and not self._is_module:
            raise ColumnError(images.unmatched_message(layout, self.unmatched))
        if self._wanted:
            check_layout(layout, MAX_NESTING, max_columns=1 << 30)
        return stored_layout(layout, sparse=False)

    def _inherited(self, result: Batch, source: Layout) -> Layout:
        """An array keeps a codec if its frames are the source's, or else if that codec is lossless."""
        before = {at.path: at.node for at in leaves(source)}
        nodes: dict[KeyPath, Node] = {}
        for at in leaves(result.layout) if self._holds_codecs else ():
            if not isinstance(node := at.node, Array):
                continue
            pixels, old = result.buffers[at.buffer], before.get(at.path)
            # A new name may be that of a renamed camera. Frames of one colour tell nothing of where they came from.
            sources = [old] if old or not len(pixels) or (pixels == pixels[0]).all() else before.values()
            alike = [
                own for own in sources if isinstance(own, Image) and (own.dtype, own.shape) == (node.dtype, node.shape)
            ]
            digests = list(map(codecs.digest, pixels.reshape(-1, node.nbytes))) if alike else []
            kept = (own for own in alike if (old and not own.is_lossy) or all((own, d) in self._known for d in digests))
            if own := next(kept, None):
                nodes[at.path] = own
            elif isinstance(old, Image) and not self._is_wanted(at.name):
                self.notes.add(
                    f"the transform changes {at.name!r}, which is saved with no codec; give it one with codecs="
                )
        return images.replace_leaves(result.layout, nodes)

    def _is_wanted(self, name: str) -> bool:
        return name in self._wanted or obs_twin(name) in self._wanted

    def _encoded(self, batch: Batch) -> Batch:
        assert self._layout is not None
        encoding = FrameEncoding(images.codec_leaves(self._layout), batch.buffers, (self._last | self._known).get)
        for at, keys in encoding.keys.items():
            is_lossy = isinstance(at.node, Image) and at.node.is_lossy
            if is_lossy and not self._is_wanted(at.name) and not self._known.keys() >= set(keys):
                self.notes.add(f"the transform changes some frames of {at.name!r}, which JPEG has so encoded twice")
        encoded, self._last = encoding.result(), encoding.files
        return Batch(self._layout, batch.rows, [encoded.get(n, own) for n, own in enumerate(batch.buffers)])
