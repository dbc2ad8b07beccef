"""Leaving incomplete episodes out of the formats that could hold their rows."""

from rolloutd.columns.steps import EPISODE, IdSet
from rolloutd.dataset.episodes import summarize
from rolloutd.export.job import Job


def drop_incomplete(job: Job) -> None:
    """It does so only on request, since a row means the same whatever has become of its episode."""
    if job.keep_incomplete is not False:
        return
    job.stages("Finding episodes", 1)
    incomplete = [s for s in summarize(job.dataset.tables) if not s.finished or s.has_holes]
    if incomplete:
        ids = IdSet(summary.id for summary in incomplete)
        job.dataset = job.dataset.filter({EPISODE: lambda column: ~ids.matches(column)})
        samples = sum(summary.rows for summary in incomplete)
        job.notes.append(f"Incomplete episodes left out: {len(incomplete):,} (samples: {samples:,}).")
