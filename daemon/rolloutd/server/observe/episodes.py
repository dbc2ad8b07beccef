"""Episodes' returns and lengths for the metrics, counted after their batches have been acknowledged."""

import threading
from collections import OrderedDict, deque
from functools import lru_cache
from itertools import pairwise
from logging import getLogger
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.batch import LENGTH, Batch, Flat, concat, offsets
from rolloutd.columns.layout import Array, Json, Layout, Node, Struct, Text, buffer_count
from rolloutd.output.threads import detach
from rolloutd.server.observe.metrics import StreamMetrics

logger = getLogger(__name__)

Columns: TypeAlias = dict[str, NDArray[Any]]

# Of all streams together, at about 300 bytes each. The one that has been quiet longest goes first.
MAX_OPEN = 1 << 16
# One return past this would swallow all later ones in a counter's float.
_MAX_RETURN = 1e15
_ENDS = ("terminateds", "truncateds", "dones")
_KEYS = ("eps_id", "agent_id")
_MIXER = 0x2545F4914F6CDD1D
# Counting takes about a hundred bytes a row, so this many rows are counted together.
_ROWS_AT_ONCE = 1 << 16
# What a waiting excerpt costs beside its bytes.
_OVERHEAD = 1024


class _Excerpt(NamedTuple):
    metrics: StreamMetrics
    table: str
    producer: int
    batch: Batch


