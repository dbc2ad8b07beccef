"""Whether another user could read a table's files, by the modes and POSIX ACLs that the kernel goes by.

The daemon cannot become that user to try. Where a folder or a file is still to be made, it goes by what it would make.
"""

import errno
import os
import re
import stat
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_READ, _SEARCH = 4, 1
_OWNER, _USER, _OWNING_GROUP, _GROUP, _MASK, _OTHER = (1 << bit for bit in range(6))
_ACL_ENTRY = struct.Struct("<HHI")


class _Entry(NamedTuple):
    tag: int
    rights: int
    id: int = 0


class _Node(NamedTuple):
    """A file's or a folder's owners, and its mode or ACL."""

    uid: int
    gid: int
    entries: list[_Entry]


@dataclass(frozen=True)
class Credentials:
    uid: int
    groups: frozenset[int]

    def first_closed(self, folder: str, file: str | None) -> str | None:
        """What keeps this user from listing `folder` and reading its `file`, or any file to come. This blocks."""
        path = Path(os.path.realpath(folder))
        made = _made_in(Path(path.root))
        for step in (*reversed(path.parents), path):
            if node := _existing(step):
                made = _made_in(step)
            if not self._may(node or made, _READ | _SEARCH if step == path else _SEARCH):
                return str(step)
        # A file is linked from the spool, and so inherits no ACL.
        node = (file and _existing(path / file)) or made._replace(entries=_entries_of(~_umask()))
        return None if self._may(node, _READ) else f"the files in {path}"

    def _may(self, node: _Node, wanted: int) -> bool:
        rights = {entry.tag: entry.rights for entry in node.entries}
        if self.uid == node.uid:
            return rights[_OWNER] & wanted == wanted
        # Linux ignores an ACL whose mask allows nothing.
        if rights.get(_MASK) == 0:
            return node.gid not in self.groups and rights[_OTHER] & wanted == wanted
        own = [entry for entry in node.entries if (entry.tag, entry.id) == (_USER, self.uid)] or [
            entry
            for entry in node.entries
            if (entry.tag == _GROUP and entry.id in self.groups)
            or (entry.tag == _OWNING_GROUP and node.gid in self.groups)
        ]
        granted = [entry.rights & rights.get(_MASK, 7) for entry in own] or [rights[_OTHER]]
        return any(each & wanted == wanted for each in granted)


def _existing(path: Path) -> _Node | None:
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return _Node(found.st_uid, found.st_gid, _acl(path, "access") or _entries_of(found.st_mode))


def _made_in(parent: Path) -> _Node:
    """A folder that the daemon would make in `parent`, or further below."""
    found = parent.stat()
    gid = found.st_gid if found.st_mode & stat.S_ISGID else os.getegid()
    return _Node(os.geteuid(), gid, _acl(parent, "default") or _entries_of(~_umask()))


def _entries_of(mode: int) -> list[_Entry]:
    return [_Entry(_OWNER, mode >> 6 & 7), _Entry(_OWNING_GROUP, mode >> 3 & 7), _Entry(_OTHER, mode & 7)]


def _acl(path: Path, kind: str) -> list[_Entry]:
    try:
        data = os.getxattr(path, f"system.posix_acl_{kind}")
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
            raise
        return []
    return list(map(_Entry._make, _ACL_ENTRY.iter_unpack(data[4:])))


def _umask() -> int:
    """`os.umask` can only be read by setting it, which other threads would feel."""
    return int(re.findall(rb"Umask:\s*(\d+)", Path("/proc/self/status").read_bytes())[0], 8)
