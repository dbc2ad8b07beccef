"""Statistics of a table's numbers, for each element of each array, in one pass and bounded memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.layout import RUN_ID, WRITTEN_AT, Array, leaves
from rolloutd.columns.steps import holds_numbers
from rolloutd.dataset.files import warn
from rolloutd.dataset.scanning import scan
from rolloutd.dataset.table import Names, Table
from rolloutd.errors import UsageError

QUANTILES = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)

# The quantiles of an array are exact up to this many bytes, and beyond that are those of a uniform sample.
_SAMPLE_BYTES = 32 << 20
_LEAST_SAMPLE_ROWS = 64
# This many elements are turned into float64 at a time.
_STEP = 1 << 19


def of_table(table: Table, columns: Names, quantiles: Sequence[float]) -> dict[str, dict[str, Any]]:
    chosen = [name for name in table.names(columns) if columns is not None or name not in (RUN_ID, WRITTEN_AT)]
    arrays = [at for at in leaves(table.picked(chosen)) if holds_numbers(at.node)]
    numeric = [name for name in chosen if any(str(at.path[0]) == name for at in arrays)]
    if columns is not None and numeric != chosen:
        raise UsageError(f"the columns {[name for name in chosen if name not in numeric]} hold no real numbers")
    positions = leaves(table.picked(numeric))
    tallies = {
        at: Tally(at.node) for at in positions if isinstance(at.node, Array) and holds_numbers(at.node) and at.node.size
    }
    for batch in scan(table.chunks, numeric, lambda batch: batch):
        for at, tally in tallies.items():
            tally.add(batch.buffers[at.buffer])
    for at, tally in tallies.items():
        if left_out := tally.rows * len(tally.counts) - int(tally.counts.sum()):
            warn(f"the statistics of {at.name!r} leave out {left_out:,} values that are NaN or infinite")
    return {at.name: tally.result(quantiles) for at, tally in tallies.items()}


class Tally:
    def __init__(self, node: Array) -> None:
        self._node = node
        self.rows = 0
        self.counts = np.zeros(node.size, np.int64)
        # Means and squared deviations merge by Chan's formula, which stays precise where the mean is large.
        self._mean, self._squares = np.zeros(node.size), np.zeros(node.size)
        self._low = self._high = np.empty((0, node.size), node.dtype)
        self._sample = [self._low]
        self._sampled, self._rate, self._rng = 0, 1.0, np.random.default_rng(0)

    def add(self, buffer: NDArray[np.uint8]) -> None:
        values, step = buffer.view(self._node.dtype).reshape(-1, self._node.size), max(1, _STEP // self._node.size)
        for start in range(0, len(values), step):
            with np.errstate(all="ignore"):
                self._add(_with_nan(values[start : start + step]))

    def _add(self, values: NDArray[Any]) -> None:
        counts = len(values) - np.isnan(values).sum(axis=0)
        mean = np.nansum(values, axis=0, dtype=float) / np.maximum(counts, 1)
        delta, share = mean - self._mean, counts / np.maximum(self.counts + counts, 1)
        self._squares += np.nansum((values - mean) ** 2, axis=0) + delta**2 * self.counts * share
        self._mean += delta * share
        self.counts += counts
        self.rows += len(values)
        self._low = np.fmin.reduce(np.concatenate([self._low, values]), keepdims=True)
        self._high = np.fmax.reduce(np.concatenate([self._high, values]), keepdims=True)
        self._sample.append(values[self._rng.random(len(values)) < self._rate])
        self._sampled += len(self._sample[-1])
        if self._sampled > max(_LEAST_SAMPLE_ROWS, _SAMPLE_BYTES // self._node.nbytes):
            self._sample = [np.concatenate([part[self._rng.random(len(part)) < 0.5] for part in self._sample])]
            self._sampled, self._rate = len(self._sample[0]), self._rate / 2

    def result(self, quantiles: Sequence[float]) -> dict[str, Any]:
        def shaped(values: NDArray[Any]) -> Any:
            return (values if values.size else np.full(self._node.size, np.nan)).reshape(self._node.shape)[()]

        counts, sample = np.where(self.counts, self.counts, np.nan), np.concatenate(self._sample)
        found = np.full((len(quantiles), self._node.size), np.nan)
        step = max(1, _STEP // max(len(sample), 1))
        for start in range(0, self._node.size if len(sample) and quantiles else 0, step):
            block = sample[:, start : start + step].astype(float)
            has_any = ~(is_nan := np.isnan(block)).all(axis=0)
            measure = np.nanquantile if is_nan.any() else np.quantile
            if has_any.any():
                found[:, start + np.flatnonzero(has_any)] = measure(block[:, has_any], quantiles, axis=0)
        return {
            "count": self.rows,
            "mean": shaped(np.where(self.counts, self._mean, np.nan)),
            "std": shaped(np.sqrt(self._squares / counts)),
            "min": shaped(self._low),
            "max": shaped(self._high),
            "quantiles": dict(zip(quantiles, map(shaped, found), strict=True)),
        }


def _with_nan(values: NDArray[Any]) -> NDArray[Any]:
    """NaN stands for every value that is left out."""
    return values if np.isfinite(values).all() else np.where(np.isfinite(values), values, np.nan).astype(values.dtype)
