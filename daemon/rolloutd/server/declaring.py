"""Answering a writer's declaration: which layout and spaces a table has from now on."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from logging import getLogger
from typing import TypeVar

import anyio
import numpy as np
from anyio.abc import TaskGroup

from rolloutd import names
from rolloutd.columns import codecs, images
from rolloutd.columns import layout as layouts
from rolloutd.columns.batch import widenings
from rolloutd.columns.checking import MAX_NESTING, check_layout
from rolloutd.columns.encode import INFO_COLUMNS
from rolloutd.columns.layout import Array, Image, Layout, Ragged
from rolloutd.config import redact_url
from rolloutd.errors import ColumnError, LimitError, RefusedError, StoreError
from rolloutd.formats.parquet import check_round_trip
from rolloutd.formats.registry import FORMATS
from rolloutd.output.destination import mixing_message
from rolloutd.server.commit.entries import Declared, Spaces, StreamState, TableState
from rolloutd.server.context import StreamContext
from rolloutd.server.shared import in_thread
from rolloutd.table.agreement import space_conflict

logger = getLogger(__name__)

_T = TypeVar("_T")

# A declaration waits this long for the check of its folder. If that times out, publishing repeats the check.
SURVEY_SECONDS = 3.0
# A row is never split, and must fit in a Parquet page.
_MAX_WIDENED_ROW = 1 << 30


class Declarer:
    """Takes one stream's declarations in turn. `record` logs one, and returns once its table takes batches."""

    def __init__(
        self,
        context: StreamContext,
        state: StreamState,
        record: Callable[[Declared], Awaitable[None]],
        tasks: TaskGroup,
    ) -> None:
        self._context = context
        self._shared = context.shared
        self._state = state
        self._record = record
        self._tasks = tasks
        self._turn = anyio.Lock()
        # While a declaration is being logged, these are its table and the event of its end.
        self._recorded_table: str | None = None
        self._recording: anyio.Event | None = None

    async def declare(
        self,
        name: str,
        proposed: Layout | None,
        spaces: Spaces,
        claim: Callable[[], None],
        user: str = "",
        evolve: bool = False,
        resumes: bool = False,
    ) -> Layout | None:
        """Return the layout for the writer's batches. A new table takes that of its folder, or else the proposed one.

        With `evolve`, the table then changes so that it holds the proposed layout, if it can. `claim` takes the
        stream's folder. The user who declares the stream's first table is its owner. A writer `resumes` if it has sent
        batches on an earlier connection.
        """
        table = self._state.tables.get(name)
        if evolve and proposed:
            self._check_proposal(proposed, table)
        wanted = self._with_codecs(proposed, table, resumes)
        # A declaration that changes nothing does not wait behind one whose folder is slow to answer.
        if table and name != self._recorded_table and _changes_nothing(table, wanted if evolve else None, spaces):
            self._merge_spaces(name, table.spaces, spaces)
        else:
            async with self._turn:
                table = await self._settle(name, proposed, spaces, claim, user, evolve, resumes)
        return None if table is None else _writers_layout(table, self._with_codecs(proposed, table, resumes), resumes)

    def _check_proposal(self, proposed: Layout, table: TableState | None) -> None:
        # A table keeps its columns when a reload lowers the limit, and its writers propose them again.
        kept = len(layouts.leaves(table.current)) if table else 0
        check_layout(proposed, MAX_NESTING, max(self._shared.config.limits.max_columns, kept))

    def _with_codecs(self, proposed: Layout | None, table: TableState | None, resumes: bool) -> Layout | None:
        """The proposal as its table would store it. This refuses one whose codecs cannot be had."""
        if proposed is None:
            return None
        check_layout(proposed, MAX_NESTING, max_columns=1 << 30)
        nodes = chain(layouts.walk(proposed), layouts.walk(table.current) if table else ())
        if not any(isinstance(node, Image) for node in nodes):
            return proposed
        self._check_proposal(proposed, table)
        if table:
            images.check_request(proposed, table.current)
            proposed = images.as_stored(proposed, table.current)
        for at in images.codec_leaves(proposed):
            assert isinstance(at.node, Image)
            if not (resumes or FORMATS[self._context.output.format].holds_codecs):
                raise RefusedError(
                    f"column {names.shorten(at.name)} has a codec, and the files of stream {self._context.stream!r} "
                    f"are {self._context.output.format}, which holds none; set output.format to parquet"
                )
            try:
                codecs.require(at.node)
            except codecs.MissingLibraryError as error:
                raise RefusedError(f"{error} in the daemon's environment, and restart the daemon") from None
        return proposed

    async def _settle(
        self,
        name: str,
        proposed: Layout | None,
        spaces: Spaces,
        claim: Callable[[], None],
        user: str,
        evolve: bool,
        resumes: bool,
    ) -> TableState | None:
        if self._recording is not None:
            await self._recording.wait()
        if (table := self._state.tables.get(name) or await self._new_table(name, proposed)) is None:
            return None
        spaces, proposed = self._merge_spaces(name, table.spaces, spaces), self._with_codecs(proposed, table, resumes)
        evolved = await self._evolved(name, table, proposed) if evolve and proposed else table.evolved
        if name not in self._state.tables or (evolved, spaces) != (table.evolved, table.spaces):
            claim()
            # The table must reach both the log and the stream, whatever becomes of this connection.
            self._recording, self._recorded_table = anyio.Event(), name
            declared = Declared(name, table.layout, spaces, self._state.owner or user, evolved)
            self._tasks.start_soon(self._record_and_set, declared, self._recording)
            await self._recording.wait()
        return self._state.tables[name]

    async def _record_and_set(self, declared: Declared, done: anyio.Event) -> None:
        await self._record(declared)
        self._recorded_table = None
        done.set()

    async def _new_table(self, name: str, proposed: Layout | None) -> TableState | None:
        others = [other for other in self._state.tables if other != names.LABELS]
        if name != names.LABELS and others and names.is_module(others[0]) != names.is_module(name):
            raise RefusedError(mixing_message(self._context.stream, name))
        if names.is_module(name) and len(others) >= (limit := self._shared.config.limits.max_modules):
            raise LimitError(
                f"stream {self._context.stream!r} has {limit} modules, which is limits.max_modules; "
                "map agents to fewer modules, or raise the limit"
            )
        if there := await self._look(name, partial(self._context.destination.survey, name)):
            return TableState(there.layout, there.spaces, evolved=there.layout if there.evolves else None)
        if proposed is None:
            return None
        await self._vet(proposed)
        return TableState(proposed, {})

    async def _evolved(self, name: str, table: TableState, proposed: Layout) -> Layout:
        """A proposal that cannot be merged changes nothing. The writer may still fit its values into the result."""
        layout = table.current
        if layouts.holds(layout, proposed):
            return layout
        with suppress(ColumnError):  # publishing tells of a folder that conflicts with the table already
            # Another daemon may have evolved the table, and its columns keep their types.
            layout = await self._look(name, partial(self._context.destination.union, name, layout)) or layout
        with suppress(ColumnError):
            layout = layouts.merge(layout, proposed, evolve=True)
        if layout != table.current:
            await self._vet(layout)
            self._check_widening(table, layout)
            title = names.title(self._context.stream, name)
            logger.info("%s evolves to %s", title, names.shorten(layouts.describe(layout), 1000))
        return layout

    async def _look(self, name: str, look: Callable[[], _T]) -> _T | None:
        destination = self._context.destination
        try:
            with anyio.fail_after(SURVEY_SECONDS):
                return await in_thread(self._shared.surveys[destination.store_key()], look, abandon=True)
        except (OSError, StoreError) as error:
            title, folder = names.title(self._context.stream, name), redact_url(destination.folder(name))
            text = "%s: cannot look at %s (%s); its columns are checked against it before publishing"
            logger.warning(text, title, folder, str(error) or "no answer")
            return None

    async def _vet(self, layout: Layout) -> None:
        limits = self._shared.config.limits
        check_layout(layout, limits.max_nesting, limits.max_columns)
        size = sum(node.nbytes for node in layouts.walk(layout) if isinstance(node, layouts.Array))
        if size > limits.max_frame_size:
            raise LimitError(
                f"one sample takes {size} bytes, and limits.max_frame_size is {limits.max_frame_size}; "
                "record less a sample, or raise the limit"
            )
        await self._shared.encoders.run(partial(check_round_trip, layout))

    def _check_widening(self, table: TableState, layout: Layout) -> None:
        """The layout bounds a row's size, except for what lists hold."""
        since_first = {at.path: factor for at, factor in widenings(table.layout, layout)}
        for at, step in widenings(table.current, layout):
            assert isinstance(at.node, Array)
            # A column that was added later may have begun with numbers of one byte.
            factor = since_first.get(at.path, step * np.dtype(at.node.dtype).itemsize)
            is_in_list = any(isinstance(outer.node, Ragged) for outer in at.above)
            if is_in_list and factor * self._shared.config.limits.max_frame_size > _MAX_WIDENED_ROW:
                raise LimitError(
                    f"column {at.name!r} cannot be widened, since one of its lists could then pass 1 GiB; "
                    f"lower limits.max_frame_size to {_MAX_WIDENED_ROW // factor}, or use another column"
                )

    def _merge_spaces(self, table: str, known: Spaces, given: Spaces) -> Spaces:
        stream = self._context.stream
        for role in known.keys() & given.keys():
            if space_conflict(known, {role: given[role]}):
                raise ColumnError(
                    f"{names.title(stream, table)} has the {role} space {names.shorten(known[role], 300)}, "
                    f"and this writer has {names.shorten(given[role], 300)}; record to another stream, "
                    f"or move its folder away and run `rolloutd forget {stream}`"
                )
        return given | known


