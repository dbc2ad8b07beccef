"""Episodes' returns and lengths for the metrics, counted after their batches have been acknowledged."""

import threading
from collections import OrderedDict, deque
from functools import lru_cache
from logging import getLogger
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import steps, trees
from rolloutd.columns.batch import Batch, concat
from rolloutd.columns.decode import decode
from rolloutd.columns.layout import Layout, Struct, positions
from rolloutd.columns.steps import AGENT, EPISODE, REWARDS, STEP, Totals
from rolloutd.output.threads import detach
from rolloutd.server.observe.metrics import StreamMetrics

logger = getLogger(__name__)

# All streams together keep this many unfinished episodes, at about 300 bytes each. The least recently seen goes first.
MAX_OPEN = 1 << 16
# One return past this would swallow all later ones in a counter's float.
_MAX_RETURN = 1e15
_MIXER = 0x2545F4914F6CDD1D
# Counting takes about a hundred bytes a row, so this many rows are counted together.
_ROWS_AT_ONCE = 1 << 16
# A waiting excerpt costs this many bytes beside those of its columns.
_OVERHEAD = 1024


class _Excerpt(NamedTuple):
    metrics: StreamMetrics
    table: str
    producer: int
    batch: Batch


class EpisodeCounter:
    """All streams share one. Up to `limit` bytes of excerpts wait for a scrape, or until they are worth a thread."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._waiting: deque[_Excerpt] = deque()
        # Only `add` changes the first and only `catch_up` the second, so the loop needs no lock.
        self._added_bytes = self._counted_bytes = 0
        self._has_thread = False
        self._counting = threading.Lock()
        self._open: OrderedDict[tuple[int, int], tuple[float, int]] = OrderedDict()
        self._warned: set[tuple[str, str]] = set()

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
                        columns = decode(concat([excerpt.batch for excerpt in excerpts]))
                        if (problem := steps.flag_warning(columns)) and (metrics.stream, problem) not in self._warned:
                            self._warned.add((metrics.stream, problem))
                            logger.warning("stream %r: %s", metrics.stream, problem)
                        with np.errstate(all="ignore"):
                            self._count(hash((metrics.stream, table)), _totals(columns, excerpts), metrics)
                    except Exception:
                        logger.exception("stream %r: episodes could not be counted", metrics.stream)
                        metrics.uncounted_samples.add(sum(excerpt.batch.rows for excerpt in excerpts))

    def _next_rows(self) -> dict[tuple[StreamMetrics, str, Layout], list[_Excerpt]]:
        tables: dict[tuple[StreamMetrics, str, Layout], list[_Excerpt]] = {}
        layouts: dict[tuple[StreamMetrics, str, int], Layout] = {}
        rows = 0
        while self._waiting and rows < _ROWS_AT_ONCE:
            excerpt = self._waiting[0]
            layout = layouts.setdefault((excerpt.metrics, excerpt.table, excerpt.producer), excerpt.batch.layout)
            if layout != excerpt.batch.layout:
                break  # a producer's rows in its new layout are counted after those in its old one
            self._waiting.popleft()
            tables.setdefault((excerpt.metrics, excerpt.table, excerpt.batch.layout), []).append(excerpt)
            rows += excerpt.batch.rows
            self._counted_bytes += excerpt.batch.nbytes + _OVERHEAD
        return tables

    def _count(self, table: int, rows: Totals, metrics: StreamMetrics) -> None:
        """A *stretch* is consecutive rows of one episode."""
        is_last = np.append(rows["key"][1:] != rows["key"][:-1], True)
        if 2 * np.count_nonzero(is_last) > len(is_last):
            # The rows are likely interleaved, and each stretch that is no whole episode costs a lookup.
            rows = trees.take(rows, np.argsort(rows["key"], kind="stable"))
            is_last = np.append(rows["key"][1:] != rows["key"][:-1], True)
        last = np.flatnonzero(is_last | rows["ended"])
        first = np.append(0, last[:-1] + 1)
        returns = steps.add_up({REWARDS: rows[REWARDS]}, first)[REWARDS]
        lengths, ended = last - first + 1, rows["ended"][last]
        begins = rows[STEP][first] == 0 if STEP in rows else np.append(False, ~is_last[last[:-1]])
        partial = np.flatnonzero(~(begins & ended))
        stretches = (rows["key"][first], begins, ended, returns, lengths)
        returns[partial], lengths[partial] = self._carry(table, *(part[partial].tolist() for part in stretches))

        measured = ended & (np.abs(returns) < _MAX_RETURN)
        if STEP in rows:
            measured &= rows[STEP][last] == lengths - 1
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
    """A copy of the few columns that counting reads, so that the body can be freed. None without end flags."""
    layout, buffers = _counted(batch.layout)
    return Batch(layout, batch.rows, [np.array(batch.buffers[number]) for number in buffers]) if buffers else None


@lru_cache(maxsize=1024)
def _counted(layout: Layout) -> tuple[Layout, list[int]]:
    """The columns that count, and the numbers of their buffers."""
    nodes = layout.nodes()
    flags = filter(steps.is_like_a_flag, nodes)
    kept = {name for name in flags if name in steps.END_FLAGS or steps.holds_numbers(nodes[name])}
    # Without a usable flag no episode ends, and the others are kept only to be warned of.
    if any(steps.holds_numbers(nodes.get(name)) for name in steps.END_FLAGS):
        kept |= {name for name in (EPISODE, AGENT) if steps.holds_ids(nodes.get(name))}
        kept |= {name for name in (REWARDS, STEP) if steps.holds_numbers(nodes.get(name))}
    spans = [at.buffers for at in positions(layout) if len(at.path) == 1 and not at.above and at.path[0] in kept]
    buffers = [number for span in spans for number in range(span.start, span.stop)]
    return Struct(tuple(field for field in layout.fields if field.key in kept)), buffers


def _totals(columns: dict[str, Any], excerpts: list[_Excerpt]) -> Totals:
    """Each row's totals and its episode's `key`. Without `eps_id`, a producer's episodes follow each other."""
    counts = [excerpt.batch.rows for excerpt in excerpts]
    key = _hashes(columns[EPISODE]) if EPISODE in columns else np.repeat([e.producer for e in excerpts], counts)
    if AGENT in columns:
        key = key * _MIXER + _hashes(columns[AGENT])
    # Without `rewards`, no return is known.
    return {"key": key, REWARDS: np.broadcast_to(np.nan, len(key))} | steps.row_totals(columns, len(key))


def _hashes(column: NDArray[Any]) -> NDArray[np.int64]:
    ids = steps.as_ids(column)
    if ids.dtype.kind in "biu":
        return ids.astype(np.int64, copy=False)
    # Python's hash of an integer is a remainder, which two ids could easily share.
    return np.array([hash(repr(value)) for value in ids.tolist()])
