"""One agent's unbroken steps with one observation more than actions, as formats that store episodes need them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import numpy as np

from rolloutd.columns import trees
from rolloutd.columns.decode import select
from rolloutd.columns.layout import RUN_ID, WRITTEN_AT, Field, Node, Struct, describe, fixed_arrays
from rolloutd.columns.sparse import NEW_OBS, OBS
from rolloutd.columns.steps import (
    AGENT,
    END_FLAGS,
    ENV_STEP,
    EPISODE,
    NEW_OBS_MISSING,
    REWARDS,
    STEP,
    any_set,
    as_ids,
    ends,
    present,
)
from rolloutd.dataset.breaks import observations_differ
from rolloutd.dataset.episodes import Episodes
from rolloutd.dataset.passes import Columns
from rolloutd.errors import DatasetError
from rolloutd.export import windows
from rolloutd.export.job import ExportSource, Job
from rolloutd.table.agreement import column_conflict

INFOS = "infos"
RESET_INFOS = "reset_infos"

REQUIRED = (OBS, "actions", REWARDS, NEW_OBS)
# These columns tell which trajectory a row is in, and where.
POSITION = (*END_FLAGS, EPISODE, STEP, AGENT)
_STRUCTURE = (*REQUIRED, *POSITION)
BOOKKEEPING = (RUN_ID, WRITTEN_AT, "module_id", ENV_STEP, NEW_OBS_MISSING)


class Trajectory:
    """`observations` and `infos` have `steps` + 1 entries, the first being the reset's."""

    def __init__(self, name: str, piece: Columns, extras: list[str]) -> None:
        self.id = name
        self.steps = len(piece[EPISODE])
        self.observations = trees.concat([piece[OBS], select(piece[NEW_OBS], slice(-1, None))])
        self.actions = piece["actions"]
        self.rewards = piece[REWARDS]
        self.terminated, truncated = (bool(flags[-1]) for flags in ends(piece, self.steps))
        self.truncated = truncated or not self.terminated
        self.infos = [select(piece[RESET_INFOS], 0) if RESET_INFOS in piece else {}]
        self.infos += [select(piece[INFOS], step) if INFOS in piece else {} for step in range(self.steps)]
        self.infos = [{} if info is None else info for info in self.infos]
        self.extras = {column: piece[column] for column in extras}


def info_columns(source: ExportSource) -> list[str]:
    return [name for name in (INFOS, RESET_INFOS) if name in source.columns]


def extra_columns(job: Job, source: ExportSource) -> list[str]:
    """The chosen columns for which an episode has no place of its own. Bookkeeping counts only if it was named."""
    left_out = (*_STRUCTURE, INFOS, RESET_INFOS, *(BOOKKEEPING if job.columns is None else ()))
    return [name for name in source.columns if name not in left_out]


def check(source: ExportSource) -> None:
    for name in REQUIRED:
        if name not in source.nodes:
            raise DatasetError(
                f"{source.title} has no column {name!r}, and an episode needs {', '.join(REQUIRED)}; "
                "--format json and --format parquet take any columns"
            )
    before, after = describe(source.nodes[OBS]), describe(source.nodes[NEW_OBS])
    if before != after and not _differ_in_width(source.nodes[OBS], source.nodes[NEW_OBS]):
        optional = ",".join(filter(source.table.is_optional, (OBS, NEW_OBS)))
        raise DatasetError(
            f"an episode has one list of observations, and in {source.title} obs is {before} and new_obs is {after}; "
            + (f"--having {optional} leaves out the rows that lack one, and " if optional else "")
            + "--format json and --format parquet take any columns"
        )


def _differ_in_width(one: Node, other: Node) -> bool:
    """A stream that evolves can have widened only one of `obs` and `new_obs`. One dtype then holds both."""
    if fixed_arrays(one) is None or fixed_arrays(other) is None:
        return False
    return not column_conflict(Struct((Field(OBS, one),)), Struct((Field(OBS, other),)), evolve=True)


def _stored_columns(job: Job, source: ExportSource) -> list[str] | None:
    wanted = [*_STRUCTURE, NEW_OBS_MISSING, *info_columns(source), *extra_columns(job, source)]
    wanted = source.to_read(wanted)
    return windows.readable(source.dataset, [*wanted, RUN_ID] if source.actions.converted_runs else wanted)


def episodes_of(job: Job, source: ExportSource) -> Episodes:
    """The source's episodes, with the columns from which trajectories are made."""
    job.stages("Finding episodes", 1)
    return source.dataset.episodes(_stored_columns(job, source))


