import io
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rolloutd
from rolloutd.columns import trees
from rolloutd.formats.parquet import ParquetReader
from tests.support.samples import assert_same


def write(daemon, stream, rows):
    rng = np.random.default_rng(0)
    columns = {
        "obs": {"pose": rng.random((rows, 2, 3)).astype("f2"), "on": rng.random((rows, 3)) < 0.5},
        "small": rng.integers(-128, 128, rows, np.int8),
        "large": rng.integers(0, 1 << 32, rows, np.uint32),
        "cell": rng.random(rows).astype(np.complex64),
    }
    with daemon.writer(stream) as writer:
        writer.write(columns)
        writer.publish()
    return daemon.files(stream)[0], columns


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "gzip"},
        {"data_page_version": "2.0"},
        {"use_dictionary": False, "use_byte_stream_split": ["large"]},
    ],
    ids=str,
)
def test_a_file_that_another_tool_has_encoded_anew_reads_the_same(daemon, stream, options):
    path, columns = write(daemon, stream, 100)
    pairs = {key: value for key, value in pq.read_metadata(path).metadata.items() if key.startswith(b"rolloutd")}
    pq.write_table(pq.read_table(path).replace_schema_metadata(pairs), path, write_page_checksum=True, **options)
    assert_same(rolloutd.Dataset(path).read(list(columns)), columns)


@pytest.mark.slow
def test_no_flipped_bit_reads_as_other_values(daemon, stream, tmp_path):
    path, columns = write(daemon, stream, 4)
    data, victim, refused = path.read_bytes(), tmp_path / "victim.parquet", 0
    for offset in range(len(data)):
        victim.write_bytes(data[:offset] + bytes([data[offset] ^ 1 << offset % 8]) + data[offset + 1 :])
        try:
            got = trees.concat(list(rolloutd.Dataset(victim).batches(4, columns=list(columns))))
        except rolloutd.DatasetError:
            refused += 1
        else:
            assert_same(got, columns, f"with byte {offset} flipped")
    assert refused > len(data) // 2


@pytest.mark.slow
@pytest.mark.parametrize("opened", [pa.BufferReader, io.BytesIO], ids=["local", "remote"])
def test_no_change_to_a_page_header_reads_as_other_values(daemon, stream, opened):
    rng = np.random.default_rng(0)
    with daemon.writer(stream, columns={"tokens": rolloutd.Column(ragged=True)}) as writer:
        # Each batch is large enough for pages of its own, and its flags do not fill their last byte.
        for _ in range(2):
            obs = {"image": np.zeros((29, 160, 160), np.uint8), "flag": rng.random(29) < 0.5}
            writer.write({"obs": obs, "rewards": rng.random(29), "tokens": [np.arange(row % 5) for row in range(29)]})
            writer.flush()
        writer.publish()
    data = daemon.files(stream)[0].read_bytes()

    def read(stored):
        return list(map(bytes, ParquetReader(opened(stored), "victim").read(0, ["obs", "rewards", "tokens"]).buffers))

    expected = read(data)
    headers = list(re.finditer(rb"\x15\0\x15.{6,24}?\x15\0\x15\x06\x15\x06\0\0", data, re.DOTALL))[:6]
    for offset in (offset for header in headers for offset in range(*header.span())):
        # The last turns PLAIN into another encoding of numbers.
        for change in (1, 2, 4, 8, 16, 32, 64, 128, 0x12):
            try:
                got = read(data[:offset] + bytes([data[offset] ^ change]) + data[offset + 1 :])
            except rolloutd.DatasetError:
                continue
            assert got == expected, f"with byte {offset} changed by {change}"
    assert len(headers) == 6
