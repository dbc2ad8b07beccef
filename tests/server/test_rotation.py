import re
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rolloutd
from tests.support.daemons import wait_for
from tests.support.samples import assert_numbered, assert_same, numbered


def rows_by_file(daemon, stream):
    return [pq.read_metadata(path).num_rows for path in daemon.files(stream)]


@pytest.mark.parametrize("prefix", ["ten", "sparse"])
@pytest.mark.parametrize("batch", [1, 7, 100])
@pytest.mark.parametrize(("total", "files"), [(9, [9]), (10, [10]), (11, [10, 1]), (35, [10, 10, 10, 5])])
def test_every_full_file_has_exactly_the_count(daemon, stream, prefix, batch, total, files):
    stream = f"{prefix}/{stream}"
    with daemon.writer(stream) as writer:
        for start in range(0, total, batch):
            writer.write(numbered(start, min(start + batch, total), shape=(200,)))
            writer.flush()
    assert_numbered(daemon.dataset(stream).read(), {0: total}, shape=(200,))
    assert rows_by_file(daemon, stream) == files


def test_full_files_appear_unasked_and_are_named_by_log_and_first_row(daemon, stream):
    stream = f"ten/{stream}"
    with daemon.writer(stream) as writer:
        writer.write(numbered(0, 25))
    wait_for(lambda: daemon.stream(stream)["published_samples"] == 20)
    names = [re.fullmatch(r"([0-9a-f]{20})-(\d{12})\.parquet", path.name).groups() for path in daemon.files(stream)]
    assert [int(row) for _, row in names] == [0, 10]
    assert daemon.stream(stream)["unpublished"] == 5


def test_no_file_is_empty(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.publish()
        writer.write(numbered(0, 0))
        writer.write(numbered(0, 3))
        writer.write(numbered(3, 3))
        writer.publish()
        writer.publish()
    assert rows_by_file(daemon, stream) == [3]


def test_size_and_age_cut_files_too(make_daemon):
    daemon = make_daemon(streams={"size": {"max_file_size": "200KiB"}, "age": {"max_file_age": "0.2s"}}).start()
    noise = np.random.default_rng(0).integers(0, 256, (300, 64, 64), np.uint8)
    with daemon.writer("size") as by_size, daemon.writer("age") as by_age:
        by_size.write({"obs": noise})
        for start in (0, 3):
            by_age.write(numbered(start, start + 3))
            wait_for(lambda: sum(rows_by_file(daemon, "age")) == start + 3)  # noqa: B023
    assert rows_by_file(daemon, "age") == [3, 3]
    assert_same(daemon.dataset("size").read()["obs"], noise)
    *full, last = [path.stat().st_size for path in daemon.files("size")]
    assert len(full) >= 5
    assert all(180 << 10 < size < 210 << 10 for size in full)
    assert last < 210 << 10


def test_many_producers_and_streams_keep_each_producers_order(daemon, stream):
    streams = [f"ten/{stream}-{number}" for number in range(3)]

    def produce(source):
        with daemon.writer(streams[source % 3], linger=0) as writer:
            for start in range(0, 60, 3):
                writer.write(numbered(start, start + 3, source))

    threads = [threading.Thread(target=produce, args=[source]) for source in range(12)]
    for thread in threads:
        thread.start()
    # Whatever a reader finds in the folder meanwhile is a whole file.
    while any(thread.is_alive() for thread in threads):
        for path in (daemon.output / streams[0]).glob("*"):
            assert pq.read_table(path).num_rows == 10
    for number, name in enumerate(streams):
        assert_numbered(daemon.dataset(name).read(), dict.fromkeys(range(number, 12, 3), 60))
        assert rows_by_file(daemon, name) == [10] * 24


def test_sparse_files_store_new_obs_only_where_it_is_not_the_next_obs(daemon, stream):
    stream = f"sparse/{stream}"
    columns = numbered(0, 15)
    columns["new_obs"][4] = -1
    with daemon.writer(stream) as writer:
        writer.write(columns)
    assert_same(daemon.dataset(stream).read(list(columns)), columns)
    assert_same(daemon.dataset(stream).read("new_obs"), {"new_obs": columns["new_obs"]})
    stored = pa.concat_tables(map(pq.read_table, daemon.files(stream)))["new_obs"].to_pylist()
    assert [row for row, value in enumerate(stored) if value is not None] == [4, 9, 14]


def test_codecs_follow_the_settings_and_images_are_byte_cells(make_daemon):
    expected = {
        "auto": ({}, ["ZSTD", "LZ4", "LZ4"]),
        "zstd": ({"compression": "zstd"}, ["ZSTD"] * 3),
        "lz4": ({"compression": "lz4"}, ["LZ4"] * 3),
        "none": ({"compression": "none"}, ["UNCOMPRESSED"] * 3),
        "some": ({"compress_columns": ["obs", "absent"]}, ["ZSTD", "LZ4", "UNCOMPRESSED"]),
    }
    daemon = make_daemon(streams={name: settings for name, (settings, _) in expected.items()}).start()
    columns = {"obs": {"image": np.ones((3, 32, 32), np.uint8), "pose": np.ones((3, 2, 2))}, "rewards": np.ones(3)}
    for name, (_, codecs) in expected.items():
        with daemon.writer(name) as writer:
            writer.write(columns)
        assert_same(daemon.dataset(name).read(list(columns)), columns)
        file = pq.ParquetFile(daemon.files(name)[0])
        chunks = [file.metadata.row_group(0).column(column) for column in range(3)]
        assert [chunk.compression.removesuffix("_RAW") for chunk in chunks] == codecs
        assert [chunk.is_stats_set for chunk in chunks] == [False, False, True]
    image, pose = file.schema_arrow.field("obs").type
    assert (image.type, pose.type) == (pa.binary(1024), pa.fixed_shape_tensor(pa.float64(), (2, 2)))


def test_a_flipped_bit_in_a_page_is_found(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write({"x": np.random.default_rng(0).random(1000)})
        writer.publish()
    (path,) = daemon.files(stream)
    data = bytearray(path.read_bytes())
    data[4000] ^= 1
    path.write_bytes(data)
    with pytest.raises(rolloutd.DatasetError, match=f"{path.name} is damaged.*CRC"):
        rolloutd.Dataset(path).read()


def test_the_counters_count(daemon, stream):
    stream = f"ten/{stream}"
    with daemon.writer(stream) as writer:
        writer.write({"x": np.arange(25.0)})
        writer.flush()
        assert daemon.metric("rolloutd_samples_total", stream=stream) == 25
        assert daemon.metric("rolloutd_received_bytes_total", stream=stream) == 200
        assert daemon.metric("rolloutd_producers", stream=stream) == 1
        writer.publish()
    assert daemon.metric("rolloutd_published_samples_total", stream=stream) == 25
    assert daemon.metric("rolloutd_published_files_total", stream=stream) == 3
    size = sum(path.stat().st_size for path in daemon.files(stream))
    assert daemon.metric("rolloutd_published_bytes_total", stream=stream) == size


def test_the_spool_is_empty_once_all_is_published(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write(numbered(0, 100))
        writer.flush()
        assert daemon.stream(stream)["spool_bytes"] > 1000
        writer.publish()
    wait_for(lambda: daemon.stream(stream)["spool_bytes"] == 0)
    assert [path.name for path in (daemon.spool / "streams" / stream).iterdir()] == ["checkpoint"]