class EpisodeCounter:
    """Shared by all streams. Up to `limit` bytes of excerpts wait for a scrape, or to be worth a thread."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._waiting: deque[_Excerpt] = deque()
        # Only `add` changes the first and only `catch_up` the second, so the loop needs no lock.
        self._added_bytes = self._counted_bytes = 0
        self._has_thread = False
        self._counting = threading.Lock()
        self._open: OrderedDict[tuple[int, int], tuple[float, int]] = OrderedDict()

    def add(self, metrics: StreamMetrics, table: str, producer: int, batch: Batch) -> None:
        """Take the `excerpt` of a stored batch. It is called on the loop, and never waits."""
        if self._added_bytes - self._counted_bytes > self._limit:
            if not metrics.uncounted_samples.value:
                logger.warning("stream %r: the episode metrics cannot keep up, and leave out samples", metrics.stream)
            metrics.uncounted_samples.add(batch.rows)
            return
        self._added_bytes += batch.nbytes + _OVERHEAD
        self._waiting.append(_Excerpt(metrics, table, producer, batch))
        if self._added_bytes - self._counted_bytes > self._limit // 16 and not self._has_thread:
            self._has_thread = True
            detach(self.catch_up).add_done_callback(lambda _: setattr(self, "_has_thread", False))

    def catch_up(self) -> None:
        """Count all that waits now. It blocks."""
        with self._counting:
            target = self._added_bytes
            while self._waiting and self._counted_bytes < target:
                for (metrics, table, _), excerpts in self._next_rows().items():
                    try:
                        with np.errstate(all="ignore"):
                            self._count(hash((metrics.stream, table)), _columns(excerpts), metrics)
                    except Exception:
                        logger.exception("stream %r: episodes could not be counted", metrics.stream)
                        metrics.uncounted_samples.add(sum(excerpt.batch.rows for excerpt in excerpts))

    def _next_rows(self) -> dict[tuple[StreamMetrics, str, Layout], list[_Excerpt]]:
        tables: dict[tuple[StreamMetrics, str, Layout], list[_Excerpt]] = {}
        rows = 0
        while self._waiting and rows < _ROWS_AT_ONCE:
            excerpt = self._waiting.popleft()
            tables.setdefault((excerpt.metrics, excerpt.table, excerpt.batch.layout), []).append(excerpt)
            rows += excerpt.batch.rows
            self._counted_bytes += excerpt.batch.nbytes + _OVERHEAD
        return tables

    def _count(self, table: int, columns: Columns, metrics: StreamMetrics) -> None:
        """A *stretch* is consecutive rows of one episode."""
        keys = columns["key"]
        is_last = np.append(keys[1:] != keys[:-1], True)
        if 2 * np.count_nonzero(is_last) > len(keys):
            # The rows are likely interleaved, and each stretch that is no whole episode costs a lookup.
            order = np.argsort(keys, kind="stable")
            columns = {name: column[order] for name, column in columns.items()}
            keys = columns["key"]
            is_last = np.append(keys[1:] != keys[:-1], True)
        last = np.flatnonzero(is_last | columns["end"])
        first = np.append(0, last[:-1] + 1)
        returns = np.add.reduceat(columns["rewards"], first, dtype=np.float64)
        lengths, ended = last - first + 1, columns["end"][last]
        begins = columns["t"][first] == 0 if "t" in columns else np.append(False, ~is_last[last[:-1]])
        partial = np.flatnonzero(~(begins & ended))
        stretches = (keys[first], begins, ended, returns, lengths)
        returns[partial], lengths[partial] = self._carry(table, *(part[partial].tolist() for part in stretches))

        measured = ended & (np.abs(returns) < _MAX_RETURN)
        if "t" in columns:
            measured &= columns["t"][last] == lengths - 1
        returns = returns[measured]
        metrics.episodes.add(int(np.count_nonzero(ended)))
        metrics.measured_episodes.add(len(returns))
        metrics.episode_steps.add(int(lengths[measured].sum()))
        metrics.episode_gains.inc(float(returns[returns > 0].sum()))
        metrics.episode_losses.inc(-float(returns[returns < 0].sum()))

    def _carry(self, table: int, *stretches: list[Any]) -> tuple[list[float], list[int]]:
        """Each stretch's return and length with those of its episode's earlier rows."""
        returns, lengths = [], []
        for key, begins, ended, gained, rows in zip(*stretches, strict=True):
            earlier = self._open.pop((table, key), None)
            total = (gained, rows) if begins or earlier is None else (gained + earlier[0], rows + earlier[1])
            if not ended:
                self._open[table, key] = total
                if len(self._open) > MAX_OPEN:
                    self._open.popitem(last=False)
            returns.append(total[0])
            lengths.append(total[1])
        return returns, lengths


def excerpt(batch: Batch) -> Batch | None:
    """A copy of the few columns that counting reads, so that the body can be freed. None if no episode can end."""
    layout, buffers = _counted(batch.layout)
    return Batch(layout, batch.rows, [batch.buffers[number].copy() for number in buffers]) if buffers else None


@lru_cache(maxsize=1024)
def _counted(layout: Layout) -> tuple[Layout, list[int]]:
    """The columns that count, and the numbers of their buffers."""
    buffers: list[int] = []
    fields, start = [], 0
    for field in layout.fields:
        node, stop = field.node, start + buffer_count(field.node)
        is_number = isinstance(node, Array) and node.size == 1 and np.dtype(node.dtype).kind != "c"
        is_text_key = isinstance(node, Text | Json) and field.key in _KEYS
        if is_text_key or (is_number and field.key in (*_ENDS, *_KEYS, "rewards", "t")):
            fields.append(field)
            buffers += range(start, stop)
        start = stop
    return Struct(tuple(fields)), buffers if any(field.key in _ENDS for field in fields) else []


def _columns(excerpts: list[_Excerpt]) -> Columns:
    """Without `eps_id`, a producer's episodes follow each other. Without `rewards`, no return is known."""
    batch = concat([excerpt.batch for excerpt in excerpts])
    nodes = batch.layout.nodes()
    found = {str(name): _numbers(nodes[name], buffers) for name, buffers in batch.columns().items()}
    if "eps_id" in found:
        key = found["eps_id"].astype(np.int64)
    else:
        key = np.repeat([excerpt.producer for excerpt in excerpts], [excerpt.batch.rows for excerpt in excerpts])
    if "agent_id" in found:
        key = key * _MIXER + found["agent_id"].astype(np.int64, copy=False)
    end = np.logical_or.reduce([found[name] for name in _ENDS if name in found])
    rewards = found.get("rewards", np.full(batch.rows, np.nan))
    return {"key": key, "end": end, "rewards": rewards} | ({"t": found["t"]} if "t" in found else {})


def _numbers(node: Node, buffers: list[Flat]) -> NDArray[Any]:
    """A column's numbers, or a hash of each of its texts."""
    if isinstance(node, Array):
        return buffers[0].view(node.dtype)
    bounds, text = offsets(buffers[0].view(LENGTH)).tolist(), buffers[1].tobytes()
    return np.array([hash(text[start:stop]) for start, stop in pairwise(bounds)], np.int64)
