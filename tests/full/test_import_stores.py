import json

import fsspec

from rolloutd import Dataset
from tests.rllib import truth
from tests.support.daemons import cli


def test_an_import_reads_from_a_store_and_publishes_to_it_once(server, root):
    options, name = server.options(), "new_rows_dict_defaultsplit"
    fs = fsspec.url_to_fs(root, **options)[0]
    for file in (truth.SAMPLES / name).rglob("*.parquet"):
        fs.pipe_file(f"{root}/in/run/{file.name}", file.read_bytes())
    fs.pipe_file(f"{root}/lines/a.json", b"\n".join(truth.lines("jsonwriter_image")))
    truth.assert_true_to(Dataset(f"{root}/lines", options), "jsonwriter_image")
    flags = [f"--storage-option={key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in options.items()]
    for count in 14, 0:
        result = cli("import", f"{root}/in", "--stream", "old", "--output", f"{root}/out", *flags)
        assert f"Imported {count} samples" in result.stdout, result.stderr
    truth.assert_true_to(Dataset(f"{root}/out/old", options), name)
    assert cli("verify", f"{root}/out", *flags).returncode == 0
