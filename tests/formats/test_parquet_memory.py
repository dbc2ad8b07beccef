"""What encoding allocates beside the batch. NumPy's allocations are counted, so the result is the same on every run."""

import tracemalloc

import numpy as np

from rolloutd.columns.batch import Batch, flat
from rolloutd.columns.layout import Bytes, Field, Struct, Text
from rolloutd.formats.parquet import ParquetWriter
from rolloutd.formats.parquet.levels import Levels
from rolloutd.formats.parquet.pages import extremes, pages


def peak_of(function, argument):
    tracemalloc.start()
    try:
        function(argument)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_million_short_values_are_encoded_in_a_few_times_their_size():
    """An index of where each length goes, made for all values at once, would take over ten times their size."""
    layout, rows = Struct((Field("x", Bytes()),)), 1 << 20
    batch = Batch(layout, rows, [flat(np.ones(rows, "<u4")), np.full(rows, ord("a"), np.uint8)])
    assert peak_of(ParquetWriter(layout, "auto", None).encode, batch) < 4 * batch.nbytes


def test_the_extremes_of_many_different_texts_take_no_object_for_each():
    layout, rows = Struct((Field("x", Text()),)), 1 << 16
    texts = np.roll(np.char.zfill(np.arange(rows).astype("S7"), 7), rows // 3)
    batch = Batch(layout, rows, [flat(np.full(rows, 7, "<u4")), flat(texts)])
    (column,) = pages(Text(), iter(batch.buffers), Levels(rows))
    assert peak_of(extremes, column) < 3 * batch.nbytes
    assert extremes(column) == (b"0000000", b"0065535")
