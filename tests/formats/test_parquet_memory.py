"""What encoding allocates beside the batch. NumPy's allocations are counted, so the result is the same on every run."""

import tracemalloc

import numpy as np

from rolloutd.columns.batch import Batch, flat
from rolloutd.columns.layout import Bytes, Field, Struct
from rolloutd.formats.parquet import ParquetWriter


def test_a_million_short_values_are_encoded_in_a_few_times_their_size():
    """An index of where each length goes, made for all values at once, would take over ten times their size."""
    layout, rows = Struct((Field("x", Bytes()),)), 1 << 20
    batch = Batch(layout, rows, [flat(np.ones(rows, "<u4")), np.full(rows, ord("a"), np.uint8)])
    writer = ParquetWriter(layout, "auto", None)
    tracemalloc.start()
    try:
        writer.encode(batch)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * batch.nbytes
