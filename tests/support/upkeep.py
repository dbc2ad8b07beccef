"""Upkeep as the commands do it, in this process."""

import contextlib
import itertools
from pathlib import Path

from rolloutd.config import Output
from rolloutd.config.rules import Retention
from rolloutd.disk import Disk
from rolloutd.output.stores.local import LocalStore
from rolloutd.upkeep import compaction, dropping, retention
from rolloutd.upkeep.folders import StreamFolders
from rolloutd.upkeep.inventory import Inventory
from tests.support.simulated_disk import UnsyncedDisk


class Killed(BaseException):
    pass


class DyingDisk(UnsyncedDisk):
    """After this many links and deletions it does no more of them, as a killed process would not."""

    def __init__(self, steps):
        super().__init__()
        self._steps, self._taken = steps, itertools.count()

    def _step(self):
        if next(self._taken) >= self._steps:
            raise Killed

    def link(self, source, target):
        self._step()
        super().link(source, target)

    def unlink(self, path):
        self._step()
        super().unlink(path)


def _unexpected(message):
    raise AssertionError(message)


def inventory(folder, disk: Disk | None = None):
    disk = disk or UnsyncedDisk()
    return Inventory(StreamFolders(str(folder), LocalStore(f"{folder}@deleted", "test", disk), disk, ""), _unexpected)


def compact(folder, rows=100_000, disk=None):
    return compaction.compact(inventory(folder, disk), Output(max_num_samples_per_file=rows))


def drop(folder, *conditions, disk=None):
    return dropping.drop(inventory(folder, disk), list(conditions), Output(), lambda chosen: True)


def retain(folder, stream, disk=None, **limits):
    return retention.retain(inventory(folder, disk), stream, Output(retention=Retention(**limits)))


def let_the_lock_lapse(folder):
    """A maintainer in this process cannot really die, so its lock is made a minute old."""
    for path in Path(f"{folder}@deleted").glob("*.lock"):
        with contextlib.suppress(FileNotFoundError):
            path.write_bytes(path.read_bytes().replace(b'"renewed_at":1', b'"renewed_at":-1'))


def tree(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}
