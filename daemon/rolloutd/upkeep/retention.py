"""Removing a stream's oldest files. Only whole files go, so it costs a daemon no encoding."""

import time

from rolloutd.config import Output
from rolloutd.table.names import FileName
from rolloutd.table.rows import RowSet
from rolloutd.upkeep.inventory import Inventory, StoredFile, rows_of
from rolloutd.upkeep.lock import locked
from rolloutd.upkeep.maintenance import Outcome, carry_out
from rolloutd.upkeep.planning import Plan

_REASON = "retention"


def retain(inventory: Inventory, stream: str, output: Output) -> Outcome:
    folders = inventory.folders
    inventory.refresh()
    record = folders.record()
    if not _expired(inventory, stream, output, record.dropped):
        return Outcome()
    with locked(folders, "a daemon's retention") as lock:
        inventory.refresh()
        record = folders.record(record)
        files = _expired(inventory, stream, output, record.dropped)
        dropping = {_REASON: rows_of(files).without(record.dropped)}
        return carry_out(inventory, lock, record, Plan(files), output, dropping)


def _expired(inventory: Inventory, stream: str, output: Output, dropped: RowSet) -> list[StoredFile]:
    """Labels stay, since one may be older than its episode's rows. So does a file that someone renamed or brought."""
    max_age, max_size = output.retention
    ours = [f for f in inventory.files if not f.is_labels and f.kind.stream == stream and FileName.parse(f.name)]
    expired, size, seen = [], 0, dropped.copy()
    for file in sorted(ours, key=lambda file: (-file.cut_at, -file.size)):
        if dropped.has(file.kind.table_id, file.ranges):
            expired.append(file)
        # A file that an unfinished compaction has replaced does not count, and goes after its replacement.
        elif not seen.has(file.kind.table_id, file.ranges):
            # The newest file stays whatever its size.
            is_beyond = max_size is not None and size > 0 and size + file.size > max_size
            if is_beyond or (max_age is not None and time.time_ns() - file.cut_at > max_age * 1e9):
                expired.append(file)
            size += file.size
            seen.update(rows_of([file]))
    return expired[::-1]