def steps_a_window(job: Job, source: ExportSource, episodes: Episodes) -> int:
    return windows.steps_a_window(source.dataset, episodes, _stored_columns(job, source))


def trajectories(job: Job, source: ExportSource, window: Episodes | None = None) -> Iterator[Trajectory]:
    """A source's trajectories. It adds their rows to `job`, with a note of what it has left out or cut.

    Args:
        window: A slice of `episodes_of` that fits in memory, to take in place of all episodes.
    """
    extras = extra_columns(job, source)
    episodes = episodes_of(job, source) if window is None else window
    parts = windows.windows(episodes, steps_a_window(job, source, episodes)) if window is None else [window]
    advance = job.stages("Exporting", len(source.dataset))
    for name, piece in unbroken_runs(job, source, parts, advance):
        yield Trajectory(name, piece, extras)


def unbroken_runs(
    job: Job, source: ExportSource, parts: Iterable[Episodes], advance: Callable[[float], None], needs_end: bool = True
) -> Iterator[tuple[str, Columns]]:
    """The name and columns of each run of one agent's steps that is to be exported. It counts and notes them in `job`.

    Args:
        needs_end: Whether an episode with no end flag is incomplete.
    """
    flaws: Counter[str] = Counter()
    flawed_rows = unobserved = 0
    for name, stored, has_dropped in _by_agent(source, parts):
        columns = source.converted(stored)
        bounds, flaw = _cuts(columns, has_dropped, needs_end)
        job.broken += len(bounds) > 2
        if flaw is not None:
            flaws[flaw] += 1
            flawed_rows += bounds[-1]
        for number, (start, stop) in enumerate(pairwise(bounds) if flaw is None or job.keep_incomplete else ()):
            piece = select(columns, slice(start, stop))
            job.rows += stop - start
            unobserved += bool(any_set(piece, [NEW_OBS_MISSING], stop - start)[-1])
            yield f"{name}/{number}" if len(bounds) > 2 else name, piece
        advance(bounds[-1])
    _note(job, source, flaws, flawed_rows, unobserved)


def _by_agent(source: ExportSource, parts: Iterable[Episodes]) -> Iterator[tuple[str, Columns, bool]]:
    """Each trajectory's name and columns, and whether a writer has dropped steps of its episode."""
    for window in parts:
        for episode in window:
            has_dropped = episode.id in source.dataset.dropped
            if AGENT in episode:
                for agent, own in episode.agents.items():
                    yield str(episode.id) if agent is None else f"{episode.id}/{agent}", own, has_dropped
            else:
                yield str(episode.id), dict(episode), has_dropped


def _cuts(columns: Columns, has_dropped: bool, needs_end: bool) -> tuple[list[int], str | None]:
    """The bounds of the unbroken runs of steps, and what is wrong unless they are one whole episode."""
    ended = ends(columns, len(columns[EPISODE])).ended
    is_numbered = STEP in columns and present(columns[STEP]).all()
    steps = as_ids(columns[STEP]).astype(np.int64) if is_numbered else np.arange(len(ended))
    jumps = np.diff(steps) != 1
    differs = np.zeros_like(jumps)
    if NEW_OBS in columns:
        reached, following = select(columns[NEW_OBS], slice(0, -1)), select(columns[OBS], slice(1, None))
        differs = observations_differ(reached, following, len(jumps))
        differs &= ~any_set(columns, [NEW_OBS_MISSING], len(ended))[:-1]
    flaws = {
        "with steps missing or repeated": jumps.any() or steps[0] > 0 or has_dropped,
        "with steps after the end": ended[:-1].any(),
        "with a new_obs that is not the next obs": differs.any(),
        "unfinished": needs_end and not ended[-1],
    }
    bounds = [0, *(np.flatnonzero(jumps | ended[:-1] | differs) + 1).tolist(), len(ended)]
    return bounds, next((flaw for flaw, found in flaws.items() if found), None)


def _note(job: Job, source: ExportSource, flaws: Counter[str], flawed_rows: int, unobserved: int) -> None:
    if flaws:
        listed = ", ".join(f"{count:,} {flaw}" for flaw, count in flaws.items())
        found = f"Incomplete episodes in {source.title}: {listed} (samples: {flawed_rows:,})."
        if job.keep_incomplete:
            job.notes.append(f"{found} Each unbroken run of their steps is an episode, truncated if it has no end.")
        else:
            job.notes.append(f"{found} They are left out; --incomplete keep writes them as truncated episodes.")
    if unobserved:
        job.notes.append(
            f"Episodes in {source.title} whose last observation is not a real one: {unobserved:,}. "
            f"Their last row has {NEW_OBS_MISSING} set."
        )
