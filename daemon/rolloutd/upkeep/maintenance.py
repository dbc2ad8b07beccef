"""The order of steps that keeps each row exactly once, wherever a maintainer is killed.

1. The record names the rows that are dropped, and the rows of all files that will go.
2. A file with nothing to keep is removed, once the files that have its rows are known to be sound and durable.
3. Each new file is written, checked and published, and only then are the files that it replaces removed.
"""

import time
from collections import deque
from dataclasses import dataclass
from itertools import groupby

from rolloutd.config import Output
from rolloutd.progress import Stages, no_progress
from rolloutd.table.deletions import DeletionRecord, Removal
from rolloutd.table.rows import RowSet
from rolloutd.upkeep.inventory import Inventory, StoredFile, rows_of
from rolloutd.upkeep.lock import Lock, who
from rolloutd.upkeep.planning import Plan
from rolloutd.upkeep.rewriting import rewrite, row_groups


@dataclass
class Outcome:
    dropped_rows: int = 0
    removed_files: int = 0
    removed_bytes: int = 0
    written_files: int = 0
    written_bytes: int = 0


def carry_out(
    inventory: Inventory,
    lock: Lock,
    record: DeletionRecord,
    plan: Plan,
    output: Output,
    dropping: dict[str, RowSet],
    stages: Stages = no_progress,
) -> Outcome:
    """`record` was read under the lock. `dropping` has the rows that the plan drops beyond it, by their reason."""
    store, outcome = inventory.folders.store, Outcome()
    if not plan.files:
        return outcome

    def remove(files: list[StoredFile]) -> None:
        lock.check()
        for folder, own in groupby(files, lambda file: file.kind.folder):
            store.remove(folder, [file.name for file in own])
        outcome.removed_files += len(files)
        outcome.removed_bytes += sum(file.size for file in files)

    now = time.time_ns()
    removals = [Removal(reason, now, who(), rows.edges) for reason, rows in dropping.items() if rows.count()]
    extended = record.extended(removals, rows_of(plan.files), inventory.imports.values())
    _write(inventory, extended)
    outcome.dropped_rows = extended.dropped.count() - record.dropped.count()
    for file in plan.witnesses:
        with inventory.reader(file.url) as reader:
            deque(row_groups(reader), 0)
        store.make_durable(file.url)
    remove(plan.removals)
    advance = stages("Rewriting", sum(part.rows for parts in plan.rewrites for part in parts))
    for parts in plan.rewrites:
        sizes = rewrite(inventory, parts, output, advance)
        outcome.written_files += len(sizes)
        outcome.written_bytes += sum(sizes)
        remove([part.file for part in parts])
    return outcome


def _write(inventory: Inventory, record: DeletionRecord) -> None:
    folders, (name, data) = inventory.folders, record.encode()
    try:
        folders.write(name, data)
    except FileExistsError:
        folders.store.make_durable(f"{folders.records}/{name}")  # A killed maintainer has written the same.
    folders.store.remove(folders.records, [other for other in record.files if other != name])
