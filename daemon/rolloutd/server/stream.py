"""One stream in the daemon: its producers, its tables and the tasks that serve them."""

from collections.abc import Callable
from functools import partial
from logging import getLogger
from time import monotonic

import anyio
from anyio.abc import TaskGroup

from rolloutd import names
from rolloutd.config import redact_url
from rolloutd.errors import AccessError, InDoubtError, StoreError
from rolloutd.protocol.messages import StreamReport
from rolloutd.protocol.states import is_in_doubt
from rolloutd.server.commit.committer import Committer
from rolloutd.server.commit.entries import Declared, Joined
from rolloutd.server.commit.payloads import IncomingBatch
from rolloutd.server.commit.quota import StreamQuota, folder_size
from rolloutd.server.commit.stream_log import StreamLog
from rolloutd.server.commit.tail import LogTail
from rolloutd.server.context import StreamContext
from rolloutd.server.declaring import SURVEY_SECONDS, Declarer
from rolloutd.server.intake.budget import Budget
from rolloutd.server.observe.metrics import StreamMetrics
from rolloutd.server.observe.recent import Rate
from rolloutd.server.publish.pipeline import TablePipeline
from rolloutd.server.publish.retention import RetentionTask
from rolloutd.server.shared import DaemonContext, in_thread
from rolloutd.server.waiting import Signal

logger = getLogger(__name__)


