"""The ways into RLlib for which it has no callback."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from rolloutd.rllib.formats.sample_batches import is_rllibs


def caller(class_name: str, method: str) -> Any:
    """The RLlib object whose method is running further up this thread's stack, or None."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_name == method and is_rllibs(owner := frame.f_locals.get("self"), class_name):
            return owner
        frame = frame.f_back
    return None


def wrap(owner: Any, method: str, wrapper: Callable[..., Any]) -> None:
    """Send the calls of one object's method to `wrapper`, which gets the method as its first argument."""
    setattr(owner, method, functools.partial(wrapper, getattr(owner, method)))


def print_in_driver(text: str) -> None:
    """Ray prints this in the driver at once, even with `log_to_driver=False`."""
    from ray._private import utils, worker

    utils.push_error_to_driver(worker.global_worker, "rolloutd", text, worker.global_worker.current_job_id)
