"""What is to be exported, and what has come of it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rolloutd import names
from rolloutd.columns import steps
from rolloutd.columns.batch import Batch
from rolloutd.columns.decode import decode
from rolloutd.columns.encode import TableEncoder, length_of
from rolloutd.columns.layout import RUN_ID, Array, Field, Layout, Struct, describe
from rolloutd.columns.spaces import flatten
from rolloutd.columns.sparse import NEW_OBS, OBS
from rolloutd.dataset import passes
from rolloutd.dataset.dataset import Dataset
from rolloutd.dataset.episodes import has_episodes, summarize, warn_of_flags
from rolloutd.dataset.modules import title
from rolloutd.dataset.passes import Columns
from rolloutd.dataset.scanning import scan
from rolloutd.dataset.table import Table
from rolloutd.errors import DatasetError, UsageError
from rolloutd.export.action_scales import ExportedActions
from rolloutd.export.picking import PickedLeaves, leaves_named
from rolloutd.export.spaces import flat_space, space_to_flatten
from rolloutd.progress import Stages
from rolloutd.rllib.formats.action_scales import ActionScale


class ExportSource:
    """One table's rows, with the columns and the observations that the export is to have."""

    def __init__(self, dataset: Dataset, module: str, columns: Collection[str] | None, is_flat: bool) -> None:
        self.dataset = dataset
        self.module, self.title = module, title(module)
        self.table: Table = next(iter(dataset.tables.values()))
        self.picked = PickedLeaves(self.table.layout, columns or ())
        self.nodes = {name: self.picked.node(name) for name in self.table.names()}
        self._unflat = space_to_flatten(self.table, self.nodes, self._space("observation", OBS)) if is_flat else None
        if self._unflat is not None:
            flat = Array("float32", self.observation_space.shape)
            self.nodes |= {name: flat for name in (OBS, NEW_OBS) if name in self.nodes}
        self.columns = [name for name in self.nodes if columns is None or name in columns or name in self.picked.named]
        if not self.columns:
            raise UsageError(f"{self.title} has none of the columns in --columns; it has {list(self.nodes)}")
        self.stored = list(self.columns)
        self._added_flags = self._add_standard_flags()
        self.actions = ExportedActions(self.table)
        if self.actions.converted_runs and RUN_ID not in self.stored:
            self.stored.append(RUN_ID)
        self.stored = self.to_read(self.stored)
        self.layout: Layout = Struct(tuple(Field(name, self.nodes[name]) for name in self.columns))

    def _add_standard_flags(self) -> list[str]:
        """RLlib takes `dones` for `terminateds`, unless that follows it. Returns the flags that rows may lack."""
        if flags := list(filter(steps.is_like_a_flag, self.nodes)):
            warn_of_flags(self.module, self.table.only(self.table.chunks[:1]).read(flags))
        # Where the standard flags are optional, the rows that lack them may have others that are not to be exported.
        chosen = set(self.columns).intersection(steps.END_FLAGS)
        considered = set(self.nodes) if any(map(self.table.is_optional, chosen)) else chosen
        if not considered.intersection(steps.END_FLAGS).difference(steps.STANDARD_FLAGS):
            return []
        added = [name for name in steps.STANDARD_FLAGS if name not in self.nodes or self.table.is_optional(name)]
        self.nodes |= dict.fromkeys(added, Array("bool"))
        self.stored = [name for name in self.table.names() if name in self.columns or name in flags]
        self.columns = [*(name for name in self.columns if name not in steps.STANDARD_FLAGS), *steps.STANDARD_FLAGS]
        return added

    @cached_property
    def observation_space(self) -> Any:
        return self._space("observation", OBS) if self._unflat is None else flat_space(self._unflat)

    @cached_property
    def action_space(self) -> Any:
        return self._space("action", "actions")

    def _space(self, role: str, column: str) -> Any:
        return self.picked.space(column, self.table.space(role))

    def to_read(self, columns: Collection[str]) -> list[str]:
        """What to read for these columns. Actions can only be converted whole."""
        whole = [name for name in columns if name == "actions" and self.actions.converted_runs]
        return self.picked.to_read([name for name in columns if name not in whole]) + whole

    def converted(self, columns: Columns) -> Columns:
        """Stored columns, with their observations and actions as the export is to have them."""
        columns = self.picked.values(self.actions.convert(columns))
        if self._unflat is None:
            return columns
        return columns | {n: flatten(self._unflat, columns[n]) for n in (OBS, NEW_OBS) if n in columns}

    def encode(self, columns: Columns) -> Batch:
        """The export's columns, made from the `stored` ones."""
        if self._added_flags:
            ends = steps.ends(columns, length_of(columns))
            flags = dict(zip(steps.STANDARD_FLAGS, ends, strict=True))
            columns = columns | {name: flags[name] for name in self._added_flags}
        columns = self.converted(columns)
        return self._encoder.batch({name: columns[name] for name in self.columns})

    @cached_property
    def _encoder(self) -> TableEncoder:
        return TableEncoder(self.layout, _never_stored)

    def batches(self) -> Iterator[Batch]:
        """Every row, in the stored order."""
        is_converted = self._unflat is not None or self._added_flags or self.actions.converted_runs or self.picked
        is_as_stored = self.stored == self.columns and not is_converted
        if is_as_stored:
            return scan(self.table.chunks, self.stored, lambda batch: batch)
        return (self.encode(columns) for (_, columns), _ in passes.read(self.table.chunks, self.stored))


