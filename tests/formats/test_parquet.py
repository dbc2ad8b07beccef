import numpy as np
import pyarrow.parquet as pq
import pytest

import rolloutd
from rolloutd.columns import trees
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