class Stream:
    def __init__(self, name: str, shared: DaemonContext) -> None:
        self.name = name
        self.metrics = StreamMetrics(shared.metrics, name)
        self._shared = shared
        self.log = self._open_log()
        # Why the stream's log cannot be recovered, while it cannot. Its tasks have not started then.
        self._recovery_trouble: str | None = None
        self.tables: dict[str, TablePipeline] = {}
        # Each connected producer has a scope, and cancelling that ends its connection.
        self.producers: dict[int, anyio.CancelScope] = {}
        # Each subscriber has a function that counts the samples which it has yet to be sent.
        self.subscribers: dict[object, Callable[[], int]] = {}
        # This is notified for each batch that is stored.
        self.synced = Signal()
        # A stream whose log is failing can hold only so much of the daemon's memory.
        self.intake = Budget(shared.intake.limit // 4)
        # The stream's folder counts as taken from just before its first table is logged.
        self.has_folder = False
        self.quota = StreamQuota(
            shared.quota, name, self._cut_early, self._is_failing, lambda: self.context.destination.store_key()
        )
        self._looks = anyio.CapacityLimiter(1)
        self._rate = Rate()
        self.context = StreamContext(name, shared, self.metrics, self.quota)
        self.metrics.producers.set_function(lambda: len(self.producers))
        self.metrics.subscribers.set_function(lambda: len(self.subscribers))
        self.metrics.subscriber_lag_samples.set_function(self._subscriber_lag)
        self.metrics.unpublished_samples.set_function(lambda: self.unpublished(labels=False))
        self.metrics.unpublished_age_seconds.set_function(self._unpublished_age)
        self.metrics.max_file_age_seconds.set_function(lambda: self.context.output.max_file_age)

    def _open_log(self) -> StreamLog:
        quota = self._shared.quota
        return StreamLog(self._shared.spool.log(self.name, quota.segment_size, self._damaged, quota.has_room_for_copy))

    async def recover(self) -> bool:
        """Read the log that an earlier daemon has left. If that fails, it can be tried again."""
        log, is_first = self._open_log(), self._recovery_trouble is None
        # Going over the same records again is no progress, or a shutdown would wait on the retries for ever.
        progress = self._shared.progress if is_first else lambda: None
        try:
            await in_thread(self._shared.syncs, partial(log.recover, progress))
            if log.state.needs_version_2 or log.has_pages:
                # The spool has lost its version if `spool.json` was damaged.
                await in_thread(self._shared.syncs, self._shared.spool.upgrade)
        except OSError as error:
            self._recovery_trouble = f"its log cannot be recovered ({error})"
            self.metrics.spool_errors.add()
            self.metrics.note_error(self._recovery_trouble)
            if is_first:
                self.quota.update(await in_thread(self._shared.syncs, partial(folder_size, log.wal.folder)), 0, 0)
                logger.error("stream %r: %s; its writers wait while we try again", self.name, self._recovery_trouble)
        else:
            self.log, self._recovery_trouble = log, None
        self.metrics.backpressure.set(self._recovery_trouble is not None)
        return self._recovery_trouble is None

    def reconfigure(self) -> None:
        """Take the daemon's present settings. As after a restart, a cut that is logged keeps its place."""
        self.context.reconfigure()
        for table in self.tables.values():
            table.reconfigure()
        self._start_retention()

    def start(self, tasks: TaskGroup) -> None:
        """Start the stream's tasks. A stream that has a log already must be recovered first."""
        self.committer = Committer(self.context, self.log, self.producers.keys, self._stored, self._can_pass_through)
        self.declarer = Declarer(self.context, self.log.state, self._record_table, tasks)
        self.tail = LogTail(self.log.wal)
        self._tasks = tasks
        self._scopes: list[anyio.CancelScope] = []
        for table in self.log.state.tables:
            self._add_table(table)
        self._spawn(self.committer)
        self._retention: RetentionTask | None = None
        self._start_retention()

    def _start_retention(self) -> None:
        """A stream that has never had a limit has no task, so that it costs an idle daemon nothing."""
        if self._retention is None and any(self.context.output.retention):
            self._retention = RetentionTask(self.context)
            self._spawn(self._retention)

    def _spawn(self, worker: Committer | TablePipeline | RetentionTask) -> None:
        async def run(scope: anyio.CancelScope) -> None:
            with scope:
                await worker.run()

        self._scopes.append(anyio.CancelScope())
        self._tasks.start_soon(run, self._scopes[-1])

    def stop(self) -> None:
        for scope in self._scopes:
            scope.cancel()

    def _add_table(self, name: str) -> None:
        self.has_folder = True
        self.tables[name] = TablePipeline(name, self.log.state.tables[name], self.context, self.tail, self.committer)
        self._spawn(self.tables[name])

    def _stored(self, arrival: IncomingBatch) -> None:
        message = arrival.message
        self.tables[message.table].stored(arrival)
        self.synced.notify()
        if message.table == names.LABELS:
            self.metrics.labels.add(message.rows)
        else:
            self.metrics.samples.add(message.rows)
            self._rate.add(message.rows)
        self.metrics.received_bytes.add(arrival.size)
        if arrival.excerpt:
            self._shared.episodes.add(self.metrics, message.table, arrival.producer, arrival.excerpt)

    def _damaged(self) -> None:
        self.metrics.spool_damage.add()
        self.metrics.note_error("damage was found in the spool; the daemon's log says where")

    def _cut_early(self) -> None:
        for table in self.tables.values():
            table.cut_early()

    async def _can_pass_through(self) -> bool:
        """Whether a batch would leave the spool at once, and so may be stored though the spool is full."""
        if self.unpublished():
            return False
        try:
            with anyio.fail_after(SURVEY_SECONDS):
                await in_thread(self._looks, self.context.destination.look, abandon=True)
        except (OSError, StoreError) as error:
            logger.debug("stream %r waits for room, since its output does not answer: %s", self.name, error)
            return False
        return True

    def unpublished(self, labels: bool = True) -> int:
        tables = [table for table in list(self.tables.values()) if labels or table.name != names.LABELS]
        return sum(table.acknowledged - table.published for table in tables)

    def _unpublished_age(self) -> float:
        return max((table.unpublished_age for table in list(self.tables.values())), default=0.0)

    def _subscriber_lag(self) -> int:
        return max((lag() for lag in list(self.subscribers.values())), default=0)

    def check_producer(self, producer: int, identity: str) -> None:
        """Refuse another user's producer id. Ids are public, and an impostor could get real batches skipped."""
        known = self.log.state.producers.get(producer)
        if known and known.identity not in ("", identity):
            raise AccessError(f"producer {producer} of stream {self.name!r} is another user's; open a new writer")

    async def join(self, producer: int, acknowledged: int, sent: int, identity: str = "") -> int:
        """Log that a producer has connected, and return the sequence number of its last stored batch."""
        if is_in_doubt(acknowledged, sent, producer in self.log.state.producers):
            raise InDoubtError(f"the spool {self._shared.spool.path} does not know this writer")
        await self.committer.record(Joined(producer, acknowledged, identity))
        state = self.log.state.producers.get(producer)
        return state.sequence if state else acknowledged

    async def _record_table(self, declared: Declared) -> None:
        await self.committer.record(declared)
        if declared.table not in self.tables:
            self._add_table(declared.table)

    def request_cut(self) -> Callable[[], bool]:
        """Cut every table's open file. The result tells when all that is acknowledged now is published."""
        targets = [(table, table.acknowledged) for table in self.tables.values()]
        for table, _ in targets:
            table.request_cut()
        return lambda: all(table.published >= row for table, row in targets)

    def _publishing_troubles(self) -> list[str]:
        return [trouble for table in self.tables.values() for trouble in table.retries.troubles.values()]

    def _is_failing(self) -> bool:
        return bool(self._recovery_trouble or self._publishing_troubles())

    @property
    def trouble(self) -> str | None:
        if self._recovery_trouble:
            return self._recovery_trouble
        return "; ".join(filter(None, [*self._publishing_troubles()[:1], self.committer.trouble])) or None

    def report(self) -> StreamReport:
        metrics = self.metrics
        return StreamReport(
            name=self.name,
            output=redact_url(self.context.destination.folder()),
            producers=len(self.producers),
            samples=metrics.samples.value,
            published_samples=metrics.published_samples.value,
            published_files=metrics.published_files.value,
            published_bytes=metrics.published_bytes.value,
            unpublished=self.unpublished(labels=False),
            dropped=metrics.dropped_samples.value,
            spool_bytes=self.quota.used,
            error=self.trouble,
            owner=self.log.state.owner,
            rate=self._rate.per_second(),
            unpublished_age=self._unpublished_age(),
            last_error=metrics.last_error[0] if metrics.last_error else None,
            last_error_age=monotonic() - metrics.last_error[1] if metrics.last_error else None,
            subscribers=len(self.subscribers),
            subscriber_lag=self._subscriber_lag(),
        )
