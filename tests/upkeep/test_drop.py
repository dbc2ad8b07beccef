"""`rolloutd drop` and `output.retention`."""

import io
import json
import os
import shutil
import time

import duckdb
import numpy as np
import pytest

import rolloutd
from rolloutd import config
from rolloutd.columns.decode import select
from rolloutd.upkeep.compaction import compact
from rolloutd.upkeep.dropping import of_run, written_before
from tests.rllib import truth
from tests.support import evolved, upkeep
from tests.support.daemons import cli, wait_for
from tests.support.samples import IMAGE, assert_numbered, assert_same, numbered

pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.DatasetWarning")


@pytest.mark.parametrize(("prefix", "shape"), [("ten/", (4,)), ("sparse/", IMAGE), ("json/", (4,))])
def test_a_run_goes_from_every_module_and_the_other_rows_stay_as_they_were(fill, prefix, shape):
    folder, runs = fill(prefix, ["a", "b"], shape)
    others = rolloutd.Dataset(folder).filter(run=runs[::2])
    before = dict(others.read())
    assert upkeep.drop(folder, of_run(runs[1])).dropped_rows == 70
    assert_same(dict(others.read()), before)
    shutil.rmtree(f"{folder}@deleted")
    assert_same(dict(rolloutd.Dataset(folder).read()), before)
    assert list(rolloutd.Dataset(folder).runs) == runs[::2]


def test_it_shows_what_would_go_and_changes_nothing_without_a_yes(fill):
    folder, runs = fill()
    before = upkeep.tree(folder)
    for answer in ("n\n", ""):
        result = cli("drop", folder, "--run", runs[0], input=answer)
        assert (result.returncode, f"35  run {runs[0]}" in result.stdout, "--yes" in result.stderr) == (1, True, True)
    assert (upkeep.tree(folder), os.path.exists(f"{folder}@deleted")) == (before, False)
    assert "Dropped 35 rows" in cli("drop", folder, "--run", runs[0], input="y\n").stdout
    assert "Nothing to drop" in cli("drop", folder, "--run", runs[0]).stdout
    assert duckdb.sql(f"SELECT DISTINCT source FROM '{folder}/*.parquet' ORDER BY 1").fetchall() == [(1,), (2,)]


@pytest.mark.slow
def test_a_drop_that_is_unclear_is_refused(fill):
    folder, runs = fill()
    for flags, words in [
        ([], "one of --run"),
        (["--run", runs[0], "--discarded"], "one of --run"),
        (["--older-than", "30"], "must have a unit"),
        (["--run", 5], f"no published row of run 5; its runs are [{min(runs)}"),
    ]:
        assert words in cli("drop", folder, "--yes", *flags).stderr
    assert "Nothing to drop" in cli("drop", folder, "--older-than", "1d").stdout
    assert json.loads(cli("drop", folder, "--older-than", "1ms", "--yes", "--json").stdout)["dropped_rows"] == 105
    assert (os.listdir(folder), len(rolloutd.Dataset(folder))) == ([], 0)
    assert "has removed 105" in cli("inspect", folder).stderr
    result = cli("verify", folder)
    assert (result.returncode, "105 rows" in result.stdout) == (0, True)


def test_verify_tells_removal_from_loss(fill):
    folder, runs = fill()
    upkeep.drop(folder, of_run(runs[0]))
    result = cli("verify", folder)
    assert (result.returncode, "35 rows" in result.stdout) == (0, True), result.stdout
    os.unlink(rolloutd.Dataset(folder).files[4])
    assert "gap: " in cli("verify", folder).stdout


def test_a_damaged_record_is_never_trusted(fill):
    folder, runs = fill()
    upkeep.drop(folder, of_run(runs[0]))
    (record,) = folder.with_name(f"{folder.name}@deleted").glob("*.record")
    record.write_bytes(record.read_bytes().replace(b"[0,7,", b"[0,9,"))
    for use in (rolloutd.Dataset, upkeep.compact):
        with pytest.raises(rolloutd.DatasetError, match=f"{record.name} is damaged"):
            use(folder)
    assert f"damaged: {record}" in cli("verify", folder).stdout


def test_age_goes_by_each_row_in_a_stream_that_has_evolved(daemon, stream):
    folder = evolved.publish_evolved(daemon, f"ten/{stream}")
    before = rolloutd.Dataset(folder).read()
    upkeep.drop(folder, written_before(before["written_at"][24]))
    assert_same(
        rolloutd.Dataset(folder).read(["index", "value"]),
        select({name: before[name] for name in ("index", "value")}, slice(24, None)),
    )


def test_discarded_episodes_are_purged(daemon, fill, stream):
    folder, _ = fill("sparse/")
    with daemon.writer(f"sparse/{stream}") as writer:
        writer.label([1, 1003, 2006], discard=True)
        writer.publish()
    before = rolloutd.Dataset(folder).read()
    assert "Dropped 15 rows" in cli("drop", folder, "--discarded", "--yes").stdout
    assert_same(rolloutd.Dataset(folder, include_discarded=True).read(), before)


