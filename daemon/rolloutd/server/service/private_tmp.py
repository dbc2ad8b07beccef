"""Finds a spool or an output path in the private /tmp or /var/tmp of a service, which systemd deletes at its stop.

It goes by this process's mounts. An ordinary /tmp therefore passes, and so does a folder that `BindPaths=` has
brought into a private one.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from rolloutd.config import Config
from rolloutd.errors import ConfigError

# `PrivateTmp=yes` mounts a folder of this name.
_PRIVATE_FOLDER = re.compile(rb"/systemd-private-[^/]+/tmp(/|$)")
# A local folder can also be the last link of a chain of fsspec drivers.
_CHAIN_TO_FOLDER = re.compile(r".*::(?:file|local)://")


def refuse_private_tmp(config: Config) -> None:
    for problem in find_private_tmp(config):
        raise ConfigError(problem)


def find_private_tmp(config: Config) -> Iterator[str]:
    """A message for each setting whose folder would be deleted."""
    private = _private_mounts()
    if not private:
        return
    paths = {"spool.path": config.spool.path, "output.path": config.output.path}
    paths |= {f"streams.{name}.path": changes["path"] for name, changes in config.streams.items() if "path" in changes}
    for setting, path in paths.items():
        folder = _CHAIN_TO_FOLDER.sub("", path)
        if "://" in folder:
            continue
        real = os.path.realpath(folder)
        if mount_point := private.get(_mount_id(real)):
            place = folder if real == folder else f"{folder}, which leads to {real}"
            yield (
                f"{setting} ({place}) is in this service's private {mount_point} (PrivateTmp), which systemd deletes "
                "with all samples in it when the service stops; choose a lasting folder, such as one in "
                "/var/lib/rolloutd, or give the service the real folder with BindPaths= and restart it"
            )


def _private_mounts() -> dict[int, str]:
    """The mount points of the private folders, by mount id."""
    try:
        lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except FileNotFoundError:
        return {}  # systemd mounts /proc for every service
    private = {}
    for line in lines:
        mount_id, _, _, root, mount_point, *_, filesystem, _, options = line.split(b" ")
        # `PrivateTmp=disconnected` mounts a tmpfs with a mode that no shared /tmp has.
        is_disconnected = (
            filesystem == b"tmpfs" and mount_point in (b"/tmp", b"/var/tmp") and b"mode=700" in options.split(b",")
        )
        if is_disconnected or _PRIVATE_FOLDER.search(root):
            private[int(mount_id)] = os.fsdecode(mount_point)
    return private


def _mount_id(path: str) -> int:
    """The mount that holds `path`, or that would hold it once it is made."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    fd = os.open(path, os.O_PATH)
    try:
        return int(Path(f"/proc/self/fdinfo/{fd}").read_text().partition("mnt_id:")[2].split()[0])
    finally:
        os.close(fd)
