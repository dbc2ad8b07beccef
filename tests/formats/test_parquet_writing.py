"""Our Parquet writer against three readers, and against pyarrow's writer."""

import itertools
import math

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rolloutd.columns.batch import Batch, flat
from rolloutd.columns.layout import Array, Bytes, Field, Json, Optional, Ragged, Struct, Text
from rolloutd.formats.parquet import ParquetWriter, arrays
from rolloutd.formats.parquet.chunks import Fetched
from rolloutd.formats.parquet.plan import plan_read
from tests.support.spaces import BOX_DTYPES

_ARRAYS = st.builds(Array, st.sampled_from(BOX_DTYPES), st.sampled_from([(), (), (1,), (3,), (2, 5)]))
_LEAVES = _ARRAYS | st.sampled_from([Array("uint8", (2, 3), cell=True), Text(), Bytes(), Json()])


def _struct(nodes):
    return Struct(tuple(Field(f"f{index}", node) for index, node in enumerate(nodes)))


def _structs(nodes):
    return st.lists(nodes, min_size=1, max_size=3).map(_struct)


def _parents(nodes):
    may_be_absent = nodes.filter(lambda node: not isinstance(node, Optional | Json))
    return _structs(nodes) | nodes.map(Ragged) | may_be_absent.map(Optional)


LAYOUTS = _structs(st.recursive(_LEAVES, _parents, max_leaves=4))


def made_up(node, rng):
    """A value as other readers should see it."""
    match node:
        case Struct():
            return {field.key: made_up(field.node, rng) for field in node.fields}
        case Optional(item):
            return made_up(item, rng) if rng.random() < 0.6 else None
        case Ragged(item):
            return [made_up(item, rng) for _ in range(rng.integers(4))]
        case Array(cell=True):
            return rng.bytes(node.nbytes)
        case Array(dtype, shape):
            values = np.frombuffer(rng.bytes(node.nbytes), np.uint8 if dtype == "bool" else dtype)
            values = values < 128 if dtype == "bool" else np.where(np.isfinite(values), values, values.dtype.type(0))
            return values.tolist() if shape else values.item()
    kinds = {Text: ["", "a", "é\0", "😀z"], Bytes: [b"", b"\0", b"\xff\1", b"ab"], Json: [None, None, "1", '{"a":[]}']}
    return kinds[type(node)][rng.integers(4)]


def buffers_of(node, values):
    """As docs/protocol.md has them."""
    match node:
        case Struct():
            return [part for field in node.fields for part in buffers_of(field.node, [v[field.key] for v in values])]
        case Optional(item):
            return [bytes(v is not None for v in values), *buffers_of(item, [v for v in values if v is not None])]
        case Ragged(item):
            return [np.array(list(map(len, values)), "<u4"), *buffers_of(item, list(itertools.chain(*values)))]
        case Array():
            return [b"".join(values) if node.cell else np.array(values, node.dtype).ravel()]
    texts = [value.encode() if isinstance(value, str) else value or b"" for value in values]
    return [np.array(list(map(len, texts)), "<u4"), b"".join(texts)]


def batch_of(layout, rows):
    return Batch(layout, len(rows), list(map(flat, buffers_of(layout, rows))))


def write(path, layout, groups, codec="auto"):
    """Each group is a list of rows."""
    writer = ParquetWriter(layout, codec, None)
    with open(path, "wb") as sink:
        for group in groups:
            writer.add(sink, writer.encode(batch_of(layout, group)))
        writer.finish(sink, {})


def assert_all_read(path, rows):
    assert pq.read_table(path, page_checksum_verification=True).to_pylist() == rows
    assert duckdb.read_parquet(str(path)).to_arrow_table().to_pylist() == rows
    assert pl.read_parquet(path).to_dicts() == rows


def assert_arrays_read_without_arrow(path, layout, rows):
    """`rows` are the first row group's."""
    group, columns = pq.read_metadata(path).row_group(0), batch_of(layout, rows).columns()
    with pa.OSFile(str(path)) as source:
        for key, leaves in plan_read(layout, layout, is_sealed=True).arrays.items():
            chunks = [(group.column(leaf), node) for leaf, node in leaves]
            got = [arrays.read_array(Fetched(source).pages(c), c.compression, node, len(rows)) for c, node in chunks]
            assert [buffer.tobytes() for buffer in got] == [buffer.tobytes() for buffer in columns[key]]
            assert all(buffer.flags.writeable and not buffer.ctypes.data % 8 for buffer in got)


def statistics_of(group):
    found = (group.column(index).statistics for index in range(group.num_columns))
    return [each and (each.null_count, each.has_min_max and repr((each.min_raw, each.max_raw))) for each in found]


@pytest.mark.slow
@settings(max_examples=100, deadline=None, suppress_health_check=list(HealthCheck))
@given(LAYOUTS, st.integers(0, 1000), st.sampled_from(["auto", "lz4", "zstd", "none"]))
def test_any_layout_reads_alike_everywhere_and_is_described_as_pyarrow_would(tmp_path, layout, seed, codec):
    rng = np.random.default_rng(seed)
    rows = [made_up(layout, rng) for _ in range(21)]
    write(path := tmp_path / "ours.parquet", layout, [rows[:20], rows[20:]], codec)
    assert_all_read(path, rows)
    assert_arrays_read_without_arrow(path, layout, rows[:20])

    pq.write_table(pq.read_table(path).combine_chunks(), tmp_path / "theirs.parquet", row_group_size=20)
    ours, theirs = pq.read_metadata(path), pq.read_metadata(tmp_path / "theirs.parquet")
    assert ours.schema.equals(theirs.schema)
    for group in range(2):
        pairs = zip(statistics_of(ours.row_group(group)), statistics_of(theirs.row_group(group)), strict=True)
        for leaf, (our, their) in enumerate(pairs):
            column = ours.schema.column(leaf)
            is_plain_number = not column.max_repetition_level and "BYTE_ARRAY" not in column.physical_type
            assert our == their or not (our or is_plain_number), column.path


def test_a_large_group(tmp_path):
    nodes = Optional(Array("float64", (300,))), Ragged(Array("int8", (20, 50))), Array("int64"), Array("bool", (999,))
    layout = _struct([*nodes, Array("uint16", (25, 20)), Array("uint8", (40, 40), cell=True)])
    rng = np.random.default_rng(0)
    rows = [made_up(layout, rng) for _ in range(900)]
    write(path := tmp_path / "ours.parquet", layout, [rows])
    assert_all_read(path, rows)
    assert_arrays_read_without_arrow(path, layout, rows)


def test_a_page_of_very_many_texts(tmp_path):
    rows = [{"f0": "é" * (row % 7)} for row in range(150_000)]
    write(path := tmp_path / "ours.parquet", _struct([Text()]), [rows])
    assert_all_read(path, rows)


@pytest.mark.parametrize(
    ("node", "values", "bounds"),
    [
        (Array("float32"), [1.0, math.nan, -3.0], False),
        (Array("float64"), [0.0, 0.0], "(-0.0, 0.0)"),
        (Array("float64"), [math.inf, -math.inf], "(-inf, inf)"),
        (Text(), ["a", "z" * 257], False),
        (Optional(Array("int64")), [None, None], False),
    ],
    ids=["nan", "zeros", "infinities", "long text", "all absent"],
)
def test_bounds_that_could_mislead_a_filter_are_left_out(tmp_path, node, values, bounds):
    write(path := tmp_path / "ours.parquet", _struct([node]), [[{"f0": value} for value in values]])
    assert statistics_of(pq.read_metadata(path).row_group(0)) == [(values.count(None), bounds)]
