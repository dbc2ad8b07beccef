"""What the formats that keep each row share."""

from collections.abc import Collection

import numpy as np

from rolloutd.columns.layout import ARROW_DTYPES, Array, Bytes, Node, Ragged, describe, walk
from rolloutd.dataset.episodes import summarize
from rolloutd.dataset.table import EPISODE
from rolloutd.export.job import Job, Source


def drop_incomplete(job: Job) -> None:
    """Only on request, since a row means the same whatever has become of its episode."""
    if job.keep_incomplete is not False:
        return
    job.stages("Finding episodes", 1)
    incomplete = [s for s in summarize(job.dataset.tables) if not s.finished or s.has_holes]
    if incomplete:
        ids = {summary.id for summary in incomplete}
        job.dataset = job.dataset.filter({EPISODE: lambda column: np.array([i not in ids for i in column.tolist()])})
        samples = sum(summary.rows for summary in incomplete)
        job.notes.append(f"Incomplete episodes left out: {len(incomplete):,} (samples: {samples:,}).")


def note_untrainable(job: Job, source: Source, columns: Collection[str]) -> None:
    """Name those of `columns` that stop RLlib's training, and the option that leaves them out."""
    if broken := [name for name in columns if any(map(_stops_rllib, walk(source.nodes[name])))]:
        listed = ", ".join(f"{name} ({describe(source.nodes[name])})" for name in broken)
        others = ",".join(name for name in source.columns if name not in broken)
        job.notes.append(f"RLlib cannot train from {source.title} with {listed}. For that, say --columns {others}")


def _stops_rllib(node: Node) -> bool:
    return isinstance(node, Ragged | Bytes) or (isinstance(node, Array) and node.dtype not in ARROW_DTYPES)
