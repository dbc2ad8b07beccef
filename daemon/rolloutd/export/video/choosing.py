"""Which rows and images of a dataset a video shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd import names
from rolloutd.columns import steps
from rolloutd.columns.layout import describe
from rolloutd.columns.steps import AGENT, EPISODE, REWARDS, STEP, Outcomes
from rolloutd.dataset.dataset import Dataset
from rolloutd.dataset.episodes import ROW_NUMBER, has_episodes, require_episodes, tally
from rolloutd.dataset.inspect import excerpts, images
from rolloutd.dataset.passes import Columns
from rolloutd.dataset.table import Table
from rolloutd.errors import DatasetError, UsageError
from rolloutd.export.picking import leaves_named

_MAX_LISTED = 5


@dataclass(frozen=True)
class Footage:
    """One agent's steps in order. `episode` is None for data without episodes, and `rewards` for data without them."""

    episode: str | None
    rows: NDArray[np.int64]
    steps: list[Any]
    rewards: NDArray[np.float64] | None


def one_module(dataset: Dataset, notes: list[str]) -> Dataset:
    """Of several modules, the first that has images."""
    if not dataset.modules:
        return dataset
    module = next((m for m in dataset.modules if images.to_show(dataset.tables[m].layout)), dataset.modules[0])
    if len(dataset.modules) > 1:
        notes.append(f"This is module {module!r}; --module chooses among {dataset.modules}.")
    return dataset[module]


def cameras(table: Table, columns: Sequence[str] | None) -> list[str]:
    """The dotted names of the images in `columns`, in that order; or of all images."""
    found = list(images.find(table.layout))
    if not found:
        raise DatasetError(
            f"the dataset has no images to show, since its columns are {names.clipped(describe(table.layout), 400)}; "
            "record frames in the observation or as a column. If only some rows have them, name it in --having"
        )
    chosen = [] if columns else images.to_show(table.layout)
    for column in columns or ():
        if not (own := [leaf for leaf in leaves_named(table.layout, [column]) if leaf in found]):
            known = [leaf.name for leaf in found]
            raise UsageError(f"{names.shorten(column)} is no column with images; choose --columns among {known}")
        chosen += own
    return list(dict.fromkeys(leaf.name for leaf in chosen))


def footage(dataset: Dataset, episode_id: str | None, best: bool, agent: str | None, notes: list[str]) -> Footage:
    """The episode with this id, or the best one, or else the latest."""
    ((module, table),) = dataset.tables.items()
    columns = [name for name in (STEP, REWARDS, AGENT) if table.has(name)]
    if not has_episodes(table) and episode_id is None and agent is None and not best:
        notes.append(f"The data has no {EPISODE!r} to tell episodes apart, so the video has all rows.")
        return _footage(None, dataset.read(columns) | {ROW_NUMBER: np.arange(len(table))})
    require_episodes(table)
    if best and not steps.holds_numbers(table.layout.nodes().get(REWARDS)):
        raise UsageError(f"--best needs a column {REWARDS!r} of numbers; use --latest or --episode ID")
    outcomes = steps.outcomes([tally(module, table, lambda *_: None)], dataset.dropped)
    chosen = _with_id(outcomes, episode_id) if episode_id is not None else _best_or_latest(outcomes, best, notes)
    episode = dataset.episodes(columns).with_row_numbers().get(chosen)
    if not episode.finished or episode.has_holes:
        notes.append("The episode has steps missing." if episode.has_holes else "The episode is unfinished.")
    agents = {str(name): own for name, own in episode.agents.items()} if AGENT in episode else {}
    if agent is not None and agent not in agents:
        known = f"its agents are {list(agents)}" if agents else "leave --agent out"
        raise UsageError(f"episode {names.shorten(chosen)} has no agent {names.shorten(agent)}; {known}")
    if agent is None and len(agents) > 1:
        agent = next(iter(agents))
        notes.append(f"This is agent {agent!r}; --agent chooses among {names.shorten(list(agents))}.")
    return _footage(str(chosen), episode) if agent is None else _footage(f"{chosen} {agent}", agents[agent])


def _with_id(outcomes: Outcomes, text: str) -> Any:
    ids = outcomes.ids.tolist()
    if not (found := [one for one in ids if str(one) == text]):
        raise UsageError(
            f"there is no episode {names.shorten(text)} here, or it is discarded; "
            f"the latest are {ids[-_MAX_LISTED:]}, and --best and --latest need no id"
        )
    return found[0]


def _best_or_latest(outcomes: Outcomes, best: bool, notes: list[str]) -> Any:
    if best:
        return excerpts.best_of(outcomes).ids.tolist()[0]
    ids, position = outcomes.ids.tolist(), np.flatnonzero(outcomes.is_comparable)[-1]
    if newer := ids[position + 1 :]:
        notes.append(f"Newer episodes that are incomplete: {len(newer):,}. --episode {newer[-1]} shows the newest.")
    return ids[position]


def _footage(episode: str | None, columns: Columns) -> Footage:
    rows = columns[ROW_NUMBER]
    totals = steps.row_totals(columns, len(rows))
    is_numbered = STEP in totals and (totals[STEP] >= 0).all()
    return Footage(episode, rows, totals[STEP].tolist() if is_numbered else list(range(len(rows))), totals.get(REWARDS))
