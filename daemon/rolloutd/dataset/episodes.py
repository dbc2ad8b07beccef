"""Episodes, joined from rows that are interleaved and spread over files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import trees
from rolloutd.columns.decode import decode
from rolloutd.dataset import passes
from rolloutd.dataset.catalog import Labels
from rolloutd.dataset.files import Chunk
from rolloutd.dataset.modules import AGENT, ENV_STEP
from rolloutd.dataset.passes import Columns
from rolloutd.dataset.scanning import scan
from rolloutd.dataset.table import EPISODE, Table
from rolloutd.errors import DatasetError, UsageError
from rolloutd.names import shorten

_END_FLAGS = ("terminateds", "truncateds", "dones")


@dataclass(slots=True)
class Summary:
    """What is known of an episode without reading its observations."""

    id: Any
    rows: int = 0
    total_reward: float = 0.0
    last_env_step: int = -1
    written_at: int = 0
    # For each agent (None where there is one), whether it has an end flag, its rows, and its highest `t`.
    agents: dict[Any, tuple[bool, int, int]] = field(default_factory=dict)
    # By table, the indexes of the chunks that hold its rows.
    chunks: dict[str, list[int]] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return self.last_env_step + 1 if self.last_env_step >= 0 else self.rows

    @property
    def finished(self) -> bool:
        return all(ended for ended, _, _ in self.agents.values())

    @property
    def has_holes(self) -> bool:
        return any(rows <= last for _, rows, last in self.agents.values())


class RecordedEpisode(dict[str, Any]):
    """An episode's columns in step order; for multi-agent data, each module's columns.

    Attributes:
        id: Its `eps_id`.
        length: Its rows or, where there is an `env_t`, its environment steps.
        total_reward: Its return, over all agents.
        finished: Whether each of its agents has a row that is terminated or truncated.
        has_holes: Whether `t` shows that steps are missing, at its start or in its middle.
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
        result = {}
        for columns in self.values() if self._by_module else [self]:
            if AGENT not in columns:
                raise UsageError(f"the episode was read without the column {AGENT!r}")
            for agent in dict.fromkeys(columns[AGENT].tolist()):
                result[agent] = trees.take(dict(columns), np.flatnonzero(columns[AGENT] == agent))
        return result


def summarize(tables: Mapping[str, Table]) -> list[Summary]:
    """Every episode, in the order of their last rows."""
    summaries: dict[Any, Summary] = {}
    for name, table in tables.items():
        if not table.has(EPISODE):
            raise DatasetError(
                f"{table.files[0].place} has no column {EPISODE!r} to tell episodes apart; "
                "record with rolloutd.record, writer.episode() or writer.write_rollout"
            )
        wanted = [c for c in (EPISODE, AGENT, ENV_STEP, "t", "rewards", "written_at", *_END_FLAGS) if table.has(c)]
        for index, columns in enumerate(scan(table.chunks, wanted, decode)):
            _add(summaries, name, index, columns)
    return list(summaries.values())


def _add(summaries: dict[Any, Summary], table: str, chunk: int, columns: Columns) -> None:
    rows = len(columns[EPISODE])
    episodes, group = np.unique(columns[EPISODE], return_inverse=True)
    agents: NDArray[Any] = np.array([None])
    if AGENT in columns:
        agents, agent_of = np.unique(columns[AGENT], return_inverse=True)
        group = group * len(agents) + agent_of
    order = np.argsort(group, kind="stable")
    groups, starts, counts = np.unique(group[order], return_index=True, return_counts=True)

    def reduced(how: np.ufunc, name: str, default: Any, dtype: Any) -> list[Any]:
        values = columns.get(name)
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
            return [default] * len(groups)
        by_row = how.reduce(values.reshape(rows, -1).astype(dtype), axis=1, initial=default)
        return list(how.reduceat(by_row[order], starts).tolist())

    ends = np.any([reduced(np.logical_or, name, False, bool) for name in _END_FLAGS], axis=0).tolist()
    rewards, times = reduced(np.add, "rewards", 0.0, float), reduced(np.maximum, "written_at", 0, np.int64)
    steps, env_steps = (reduced(np.maximum, name, -1, np.int64) for name in ("t", ENV_STEP))
    ids, names = episodes[groups // len(agents)].tolist(), agents[groups % len(agents)].tolist()
    for at in np.argsort(order[starts + counts - 1]).tolist():
        # Taken out and put back, which moves it to the end.
        summary = summaries[ids[at]] = summaries.pop(ids[at]) if ids[at] in summaries else Summary(ids[at])
        count = int(counts[at])
        summary.rows += count
        summary.total_reward += rewards[at]
        summary.last_env_step = max(summary.last_env_step, env_steps[at])
        summary.written_at = max(summary.written_at, times[at])
        # Modules whose rows name no agent are an agent each.
        agent = table if names[at] is None else names[at]
        ended, seen, last = summary.agents.get(agent, (False, 0, -1))
        summary.agents[agent] = ended or ends[at], seen + count, max(last, steps[at])
        if chunk not in (indexes := summary.chunks.setdefault(table, []))[-1:]:
            indexes.append(chunk)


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
        self.ids = np.array([summary.id for summary in summaries])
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
        if episode_id not in self._by_id:
            raise UsageError(f"there is no episode {shorten(episode_id)} here; it may be filtered out or discarded")
        (episode,) = self._read([self._by_id[episode_id]])
        return episode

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
        gatherers = {name: _Gatherer(name, tables[name], columns[name], summaries) for name in tables}
        for summary in summaries:
            found = {name: gatherers[name].take(summary) for name in tables if name in summary.chunks}
            episode = RecordedEpisode(found if by_module else next(iter(found.values())))
            episode.id, episode.length, episode.total_reward = summary.id, summary.length, summary.total_reward
            episode.finished, episode.has_holes = summary.finished, summary.has_holes
            episode.labels, episode._by_module = labels.get(summary.id, {}), by_module
            yield episode


class _Gatherer:
    """Reads each chunk once, and holds the rows of the wanted episodes that have begun and not been taken."""

    def __init__(self, name: str, table: Table, columns: list[str], summaries: Sequence[Summary]) -> None:
        self._name = name
        self._columns = columns
        self._order = [column for column in ("t", ENV_STEP) if table.has(column)]
        self._held: dict[Any, list[Columns]] = {summary.id: [] for summary in summaries}
        indexes = sorted({index for summary in summaries for index in summary.chunks.get(name, ())})
        chunks: list[Chunk] = [table.chunks[index] for index in indexes]
        parts = passes.read(chunks, list(dict.fromkeys([*columns, EPISODE, *self._order])))
        self._parts = zip(indexes, parts, strict=True)
        self._reached = -1

    def take(self, summary: Summary) -> Columns:
        while self._reached < summary.chunks[self._name][-1]:
            self._reached, ((_, part), _) = next(self._parts)
            order = np.argsort(part[EPISODE], kind="stable")
            ids, starts = np.unique(part[EPISODE][order], return_index=True)
            for episode, rows in zip(ids.tolist(), np.split(order, starts[1:]), strict=True):
                if episode in self._held:
                    self._held[episode].append(trees.take(part, rows))
        whole = trees.concat(self._held.pop(summary.id))
        if self._order:
            order = np.lexsort([whole[column] for column in self._order])
            if (np.diff(order) != 1).any():
                whole = trees.take(whole, order)
        return {name: whole[name] for name in self._columns}