def _never_stored(path: str, value: object) -> None:
    raise DatasetError(f"{path} holds {names.shorten(value)}, which cannot be exported; leave it out with --columns")


@dataclass
class Job:
    """One export. Where `keep_incomplete` is None, the format decides."""

    dataset: Dataset
    stages: Stages
    columns: Sequence[str] | None
    flatten: bool
    keep_incomplete: bool | None
    packed: Sequence[str] | None
    rows: int = 0
    # How many trajectories had a break in their steps.
    broken: int = 0
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        known = list(dict.fromkeys(name for table in self.dataset.tables.values() for name in table.names()))
        layouts = [table.layout for table in self.dataset.tables.values()]
        unknown = [name for name in self.columns or () if not any(leaves_named(one, [name]) for one in layouts)]
        for name in (*unknown, *(self.packed or ())):
            if name not in known:
                column = [name.partition(".")[0]] if name in unknown else []
                listed = list(dict.fromkeys(leaf.name for one in layouts for leaf in leaves_named(one, column)))
                raise UsageError(f"the dataset has no column {names.shorten(name)}; it has {listed or known}")

    def drop_incomplete(self) -> None:
        """Leave incomplete episodes out of a format that could hold their rows.

        It does so only on request, since a row means the same whatever has become of its episode.
        """
        if self.keep_incomplete is not False:
            self._note_dropped()
            return
        self.stages("Finding episodes", 1)
        incomplete = [s for s in summarize(self.dataset.tables, self.dataset.dropped) if not s.finished or s.has_holes]
        if incomplete:
            ids = steps.IdSet(summary.id for summary in incomplete)
            self.dataset = self.dataset.filter({steps.EPISODE: lambda column: ~ids.matches(column)})
            samples = sum(summary.rows for summary in incomplete)
            self.notes.append(f"Incomplete episodes left out: {len(incomplete):,} (samples: {samples:,}).")

    def _note_dropped(self) -> None:
        """Only a label tells that an episode has lost its last steps, and an export has no labels."""
        dropped = self.dataset.dropped
        tables = [table for table in self.dataset.tables.values() if has_episodes(table)] if dropped else []
        parts = (part for table in tables for part in scan(table.chunks, [steps.EPISODE], decode))
        if found := {episode for part in parts for episode in steps.as_ids(part[steps.EPISODE]).tolist()} & dropped:
            self.notes.append(
                f"Episodes of which a writer has dropped steps: {len(found):,}. "
                "Nothing marks them in the export; --incomplete skip leaves them out."
            )

    def note_normalized_actions(self, source: ExportSource, library: str) -> None:
        if ActionScale.NORMALIZED in source.actions.scales and source.actions.matters:
            self.notes.append(
                "The export has a policy's own actions, in which [-1, 1] stands for the bounds of the action space. "
                f"{library}'s readers expect the environment's units, so scale them before use."
            )

    def sources(self) -> list[ExportSource]:
        parts = {module: self.dataset[module] for module in self.dataset.modules} or {names.MAIN: self.dataset}
        # `having` leaves a module that lacks one of its columns with no rows.
        lacking = [module for module, part in parts.items() if not len(part) and part.required_columns]
        self.notes += [f"No row of {title(module)} has the columns in --having." for module in lacking]
        parts = {module: part for module, part in parts.items() if module not in lacking}
        sources = [ExportSource(part, module, self.columns, self.flatten) for module, part in parts.items()]
        for source in sources if self.flatten else ():
            self.notes.append(f"The observations of {source.title} are now {describe(source.nodes[OBS])}.")
        for source in sources:
            if (runs := len(source.actions.converted_runs)) and "actions" in source.columns:
                self.notes.append(
                    f"Runs of {source.title} whose normalized actions are now in the environment's units, "
                    f"as those of the others are: {runs:,}."
                )
        return sources
