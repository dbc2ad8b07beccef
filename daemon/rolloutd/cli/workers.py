"""The rollout processes of `demo` and `bench`."""

import contextlib
import multiprocessing
import multiprocessing.connection
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.process import BaseProcess
from multiprocessing.queues import SimpleQueue

from rolloutd.errors import Error

CONTEXT = multiprocessing.get_context("spawn")


class Workers:
    def __init__(self) -> None:
        self.processes: list[BaseProcess] = []
        self.errors: SimpleQueue[Error] = CONTEXT.SimpleQueue()

    def wait(self, timeout: float | None) -> bool:
        """Whether all have ended, after waiting up to `timeout` for one to. Raises what one has failed with."""
        if running := [process.sentinel for process in self.processes if process.is_alive()]:
            multiprocessing.connection.wait(running, timeout)
        statuses = [process.exitcode for process in self.processes]
        if not self.errors.empty():
            raise self.errors.get()
        if failed := next(filter(None, statuses), None):
            raise Error(f"a rollout process ended with status {failed}")
        return None not in statuses


@contextlib.contextmanager
def start_workers(jobs: Iterable[Callable[[], None]]) -> Iterator[Workers]:
    """A process for each job. None outlives the block."""
    workers = Workers()
    try:
        # The workers inherit the signal mask, so Ctrl-C reaches only us, even while they are importing.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            for job in jobs:
                process = CONTEXT.Process(target=_work, args=(job, workers.errors), daemon=True)
                process.start()
                workers.processes.append(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield workers
    finally:
        for started in workers.processes:
            started.kill()
            started.join()


def _work(job: Callable[[], None], errors: "SimpleQueue[Error]") -> None:
    try:
        job()
    except Error as error:
        errors.put(error)
        sys.exit(1)
