"""Plain Ray tasks, for work that writes and so must not be repeated or left running."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayTaskError

from rolloutd.errors import Error


def run_each(
    work: Callable[..., Any], jobs: Sequence[Any], shared: Sequence[Any], options: Mapping[str, Any]
) -> list[Any]:
    """`work(job, *shared)` for each job. When it raises, no task is running any more."""
    task = ray.remote(work).options(**{"max_retries": 0, **options})
    arguments = list(map(ray.put, shared))
    running = [task.remote(job, *arguments) for job in jobs]
    try:
        return list(ray.get(running))
    except BaseException as error:
        for reference in running:
            ray.cancel(reference)
        ray.wait(running, num_returns=len(running))
        if isinstance(error, RayTaskError) and isinstance(error.cause, Error):
            raise error.cause from None
        raise
