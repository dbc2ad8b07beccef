"""Episodes, joined from rows that are interleaved and spread over files."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, overload

import numpy as np
import pyarrow as pa

from rolloutd.columns import steps, tagged, trees
from rolloutd.columns.decode import decode
from rolloutd.columns.layout import RUN_ID, WRITTEN_AT
from rolloutd.columns.steps import AGENT, ENV_STEP, EPISODE, REWARDS, STEP, Totals
from rolloutd.dataset import overview, passes
from rolloutd.dataset.files import warn
from rolloutd.dataset.labels import Labels
from rolloutd.dataset.modules import title
from rolloutd.dataset.passes import Columns
from rolloutd.dataset.scanning import scan
from rolloutd.dataset.table import Table
from rolloutd.errors import DatasetError, UsageError
from rolloutd.names import shorten

# `Episodes.with_row_numbers` adds this column. No stored column has such a name.
ROW_NUMBER = "\0row"

_IF_ABSENT = {EPISODE: "count as one episode with the id None", REWARDS: "add 0 to their episode's return"}


@dataclass(slots=True)
class Summary:
    """What is known of an episode without reading its observations."""

    id: Any
    rows: int
    length: int
    total_reward: float
    finished: bool
    has_holes: bool
    written_at: int
    # By table, the indexes of the chunks that hold its rows.
    chunks: dict[str, list[int]]
    run_id: int | None = None

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        values = state[1]
        if "agents" in values:  # Version 1 pickled each agent's end flag, rows and last step.
            agents, values["length"] = values.pop("agents").values(), values.pop("last_env_step") + 1 or values["rows"]
            values["finished"] = all(ended for ended, _, _ in agents)
            values["has_holes"] = any(rows <= last for _, rows, last in agents)
        Summary.__init__(self, **values)


class RecordedEpisode(dict[str, Any]):
    """An episode's columns in step order; for multi-agent data, each module's columns.

    Attributes:
        id: Its `eps_id`.
        length: Its rows or, where there is an `env_t`, its environment steps.
        total_reward: Its return, over all agents.
        finished: Whether each of its agents has a row that is terminated or truncated.
        has_holes: Whether steps are missing: `t` shows a gap, or its writer has dropped some.
        labels: The latest value of each of its labels.
    """

    id: Any
    length: int
    total_reward: float
    finished: bool
    has_holes: bool
    labels: dict[str, Any]
    _by_module: bool

    @property
    def agents(self) -> dict[Any, Columns]:
        """Each agent's columns."""
        result: dict[Any, Columns] = {}
        for columns in self.values() if self._by_module else [self]:
            if AGENT not in columns:
                raise UsageError(f"the episode was read without the column {AGENT!r}")
            result |= {agent: trees.take(dict(columns), rows) for agent, rows in rows_by_id(columns[AGENT])}
        return result


def rows_by_id(column: Any) -> Iterator[tuple[Any, Any]]:
    """Each id in a column with the numbers of its rows, in the order in which the ids first appear."""
    ids = steps.as_ids(column)
    order, starts = steps.group(ids)
    rows = sorted(np.split(order, starts[1:]), key=lambda own: own[0])
    return zip(ids[[own[0] for own in rows]].tolist(), rows, strict=True)


def has_episodes(table: Table) -> bool:
    return steps.holds_ids(table.layout.nodes().get(EPISODE))


def require_episodes(table: Table) -> None:
    if not has_episodes(table):
        raise DatasetError(
            f"{table.files[0].place} has no column {EPISODE!r}, with one id a row, to tell episodes apart; "
            "record with rolloutd.record, writer.episode() or writer.write_rollout"
        )


def warn_of_flags(module: str, columns: Columns) -> None:
    if problem := steps.flag_warning(columns):
        warn(f"in {title(module)}, {problem}")


def warn_of_reused_ids(where: str, ids: Sequence[Any], effect: str) -> None:
    """Labels and `episode()` go by the id that a writer gave, so ours are never given another."""
    if found := list(dict.fromkeys(ids)):
        warn(
            f"in {where}, a step repeats or follows the end in the episodes {shorten(found, 80)}. If several share "
            f"an {EPISODE!r}, {effect}: read one writer at a time with filter(run=...), record a new "
            f"{EPISODE!r} for each episode and an {AGENT!r} for each agent, or import RLlib's files into a new stream"
        )


