"""`Writer`: how a rollout process hands its samples to the daemon."""

import dataclasses
import os
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from time import time_ns
from typing import Any, Literal, Self

import msgspec
import numpy as np

from rolloutd import addresses, names, system
from rolloutd.client import lifecycle
from rolloutd.client.agreeing import Negotiation
from rolloutd.client.compressing import LARGE_BYTES
from rolloutd.client.episode import Episode
from rolloutd.client.labelling import label_columns
from rolloutd.client.lane_rows import LaneRows, VectorStep
from rolloutd.client.options import WriterOptions, check_number
from rolloutd.client.outbox import BUFFER_OVERHEAD, Row, TableRows
from rolloutd.client.packing import QueuedRows, copied
from rolloutd.client.producer import Producer
from rolloutd.client.rows import TRANSITION, SampleRows, TransitionRows
from rolloutd.columns import declared
from rolloutd.columns.batch import split
from rolloutd.columns.encode import TableEncoder
from rolloutd.columns.foreign import plain
from rolloutd.columns.labels import LABELS_LAYOUT
from rolloutd.errors import ColumnError, LimitError, UsageError
from rolloutd.protocol.frames import ALIGNMENT, MAX_MESSAGE_SIZE

_MAX_SPACES_BYTES = MAX_MESSAGE_SIZE // 2


class BaseWriter:
    """What `Writer` and `AsyncWriter` can both answer without waiting."""

    _producer: Producer

    @property
    def run_id(self) -> int:
        """The `run_id` of this writer's rows."""
        return self._producer.id

    @property
    def unacknowledged(self) -> int:
        """Samples that are queued and not yet safe."""
        return self._producer.outbox.unacknowledged()

    @property
    def dropped(self) -> int:
        """Samples that were dropped for `on_full`, or lost under a recorder's `on_error="warn"`."""
        return self._producer.outbox.dropped

    def new_episode_id(self) -> int:
        """An `eps_id` that no other writer on any host will draw."""
        return self._producer.new_episode_id()


