"""An export's folder on a local disk. The daemon's `LocalStore` needs Linux, and exports are made on laptops too."""

import errno
import os
from collections.abc import Callable
from pathlib import Path

from rolloutd.disk import Disk
from rolloutd.table.storage import Listing, list_local


class PortableStore:
    """The part of `Store` that an export uses, for files that are staged on the folder's own filesystem."""

    def list(self, folder: str) -> Listing:
        return list_local(folder)

    def put(self, staged: str, url: str, progress: Callable[[int], None]) -> None:
        target = Path(url)
        new_folders = [folder for folder in target.parents if not folder.exists()]
        target.parent.mkdir(parents=True, exist_ok=True)
        # Windows syncs only a file that is open for writing, and renames only one that is closed.
        with open(staged, "r+b") as file:
            os.fsync(file.fileno())
        try:
            # A link, unlike a rename, never replaces what is there.
            os.link(staged, target)
        except OSError:
            # Filesystems without links, such as exFAT, each refuse them with an error of their own.
            if os.path.lexists(target):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), url) from None
            os.rename(staged, target)
        if hasattr(os, "O_DIRECTORY"):  # Windows cannot sync a folder.
            for entry in (target, *new_folders):
                Disk().sync_folder(str(entry.parent))
