"""Finds a spool or an output path in the private /tmp or /var/tmp of a service, which systemd deletes at its stop.

It goes by this process's mounts. An ordinary /tmp therefore passes, and so does a folder that `BindPaths=` has
brought into a private one.
"""

import os
import re
from collections.abc import Iterator

from rolloutd.config import Config
from rolloutd.errors import ConfigError
from rolloutd.spool.owner import Mount

# `PrivateTmp=yes` mounts a folder of this name.
_PRIVATE_FOLDER = re.compile(r"/systemd-private-[^/]+/tmp(/|$)")
# A local folder can also be the last link of a chain of fsspec drivers.
_CHAIN_TO_FOLDER = re.compile(r".*::(?:file|local)://")


def refuse_private_tmp(config: Config) -> None:
    for problem in find_private_tmp(config):
        raise ConfigError(problem)


def find_private_tmp(config: Config) -> Iterator[str]:
    """A message for each setting whose folder would be deleted."""
    if not any(map(_is_private, Mount.by_id().values())):
        return
    paths = {"spool.path": config.spool.path, "output.path": config.output.path}
    paths |= {f"streams.{name}.path": changes["path"] for name, changes in config.streams.items() if "path" in changes}
    for setting, path in paths.items():
        folder = _CHAIN_TO_FOLDER.sub("", path)
        if "://" in folder:
            continue
        real = os.path.realpath(folder)
        if _is_private(mount := _mount_of(real)):
            place = folder if real == folder else f"{folder}, which leads to {real}"
            yield (
                f"{setting} ({place}) is in this service's private {mount.mount_point} (PrivateTmp), which systemd "
                "deletes with all samples in it when the service stops; choose a lasting folder, such as one in "
                "/var/lib/rolloutd, or give the service the real folder with BindPaths= and restart it"
            )


def _is_private(mount: Mount) -> bool:
    # `PrivateTmp=disconnected` mounts a tmpfs with a mode that no shared /tmp has.
    is_tmp = mount.kind == "tmpfs" and mount.mount_point in ("/tmp", "/var/tmp")
    return (is_tmp and "mode=700" in mount.options) or bool(_PRIVATE_FOLDER.search(mount.root))


def _mount_of(path: str) -> Mount:
    """The mount that holds `path`, or that would hold it once it is made."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    fd = os.open(path, os.O_PATH)
    try:
        return Mount.of(fd)
    finally:
        os.close(fd)