class Writer(BaseWriter):
    """Writes samples to a stream. Safe to share between threads; a forked or unpickled copy is a new producer.

    A call that raises has queued nothing, and one that returns is done with the caller's arrays. Samples
    are safe once `flush` has returned, and a writer flushes when it is closed or its process ends.

    Args:
        stream: The stream's name, such as "cartpole" or "ALE/Pong-v5".
        address: The daemon's socket. Left out, `$ROLLOUTD_ADDRESS`, else the user's daemon, else the system's.
        observation_space, action_space: Stored with the data, and the types of `obs`, `new_obs` and `actions`.
        columns: Types for columns whose first values do not tell enough: a dtype, a `Column` or a space each.
        metadata: Anything that tells this run from others, such as its seed.
        timeout: Seconds that a call waits for the daemon before it raises `UnavailableError`. Time in which this
            process is suspended does not count.
        on_full: With "drop", samples that do not fit the buffer are dropped and counted, and no write waits.
            With "wait_then_drop", that begins once a wait has timed out, and ends when the daemon is back.
        buffer_size: Bytes of unacknowledged samples to keep before a write waits, or drops.
        linger: Seconds that samples may wait for others to be sent with.
        evolve: Let this writer add columns to the stream, leave some out, and widen numbers.
        output: A folder or URL to record to through a private daemon, in place of `address` and `$ROLLOUTD_ADDRESS`.
            The daemon starts now, unless another writer's is there, and `close` publishes.
        storage_options: The options of the fsspec driver for `output`.
    """

    def __init__(
        self,
        stream: str,
        address: str | os.PathLike[str] | None = None,
        observation_space: Any = None,
        action_space: Any = None,
        columns: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        timeout: float = 30.0,
        *,
        on_full: Literal["block", "drop", "wait_then_drop"] = "block",
        buffer_size: int = 128 << 20,
        linger: float = 0.05,
        evolve: bool = False,
        output: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        system.require_linux("recording")
        options = WriterOptions.parse(
            stream, address, metadata, timeout, on_full, buffer_size, linger, evolve, output, storage_options
        )
        self.stream = options.stream
        self._columns = declared.parse(columns or {})
        # Each table's spaces. The entry for `MAIN` also serves modules that have none.
        self._spaces: dict[str, dict[str, Any]] = {}
        self._descriptions: dict[str, dict[str, Any]] = {}
        self.set_spaces(None, observation_space, action_space)
        self._begin(options)
        self._producer.start_private_daemon()

    def _begin(self, options: WriterOptions) -> None:
        self._producer = Producer(options, self._columns, lifecycle.started)
        # The row formats of `append` for each table, and the faster one of a recorder, if the columns allow it.
        self._samples: dict[str, SampleRows] = {}
        self._transitions: TransitionRows | None = None
        self._has_tried_transitions = False
        # The same for a vector environment's steps, by the table's layout and the names of their columns.
        self._lane_rows: dict[tuple[Any, ...], LaneRows | None] = {}
        # The one of those that took the last step, if that had only a transition's columns, each a plain array.
        self._steady_rows: LaneRows | None = None
        self._rollouts: dict[str, Any] = {}
        # A writer that is dropped unclosed still has its samples sent.
        self._finalizer = weakref.finalize(self, self._producer.abandon)
        self._finalizer.atexit = False
        lifecycle.writers.add(self)

    def _options_for_copy(self) -> WriterOptions:
        options, address = self._producer.options, self._producer.outbox.address
        return dataclasses.replace(options, candidates=[address]) if address else options

    def _after_fork(self) -> None:
        was_closed = self._producer.outbox.is_closing
        self._finalizer.detach()
        self._begin(self._options_for_copy())
        if was_closed:
            self._producer.finish()

    def __getstate__(self) -> tuple[Any, ...]:
        return self._options_for_copy(), self._columns, self._spaces, self._descriptions

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        system.require_linux("recording")
        options, self._columns, self._spaces, self._descriptions = state
        self.stream = options.stream
        # If no daemon was named or reached, the copy looks for one where it now runs.
        if len(options.candidates) > 1:
            options = dataclasses.replace(options, candidates=addresses.candidates(None))
        self._begin(options)

    def __repr__(self) -> str:
        return f"<rolloutd.Writer {self.stream!r}, run {self.run_id}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def set_spaces(self, module_id: str | None, observation_space: Any = None, action_space: Any = None) -> None:
        """Give a module spaces of its own, before its first sample."""
        table = table_of(module_id)
        given = {"observation": observation_space, "action": action_space}
        spaces = {role: space for role, space in given.items() if space is not None}
        descriptions = {}
        if spaces:
            from rolloutd.columns.spaces import describe

            descriptions = {role: describe(space) for role, space in spaces.items()}
        if (size := len(msgspec.json.encode(descriptions))) > _MAX_SPACES_BYTES:
            raise LimitError(
                f"the spaces take {size} bytes as JSON, and the most is {_MAX_SPACES_BYTES}; give simpler bounds, "
                "or None for the space"
            )
        is_fixed = table in self._spaces and table in self._producer.outbox.encoders
        if is_fixed and descriptions != self._descriptions[table]:
            raise UsageError(f"{names.title(self.stream, table)} has samples already, so its spaces are fixed")
        self._spaces[table], self._descriptions[table] = spaces, descriptions

    def write(self, columns: Any, module_id: str | None = None, *, lanes: Any = None) -> None:
        """Queue a batch: a dict of columns with one value a sample, or RLlib's `SampleBatch` or `MultiAgentBatch`.

        `lanes` gives each row an integer, such as its environment's index. Rows that are sent together
        are then stored lane by lane, each lane in order, which lets neighbouring frames compress.
        """
        self._write(self._by_table(columns, module_id), lanes)

    def _by_table(self, batch: Any, module_id: str | None) -> dict[str, Mapping[str, Any]]:
        if type(batch) is not dict:
            from rolloutd.rllib.formats import sample_batches

            if sample_batches.is_batch(batch):
                modules = sample_batches.by_module(batch, module_id, [*self._spaces, *self._producer.outbox.encoders])
                return {table_of(module): columns for module, columns in modules.items()}
        return {table_of(module_id): _as_dict(batch)}

    def _write(self, tables: Mapping[str, Mapping[str, Any]], lanes: Any, may_wait: bool = True) -> None:
        if lanes is not None and len(tables) > 1:
            raise UsageError("lanes is for the rows of one module; write each policy's batch with its module_id")
        if copies := [
            rows for table, columns in tables.items() if (rows := self._copy(table, columns, lanes, may_wait))
        ]:
            self._producer.put(copies)

    def _copy(self, table: str, columns: Mapping[str, Any], lanes: Any, may_wait: bool) -> TableRows | None:
        """Check and copy one table's rows. Returns None if there are none."""
        encoder = self._producer.outbox.encoders.get(table) or self._negotiation(table).begin(columns)
        if encoder is None:
            return None
        outbox = self._producer.outbox
        if lanes is None and (exact := encoder.copy_exact(columns, min(LARGE_BYTES, outbox.batch_size))):
            rows, buffers = exact
            part = QueuedRows(encoder.layout, encoder.layout, rows, buffers, sum(map(len, buffers)), time_ns())
            return table, [part], part.size + BUFFER_OVERHEAD * len(buffers)
        try:
            batch = encoder.batch(columns)
        except ColumnError as error:
            batch = self._evolve(table, encoder, columns, error, may_wait).batch(columns)
        if lanes is not None:
            lanes = np.array(lanes)
            if lanes.shape != (batch.rows,) or (batch.rows and lanes.dtype.kind not in "iu"):
                raise UsageError(f"lanes has one integer a row; got the shape {lanes.shape} for {batch.rows} rows")
        if not batch.rows:
            return None
        overhead = BUFFER_OVERHEAD * len(batch.buffers)
        if batch.nbytes + overhead > outbox.max_frame_size:
            self._check_size(max(part.nbytes for part in split(batch, outbox.batch_size)), len(batch.buffers))
        parts = outbox.packer.copy(table, batch, outbox.batch_size, time_ns(), lanes)
        return table, parts, sum(part.size + overhead for part in parts)

    def append(self, sample: Mapping[str, Any], module_id: str | None = None, *, lane: int | None = None) -> None:
        """Queue one sample: a dict with one value a column. For `lane`, see `write`."""
        self._append(sample, names.MAIN if module_id is None else names.check_module(module_id), lane)

    def _append(self, sample: Mapping[str, Any], table: str, lane: int | None, may_wait: bool = True) -> None:
        producer = self._producer
        encoder = producer.outbox.encoders.get(table) or self._negotiation(table).begin(as_batch(sample))
        assert encoder is not None
        if lane is not None and not (isinstance(lane, int | np.integer) and 0 <= lane < 1 << 63):
            raise UsageError(f"a lane is an integer that is not negative; got {names.shorten(lane)}")
        outbox = producer.outbox
        buffers: list[bytes] = []
        try:
            encoder.row(sample, buffers)
        except ColumnError as error:
            encoder, buffers = self._evolve(table, encoder, as_batch(sample), error, may_wait), []
            encoder.row(sample, buffers)
        size = sum(map(len, buffers))
        cost = size + BUFFER_OVERHEAD * len(buffers)
        if cost > outbox.max_frame_size:
            self._check_size(size, len(buffers))
        if lane is not None:
            part = QueuedRows(encoder.layout, encoder.layout, 1, buffers, size, time_ns(), lane)
            producer.put([(table, [part], cost)])
            return
        samples = self._samples.get(table)
        if samples is None or (samples.layout is not encoder.layout and samples.layout != encoder.layout):
            samples = self._samples[table] = SampleRows(outbox, table, encoder.layout)
        row = samples.key, *buffers
        if not outbox.put_row(row, cost):
            producer.put_row(row, cost)

    def _enable_transition_rows(self, has_infos: bool) -> TransitionRows | None:
        """Set `_transitions`, once the daemon has agreed the layout. Only the call that does so returns it."""
        outbox = self._producer.outbox
        if self._has_tried_transitions or outbox.declarations or not (encoder := outbox.encoders.get(names.MAIN)):
            return None
        self._has_tried_transitions, self._transitions = True, TransitionRows.of(outbox, encoder, has_infos)
        return self._transitions

    def _put_row(self, row: Row, size: int, size_alone: int) -> None:
        self._check_size(size_alone, 0)
        self._producer.put_row(row, size)

    def _write_step(self, step: VectorStep, as_columns: Callable[[VectorStep], dict[str, Any]]) -> None:
        """Queue a recorder's step as one row if it can be. Else it goes to `write`, which converts or refuses it."""
        outbox = self._producer.outbox
        encoder = outbox.encoders.get(names.MAIN) or self._negotiation(names.MAIN).begin(as_columns(step))
        assert encoder is not None
        if (key := (encoder.layout, *step.columns)) not in self._lane_rows:
            self._lane_rows[key] = LaneRows.of(outbox, encoder, step)
        rows = self._lane_rows[key]
        self._steady_rows = rows if rows and rows.is_flat and len(step.columns) + 2 == len(TRANSITION) else None
        if rows and (queued := rows.row(step)):
            self._put_step(*queued)
        else:
            self.write(as_columns(step), lanes=np.flatnonzero(step.kept))

    def _put_step(self, row: Row, size: int) -> None:
        if not self._producer.outbox.put_row(row, size):
            self._producer.put_row(row, size)

    def write_rollout(self, columns: Mapping[str, Any], module_id: str | None = None, *, keep: Any = None) -> None:
        """Queue a buffer whose columns have the shape [time, env, ...], one environment after the other.

        With `terminateds` or `truncateds` among the columns, `eps_id` and `t` are added, and go on from
        one call to the next. `keep`, of shape [time, env], is false for entries that are no transitions,
        such as the step after an episode's end under next-step autoreset.
        """
        rows, done = self._flatten(columns, module_id, keep)
        self.write(rows, module_id)
        done()

    def _flatten(
        self, columns: Mapping[str, Any], module_id: str | None, keep: Any
    ) -> tuple[dict[str, Any], Callable[[], None]]:
        """Return a rollout's rows, and a function to call once they are queued, which keeps their episodes' numbers."""
        from rolloutd.client import rollouts  # loaded late, so that other writers start sooner

        table = table_of(module_id)
        rows, numbering = rollouts.flatten(_as_dict(columns), keep, self._rollouts.get(table), self.new_episode_id)
        return rows, lambda: self._rollouts.update({table: numbering})

    def episode(self, episode_id: int | str | None = None) -> Episode:
        """Start an episode, which numbers its samples. It gets a new id, unless you give one such as a request's."""
        return Episode(self, episode_id)

    def label(self, episode_id: Any, /, **labels: Any) -> None:
        """Attach values to an episode, at any time. `discard=True` hides it from readers.

        With a list or an array of ids, each label is a list or an array with a value for each, or one scalar for all.
        """
        # Every daemon has the same layout for labels, so there is nothing to agree on.
        batch = self._producer.make_encoder(LABELS_LAYOUT).batch(label_columns(episode_id, labels))
        now = time_ns()
        parts = [copied(part, now) for part in split(batch, self._producer.outbox.batch_size) if part.rows]
        for part in parts:
            self._check_size(part.size, len(batch.buffers))
        if parts:
            cost = batch.nbytes + BUFFER_OVERHEAD * len(batch.buffers) * len(parts)
            self._producer.put([(names.LABELS, parts, cost)])

    def flush(self, timeout: float | None = None) -> None:
        """Return once all that is queued is acknowledged, which means synced to the daemon's disk."""
        self._producer.flush(self._timeout(timeout))

    def publish(self, timeout: float | None = None) -> None:
        """Flush, have the stream's open files cut, and return once they are visible at the output path."""
        self._producer.publish(self._timeout(timeout))

    def close(self, timeout: float | None = None, *, publish: bool = False) -> None:
        """Flush and disconnect. If that times out, the samples are kept, and `close` may be called again.

        With `publish`, and always with `output=`, it also waits until the samples are visible at the output path.
        """
        self._producer.close(self._timeout(timeout), publish)

    def _is_ready(self, table: str) -> bool:
        """Whether a write would be queued without any wait."""
        return table in self._producer.outbox.encoders and self._producer.outbox.can_queue()

    def _get_ready(self, table: str, columns: Mapping[str, Any] | None) -> None:
        """Wait as a write of `columns` would, or as a label would if they are None, but queue nothing."""
        if columns is not None and table not in self._producer.outbox.encoders:
            self._negotiation(table).begin(columns)
        self._producer.wait_for_room(table)

    def _timeout(self, timeout: float | None) -> float:
        if timeout is None:
            return self._producer.options.timeout
        check_number("timeout", timeout, least=0)
        return timeout

    def _check_size(self, size: int, buffers: int) -> None:
        if size + ALIGNMENT * buffers > (limit := self._producer.outbox.max_frame_size):
            raise LimitError(
                f"one sample takes {size} bytes, and the daemon's limits.max_frame_size is {limit}; "
                "record less a sample, or raise the limit"
            )

    def _negotiation(self, table: str) -> Negotiation:
        source = table if table in self._spaces else names.MAIN
        return Negotiation(self._producer, table, self._spaces[source], self._descriptions[source])

    def _evolve(
        self, table: str, encoder: TableEncoder, columns: Mapping[str, Any], error: ColumnError, may_wait: bool = True
    ) -> TableEncoder:
        """Return an encoder for the columns that `encoder` has refused, or raise."""
        if not may_wait:
            raise MustWait(partial(self._evolve, table, encoder, columns, error))
        evolved = self._negotiation(table).evolve(encoder, columns, error)
        self._transitions, self._has_tried_transitions = None, False
        return evolved


class MustWait(Exception):
    """A call that may not wait has queued nothing, and can be repeated once `work` has been done."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.work = work


def table_of(module_id: str | None) -> str:
    return names.MAIN if module_id is None else names.check_module(module_id)


def _as_dict(columns: Any) -> Mapping[str, Any]:
    if not isinstance(columns := plain(columns), dict):
        raise ColumnError(f"expected a dict that maps each column's name to its values, got {type(columns).__name__}")
    return columns


def as_batch(sample: Any) -> dict[str, Any]:
    return {name: [value] for name, value in _as_dict(sample).items()}
