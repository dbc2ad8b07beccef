import os
import secrets
import shutil
import signal
import sys

import fsspec
import pyarrow.parquet as pq
import pytest

from rolloutd.export.target import ExportTarget
from tests.support.daemons import cli
from tests.support.exports import export, refusal

PARQUET = ("--format", "parquet", "--max-file-size", "1")


def test_an_output_that_is_not_empty_is_refused_and_left_alone(images, out):
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    done = cli("export", images[0], *PARQUET, "--output", out)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(f"Error: {out} is not empty: it holds ['notes.txt']")
    assert "Not a directory" in refusal(images[0], *PARQUET, "--output", out / "notes.txt")
    assert [(file.name, file.read_text()) for file in out.iterdir()] == [("notes.txt", "mine")]


@pytest.mark.parametrize("exists", [True, False])
def test_the_output_gets_the_files_and_nothing_else_is_left(images, tmp_path, exists):
    out = tmp_path / "a b" / "[c]"
    if exists:
        out.mkdir(parents=True)
    export(images[0], *PARQUET, "--output", out)
    assert (os.listdir(tmp_path), os.listdir(out.parent)) == (["a b"], ["[c]"])
    assert sorted(os.listdir(out)) == [f"part-00000{n}.parquet" for n in range(4)]


def test_an_output_inside_the_source_is_refused(hunt, tmp_path):
    folder, _ = hunt
    (tmp_path / "link").symlink_to(folder)
    for source, output in [
        (folder, folder / "out"),
        (folder, tmp_path / "link" / "deep" / "out"),
        (folder / "module=prey", folder / "out"),
        (f"{folder}*", f"{folder}-out"),
    ]:
        assert "lies inside" in refusal(source, *PARQUET, "--output", output)
    assert sorted(os.listdir(folder)) == ["module=predator", "module=prey"]


def test_a_damaged_source_leaves_no_file(images, tmp_path):
    source = shutil.copytree(images[0], tmp_path / "source")
    last = max(source.iterdir())
    last.write_bytes(last.read_bytes()[:200] + b"damage" + last.read_bytes()[206:])
    assert f"{last} is damaged" in refusal(source, *PARQUET, "--output", tmp_path / "out")
    assert os.listdir(tmp_path) == ["source"]


def after_each_file(monkeypatch, action):
    finish = ExportTarget.finish
    monkeypatch.setattr(ExportTarget, "finish", lambda target, name: (finish(target, name), action()))


def test_sigterm_leaves_no_file(images, tmp_path, monkeypatch):
    after_each_file(monkeypatch, lambda: signal.raise_signal(signal.SIGTERM))
    assert export(images[0], *PARQUET, "--output", tmp_path / "out") == ""
    assert os.listdir(tmp_path) == []


def test_a_file_that_appears_meanwhile_is_not_replaced(images, out, monkeypatch):
    out.mkdir()
    after_each_file(monkeypatch, lambda: (out / "part-000000.parquet").write_text("mine"))
    assert "File exists" in refusal(images[0], *PARQUET, "--output", out)
    assert [file.read_text() for file in out.iterdir()] == ["mine"]


def test_a_url_is_an_output(images):
    fs, root = fsspec.filesystem("memory"), f"memory://{secrets.token_hex(4)}"
    fs.mkdir(root)
    export(images[0], *PARQUET, "--output", root)
    assert len(pq.read_table(fs.find(root), filesystem=fs)) == 34
    assert "is not empty" in refusal(images[0], *PARQUET, "--output", root)
    fs.rm(root, recursive=True)


def test_wrong_choices_are_named_with_the_right_ones(hunt, images, out):
    assert "['predator', 'prey']" in refusal(hunt[0], *PARQUET, "--output", out, "--module", "wolf")
    assert "leave --module out" in refusal(images[0], *PARQUET, "--output", out, "--module", "wolf")
    assert "no column 'ob'; it has ['obs'" in refusal(images[0], *PARQUET, "--output", out, "--columns", "ob")
    assert "must be a size" in refusal(images[0], "--format", "json", "--output", out, "--max-file-size", "big")
    assert not out.exists()


def test_a_missing_minari_is_named_with_its_install_command(images, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    monkeypatch.delitem(sys.modules, "rolloutd.export.to_minari", raising=False)
    assert "pip install 'rolloutd[minari]'" in refusal(images[0], "--format", "minari", "--output", out)


def test_a_filesystem_without_links_gets_the_files_and_has_none_replaced(images, out, tmp_path, monkeypatch):
    def refuse(source, target):
        raise PermissionError("exFAT has no links")

    monkeypatch.setattr(os, "link", refuse)
    export(images[0], *PARQUET, "--output", tmp_path / "stick")
    assert len(pq.read_table(tmp_path / "stick")) == 34
    test_a_file_that_appears_meanwhile_is_not_replaced(images, out, monkeypatch)
