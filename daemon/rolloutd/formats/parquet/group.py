"""One read of a row group. It takes plain arrays and frames from their pages, and leaves the rest to pyarrow."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from rolloutd.columns import arrow
from rolloutd.columns.batch import Batch
from rolloutd.columns.frames import Frames
from rolloutd.columns.images import codec_leaves
from rolloutd.columns.layout import Array, Image, Layout, Ragged, narrow
from rolloutd.columns.paged import CompressedPage, PagedBuffer
from rolloutd.formats.footers import column_chunks
from rolloutd.formats.parquet import arrays, frame_pages
from rolloutd.formats.parquet.chunks import Fetched, Span, span_of
from rolloutd.formats.parquet.page_index import GroupPages, PageIndex
from rolloutd.formats.parquet.plan import plan_read


class _FramePage(NamedTuple):
    first: int
    frames: int
    span: Span
    is_in_list: bool


class _UnfetchedPage(CompressedPage):
    """It fetches its bytes when they are first needed."""

    def __init__(self, fetch: Callable[[], Any], size: int) -> None:
        self._fetch, self._size, self.known = fetch, size, np.empty(0, np.uint8)

    @cached_property
    def data(self) -> Any:
        return self._fetch()


class GroupRead:
    """A file that another tool has rewritten has no `fetched`, and is all pyarrow's. Raises `ValueError` on damage.

    Until `with_frames`, each frame is only a number, so rows can be chosen before any page of frames is fetched.
    """

    def __init__(
        self,
        file: Any,
        fetched: Fetched | None,
        stored: Layout,
        group: int,
        rows: int,
        index: PageIndex,
        is_whole: bool,
    ) -> None:
        self._file, self._fetched, self._stored = file, fetched, stored
        self._group, self._rows, self._index, self._is_whole = group, rows, index, is_whole
        self._frame_pages: list[_FramePage] = []

    def columns(self, layout: Layout) -> Batch:
        """`layout` is the stored one, pruned."""
        plan = plan_read(self._stored, layout, self._fetched is not None)
        columns: dict[str | int, list[Any]] = {}
        frames: list[Frames] | None = None
        if fetched := self._fetched:
            chunks = dict(zip(plan.leaves, column_chunks(self._file, self._group, plan.leaves), strict=True))
            index = self._index.of_group(self._group) if plan.has_images else {}
            later = {*plan.frames, *(leaf for leaf in index if leaf in chunks and not self._is_whole)}
            fetched.fetch(span_of(chunk) for leaf, chunk in chunks.items() if leaf not in later)
            for key, own in plan.arrays.items():
                columns[key] = [
                    self._array(fetched, node, chunks[n], index.get(n) if n in later else None) for n, node in own
                ]
            for leaf in plan.for_arrow:
                fetched.pages(chunks[leaf])  # no checksum covers a page's header, so each is checked here
            frames = self._numbered(layout, plan.frames, chunks, index)
        if len(columns) < len(layout.fields):
            rest = narrow(layout, frozenset(layout.nodes()).difference(columns))
            table = self._file.reader.read_row_group(self._group, column_indices=plan.for_arrow, use_threads=False)
            if plan.for_arrow and table.num_rows != self._rows:
                raise ValueError(f"row group {self._group} has {table.num_rows} rows, not {self._rows}")
            columns |= arrow.from_arrow(rest, table, frames).columns()
        return Batch.from_columns(layout, self._rows, columns)

    def _array(self, fetched: Fetched, node: Array, chunk: Any, pages: list[tuple[int, int]] | None) -> Any:
        if pages is None:
            return arrays.read_array(fetched.pages(chunk), chunk.compression, node, self._rows)
        if sum(rows for rows, _ in pages) != self._rows:
            raise ValueError(f"a column does not have the {self._rows} rows of its group")
        spans = zip(pages, _spans(chunk, pages), strict=True)
        return PagedBuffer([_UnfetchedPage(partial(fetched.body, span), n * node.nbytes) for (n, _), span in spans])

    def _numbered(
        self, layout: Layout, leaves: Sequence[int], chunks: dict[int, Any], index: GroupPages
    ) -> list[Frames]:
        numbered, count = [], 0
        for at, leaf in zip(codec_leaves(layout), leaves, strict=True):
            assert isinstance(at.node, Image)
            first, is_in_list = count, any(isinstance(outer.node, Ragged) for outer in at.above)
            for (frames, _), span in zip(index[leaf], _spans(chunks[leaf], index[leaf]), strict=True):
                if not 0 <= frames <= span[1] - span[0]:
                    raise ValueError("a page claims more frames than it has bytes")
                self._frame_pages.append(_FramePage(count, frames, span, is_in_list))
                count += frames
            numbered.append(Frames(at.node, np.arange(first, count)))
        return numbered

    def with_frames(self, batch: Batch) -> Batch:
        """Fetch the frames whose numbers the batch has."""
        if not (self._fetched and self._frame_pages):
            return batch
        numbers = {n: buffer.items.tolist() for n, buffer in enumerate(batch.buffers) if isinstance(buffer, Frames)}
        firsts = [page.first for page in self._frame_pages]
        needed = sorted({bisect_right(firsts, number) - 1 for own in numbers.values() for number in own})
        pages = [self._frame_pages[page] for page in needed]
        self._fetched.fetch((page.span for page in pages), max_gap=0)
        files: dict[int, bytes] = {}
        for first, count, span, is_in_list in pages:
            found = frame_pages.files_in(self._fetched.body(span), is_in_list)
            files.update(zip(range(first, first + count), found, strict=True))
        buffers = list(batch.buffers)
        for buffer, own in numbers.items():
            buffers[buffer] = Frames.of(buffers[buffer].node, [files[number] for number in own])
        return Batch(batch.layout, batch.rows, buffers)


def _spans(chunk: Any, pages: list[tuple[int, int]]) -> list[Span]:
    start, stop = span_of(chunk)
    bounds = list(accumulate((size for _, size in pages), initial=start))
    if bounds[-1] != stop:
        raise ValueError(f"the pages of {chunk.path_in_schema!r} do not agree with the footer")
    return list(pairwise(bounds))