def tally(name: str, table: Table, on_chunk: Callable[[int, Totals], None], first_row: int = 0) -> Totals:
    """The totals of each agent's part of each episode. `on_chunk` gets each chunk's index and its own totals."""
    nodes = table.layout.nodes()
    wanted = [
        column for column in (REWARDS, STEP, ENV_STEP, WRITTEN_AT, RUN_ID) if steps.holds_numbers(nodes.get(column))
    ]
    wanted += [column for column in (EPISODE, AGENT) if steps.holds_ids(nodes.get(column))]
    wanted += filter(steps.is_like_a_flag, table.names())
    parts: list[Totals] = []
    unwarned = [column for column in _IF_ABSENT if column in wanted and table.is_optional(column) and table.has_evolved]
    for index, columns in enumerate(scan(table.chunks, wanted, decode)):
        if not index:
            warn_of_flags(name, columns)
        for column in [column for column in unwarned if not steps.present(columns[column]).all()]:
            unwarned.remove(column)
            warn(f"some rows of {title(name)} lack {column!r}, and {_IF_ABSENT[column]}; having() leaves them out")
        parts.append(steps.agent_totals(columns, first_row))
        on_chunk(index, parts[-1])
        first_row += len(columns[EPISODE])
        # Interleaved episodes are in many parts each. Merging at each doubling keeps both memory and time linear.
        if len(parts) > 64 and sum(len(part[EPISODE]) for part in parts) > 2 * len(parts[0][EPISODE]):
            parts = [steps.merge(parts)]
    totals = steps.merge(parts)
    if not table.has_unique_ids:
        warn_of_reused_ids(title(name), steps.reused_ids(totals).tolist(), "each id counts as one episode")
    # A module whose rows name no agent counts as one agent.
    return {AGENT: np.array([name], object).repeat(len(totals[EPISODE]))} | totals


def summarize(tables: Mapping[str, Table], dropped: Collection[int]) -> list[Summary]:
    """Every episode, in the order of their last rows."""
    chunks: defaultdict[Any, dict[str, list[int]]] = defaultdict(dict)

    def note(name: str, index: int, part: Totals) -> None:
        for episode in set(part[EPISODE].tolist()):
            chunks[episode].setdefault(name, []).append(index)

    tallies, first_row = [], 0
    for name, table in tables.items():
        require_episodes(table)
        tallies += [tally(name, table, partial(note, name), first_row)] if table.chunks else []
        first_row += len(table)
    if not tallies:
        return []
    found = steps.outcomes(tallies, dropped)
    found = found.only(np.argsort(found.last_row))
    fields = found.ids, found.rows, found.lengths, found.returns, found.finished, found.has_holes, found.written_at
    by_field = [values.tolist() for values in fields]
    return list(map(Summary, *by_field, map(chunks.__getitem__, by_field[0]), found.run_ids.tolist()))


