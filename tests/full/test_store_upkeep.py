"""Compacting, dropping, retaining and saving in each object store."""

import json
import subprocess
import sys

import fsspec
import pytest

import rolloutd
from tests.support.daemons import cli, wait_for
from tests.support.samples import assert_numbered, numbered

pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.DatasetWarning")

_KILLED_SAVE = """
import json, os, sys, rolloutd
source, target, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
def dying(batch):
    return os._exit(9) if batch["index"][0] else batch
rolloutd.Dataset(source).save(target, dying, storage_options=options, max_num_samples_per_file=10)
"""


def test_a_stream_is_compacted_dropped_from_and_retained_under_open_readers(make_daemon, server, root):
    options, url = server.options(), f"{root}/s"
    daemon = make_daemon(output={"path": root, "storage_options": options, "max_num_samples_per_file": 10}).start()
    for source in range(2):
        with daemon.writer("s") as writer:
            writer.write(numbered(0, 25, source))
            writer.publish()
    opened, flags = rolloutd.Dataset(url, options), ["--config", daemon.config]
    result = cli("compact", url, *flags, "--max-num-samples-per-file", 35)
    assert "Replaced 6 files" in result.stdout, result.stderr
    assert_numbered(opened.read(), {0: 25, 1: 25})
    assert "Dropped 25 rows" in cli("drop", url, *flags, "--run", writer.run_id, "--yes").stdout
    assert_numbered(rolloutd.Dataset(url, options).read(), {0: 25})
    with pytest.raises(rolloutd.DatasetError, match="have been dropped"):
        opened.read()
    with daemon.writer("s") as writer:
        writer.write(numbered(0, 5, 2))
        writer.publish()
    daemon.reload(output={"retention": {"max_size": "1B"}})
    wait_for(lambda: daemon.metric("rolloutd_retention_removed_samples_total", stream="s") == 25)
    assert_numbered(rolloutd.Dataset(url, options).read(), {2: 5})
    assert cli("verify", url, *flags).returncode == 0


def test_a_killed_save_is_not_read_and_is_made_again(daemon, stream, server, root):
    options, url = server.options(), f"{root}/saved"
    with daemon.writer(f"ten/{stream}") as writer:
        writer.write(numbered(0, 25))
    dataset, source = daemon.dataset(f"ten/{stream}"), daemon.output / "ten" / stream
    assert (
        subprocess.run([sys.executable, "-c", _KILLED_SAVE, source, url, json.dumps(options)], check=False).returncode
        == 9
    )
    with pytest.raises(rolloutd.DatasetError, match="a save has not finished"):
        rolloutd.Dataset(url, options)
    assert_numbered(dataset.save(url, storage_options=options).read(), {0: 25})
    with pytest.raises(rolloutd.UsageError, match="replaces nothing"):
        dataset.save(url, storage_options=options)
    assert len(fsspec.url_to_fs(url, skip_instance_cache=True, **options)[0].find(url + "/")) == 1