def _changes_nothing(table: TableState, wanted: Layout | None, spaces: Spaces) -> bool:
    has_room = wanted is None or (table.evolved is not None and layouts.holds(table.evolved, wanted))
    return has_room and spaces.keys() <= table.spaces.keys()


def _writers_layout(table: TableState, proposed: Layout | None, resumes: bool) -> Layout | None:
    """A writer gets a lossy leaf only by asking for it."""
    if proposed is None:
        return None if images.lossy_names(table.current) else table.current
    layout = table.current if table.evolved is None else _evolved_layout(table, proposed, resumes)
    if (lossy := images.lossy_names(layout)) and (unasked := sorted({*lossy} - {*images.lossy_names(proposed)})):
        raise ColumnError(
            f"the stream stores {names.shorten(unasked)} as JPEG, which is lossy, and this writer's first batch does "
            "not ask for that; send those columns with the same codec in columns=, or record to another stream"
        )
    return layout


def _evolved_layout(table: TableState, proposed: Layout, resumes: bool) -> Layout:
    if resumes and proposed == table.layout:
        # The writer would otherwise widen the batches that it holds, which could take them past the frame's limit.
        return table.layout
    # Infos that another writer has added stay out, since a writer that does not evolve must give all its infos.
    # So do optional columns with a codec, which a writer declares when it first has them.
    nodes = table.current.nodes()
    special = {*INFO_COLUMNS, *(at.path[0] for at in images.codec_leaves(table.current))}.difference(proposed.nodes())
    absent = {name for name, node in nodes.items() if name in special and node == layouts.nullable(node)}
    return layouts.narrow(table.current, frozenset(nodes.keys() - absent))
