"""Runs side by side, by a key of their metadata."""

import difflib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rolloutd.columns.steps import Outcomes, group
from rolloutd.dataset.files import grouped
from rolloutd.dataset.filters import with_nested
from rolloutd.dataset.inspect.statistics import Inspection, has_rewards, spread
from rolloutd.errors import UsageError
from rolloutd.names import shorten

# A run's final return is the mean over this share of its episodes, the last ones.
_FINAL_SHARE = 0.1


@dataclass(frozen=True)
class Figures:
    """Those of the runs that share a `value`, which is None where they lack the key."""

    value: Any
    runs: list[int]
    episodes: int
    samples: int
    mean_length: float | None
    mean_return: float | None
    final_return: float | None
    best_return: float | None


@dataclass(frozen=True)
class Comparison:
    """`episodes` has those of each run that has any."""

    key: str
    groups: list[Figures]
    episodes: dict[int, Outcomes]
    has_rewards: bool


def compare(inspection: Inspection, key: str) -> Comparison:
    described = {run["id"]: with_nested(run["metadata"]) for run in inspection.statistics.runs}
    if key not in (known := set().union(*described.values())):
        nearest = difflib.get_close_matches(key, known, n=5, cutoff=0)
        advice = f"the nearest are {shorten(nearest, 200)}" if nearest else "record with metadata={...}"
        raise UsageError(f"no run has the metadata key {shorten(key)}; {advice}")
    if not (whole := inspection.episodes):
        raise UsageError("runs are compared by their episodes, and this data has none")
    order, starts = group(whole.run_ids)
    episodes = {int(whole.run_ids[own[0]]): whole.only(own) for own in np.split(order, starts[1:])}
    values = {run: _plain(metadata.get(key)) for run, metadata in described.items() if run in episodes}
    is_rewarded = any(map(has_rewards, inspection.tables.values()))
    alike = grouped(values, lambda run: json.dumps(values[run], sort_keys=True)).values()
    groups = [_figures(values[runs[0]], runs, [episodes[run] for run in runs], is_rewarded) for runs in alike]
    return Comparison(key, sorted(groups, key=lambda figures: _rank(figures.value)), episodes, is_rewarded)


def _plain(value: Any) -> Any:
    """A seed that was given as NumPy's is stored with a tag, and counts as the same number in Python's type."""
    if isinstance(value, dict) and len(value) == 1:
        ((tag, inner),) = value.items()
        return inner if tag.startswith("$") and isinstance(inner, int | float) else value
    return value


def _rank(value: Any) -> tuple[bool, bool, float, str]:
    is_number = isinstance(value, int | float)
    return value is None, not is_number, value if is_number else 0, str(value)


def _figures(value: Any, runs: list[int], episodes: Sequence[Outcomes], is_rewarded: bool) -> Figures:
    compared = [own.comparable() for own in episodes]
    returns = [own.returns if is_rewarded else np.empty(0) for own in compared]
    finals = [spread(own[-max(1, round(len(own) * _FINAL_SHARE)) :]).mean for own in returns]
    whole, lengths = spread(np.concatenate(returns)), spread(np.concatenate([own.lengths for own in compared]))
    counts = sum(map(len, episodes)), sum(int(own.rows.sum()) for own in episodes)
    return Figures(value, runs, *counts, lengths.mean, whole.mean, spread(np.array(finals, float)).mean, whole.max)