class Episodes(Sequence[RecordedEpisode]):
    """Episodes in the order in which their last rows were stored. Each is read when it is asked for.

    `ids`, `lengths`, `returns`, `finished` and `written_at` have a value an episode, and take no reading.
    """

    def __init__(
        self,
        summaries: Sequence[Summary],
        tables: Mapping[str, Table],
        columns: Mapping[str, list[str]],
        by_module: bool,
        labels: Labels,
    ) -> None:
        self._summaries = summaries
        self._by_id = {summary.id: summary for summary in summaries}
        self._context = tables, columns, by_module, labels
        self.ids = np.array(ids := [summary.id for summary in summaries])
        if self.ids.tolist() != ids:  # NumPy's common type has changed some, such as ids on both sides of 2**63.
            self.ids = np.array(ids, object)
        self.lengths = np.array([summary.length for summary in summaries], np.int64)
        self.returns = np.array([summary.total_reward for summary in summaries], float)
        self.finished = np.array([summary.finished for summary in summaries], bool)
        self.written_at = np.array([summary.written_at for summary in summaries], np.int64)

    def __len__(self) -> int:
        return len(self._summaries)

    def __repr__(self) -> str:
        return f"<rolloutd episodes: {len(self)}, of which {np.count_nonzero(~self.finished)} unfinished>"

    @overload
    def __getitem__(self, position: int) -> RecordedEpisode: ...
    @overload
    def __getitem__(self, position: slice) -> "Episodes": ...
    def __getitem__(self, position: int | slice) -> "RecordedEpisode | Episodes":
        if isinstance(position, slice):
            return Episodes(self._summaries[position], *self._context)
        if np.ndim(position):
            raise UsageError("episodes take one position or a slice; for several, call get() with each of ids[...]")
        if not -len(self) <= position < len(self):
            raise IndexError(f"there are {len(self)} episodes; to fetch one by its id, use get({position})")
        return self.get(self._summaries[position].id)

    def get(self, episode_id: Any) -> RecordedEpisode:
        """The episode with this `eps_id`."""
        if (episode_id := steps.as_id(episode_id)) not in self._by_id:
            raise UsageError(f"there is no episode {shorten(episode_id)} here; it may be filtered out or discarded")
        (episode,) = self._read([self._by_id[episode_id]])
        return episode

    def with_row_numbers(self) -> "Episodes":
        """With the column `ROW_NUMBER`, for `Dataset.take`. This is meant for rolloutd's own readers."""
        tables, columns, by_module, labels = self._context
        numbered = {name: [*chosen, ROW_NUMBER] for name, chosen in columns.items()}
        return Episodes(self._summaries, tables, numbered, by_module, labels)

    def to_arrow(self) -> pa.Table:
        """A row an episode: its totals, its labels as `label_<name>` and its run's metadata as `metadata_<key>`."""
        tables, _, _, labels = self._context
        runs = {run.id: run for table in tables.values() for file in table.files for run in file.metadata.runs}
        run_ids = [summary.run_id for summary in self._summaries]
        totals = {
            EPISODE: overview.column(self.ids.tolist()),
            "length": self.lengths,
            "total_reward": self.returns,
            "finished": self.finished,
            "has_holes": np.array([summary.has_holes for summary in self._summaries], bool),
            WRITTEN_AT: pa.array(self.written_at, pa.timestamp("ns", "UTC")),
            RUN_ID: pa.array(run_ids, pa.int64()),
        }
        labelled = overview.columns("label_", [labels.get(summary.id, {}) for summary in self._summaries])
        own = {run: number for number, run in enumerate(dict.fromkeys(run_ids))}
        described: list[Any] = [tagged.from_plain(runs[run].metadata) if run in runs else {} for run in own]
        positions = pa.array(map(own.get, run_ids), pa.int64())
        metadata = {name: values.take(positions) for name, values in overview.columns("metadata_", described).items()}
        return pa.table(totals | labelled | metadata)

    def sample(self, count: int, seed: int | None = None, replace: bool = False) -> list[RecordedEpisode]:
        """`count` episodes, each as likely as any other."""
        if count < 0 or (count > len(self) and not (replace and len(self))):
            raise UsageError(f"cannot draw {count} of {len(self)} episodes; ask for fewer, or say replace=True")
        drawn = np.random.default_rng(seed).choice(len(self), count, replace=replace).tolist()
        positions = sorted(set(drawn))
        episodes = dict(zip(positions, self._read([self._summaries[at] for at in positions]), strict=True))
        return [episodes[position] for position in drawn]

    def __iter__(self) -> Iterator[RecordedEpisode]:
        return self._read(self._summaries)

    def _read(self, summaries: Sequence[Summary]) -> Iterator[RecordedEpisode]:
        tables, columns, by_module, labels = self._context
        readers = {name: _EpisodeReader(name, tables[name], columns[name], summaries) for name in tables}
        for summary in summaries:
            found = {name: readers[name].take(summary) for name in tables if name in summary.chunks}
            episode = RecordedEpisode(found if by_module else next(iter(found.values())))
            episode.id, episode.length, episode.total_reward = summary.id, summary.length, summary.total_reward
            episode.finished, episode.has_holes = summary.finished, summary.has_holes
            episode.labels, episode._by_module = labels.get(summary.id, {}), by_module
            yield episode


class _EpisodeReader:
    """Reads each chunk once, and holds the rows of the wanted episodes that have begun and not been taken."""

    def __init__(self, name: str, table: Table, columns: list[str], summaries: Sequence[Summary]) -> None:
        self._name = name
        self._columns = columns
        self._order = [column for column in (STEP, ENV_STEP) if steps.holds_ids(table.layout.nodes().get(column))]
        self._held: dict[Any, list[Columns]] = {summary.id: [] for summary in summaries}
        indexes = sorted({index for summary in summaries for index in summary.chunks.get(name, ())})
        chunks = [table.chunks[index] for index in indexes]
        stored = [name for name in dict.fromkeys([*columns, EPISODE, *self._order]) if name != ROW_NUMBER]
        parts = passes.read(chunks, stored)
        self._starts = [start for start, _ in table.numbered()] if ROW_NUMBER in columns else None
        self._parts = zip(indexes, parts, strict=True)
        self._reached = -1

    def take(self, summary: Summary) -> Columns:
        while self._reached < summary.chunks[self._name][-1]:
            self._reached, ((count, part), _) = next(self._parts)
            if self._starts is not None:
                part[ROW_NUMBER] = self._starts[self._reached] + np.arange(count)
            for episode, rows in rows_by_id(part[EPISODE]):
                if episode in self._held:
                    self._held[episode].append(trees.take(part, rows))
        whole = trees.concat(self._held.pop(summary.id))
        # An episode stays in its stored order where some of its rows have no step number.
        if clocks := [steps.as_ids(whole[name]) for name in self._order if steps.present(whole[name]).all()]:
            order = np.lexsort(clocks)
            if (np.diff(order) != 1).any():
                whole = trees.take(whole, order)
        return {name: whole[name] for name in self._columns}
