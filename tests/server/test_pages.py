"""Images that a writer has compressed reach the file as they are, and read the same everywhere."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rolloutd.cli.workloads import WORKLOADS
from rolloutd.columns import paged, trees
from rolloutd.formats.parquet.chunks import Fetched
from tests.support.samples import assert_same


def rollout(rows, ends=(), seed=0):
    """Frame stacks with moving sprites. After each row in `ends`, `new_obs` is not the next `obs`."""
    columns = trees.concat(list(WORKLOADS["image"].make(seed, 16)))
    columns = {name: column[:rows].copy() for name, column in columns.items()}
    columns["new_obs"][list(ends), -1, -1, -1] ^= 1
    return columns | {"index": np.arange(rows)}


def write(writer, columns, size, start=0):
    for first in range(start, len(columns["index"]), size):
        writer.write(trees.map(lambda leaf: leaf[first : first + size], columns))  # noqa: B023


def pages_of(path, column):
    footer = pq.read_metadata(path)
    with pa.OSFile(str(path)) as source:
        chunks = [footer.row_group(n).column(footer.schema.names.index(column)) for n in range(footer.num_row_groups)]
        return [bytes(page.body) for chunk in chunks for page in Fetched(source).pages(chunk)]


def test_both_columns_have_the_pages_that_the_writer_made(daemon, stream):
    columns = rollout(448, ends=[200])
    with daemon.writer(stream, linger=600) as writer:
        write(writer, columns, 64)
    assert_same(daemon.dataset(stream).read(list(columns)), columns)
    (path,) = daemon.files(stream)
    sent = [paged.compress(columns["obs"][start : start + 64]) for start in range(0, 448, 64)]
    assert pages_of(path, "obs") == sent
    # `new_obs` lacks the group's first row and the one after an episode's end, so those two pages are made again.
    assert [page in pages_of(path, "new_obs") for page in sent] == [False, True, True, False, True, True, True]

    expected = {name: [row.tobytes() for row in columns[name]] for name in ("obs", "new_obs")}
    assert pq.read_table(path, columns=list(expected), page_checksum_verification=True).to_pydict() == expected
    assert duckdb.read_parquet(str(path)).select(*expected).to_arrow_table().to_pydict() == expected
    assert pl.read_parquet(path, columns=list(expected)).to_dict(as_series=False) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "output",
    [
        {"max_num_samples_per_file": 150},
        {"max_num_samples_per_file": 150, "new_obs": "sparse"},
        {"max_file_size": "64KiB"},
        {"compression": "lz4"},
        {"compress_columns": ["obs"]},
        {"format": "json"},
    ],
    ids=str,
)
def test_any_calls_of_two_writers_come_back_under_any_settings(make_daemon, output):
    daemon, rng = make_daemon(output=output).start(), np.random.default_rng(0)
    sent = [rollout(600, rng.integers(0, 600, 6), seed) for seed in range(2)]
    for columns in sent:
        # Of the leaves of this observation, one is sent as pages, one does not compress, and one is a vector.
        noise, state = rng.integers(0, 256, (601, 32, 32), np.uint8), rng.random((601, 3))
        for name, rows in [("obs", slice(0, 600)), ("new_obs", slice(1, 601))]:
            columns[name] = {"noise": noise[rows], "screen": columns[name], "state": state[rows]}
    with daemon.writer("s", linger=600) as one, daemon.writer("s", linger=600) as other:
        done = {one: 0, other: 0}
        while min(done.values()) < 600:
            for writer, columns in zip(done, sent, strict=True):
                rows = slice(done[writer], done[writer] + rng.choice([1, 12, 40, 64, 200]))
                writer.write(trees.map(lambda leaf: leaf[rows], columns))  # noqa: B023
                done[writer] = rows.stop
                if rng.random() < 0.3:
                    writer.flush()
    dataset = daemon.dataset("s")
    shuffled = trees.concat(list(dataset.batches(100, shuffle=True)))
    for got in (dataset.read(), trees.take(shuffled, np.argsort(shuffled["index"]))):
        for writer, columns in zip(done, sent, strict=True):
            own = trees.take(got, np.flatnonzero(got["run_id"] == writer.run_id))
            assert_same({name: own[name] for name in columns}, columns)
    if "max_file_size" in output:
        assert max(path.stat().st_size for path in daemon.files("s")) < 1.25 * (64 << 10)


def test_a_step_at_a_time_and_small_batches_cost_no_more_bytes(daemon, stream):
    columns = rollout(512)

    def size(name, size, flushes=False):
        with daemon.writer(f"{stream}-{name}", linger=600) as writer:
            for start in range(0, 512, size or 1):
                rows = slice(start, start + size) if size else start
                (writer.write if size else writer.append)({key: leaf[rows] for key, leaf in columns.items()})
                if flushes:
                    writer.flush()
        assert_same(daemon.dataset(f"{stream}-{name}").read(list(columns)), columns)
        return sum(path.stat().st_size for path in daemon.files(f"{stream}-{name}"))

    # These are about the shortest pages that a file takes. How many steps are sent together depends on timing.
    large = size("large", 40)
    small = {"steps": size("steps", 0), "few": size("few", 8), "flushed": size("flushed", 16, flushes=True)}
    assert max(small.values()) < large, (large, small)


def test_a_shuffle_mixes_rows_from_all_over_a_large_group(daemon, stream):
    with daemon.writer(stream, linger=600) as writer:
        write(writer, rollout(512), 64)
    dataset = daemon.dataset(stream)
    assert pq.read_metadata(daemon.files(stream)[0]).num_row_groups == 1
    batches = dataset.batches(64, shuffle=True, seed=0, shuffle_bytes=16 << 20, columns=["obs", "new_obs", "index"])
    first = next(batches)["index"]
    # The window holds three of the group's eight stretches.
    assert len(set(first // 64)) == 3
