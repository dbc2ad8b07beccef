"""Choosing rows, and removing them for good."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rolloutd.columns import steps
from rolloutd.columns.decode import decode
from rolloutd.columns.layout import RUN_ID, WRITTEN_AT
from rolloutd.columns.steps import EPISODE, IdSet, Mask
from rolloutd.config import Output
from rolloutd.formats.metadata import RowRange
from rolloutd.progress import Stages, no_progress
from rolloutd.table.rows import RowSet
from rolloutd.upkeep.inventory import Inventory, StoredFile
from rolloutd.upkeep.lock import locked, refuse_if_held
from rolloutd.upkeep.maintenance import Outcome, carry_out
from rolloutd.upkeep.planning import Plan, plan


class Condition(NamedTuple):
    """`test` gets many rows of `column`. `verdict` says whether all of a file goes or none, if its footer tells."""

    reason: str
    column: str
    test: Callable[[Any], Mask]
    verdict: Callable[[StoredFile], bool | None]


def of_run(run: int) -> Condition:
    def verdict(file: StoredFile) -> bool | None:
        return run in file.runs and (len(file.runs) == 1 or None)

    return Condition(f"run {run}", RUN_ID, lambda ids: ids == run, verdict)


def written_before(nanoseconds: int) -> Condition:
    return Condition("age", WRITTEN_AT, lambda times: times < nanoseconds, lambda file: None)


def of_episodes(discarded: IdSet) -> Condition:
    def verdict(file: StoredFile) -> bool | None:
        return None if discarded.kinds & steps.label_id_kinds(file.kind.layout.nodes().get(EPISODE)) else False

    return Condition("discarded episodes", EPISODE, discarded.matches, verdict)


@dataclass(frozen=True)
class Selection:
    """`rows` has the rows that are not dropped yet, by their reason. The plan also finishes earlier upkeep."""

    rows: dict[str, RowSet]
    plan: Plan


def drop(
    inventory: Inventory,
    conditions: list[Condition],
    output: Output,
    confirm: Callable[[Selection], bool],
    stages: Stages = no_progress,
) -> Outcome | None:
    """Nothing is written, not even the lock, until `confirm` agrees. The result is None if it does not."""
    folders = inventory.folders
    marks = refuse_if_held(folders)
    inventory.refresh(stages)
    chosen = _select(inventory, conditions, folders.record().dropped, stages)
    if not confirm(chosen):
        return None
    if not chosen.plan.files:
        return Outcome()
    is_undisturbed = refuse_if_held(folders) == marks
    with locked(folders, "rolloutd drop") as lock:
        inventory.refresh(stages)
        record = folders.record()
        # Another maintainer may have moved rows past the first look.
        rows = chosen.rows if is_undisturbed else _select(inventory, conditions, record.dropped, stages).rows
        return carry_out(inventory, lock, record, _plan(inventory, rows, record.dropped), output, rows, stages)


def _plan(inventory: Inventory, rows: dict[str, RowSet], dropped: RowSet) -> Plan:
    dropped = dropped.copy()
    for more in rows.values():
        dropped.update(more)
    return plan(inventory.files, dropped)


def _select(inventory: Inventory, conditions: list[Condition], dropped: RowSet, stages: Stages) -> Selection:
    samples = [file for file in inventory.files if not file.is_labels]
    advance = stages("Finding rows", len(samples))
    rows = {condition.reason: RowSet() for condition in conditions}
    for file in samples:
        for condition in conditions:
            verdict = condition.verdict(file)
            for span in _matching(inventory, file, condition) if verdict is None else file.ranges if verdict else ():
                rows[condition.reason].add(file.kind.table_id, span)
        advance(1)
    rows = {reason: own.without(dropped) for reason, own in rows.items()}
    return Selection(rows, _plan(inventory, rows, dropped))


def _matching(inventory: Inventory, file: StoredFile, condition: Condition) -> Iterator[RowRange]:
    try:
        with inventory.reader(file.url) as reader:
            groups = (reader.read(group, [condition.column]) for group in range(len(reader.group_rows)))
            mask = np.concatenate([condition.test(decode(batch)[condition.column]) for batch in groups])
    except FileNotFoundError:
        return  # Another maintainer is at work, so `drop` looks again under the lock.
    for span in file.ranges:
        own, mask = np.split(mask, [span.stop - span.start])
        edges = (np.flatnonzero(np.diff(own, prepend=False, append=False)) + span.start).tolist()
        yield from (RowRange(span.log, *bounds) for bounds in zip(edges[::2], edges[1::2], strict=True))
