"""The store for an output path, and the check of that path when the daemon starts."""

import concurrent.futures
import gc
import os
import threading
from functools import partial
from logging import getLogger
from typing import Any
from weakref import WeakValueDictionary

from rolloutd.config import Output
from rolloutd.disk import Disk
from rolloutd.errors import ConfigError
from rolloutd.output.store import Store
from rolloutd.output.stores.local import LocalStore
from rolloutd.output.threads import detach

logger = getLogger(__name__)

# A folder on a network may hang, and the daemon can record without it.
_LOOK_SECONDS = 3.0

# A driver takes tens of megabytes and has its own connections, so streams with equal settings share one.
# A store that no stream holds any more, as after a reload, drops out and closes.
_remote: WeakValueDictionary[str, Store] = WeakValueDictionary()
_opening = threading.Lock()


def open_store(root: str, storage_options: dict[str, Any], timeout: float, owner: str, disk: Disk) -> Store:
    if "://" not in root:
        return LocalStore(root, owner, disk)
    from rolloutd.output.stores.remote import RemoteStore

    key = repr((root, storage_options, timeout, owner))
    with _opening:
        if (store := _remote.get(key)) is None:
            if _remote:
                # The tracebacks of a replaced store's failures hold it in cycles, and a daemon seldom collects those.
                gc.collect()
            store = _remote[key] = RemoteStore(root, storage_options, timeout, owner)
        return store


def options_for(root: str, output: Output) -> dict[str, Any]:
    """The options for `root`, which may be an earlier output path. Options for another driver are withheld."""
    if "://" not in root:
        return {}
    if root == output.path or "://" not in output.path:
        return output.storage_options
    from rolloutd.output.stores.drivers import kind

    return output.storage_options if kind(root) == kind(output.path) else {}


def check_output(output: Output) -> None:
    """Refuse at the start what no waiting can mend: a missing driver, or a folder that we may not write to."""
    if "://" in output.path:
        from rolloutd.output.stores.drivers import check_driver

        check_driver(output.path)
        return
    look = detach(partial(_check_folder, output.path))
    if concurrent.futures.wait([look], _LOOK_SECONDS).done:
        look.result()
    else:
        logger.warning("%s does not answer; samples wait in the spool until it does", output.path)


def _check_folder(path: str) -> None:
    nearest = path
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        raise ConfigError(
            f"cannot publish to {path}: {nearest} is no folder that this user may write to; "
            "give access there, or choose another output folder"
        )
