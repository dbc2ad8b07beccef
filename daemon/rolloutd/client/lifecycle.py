"""What becomes of writers when their process forks or ends."""

import atexit
import os
import sys
import weakref
from typing import TYPE_CHECKING

from rolloutd import system
from rolloutd.client import clock
from rolloutd.client.producer import Producer
from rolloutd.errors import Error

if TYPE_CHECKING:
    from rolloutd.client.writer import Writer

writers: "weakref.WeakSet[Writer]" = weakref.WeakSet()
# A running producer is kept alive by its thread, also after its writer has been collected.
_running: "weakref.WeakSet[Producer]" = weakref.WeakSet()
_hooked_pid = 0


def started(producer: Producer) -> None:
    global _hooked_pid
    _running.add(producer)
    # A multiprocessing worker ends in `os._exit`, past `atexit`, but it does run its own finalizers.
    # It clears them when it starts, so this cannot be done at import.
    util = sys.modules.get("multiprocessing.util")
    if util and _hooked_pid != os.getpid() and sys.modules["multiprocessing"].parent_process():
        _hooked_pid = os.getpid()
        util.Finalize(None, _close_all, exitpriority=0)


def _close_all() -> None:
    producers = [producer for producer in _running if producer.needs_closing]
    began = clock.now()
    for producer in producers:
        producer.finish()
    for producer in producers:
        # The time that the daemon has already been away counts against the timeout.
        waited = max(clock.now() - began, producer.offline_for())
        try:
            producer.close(max(producer.options.timeout - waited, min(producer.options.timeout, 0.5)))
        except Error as error:
            print(f"rolloutd: at exit, {error}", file=sys.stderr)
    _running.clear()


def _in_child() -> None:
    """The parent's queued rows are the parent's to send. Each writer starts anew here, as another producer."""
    for producer in list(_running):
        producer.close_descriptors()
    _running.clear()
    for writer in list(writers):
        writer._after_fork()


atexit.register(_close_all)
if system.IS_LINUX:
    os.register_at_fork(after_in_child=_in_child)
