"""Episodes' returns and lengths, counted as their batches are stored."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.batch import LENGTH, MAX_ROWS, Batch, offsets
from rolloutd.columns.layout import Array, Json, Layout, Text, buffer_count
from rolloutd.server.metrics import StreamMetrics

Columns: TypeAlias = dict[str, NDArray[Any]]

# Of all streams together, at about 300 bytes each. The one that has been quiet longest goes first.
MAX_OPEN = 1 << 16
# One return past this would swallow all later ones in a counter's float.
_MAX_RETURN = 1e15
_ENDS = ("terminateds", "truncateds", "dones")
_KEYS = ("eps_id", "agent_id")
_MIXER = 0x2545F4914F6CDD1D


class Episodes:
    """Shared by all streams, each of which makes one call at a time."""

    def __init__(self) -> None:
        self._open: OrderedDict[tuple[int, int], tuple[float, int]] = OrderedDict()
        self._lock = threading.Lock()

    def count(self, stream: str, batches: Iterable[tuple[str, Columns]], metrics: StreamMetrics) -> None:
        """For batches that were just stored, each with its table, in their order. It blocks."""
        tables: dict[str, list[Columns]] = {}
        for table, columns in batches:
            tables.setdefault(table, []).append(columns)
        for table, parts in tables.items():
            joined = (
                {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} if parts[1:] else parts[0]
            )
            with np.errstate(all="ignore"):
                self._count(hash((stream, table)), joined, metrics)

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
        with self._lock:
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


@lru_cache(maxsize=1024)
def _places(layout: Layout) -> dict[str, tuple[int, str | None]]:
    """The first buffer and the dtype, or None for text, of each column that counts. Empty if no episode can end."""
    places: dict[str, tuple[int, str | None]] = {}
    buffer = 0
    for field in layout.fields:
        node = field.node
        is_number = isinstance(node, Array) and node.size == 1 and np.dtype(node.dtype).kind != "c"
        if isinstance(node, Array) and is_number and field.key in (*_ENDS, *_KEYS, "rewards", "t"):
            places[str(field.key)] = buffer, node.dtype
        elif isinstance(node, Text | Json) and field.key in _KEYS:
            places[str(field.key)] = buffer, None
        buffer += buffer_count(node)
    return places if places.keys() & _ENDS else {}


def cost(rows: int) -> int:
    """About the memory that counting takes, for a batch that is not checked yet."""
    return 32 * min(max(rows, 0), MAX_ROWS)


def columns_of(batch: Batch, producer: int) -> Columns | None:
    """What `count` needs, sharing no memory with the batch. None if no episode can end in it.

    Without `eps_id`, a producer's episodes follow each other. Without `rewards`, no return is known.
    """
    found = {name: _column(batch, *place) for name, place in _places(batch.layout).items()}
    if not found:
        return None
    with np.errstate(all="ignore"):
        key = found["eps_id"].astype(np.int64) if "eps_id" in found else np.full(batch.rows, producer)
        if "agent_id" in found:
            key = key * _MIXER + found["agent_id"].astype(np.int64, copy=False)
    end = np.logical_or.reduce([found[name] for name in _ENDS if name in found])
    rewards = found["rewards"].copy() if "rewards" in found else np.full(batch.rows, np.nan)
    return {"key": key, "end": end, "rewards": rewards} | ({"t": found["t"].copy()} if "t" in found else {})


def _column(batch: Batch, buffer: int, dtype: str | None) -> NDArray[Any]:
    if dtype is not None:
        return batch.buffers[buffer].view(dtype)
    bounds, text = offsets(batch.buffers[buffer].view(LENGTH)).tolist(), batch.buffers[buffer + 1].tobytes()
    return np.array([hash(text[start:stop]) for start, stop in pairwise(bounds)], np.int64)
