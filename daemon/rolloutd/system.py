"""What differs between operating systems. Recording needs Linux, and reading does not."""

import os

from rolloutd.errors import UsageError

# The test is for a call that recording needs, and that neither macOS nor Windows has.
IS_LINUX = hasattr(os, "eventfd")


def require_linux(what: str) -> None:
    if not IS_LINUX:
        raise UsageError(
            f"{what} needs Linux; run it there, or in a Linux container. Dataset, Replay and the commands inspect, "
            "verify, export and video work on this system too"
        )


def usable_cpus() -> int:
    """How many CPUs this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
