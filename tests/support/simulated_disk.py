"""A disk that keeps only its promises.

`RecordingDisk` does each change on a real folder, so that the code under test can read it back, and notes it.
`Platter` replays those notes, and tells what may be left after a power cut at any point: what was synced, and
any part of what was not.
"""

import copy
import errno
import itertools
import os
import shutil
import sys
import threading
from pathlib import Path

from rolloutd.disk import Disk

SECTOR = 64


class Platter:
    """Nodes are numbered, and 0 is the root. A node's value is bytes for a file, and a dict for a folder."""

    def __init__(self, ignored_sync=None):
        self.durable = {0: {}}
        # For each node, its changes since its last sync.
        self.pending = {0: []}
        # What running processes see.
        self.cached = {0: {}}
        self.ignored_sync = ignored_sync

    def apply(self, event):
        match event:
            case ("new", node, empty):
                self.durable[node], self.cached[node], self.pending[node] = empty, empty, []
            case ("change", node, change):
                self.pending[node].append(change)
                self.cached[node] = _changed(self.cached[node], change)
            case ("failed sync", node):
                # The kernel now takes these pages for clean, and no later sync writes them.
                self.pending[node] = [("lost", *c[1:]) if c[0] == "write" else c for c in self.pending[node]]
            case ("sync", node, site) if site != self.ignored_sync:
                for change in self.pending[node]:
                    if change[0] != "lost":
                        self.durable[node] = _changed(self.durable[node], change)
                self.pending[node] = []

    def after_power_cut(self, survives):
        """`survives(kind)` decides each unsynced change: a "link", "unlink", "sector", "length" or "truncate"."""
        result = Platter(self.ignored_sync)
        for node, value in self.durable.items():
            for change in self.pending[node]:
                for part, kind in _parts(change, len(value)):
                    if survives(kind):
                        value = _changed(value, part)
            result.apply(("new", node, value))
        return result

    def after_kill(self):
        return copy.deepcopy(self)

    def tree(self, node=0):
        value = self.cached[node]
        return value if isinstance(value, bytes) else tuple((name, self.tree(value[name])) for name in sorted(value))

    def mount(self, root):
        shutil.rmtree(root, ignore_errors=True)
        _unpack(self.tree(), Path(root))


def _unpack(tree, path):
    if isinstance(tree, bytes):
        path.write_bytes(tree)
    else:
        path.mkdir()
        for name, inner in tree:
            _unpack(inner, path / name)


def _changed(value, change):
    match change:
        case ("write" | "lost", offset, data):
            return value[:offset].ljust(offset, b"\0") + data + value[offset + len(data) :]
        case ("truncate", size):
            return value[:size].ljust(size, b"\0")
        case ("extend", size):
            return value.ljust(size, b"\0")
        case ("entries", entries):
            return {name: node for name, node in (value | entries).items() if node is not None}
    raise AssertionError(change)


def _parts(change, size):
    """A write reaches the disk a sector at a time, in any order, and the file's length apart from those."""
    match change:
        case ("write" | "lost", offset, data):
            end = offset + len(data)
            edges = [offset, *range(offset - offset % SECTOR + SECTOR, end, SECTOR), end]
            for start, stop in itertools.pairwise(edges):
                yield ("write", start, data[start - offset : stop - offset]), "sector"
            if end > size:
                yield ("extend", end), "length"
        case ("entries", entries):
            yield change, "link" if any(node is not None for node in entries.values()) else "unlink"
        case _:
            yield change, "truncate"


class UnsyncedDisk(Disk):
    """For tests in which nothing crashes, and syncs would take most of the time."""

    def sync(self, fd):
        pass

    def sync_folder(self, path):
        pass


class RecordingDisk(Disk):
    """`failing_sync` is a module and which of its file syncs fails. Nothing links from under `other_filesystem`."""

    def __init__(self, root, platter, failing_sync=(None, 0), other_filesystem=None):
        super().__init__()
        self.events = []
        self._root = Path(root)
        self._platter = copy.deepcopy(platter)
        self._nodes = {}
        self._failing_module, self._syncs_until_failure = failing_sync
        self._other_filesystem = other_filesystem
        self._lock = threading.RLock()

    def note(self, *event):
        with self._lock:
            self.events.append(event)
            self._platter.apply(event)

    def _find(self, path):
        """None for what is outside the root, or was written around us."""
        if not Path(path).is_relative_to(self._root):
            return None
        node = 0
        for name in Path(path).relative_to(self._root).parts:
            if (node := self._platter.cached[node].get(name)) is None:
                return None
        return node

    def _set(self, entries):
        (folder,) = {os.path.dirname(path) for path in entries}
        self.note("change", self._find(folder), ("entries", {os.path.basename(p): n for p, n in entries.items()}))

    def _new(self, path, empty):
        node = len(self._platter.durable)
        self.note("new", node, empty)
        self._set({path: node})
        return node

    def create(self, path):
        with self._lock:
            fd = super().create(path)
            if (node := self._find(path)) is None:
                node = self._new(path, b"")
            else:
                self.note("change", node, ("truncate", 0))
            self._nodes[fd] = node
            return fd

    def open(self, path):
        with self._lock:
            fd = super().open(path)
            if (node := self._find(path)) is None:  # a staged file, which pyarrow has written
                node = self._new(path, b"")
                self.note("change", node, ("write", 0, Path(path).read_bytes()))
            self._nodes[fd] = node
            return fd

    def write(self, fd, offset, parts):
        with self._lock:
            super().write(fd, offset, parts)
            self.note("change", self._nodes[fd], ("write", offset, b"".join(map(bytes, parts))))

    def truncate(self, fd, size):
        with self._lock:
            super().truncate(fd, size)
            self.note("change", self._nodes[fd], ("truncate", size))

    def sync(self, fd):
        with self._lock:
            if _call_site()[0] == self._failing_module:
                self._syncs_until_failure -= 1
                if self._syncs_until_failure == 0:
                    self.note("failed sync", self._nodes[fd])
                    raise OSError(errno.EIO, os.strerror(errno.EIO))
            self.note("sync", self._nodes[fd], _call_site())

    def sync_folder(self, path):
        with self._lock:
            if (node := self._find(path)) is not None:
                self.note("sync", node, _call_site())

    def mkdir(self, path):
        with self._lock:
            super().mkdir(path)
            self._new(path, {})

    def rename(self, source, target):
        with self._lock:
            super().rename(source, target)
            self._set({source: None, target: self._find(source)})

    def link(self, source, target):
        if self._other_filesystem and Path(source).is_relative_to(self._other_filesystem):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        with self._lock:
            super().link(source, target)
            self._set({target: self._find(source)})

    def unlink(self, path):
        with self._lock:
            super().unlink(path)
            if self._find(path) is not None:
                self._set({path: None})


def _call_site():
    frame = sys._getframe(2)
    return frame.f_globals["__name__"], frame.f_lineno
