"""What `rolloutd inspect` prints for people."""

import json
from collections.abc import Iterator
from typing import Any

from rolloutd.cli.printing import aligned, counted
from rolloutd.dataset.inspect.comparison import Comparison
from rolloutd.dataset.inspect.statistics import Spread, Statistics, TableStatistics
from rolloutd.names import clipped
from rolloutd.units import format_size

# The summary stops at these limits. `--json` prints everything.
_MAX_RUNS = 5
_MAX_LABELS = 20


def of_streams(streams: list[dict[str, Any]]) -> list[str]:
    rows = [("STREAM", "FILES", "SAMPLES", "SIZE", "MODULES")]
    for s in streams:
        if s["error"]:
            rows.append((s["name"], "?", "?", "?", ""))
        else:
            counts = f"{s['files']:,}", f"{s['samples']:,}", format_size(s["stored_bytes"])
            rows.append((s["name"], *counts, clipped(", ".join(s["modules"]))))
    errors = [f"{s['name']}: {s['error']}" for s in streams if s["error"]]
    return [*aligned(rows, "<>>><"), "", *errors, "Inspect a stream's folder for its columns and episodes."]


def of_dataset(statistics: Statistics) -> Iterator[str]:
    facts = [("stream", clipped(", ".join(statistics.streams))), *_facts(statistics)]
    facts.append(("runs", f"{len(statistics.runs):,}"))
    if statistics.modules:
        facts.append(("modules", clipped(", ".join(statistics.modules))))
    yield from aligned(facts, "<<")
    yield from _details(statistics)
    for name, module in statistics.modules.items():
        yield ""
        yield from aligned([("module", name), *_facts(module)], "<<")
        yield from _details(module)
    yield from _labels(statistics)
    yield from _runs(statistics.runs)


def of_comparison(comparison: Comparison) -> list[str]:
    rows = [[clipped(comparison.key, 40), "RUNS", "EPISODES", "SAMPLES", "LENGTH", "RETURN", "FINAL", "BEST"]]
    for own in comparison.groups:
        counts = (f"{count:,}" for count in (len(own.runs), own.episodes, own.samples))
        figures = map(number, (own.mean_length, own.mean_return, own.final_return, own.best_return))
        rows.append([compared_value(own.value), *counts, *figures])
    return [*aligned(rows, "<>>>>>>>"), "", "FINAL is the mean return in the last tenth of each run's episodes."]


def compared_value(value: Any) -> str:
    return "(none)" if value is None else clipped(json.dumps(value, ensure_ascii=False), 40)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _ratio(raw: int, stored: int) -> str:
    return f"{raw / stored:,.1f}x" if stored else "-"


def _facts(table: TableStatistics) -> Iterator[tuple[str, str]]:
    yield "files", f"{table.files:,}"
    sizes = f"{format_size(table.stored_bytes)} stored, {format_size(table.raw_bytes)} raw"
    yield "size", f"{sizes}, compression {_ratio(table.raw_bytes, table.stored_bytes)}"
    if table.lossy:
        yield "lossy", f"{clipped(', '.join(table.lossy))}: not the values that were written"
    yield "samples", f"{table.samples:,}"
    if episodes := table.episodes:
        yield "episodes", f"{episodes.count:,} ({episodes.finished:,} finished, {episodes.unfinished:,} unfinished)"
        if episodes.with_holes:
            yield "holes", f"in {counted(episodes.with_holes, 'episode')}, whose returns and lengths are partial"
        if episodes.discarded:
            hidden = f"{counted(episodes.discarded, 'episode')} with {counted(table.discarded_samples, 'sample')}"
            yield "discarded", f"{hidden}, not counted above"
    else:
        yield "episodes", "none: no column eps_id tells them apart"
    for role, space in table.spaces.items():
        yield role, clipped(space)


def _details(table: TableStatistics) -> Iterator[str]:
    if (episodes := table.episodes) and episodes.count:
        rows = [["FINISHED" if episodes.finished else "UNFINISHED", "MEAN", "STD", "MIN", "MEDIAN", "MAX", ""]]
        rows += [_spread("return", episodes.returns)] if episodes.returns else []
        yield ""
        yield from aligned([*rows, _spread("length", episodes.lengths)], "<>>>>><")
    if table.columns:
        rows = [["COLUMN", "STORED", "RAW", "RATIO", "TYPE"]]
        for column in table.columns:
            sizes = format_size(column.stored_bytes) if column.stored_bytes else "-", format_size(column.raw_bytes)
            ratio = _ratio(column.raw_bytes, column.stored_bytes)
            rows.append([clipped(column.name, 60), *sizes, ratio, clipped(column.type)])
        yield ""
        yield from aligned(rows, "<>>><")
    if table.codecs:
        yield ""
        yield from aligned(
            [("IMAGE", "TYPE"), *((clipped(name, 60), kind) for name, kind in table.codecs.items())], "<<"
        )
    if table.changed_columns:
        yield ""
        yield from _changes(table.changed_columns)


def _changes(changed: dict[str, dict[str, int]]) -> Iterator[str]:
    rows = [("CHANGED COLUMN", "FILES", "TYPE")]
    for name, ways in changed.items():
        for number, (kind, files) in enumerate(ways.items()):
            rows.append(("" if number else clipped(name, 60), f"{files:,}", clipped(kind)))
    yield from aligned(rows, "<><")
    yield "DuckDB, Polars and pyarrow drop, round or refuse these columns without the recipes in docs/evolving.md."


def _spread(name: str, spread: Spread) -> list[str]:
    note = f"without {spread.not_finite:,} NaN or infinite" if spread.not_finite else ""
    return [name, *map(number, (spread.mean, spread.std, spread.min, spread.median, spread.max)), note]


def _labels(statistics: Statistics) -> Iterator[str]:
    rows = [("LABEL", "EPISODES", "VALUES")]
    for name, label in list(statistics.labels.items())[:_MAX_LABELS]:
        values = [f"{value} ({count:,})" for value, count in label.values.items()]
        values += ["..."] * (sum(label.values.values()) < label.episodes)
        rows.append((clipped(name, 60), f"{label.episodes:,}", clipped(", ".join(values))))
    if statistics.labels:
        yield ""
        yield from aligned(rows, "<><")
    if len(statistics.labels) > _MAX_LABELS:
        yield f"and {counted(len(statistics.labels) - _MAX_LABELS, 'more label')}, which --json lists"


def _runs(runs: list[dict[str, Any]]) -> Iterator[str]:
    rows = [("RUN", "STARTED", "BY", "METADATA")]
    for run in runs[-_MAX_RUNS:]:
        # Short entries first, or a recorder's `env_spec` would push the user's own off the line.
        entries = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in run["metadata"].items())
        metadata = clipped(" ".join(sorted(entries, key=len)), 100)
        by = f"{run['user']}@{run['host']}" if run["user"] or run["host"] else "-"
        rows.append((str(run["id"]), run["started_at"], clipped(by, 60), metadata))
    yield ""
    yield from aligned(rows, "<<<<")
    if len(runs) > _MAX_RUNS:
        yield f"and {counted(len(runs) - _MAX_RUNS, 'earlier run')}, which --json lists"
