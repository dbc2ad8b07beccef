"""Reading works without Linux's calls and modules, and what needs them says so."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest

import rolloutd
from tests.support import laptops
from tests.support.exports import episode, export, publish
from tests.support.samples import assert_same

RELEASED = Path(__file__).parent / "released/v1/output"

both = pytest.mark.parametrize("system", laptops.MISSING)


def printed(done):
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture(scope="module")
def folder(daemon, tmp_path_factory):
    """Two episodes in several files, under a name that no legacy code page can write."""
    published = publish(daemon, "ten/laptops", [episode(0, 14), episode(1, 9)])
    return shutil.copytree(published, tmp_path_factory.mktemp("laptop") / "данные 日本")


@pytest.mark.slow
@both
def test_dataset_and_replay_give_what_they_give_on_linux(system, folder, tmp_path):
    code = """
        import pickle, rolloutd
        dataset = rolloutd.Dataset(sys.argv[1])
        results = {
            "read": dataset.read(),
            "shuffled": next(iter(dataset.batches(8, shuffle=True, seed=0))),
            "replay": rolloutd.Replay(dataset, seed=0).sample(8),
            "json": rolloutd.Dataset(sys.argv[2]).read(),
        }
        with open(sys.argv[3], "wb") as file:
            pickle.dump(results, file)
    """
    printed(laptops.python(system, code, folder, RELEASED / "json/vectors", tmp_path / "results"))
    results, dataset = pickle.loads((tmp_path / "results").read_bytes()), rolloutd.Dataset(folder)
    assert_same(results["read"], dataset.read())
    assert_same(results["shuffled"], next(iter(dataset.batches(8, shuffle=True, seed=0))))
    assert_same(results["replay"], rolloutd.Replay(dataset, seed=0).sample(8))
    assert_same(results["json"], rolloutd.Dataset(RELEASED / "json/vectors").read())


@pytest.mark.slow
def test_inspect_draws_and_takes_a_daemons_settings(folder, tmp_path):
    (tmp_path / "daemon.yaml").write_text("output: {path: /data/rollouts}  # данные", encoding="utf-8")
    options = "--json", "--config", tmp_path / "daemon.yaml", "--plot", tmp_path / "plot.svg"
    assert json.loads(printed(laptops.cli("windows", "inspect", folder, *options)))["samples"] == 23
    assert "<svg" in (tmp_path / "plot.svg").read_text(encoding="utf-8")


@pytest.mark.slow
@both
def test_verify_prints_any_name(system, folder):
    text = printed(laptops.cli(system, "verify", folder, RELEASED))
    assert "No findings" in text
    assert ("\\u65e5\\u672c" if system == "windows" else "日本") in text


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "kind"), [("macos", "parquet"), ("windows", "parquet"), ("windows", "json"), ("windows", "episodes")]
)
def test_export_writes_what_it_writes_on_linux(system, kind, folder, tmp_path):
    arguments = folder, "--format", kind, "--max-file-size", "1", "--output"
    assert "Exported 23 samples" in printed(laptops.cli(system, "export", *arguments, tmp_path / "new/日本"))
    export(*arguments, tmp_path / "linux")
    assert contents(tmp_path / "new/日本") == contents(tmp_path / "linux")
    assert sorted(os.listdir(tmp_path)) == ["linux", "new"]


def test_export_reaches_a_url(folder):
    code = "import fsspec, rolloutd.cli; fsspec.filesystem('memory').mkdir('out'); rolloutd.cli.main()"
    done = laptops.python("windows", code, "export", folder, "--format", "json", "--output", "memory://out")
    assert "Exported 23 samples to memory://out" in printed(done)


def test_a_failed_export_closes_its_files_before_it_deletes_them(folder, tmp_path):
    source = shutil.copytree(folder, tmp_path / "source")
    last = max(source.iterdir())
    last.write_bytes(last.read_bytes()[:60] + b"damage" + last.read_bytes()[66:])
    done = laptops.cli("windows", "export", source, "--format", "parquet", "--output", tmp_path / "out")
    assert done.stderr.startswith(f"Error: {last} is damaged")
    assert os.listdir(tmp_path) == ["source"]


@both
def test_help_lists_every_verb(system):
    text = printed(laptops.cli(system, "--help"))
    verbs = dict(line.split(maxsplit=1) for line in text.partition("Commands:\n")[2].splitlines())
    assert {verb for verb, about in verbs.items() if about != "Needs Linux."} == {
        "inspect",
        "verify",
        "export",
        "video",
    }
    assert "serve" in verbs


@pytest.mark.parametrize("command", ["serve --output x", "run -- python -c 1", "status", "import a b"])
def test_a_verb_that_needs_linux_says_so(command):
    done = laptops.cli("windows", *command.split())
    assert done.returncode == 1
    assert done.stderr.startswith(f"Error: `rolloutd {command.split()[0]}` needs Linux; run it there")


def test_bad_settings_have_their_exit_status(tmp_path):
    done = laptops.cli("windows", "verify", tmp_path, "--config", tmp_path / "absent.yaml")
    assert (done.returncode, done.stderr[:6]) == (os.EX_CONFIG, "Error:")


@pytest.mark.slow
@both
def test_every_name_can_be_imported_and_recording_says_that_it_needs_linux(system):
    code = """
        import pickle, gymnasium, rolloutd.rllib
        from rolloutd import *
        for start in (
            lambda: Writer("s"),
            lambda: AsyncWriter("s"),
            lambda: record(gymnasium.make("CartPole-v1"), "s"),
            lambda: pickle.loads(bytes.fromhex(sys.argv[1])),
        ):
            try:
                start()
            except UsageError as error:
                print(error)
    """
    text = printed(laptops.python(system, code, pickle.dumps(rolloutd.Writer("s")).hex()))
    assert [line.partition(";")[0] for line in text.splitlines()] == ["recording needs Linux"] * 4
