import json
import os
import shutil

import fsspec
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from rolloutd.cli import cli as rolloutd
from rolloutd.formats.metadata import RowRange, from_pairs
from tests.support.daemons import Daemon, cli
from tests.support.evolved import publish_evolved
from tests.support.samples import numbered


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Files of ten rows. In `walk`, one spool has rows 0 to 29 and, after a restart, 30 to 59; another has 0 to 19."""
    root = tmp_path_factory.mktemp("verify")
    output = {"path": str(root / "output"), "max_num_samples_per_file": 10}
    one, other = (Daemon(root / name, output=output) for name in ("one", "other"))
    try:
        for daemon, rows in ((one, numbered(0, 30)), (one, numbered(30, 60)), (other, numbered(0, 20, 1))):
            with daemon.start().writer("walk") as writer:
                writer.write(rows)
                writer.label(1, seen=True)
            if daemon is other:
                with daemon.writer("games/hunt") as writer:
                    writer.write(numbered(0, 20), module_id="fox")
                    writer.write({"x": np.arange(20)}, module_id="hare")
            assert daemon.stop() == 0
    finally:
        one.close()
        other.close()
    return root / "output"


@pytest.fixture
def output(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "output")


@pytest.fixture
def files(output):
    return sorted((output / "walk").iterdir())


def run(*arguments):
    return CliRunner().invoke(rolloutd, ["verify", *map(str, arguments)], catch_exceptions=False)


def report(*arguments):
    result = run(*arguments, "--json")
    parsed = json.loads(result.stdout)
    assert (result.exit_code, parsed["ok"]) == ((1, False) if parsed["findings"] else (0, True))
    return parsed


def findings(*arguments):
    return sorted((f["kind"], f["path"], *(f["rows"] or ())) for f in report(*arguments)["findings"])


def flip_a_bit(path, column=0):
    chunk = pq.read_metadata(path).row_group(0).column(column)
    data = bytearray(path.read_bytes())
    data[chunk.data_page_offset + chunk.total_compressed_size - 1] ^= 1
    path.write_bytes(data)


def rewrite(path, **changes):
    table = pq.ParquetFile(path).read()
    metadata = msgspec.structs.replace(from_pairs(pq.read_metadata(path).metadata, ""), **changes)
    pq.write_table(table.replace_schema_metadata(metadata.to_pairs()), path)


def test_restarts_and_daemons_that_share_a_folder_are_no_finding(output):
    result = run(output / "walk")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "No findings in 11 files.")


def test_an_output_path_has_every_table_verified(output):
    (output / ".incoming").mkdir(exist_ok=True)
    (output / ".incoming/part.parquet").touch()
    (output / "notes.txt").touch()
    (output / "games/circle").symlink_to(output)
    parsed = report(output)
    rows = {os.path.relpath(folder["path"], output): folder["rows"] for folder in parsed["folders"]}
    assert rows == {"walk": 80, "walk@labels": 3, "games/hunt/module=fox": 20, "games/hunt/module=hare": 20}
    assert parsed["ok"]


def test_a_flipped_bit_is_found_in_every_column(files):
    sound = files[1].read_bytes()
    for column in range(pq.read_metadata(files[1]).num_columns):
        flip_a_bit(files[1], column)
        assert findings(files[1].parent) == [("damaged", str(files[1]))]
        files[1].write_bytes(sound)


def test_the_labels_beside_a_stream_are_verified(output, files):
    labels = sorted((output / "walk@labels").iterdir())
    flip_a_bit(labels[2])
    labels[0].unlink()
    for path in (output / "walk", files[0], output / "walk/*.parquet", output):
        assert findings(path) == [("damaged", str(labels[2])), ("gap", str(labels[1]), 0, 1)]


@pytest.mark.parametrize(
    ("missing", "gaps"),
    [
        pytest.param([0], [(1, 0, 10)], id="the first"),
        pytest.param([0, 1], [(2, 0, 20)], id="the first two"),
        pytest.param([1], [(2, 10, 20)], id="rows that the other daemon has too"),
        pytest.param([2], [(3, 20, 30)], id="the last before a restart"),
        pytest.param([3], [(4, 30, 40)], id="the first after a restart"),
        pytest.param([2, 3], [(4, 20, 40)], id="both sides of a restart"),
        pytest.param([0, 1, 2], [(3, 0, 30)], id="a whole log"),
        pytest.param([4, 6], [(5, 40, 50), (7, 0, 10)], id="one of each daemon"),
        pytest.param([5], [], id="the newest cannot be seen"),
    ],
)
def test_missing_files_are_gaps_with_their_rows(files, missing, gaps):
    for index in missing:
        files[index].unlink()
    assert findings(files[0].parent) == [("gap", str(files[after]), start, stop) for after, start, stop in gaps]


def test_a_gap_names_the_file_to_put_back(files):
    files[2].unlink()
    (line,) = (line for line in run(files[0].parent).stdout.splitlines() if line.startswith("gap: "))
    assert "has rows 20 to 29" in line
    assert files[2].name in line


def test_rows_lost_within_a_file_are_a_gap(files):
    log = files[5].name.partition("-")[0]
    rewrite(files[5], ranges=[RowRange(log, 52, 55), RowRange(log, 58, 65)])
    assert findings(files[5].parent) == [("gap", str(files[5]), 50, 52), ("gap", str(files[5]), 55, 58)]


def test_renamed_files_and_those_beside_the_stream_keep_their_chain(output, files):
    beside = output / f"walk@{'0' * 16}"
    beside.mkdir()
    files[2].rename(beside / files[2].name)
    files[0].rename(files[0].with_name("z.parquet"))
    files[3].rename(files[3].with_name(files[3].name.replace("-", ".0123abcd-")))
    assert findings(output / "walk") == findings(beside) == findings(output) == []
    assert report(output / "walk")["files"] == 11


def test_rows_that_two_files_have_are_an_overlap(files):
    copy = shutil.copy(files[4], files[4].with_name("z.parquet"))
    rewrite(copy, ranges=[RowRange(files[4].name.partition("-")[0], 45, 55)])
    assert findings(copy.parent) == [("overlap", str(files[5]), 50, 55), ("overlap", str(copy), 45, 50)]


def test_a_backup_under_the_output_path_neither_overlaps_nor_fills_a_gap(output, files):
    shutil.copytree(output / "walk", output / "backup")
    files[1].unlink()
    assert findings(output) == [("gap", str(files[2]), 10, 20)]


def test_files_that_the_paths_leave_out_are_not_missing(output, files, tmp_path):
    assert findings(files[1], files[4]) == findings(output / "walk/*40.parquet") == []
    assert findings(shutil.copy(files[4], tmp_path)) == []
    files[3].unlink()
    assert findings(output / "walk/*.parquet") == [("gap", str(files[4]), 30, 40)]


def test_no_finding_hides_another(output, files):
    folder = output / "walk"
    files[0].write_bytes(files[0].read_bytes()[:-20])
    flip_a_bit(files[1])
    files[3].unlink()
    rewrite(files[6], version=3)
    pq.write_table(pa.table({"x": [1]}), folder / "foreign.parquet")
    shutil.copy(min((output / "games/hunt/module=hare").iterdir()), folder / "0.parquet")
    (folder / "link.parquet").symlink_to("nowhere")
    (folder / "_SUCCESS").touch()
    assert findings(folder) == [
        ("columns", str(folder / "0.parquet")),
        ("damaged", str(files[0])),
        ("damaged", str(files[1])),
        ("foreign", str(folder / "foreign.parquet")),
        ("gap", str(files[4]), 30, 40),
        ("stray", str(folder / "_SUCCESS")),
        ("unreadable", str(folder / "link.parquet")),
        ("version", str(files[6])),
    ]


def test_modules_beside_single_agent_files_are_a_finding(output):
    moved = (output / "games/hunt/module=fox").rename(output / "walk/module=fox")
    assert findings(output / "walk") == [("columns", str(moved))]


def test_a_file_name_cannot_steer_the_terminal(output):
    (output / "walk" / os.fsdecode(b"\x1b]0;x\x07\xff")).touch()
    assert "\\x1b]0;x\\x07" in run(output / "walk").stdout
    assert run(output / "walk", "--json").stdout.isascii()


def test_a_path_with_no_data_is_an_error(output):
    result = run(output / "walk", output / "wlak")
    assert result.exit_code == 1
    assert "wlak does not exist" in result.output


def test_a_url_gets_its_options_from_flags_and_settings(output, tmp_path, monkeypatch):
    given, url_to_fs = [], fsspec.url_to_fs
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url, **options: given.append(options) or url_to_fs(url))
    root = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(str(output), root, recursive=True)
    settings = {
        "output": {"path": root, "storage_options": {"key": "all"}},
        "streams": {"games/*": {"storage_options": {"key": "games"}}},
    }
    (tmp_path / "settings.yaml").write_text(json.dumps(settings))
    flags = [f"--storage-option={option}" for option in ("anon=True", "secret=123", "port=1", 'more={"a": 1}')]

    assert report(root, "--config", "settings.yaml", *flags)["files"] == 15
    assert report(f"{root}/games/hunt", "--config", "settings.yaml")["files"] == 4
    assert given == [{"key": "all", "anon": True, "secret": "123", "port": 1, "more": {"a": 1}}, {"key": "games"}]
    refused = run(root, "--storage-option", "hunter2")
    assert (refused.exit_code, "hunter2" in refused.output) == (2, False)


def test_progress_is_shown_on_a_terminal_only(output, terminal, monkeypatch):
    shown = terminal("verify", output)
    monkeypatch.setenv("FORCE_COLOR", "1")
    piped = cli("verify", output)
    assert (piped.returncode, piped.stderr) == (0, "")
    assert shown.exit_status() == 0
    assert "Verifying" in shown.screen


@pytest.mark.parametrize("how", ["sparse", "json"])
def test_a_stream_that_has_evolved_is_sound(daemon, stream, how):
    got = report(publish_evolved(daemon, f"{how}/{stream}"))
    assert (got["findings"], [folder["rows"] for folder in got["folders"]]) == ([], [48])


def test_a_file_that_no_evolving_explains_is_found(daemon, stream, tmp_path):
    folder = shutil.copytree(publish_evolved(daemon, f"ten/{stream}"), tmp_path / "copy")
    odd = sorted(folder.iterdir())[0]
    shutil.copy(sorted(publish_evolved(daemon, f"ten/{stream}-odd", shape=(3,)).iterdir())[0], odd)
    rewrite(odd, stream=f"ten/{stream}")
    assert findings(folder) == [("columns", str(odd))]
    (finding,) = report(folder)["findings"]
    assert "'obs'" in finding["message"]
