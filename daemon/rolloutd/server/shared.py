"""What all streams of a daemon share."""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TypeVar

import anyio
import anyio.to_thread

from rolloutd.config import Config
from rolloutd.disk import Disk
from rolloutd.output.threads import detach
from rolloutd.server.commit.cache import BodyCache, FrameCache
from rolloutd.server.commit.quota import SpoolQuota
from rolloutd.server.intake.access import Guard
from rolloutd.server.intake.budget import Budget
from rolloutd.server.intake.refusals import Refusals
from rolloutd.server.observe.episodes import EpisodeCounter
from rolloutd.server.observe.health import Health
from rolloutd.server.observe.metrics import Metrics
from rolloutd.server.waiting import Signal
from rolloutd.spool.folder import Spool

_T = TypeVar("_T")

# These threads mostly wait for a disk or a store, so there can be more of them than processors.
_SYNC_THREADS = 16
_UPLOAD_THREADS = 16
_LOOKUP_THREADS = 8

_LEAST_FOR_EPISODES = 4 << 20


class HungError(Exception):
    """A call in a thread has passed its deadline, and goes on without anyone waiting for it."""


class Pool:
    """Threads for work that keeps a processor busy, and a count of how much they do."""

    def __init__(self, name: str, threads: int, metrics: Metrics) -> None:
        self._limiter = anyio.CapacityLimiter(threads)
        self._busy = metrics.worker_busy_seconds.labels(name)
        metrics.workers.labels(name).set(threads)

    @property
    def idle(self) -> int:
        return int(self._limiter.available_tokens)

    async def run(self, work: Callable[[], _T]) -> _T:
        def timed() -> _T:
            began = monotonic()
            try:
                return work()
            finally:
                self._busy.inc(monotonic() - began)

        return await in_thread(self._limiter, timed)


class DaemonContext:
    def __init__(self, config: Config, spool: Spool, disk: Disk, guard: Guard | None = None) -> None:
        # A reload replaces the config and the guard.
        self.config = config
        self.guard = guard or Guard()
        self.spool = spool
        self.disk = disk
        self.episodes = EpisodeCounter(max(config.max_memory // 8, _LEAST_FOR_EPISODES))
        self.health = Health()
        self.quota = quota = SpoolQuota(spool, config.spool.max_size, disk)
        self.metrics = Metrics(before_scrape=self._catch_up)
        self.metrics.spool_bytes.set_function(lambda: quota.used)
        self.metrics.spool_max_bytes.set(config.spool.max_size)
        self.metrics.disk_free_bytes.set_function(lambda: max(quota.disk_free, 0))
        self.metrics.disk_size_bytes.set_function(lambda: quota.disk_size)
        self.refusals = Refusals(self.metrics)
        # `max_memory` is split between frames on their way to the spool, frames whose senders have
        # stalled, bodies that wait for an encoder, and the excerpts from which episodes are counted.
        self.intake = Budget(config.max_memory * 3 // 8)
        # Frames that are larger than a stream's share pass one at a time, beside the budget and not through it.
        self.oversize_intake = Budget(1)
        self.stalled = Budget(config.max_memory // 8)
        self.cache = BodyCache(config.max_memory * 3 // 8)
        self.known_frames = FrameCache(config.max_memory // 8)
        # Subscribers have memory and threads of their own, so that none of them can keep a writer waiting.
        self.feeds = Budget(config.max_memory // 8)
        self.feeding = anyio.CapacityLimiter(config.workers)
        self.feed_checks = anyio.CapacityLimiter(_LOOKUP_THREADS)
        # Each kind of work has its own threads, or a hung store would hold up acknowledgements.
        self.syncs = anyio.CapacityLimiter(_SYNC_THREADS)
        self.compressors = Pool("compress", max(1, config.workers // 2), self.metrics)
        self.oversize_checks = anyio.CapacityLimiter(max(1, config.workers // 2))
        self.encoders = Pool("encode", config.workers, self.metrics)
        self.frame_encoders = Pool("frames", config.workers, self.metrics)
        self.lookups = anyio.CapacityLimiter(_LOOKUP_THREADS)
        self.measuring = anyio.CapacityLimiter(1)
        # Spaces are checked one at a time, since a short description can stand for a very large space.
        self.space_checks = anyio.CapacityLimiter(1)
        # Each `Destination.store_key` has its own too, or a hung store would hold up streams that publish elsewhere.
        self.uploads = _by_place(_UPLOAD_THREADS)
        self.surveys = _by_place(_LOOKUP_THREADS)
        # This is notified when rows have been published.
        self.published = Signal()
        self.progressed_at = monotonic()

    def _catch_up(self) -> None:
        self.episodes.catch_up()
        self.quota.measure()

    async def measure_disk(self) -> None:
        await in_thread(self.syncs, partial(self.health.watched, self.quota.measure))

    def progress(self) -> None:
        """Note that a recovery has moved on, or that rows have come closer to the output. Any thread may call it."""
        self.progressed_at = monotonic()


def _by_place(threads: int) -> defaultdict[int, anyio.CapacityLimiter]:
    return defaultdict(lambda: anyio.CapacityLimiter(threads))


async def in_thread(
    limiter: anyio.CapacityLimiter,
    work: Callable[[], _T],
    abandon: bool = False,
    deadline: Callable[[], float] = lambda: math.inf,
) -> _T:
    """Run `work` in a thread. With `abandon`, cancellation ends the wait, and so does `HungError` at the `deadline`.

    An abandoned thread does not keep the process from ending, and counts against the limiter until it returns.
    """
    if not abandon:
        return await anyio.to_thread.run_sync(work, limiter=limiter)
    loop, done = asyncio.get_running_loop(), anyio.Event()

    def finish() -> None:
        limiter.release_on_behalf_of(done)
        done.set()

    def report(_: object) -> None:
        # The loop is closed if the daemon has stopped meanwhile, and then nobody waits.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(finish)

    await limiter.acquire_on_behalf_of(done)
    try:
        call = detach(work)
    except BaseException:
        finish()
        raise
    call.add_done_callback(report)
    while not done.is_set():
        if (left := deadline() - monotonic()) <= 0:
            raise HungError
        with anyio.move_on_after(left):
            await done.wait()
    return call.result()