def test_every_reader_is_told_of_the_rows_that_it_has_missed(fill):
    folder, runs = fill()
    dataset = rolloutd.Dataset(folder)
    follower, state = dataset.follow(timeout=0), io.BytesIO()
    rolloutd.Replay(dataset).save(state)
    first, cursor = next(follower), follower.cursor
    upkeep.drop(folder, of_run(runs[1]))
    with pytest.raises(rolloutd.DatasetError, match=f"have been dropped .*run {runs[1]}.*open it again"):
        dataset.read()
    for rest in (follower, rolloutd.Dataset(folder).follow(cursor, timeout=0)):
        with pytest.warns(rolloutd.DatasetWarning, match="^32 rows of .* were dropped before they were read"):
            batches = [first, *rest]
        columns = {name: np.concatenate([batch[name] for batch in batches]) for name in numbered(0, 1)}
        assert_numbered(columns, {0: 35, 1: 3, 2: 35})
        assert list(rolloutd.Dataset(folder).follow(rest.cursor, timeout=0)) == []
    assert sum(len(batch["t"]) for batch in rolloutd.Dataset(folder).follow(timeout=0)) == 70
    with pytest.warns(rolloutd.DatasetWarning, match="^35 "):
        assert len(rolloutd.Replay(rolloutd.Dataset(folder), state=io.BytesIO(state.getvalue()))) == 70


@pytest.mark.slow
def test_an_import_does_not_bring_dropped_rows_back(tmp_path):
    for name, lines in ("a", slice(1)), ("b", slice(1, None)):
        (tmp_path / f"{name}.json").write_bytes(b"\n".join(truth.lines("jsonwriter_image")[lines]))
    command, folder = ["import", "--stream", "s", "--output", tmp_path / "out"], tmp_path / "out/s"
    assert cli(*command, tmp_path / "a.json").returncode == 0
    dropped = upkeep.drop(folder, *map(of_run, rolloutd.Dataset(folder).runs)).dropped_rows
    result = json.loads(cli(*command, tmp_path / "b.json", tmp_path / "a.json", "--json").stdout)
    assert (result["present"], result["samples"]) == (dropped, len(rolloutd.Dataset(folder)))
    assert min(dropped, result["samples"]) > 0
    # Rows that were lost, and not dropped, can be imported again.
    assert cli(*command, "--stream", "t", "--max-num-samples-per-file", 1, tmp_path / "a.json").returncode == 0
    assert upkeep.compact(folder.with_name("t")).written_files == 1
    shutil.rmtree(folder.with_name("t"))
    assert json.loads(cli(*command, "--stream", "t", tmp_path / "a.json", "--json").stdout)["samples"] == dropped


def test_retention_is_off_unless_it_is_set_and_takes_no_bare_number(tmp_path):
    assert not any(config.load(None).output.retention)
    streams = {"big": {"retention": {"max_size": "1GiB"}}, "kept": {"retention": "off"}}
    loaded = config.load(None, {"output.retention": {"max_age": "2d"}, "streams": streams})
    assert [loaded.output_for(name).retention for name in ("s", "big", "kept")] == [
        (172800, None),
        (None, 1 << 30),
        (None, None),
    ]
    (tmp_path / "again.yaml").write_text(config.describe(loaded))
    assert config.load(tmp_path / "again.yaml") == loaded
    for wrong, words in [
        ({"max_age": 30}, "unit"),
        ({"max_size": 5}, "unit"),
        ({"age": "1d"}, "unknown"),
        ("1d", "mapping"),
    ]:
        with pytest.raises(rolloutd.ConfigError, match=words):
            config.load(None, {"output.retention": wrong})


@pytest.mark.slow
def test_a_daemon_removes_its_own_oldest_files_and_says_so(make_daemon):
    daemon = make_daemon(output={"max_num_samples_per_file": 10}).start()
    for stream in ("s", "other"):
        with daemon.writer(stream) as writer:
            writer.write(numbered(0, 60))
            writer.label(1, good=True)
            writer.publish()
    folder, files = daemon.output / "s", daemon.files("s")
    kept = [folder / "notes.txt", folder / "mine.parquet", folder / f"{'f' * 20}-{0:012d}.parquet"]
    kept[0].write_text("mine")
    duckdb.sql(f"COPY (SELECT 1) TO '{kept[1]}'")
    shutil.copy(daemon.files("other")[0], kept[2])
    size = sum(file.stat().st_size for file in files[:4])
    daemon.reload(streams={"s": {"retention": {"max_size": f"{files[0].stat().st_size * 5 // 2}B"}}})
    wait_for(lambda: daemon.metric("rolloutd_retention_removed_bytes_total", stream="s"))
    assert sorted(folder.iterdir()) == sorted([*files[4:], *kept])
    removed = [
        daemon.metric(f"rolloutd_retention_removed_{what}_total", stream="s") for what in ("samples", "files", "bytes")
    ]
    assert removed == [40, 4, size]
    assert "retention removed the 4 oldest files (40 rows" in daemon.log
    daemon.reload(streams={"s": {"retention": {"max_age": "1ms"}}})
    wait_for(lambda: sorted(folder.iterdir()) == sorted(kept))
    assert (len(daemon.files("other")), len(daemon.files("s@labels"))) == (6, 1)


def test_compaction_does_not_make_rows_young_again(fill, stream):
    folder, _ = fill()
    filled = time.time()
    upkeep.compact(folder)
    assert upkeep.retain(folder, f"ten/{stream}", max_age=3600).removed_files == 0
    assert upkeep.retain(folder, f"ten/{stream}", max_age=time.time() - filled).dropped_rows == 105


@pytest.mark.parametrize(
    ("limits", "files"), [({"max_age": "1d"}, 1), ({"max_age": "1ms"}, 11), ({"max_size": "9KiB"}, 11)]
)
def test_compaction_keeps_files_small_beside_the_limits_of_retention(fill, limits, files):
    folder, _ = fill()
    compact(upkeep.inventory(folder), config.load(None, {"output.retention": limits}).output)
    assert len(os.listdir(folder)) == files
