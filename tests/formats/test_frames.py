"""Leaves with a codec at any place in a layout, and reading any part of one."""

import duckdb
import imagecodecs
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rolloutd
from rolloutd.columns import codecs, selection, trees
from rolloutd.columns.batch import Batch
from rolloutd.columns.decode import decode
from rolloutd.columns.encode import TableEncoder
from rolloutd.columns.frames import FrameEncoding, Frames
from rolloutd.columns.images import codec_leaves
from rolloutd.columns.layout import Array, Field, Image, Json, Optional, Ragged, Struct, Text
from rolloutd.config import Output
from rolloutd.formats.parquet import ParquetReader, check_round_trip
from rolloutd.output.file import OpenFile, Piece
from tests.support.samples import assert_same

# A few of these fill a page.
PNG = Image("uint8", (60, 60, 3), True, "png")
JPEG = Image("uint8", (60, 60, 3), True, "jpeg", 90)
_OTHERS = [Array("int64"), Array("bool", (3,)), Array("float16", (2, 3)), Array("uint8", (2, 3), True), Text(), Json()]


def _struct(nodes):
    return Struct(tuple(Field(f"f{index}", node) for index, node in enumerate(nodes)))


def _parents(nodes):
    may_be_absent = nodes.filter(lambda node: not isinstance(node, Optional | Json))
    return st.lists(nodes, min_size=1, max_size=3).map(_struct) | nodes.map(Ragged) | may_be_absent.map(Optional)


_LEAVES = st.sampled_from([PNG, Image("uint16", (5, 4), True, "png")]) | st.sampled_from(
    [*_OTHERS, Array("int8", (0,))]
)
LAYOUTS = st.lists(st.recursive(_LEAVES, _parents, max_leaves=4), min_size=1, max_size=3).map(_struct)


def made_up(node, rng):
    match node:
        case Struct():
            return {field.key: made_up(field.node, rng) for field in node.fields}
        case Optional(item):
            return made_up(item, rng) if rng.random() < 0.6 else None
        case Ragged(item):
            return [made_up(item, rng) for _ in range(rng.integers(3))]
        case Array(dtype, shape):
            return rng.integers(0, 100, shape).astype(dtype)
    return str(rng.integers(9))


def write(path, batch, buffers=None):
    """`buffers` are the frames, by the number of their buffer."""
    buffers = buffers or FrameEncoding(codec_leaves(batch.layout), batch.buffers, lambda key: None).result()
    encoded = Batch(batch.layout, batch.rows, [buffers.get(n, own) for n, own in enumerate(batch.buffers)])
    file = OpenFile(str(path), batch.layout, Output())
    file.add(
        file.encode(
            [Piece(encoded, "log", 0, 1, b'{"id":1,"started_at":0,"host":"","user":"","pid":0,"metadata":{}}', 1, b"")]
        )
    )
    file.finish("s", "", {}, None)


@pytest.mark.slow
@settings(max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(LAYOUTS, st.integers(0, 1000))
def test_any_part_of_any_layout_comes_back_and_other_readers_agree(tmp_path, layout, seed):
    rng, layout = np.random.default_rng(seed), Struct((*layout.fields, Field("n", Array("int64"))))
    check_round_trip(layout)
    batch = TableEncoder(layout, None).batch([made_up(layout, rng) for _ in range(20)])
    write(path := tmp_path / "ours.parquet", batch)
    table = pq.read_table(path, page_checksum_verification=True)
    assert duckdb.read_parquet(str(path)).to_arrow_table().to_pylist() == table.to_pylist()
    assert pl.read_parquet(path).to_dicts() == table.to_pylist()
    pq.write_table(
        table.replace_schema_metadata(pq.read_metadata(path).metadata),
        rewritten := tmp_path / "theirs.parquet",
        store_schema=True,
    )
    for each in (path, rewritten):
        with pa.OSFile(str(each)) as source:
            reader = ParquetReader(source, "it")
            for name in selection.named(layout):
                for rows in (None, slice(3, 9), np.flatnonzero(rng.random(20) < 0.2)):
                    got = selection.pick(reader.read(0, [name], rows), [name]).plain()
                    assert_same(decode(got), decode(selection.pick(batch, [name]).select(rows)))


def _frame(shape=(60, 60, 3), dtype=np.uint8):
    return np.random.default_rng(0).integers(0, 200, shape).astype(dtype)


def _jpeg(shape=(60, 60, 3)):
    return codecs.encode(Image("uint8", shape, True, "jpeg", 90), _frame(shape).ravel())


def _claiming_to_be_huge(jpeg):
    start = jpeg.index(b"\xff\xc0") + 5
    return jpeg[:start] + (60_000).to_bytes(2, "big") * 2 + jpeg[start + 4 :]


@pytest.mark.parametrize(
    ("node", "file"),
    [
        (JPEG, b""),
        (JPEG, b"no picture at all"),
        (JPEG, _jpeg()[:900]),
        (JPEG, _jpeg((30, 120, 3))),
        (JPEG, _claiming_to_be_huge(_jpeg())),
        (PNG, _jpeg()),
        (PNG, imagecodecs.png_encode(_frame())[:900]),
        (PNG, imagecodecs.png_encode(_frame((30, 120, 3)))),
        (PNG, imagecodecs.png_encode(_frame(dtype=np.uint16))),
        (PNG, imagecodecs.png_encode(np.zeros((4000, 4000, 3), np.uint8))),
    ],
    ids=lambda value: value.codec if isinstance(value, Image) else str(len(value)),
)
def test_a_frame_that_is_not_what_its_column_declares_raises_with_the_files_name(tmp_path, node, file):
    layout = Struct((Field("image", node),))
    good = codecs.encode(node, _frame().ravel())
    write(path := tmp_path / "bad.parquet", Batch(layout, 2, [None]), {0: Frames.of(node, [good, file])})
    dataset = rolloutd.Dataset(path)
    for read in (dataset.read, lambda: dataset.take([1, 0]), lambda: next(dataset.batches(2))):
        with pytest.raises(rolloutd.DatasetError, match=f"{path} is damaged: a {node.codec.upper()} frame cannot be"):
            read()
    assert trees.at(dataset.take([0]), ["image"]).shape == (1, 60, 60, 3)


def test_no_flipped_bit_in_a_file_of_frames_reads_as_other_pixels(tmp_path):
    node = Image("uint8", (4, 4), True, "png")
    layout = Struct((Field("obs", Struct((Field("a", Optional(node)), Field("b", node)))),))
    frames = list(_frame((4, 4, 4)))
    batch = TableEncoder(layout, None).batch({"obs": {"a": [frames[0], None], "b": frames[2:]}})
    write(path := tmp_path / "frames.parquet", batch)
    whole, refused = path.read_bytes(), 0
    for position in range(len(whole) - pq.read_metadata(path).serialized_size):
        for bit in (1, 16, 128):
            damaged = whole[:position] + bytes([whole[position] ^ bit]) + whole[position + 1 :]
            try:
                got = ParquetReader(pa.BufferReader(damaged), "it").read(0, ["obs"]).plain()
            except rolloutd.DatasetError:
                refused += 1
            else:
                assert_same(decode(got), decode(batch))
    assert refused > 600
