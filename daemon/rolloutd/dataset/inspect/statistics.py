"""A dataset in figures. `Statistics` is what `rolloutd inspect --json` prints, so it holds no NaN."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd import names
from rolloutd.columns.images import codec_leaves
from rolloutd.columns.layout import describe
from rolloutd.columns.steps import REWARDS, IdSet, Outcomes, holds_numbers, outcomes
from rolloutd.dataset.episodes import has_episodes, tally
from rolloutd.dataset.filters import can_discard
from rolloutd.dataset.inspect import sizes
from rolloutd.dataset.labels import Labels
from rolloutd.dataset.table import Table
from rolloutd.errors import DatasetError
from rolloutd.progress import Stages

_COMMON_VALUES = 5


@dataclass(frozen=True)
class Spread:
    """Statistics of the finite values. A figure is None if there are none, or if it overflows."""

    count: int
    not_finite: int
    mean: float | None
    std: float | None
    min: float | None
    median: float | None
    max: float | None


@dataclass(frozen=True)
class EpisodeStatistics:
    count: int
    finished: int
    unfinished: int
    with_holes: int
    discarded: int
    returns: Spread | None
    lengths: Spread


@dataclass(frozen=True)
class ColumnStatistics:
    name: str
    type: str
    stored_bytes: int
    raw_bytes: int


@dataclass(frozen=True)
class BasicStatistics:
    files: int
    samples: int
    discarded_samples: int
    stored_bytes: int
    raw_bytes: int
    compression_ratio: float
    episodes: EpisodeStatistics | None


@dataclass(frozen=True)
class TableStatistics(BasicStatistics):
    """`changed_columns` counts the files of each type, or "absent", for the columns that files store differently.

    `codecs` has the type of each leaf that some file stores with one, and `lossy` those whose values it has changed.
    """

    spaces: dict[str, str]
    columns: list[ColumnStatistics]
    changed_columns: dict[str, dict[str, int]]
    codecs: dict[str, str]
    lossy: list[str]


@dataclass(frozen=True)
class LabelStatistics:
    """`values` counts the episodes of the most common values, each as Python prints it."""

    episodes: int
    values: dict[str, int]


@dataclass(frozen=True)
class Statistics(TableStatistics):
    """Multi-agent data has its spaces and columns under `modules`."""

    streams: list[str]
    runs: list[dict[str, Any]]
    labels: dict[str, LabelStatistics]
    modules: dict[str, TableStatistics]


@dataclass(frozen=True)
class Inspection:
    """The statistics, and the episodes that are not discarded: those of the whole dataset, and those of each table."""

    statistics: Statistics
    tables: Mapping[str, Table]
    episodes: Outcomes | None
    episodes_by_table: dict[str, Outcomes]


def survey(tables: Mapping[str, Table], labels: Labels, dropped: Collection[int], stages: Stages) -> Inspection:
    """`tables` have their discarded episodes still in them. No observation is read."""
    files = [file for table in tables.values() for file in table.files]
    advance = stages("Reading footers", len(files))
    measured = {name: sizes.measure(table, advance) for name, table in tables.items()}
    episodic = {name: table for name, table in tables.items() if has_episodes(table) and len(table)}
    advance = stages("Reading episodes", sum(map(len, episodic.values())))
    tallies = {name: tally(name, table, lambda _, got: advance(got["rows"].sum())) for name, table in episodic.items()}
    found = {name: outcomes([part], dropped) for name, part in tallies.items()}
    whole = outcomes(list(tallies.values()), dropped) if len(found) > 1 else next(iter(found.values()), None)

    hidden = labels.hidden
    for table in tables.values():
        can_discard(table, hidden)
    by_table = {
        name: TableStatistics(
            **vars(_totals([table], [measured[name]], found.get(name), hidden)),
            spaces=_spaces(table),
            columns=_columns(table, measured[name]),
            changed_columns=_changes(table),
            codecs={at.name: describe(at.node) for file in table.files for at in codec_leaves(file.metadata.layout)},
            lossy=list(dict.fromkeys(name for file in table.files for name in file.metadata.lossy)),
        )
        for name, table in tables.items()
    }
    modules = {name: figures for name, figures in by_table.items() if names.is_module(name)}
    only = None if modules else next(iter(by_table.values()))
    runs = sorted({run.id: run for file in files for run in file.metadata.runs}.values(), key=lambda r: r.started_at)
    statistics = Statistics(
        **vars(_totals(list(tables.values()), list(measured.values()), whole, hidden)),
        spaces=only.spaces if only else {},
        columns=only.columns if only else [],
        changed_columns=only.changed_columns if only else {},
        codecs=only.codecs if only else {},
        lossy=only.lossy if only else [],
        streams=sorted({file.metadata.stream for file in files}),
        runs=[
            {"id": run.id, "started_at": moment(run.started_at).isoformat(timespec="seconds")}
            | {"host": run.host, "user": run.user, "pid": run.pid, "metadata": run.metadata}
            for run in runs
        ],
        labels=_labels(labels, whole),
        modules=modules,
    )
    kept = {name: _without(episodes, hidden) for name, episodes in found.items()}
    return Inspection(statistics, tables, None if whole is None else _without(whole, hidden), kept)


def has_rewards(table: Table) -> bool:
    return holds_numbers(table.layout.nodes().get(REWARDS))


def moment(nanoseconds: int) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=int(nanoseconds) // 1000)


def _without(episodes: Outcomes, hidden: IdSet) -> Outcomes:
    return episodes.only(~hidden.matches(episodes.ids)) if len(hidden) else episodes


def _totals(
    tables: Sequence[Table], measured: Sequence[sizes.Sizes], episodes: Outcomes | None, hidden: IdSet
) -> BasicStatistics:
    figures, hidden_rows = None, 0
    if episodes is not None:
        kept = _without(episodes, hidden)
        hidden_rows, finished = int(episodes.rows.sum() - kept.rows.sum()), int(kept.finished.sum())
        compared = kept.comparable()
        returns = spread(compared.returns) if any(map(has_rewards, tables)) else None
        counts = len(kept), finished, len(kept) - finished, int(kept.has_holes.sum()), len(episodes) - len(kept)
        figures = EpisodeStatistics(*counts, returns, spread(compared.lengths))
    stored, raw = sum(part.files for part in measured), sum(part.raw.total() for part in measured)
    files = len({file.place for table in tables for file in table.files})
    return BasicStatistics(files, sum(map(len, tables)) - hidden_rows, hidden_rows, stored, raw, raw / stored, figures)


def spread(values: NDArray[Any]) -> Spread:
    finite = values[np.isfinite(values)]
    measures: list[Callable[[Any], Any]] = [np.mean, np.std, np.min, np.median, np.max]
    with np.errstate(all="ignore"):
        figures = [float(measure(finite)) if len(finite) else math.nan for measure in measures]
    return Spread(len(finite), len(values) - len(finite), *(f if math.isfinite(f) else None for f in figures))


def _columns(table: Table, measured: sizes.Sizes) -> list[ColumnStatistics]:
    nodes = {str(key): node for key, node in table.layout.nodes().items()}
    return [ColumnStatistics(n, describe(node), measured.stored[n], measured.raw[n]) for n, node in nodes.items()]


def _changes(table: Table) -> dict[str, dict[str, int]]:
    return {
        name: {"absent" if node is None else describe(node): files for node, files in ways.items()}
        for name, ways in table.changes().items()
    }


def _spaces(table: Table) -> dict[str, str]:
    spaces = {}
    for role in ("observation", "action"):
        try:
            if (space := table.space(role)) is not None:
                with np.printoptions(precision=3, threshold=8, edgeitems=2):
                    spaces[role] = " ".join(repr(space).split())
        except DatasetError as error:
            spaces[role] = f"unknown ({error})"
    return spaces


def _labels(labels: Labels, episodes: Outcomes | None) -> dict[str, LabelStatistics]:
    """The labels are the whole stream's, and the files may be only some of it."""
    ids = np.array(list(labels), object)
    if episodes is not None and labels:
        ids = ids[IdSet(episodes.ids.tolist()).matches(ids)]
    values: dict[str, Counter[str]] = {}
    for episode in ids.tolist():
        for name, value in labels[episode].items():
            values.setdefault(name, Counter())[names.shorten(value, 40)] += 1
    return {
        name: LabelStatistics(counts.total(), dict(counts.most_common(_COMMON_VALUES)))
        for name, counts in sorted(values.items())
    }
