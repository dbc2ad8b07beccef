"""Two daemons begin one stream at the same time, each with its own idea of the columns or the spaces."""

import json
import pickle
import shutil
import warnings
from unittest import mock

import fsspec
import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium.spaces import Dict, Discrete

import rolloutd
from rolloutd.cli import cli
from rolloutd.columns import trees
from rolloutd.table.location import Filesystem
from tests.support.daemons import Daemon, patched
from tests.support.samples import assert_same

pytestmark = pytest.mark.filterwarnings("error::rolloutd.DatasetWarning")

# Version 1 took another order of keys for a conflict.
SETTING_ORDERS_ASIDE = patched("""
    from rolloutd.output import destination
    conflict = destination.column_conflict
    destination.column_conflict = lambda a, b: conflict(a, b) or (None if a == b else "another order")
""")


def rows(start, stop, step=1):
    """With a `step` of -1, every dict has its keys in reverse."""
    index = np.arange(start, stop)
    obs = dict([("x", index * 2), ("y", index * 3), ("name", np.array([f"n{i}" for i in index], object))][::step])
    return dict([("index", index), ("eps_id", index // 2), ("obs", obs)][::step])


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The first daemon has rows 0 to 3 of each stream, and the second has rows 4 to 7."""
    root = tmp_path_factory.mktemp("conflicts")
    settings = {"output": {"path": str(root / "output")}, "streams": {"json": {"format": "json"}}}
    daemons = [Daemon(root / name, **settings) for name in ("first", "second")]
    seconds = {
        "order": (rows(4, 8, -1), 2, None),
        "json": (rows(4, 8, -1), 2, None),
        "modules": (rows(4, 8, -1), 2, "fox"),
        "columns": (rows(4, 8) | {"extra": np.arange(4)}, 2, None),
        "spaces": (rows(4, 8), 3, None),
    }
    try:
        for daemon in daemons:
            daemon.start(command=SETTING_ORDERS_ASIDE)
        for stream, (columns, actions, module) in seconds.items():
            with (
                daemons[0].writer(stream, action_space=Discrete(2)) as first,
                daemons[1].writer(stream, action_space=Discrete(actions)) as second,
            ):
                first.write(rows(0, 4), module)
                second.write(columns, module)
                first.flush()
                second.flush()
                first.publish()
                second.publish()
    finally:
        for daemon in daemons:
            daemon.close()
    return root / "output"


@pytest.fixture
def output(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "output")


def findings(path):
    result = CliRunner().invoke(cli, ["verify", str(path), "--json"], catch_exceptions=False)
    found = [(finding["kind"], finding["path"]) for finding in json.loads(result.stdout)["findings"]]
    assert result.exit_code == bool(found)
    return found


def assert_whole(columns):
    ordered = trees.take(columns, np.argsort(columns["index"]))
    assert_same({name: ordered[name] for name in list(ordered)[:3]}, rows(0, 8))


def set_aside(output, stream):
    (file,) = output.glob(f"{stream}@*/*")
    return file


@pytest.mark.parametrize("path", ["order", "json", "modules/module=fox"])
def test_the_order_of_keys_does_not_matter(output, path):
    dataset = rolloutd.Dataset(output / path)
    assert_whole(dataset.read())
    assert_whole(pickle.loads(pickle.dumps(dataset)).read())
    assert_whole(trees.concat(list(dataset.batches(3, shuffle=True))))
    for batch in dataset.follow(timeout=0):
        assert_same(batch["obs"], rows(batch["index"][0], batch["index"][-1] + 1)["obs"])
    assert findings(output / path) == []


def test_order_does_not_matter_through_a_link_a_url_or_a_folder_of_modules(output, tmp_path):
    (tmp_path / "link").symlink_to(output / "order")
    assert_whole(rolloutd.Dataset(tmp_path / "link").read())
    fsspec.filesystem("memory").put(str(output), f"/{tmp_path.name}", recursive=True)
    assert_whole(rolloutd.Dataset(f"memory://{tmp_path.name}/order").read())
    assert_whole(rolloutd.Dataset(output / "modules").read()["fox"])


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"new_obs": "sparse"}, {"format": "json"}], ids=str)
def test_the_second_daemon_takes_the_order_of_the_first_also_after_a_restart(make_daemon, tmp_path, settings):
    def steps(start, stop, step=1):
        def obs(shift):
            index = np.arange(start, stop) + shift
            return dict([("x", index * 2), ("y", index * 3)][::step])

        return dict([("index", np.arange(start, stop)), ("obs", obs(0)), ("new_obs", obs(1))][::step])

    output = {"path": str(tmp_path / "output"), "max_num_samples_per_file": 4} | settings
    first, second = (make_daemon(output=output).start() for _ in range(2))
    with first.writer("s") as one, second.writer("s") as other:
        other.write(steps(4, 6, -1))
        other.flush()
        one.write(steps(0, 4))
        one.publish()
        other.write(steps(6, 18, -1))
    assert second.stop() == 0
    with second.start().writer("s") as other:
        other.write(steps(18, 20, -1))
    assert second.stop() == 0
    assert " ERROR " not in second.log
    assert not list(first.output.glob("s@*"))
    parts = [rolloutd.Dataset(file).read() for file in first.files("s")]
    assert {(*part, *part["obs"], *part["new_obs"]) for part in parts} == {(*parts[0], "x", "y", "x", "y")}
    whole = trees.concat(sorted(parts, key=lambda part: part["index"][0]))
    assert_same({name: whole[name] for name in list(whole)[:3]}, steps(0, 20))


def test_two_orders_in_one_folder_are_read(output):
    """On an object store nothing keeps two daemons from finding the folder empty."""
    file = set_aside(output, "order")
    file.rename(output / "order" / file.name)
    assert len(rolloutd.Dataset(output / "order").read()["index"]) == 8
    assert findings(output / "order") == []


def test_a_follower_finds_a_file_that_is_set_aside_later(output, tmp_path):
    folder = set_aside(output, "order").parent
    folder.rename(tmp_path / "later")
    follower = rolloutd.Dataset(output / "order").follow(timeout=0)
    batches = list(follower)
    (tmp_path / "later").rename(folder)
    assert_whole(trees.concat(batches + list(follower)))


def test_a_real_conflict_is_named_once_by_dataset_and_fails_verify(output):
    stream, cause = "columns", "column 'extra' is"
    file = set_aside(output, stream)
    with pytest.warns(rolloutd.DatasetWarning, match=f"leaves out {file}.*{cause}"):
        dataset = rolloutd.Dataset(output / stream)
    assert [batch["index"].tolist() for batch in dataset.follow(timeout=0)] == [[0, 1, 2, 3]]
    assert rolloutd.Dataset(file.parent).read()["index"].tolist() == [4, 5, 6, 7]
    assert findings(output / stream) == [(stream, str(file))]
    assert (stream, str(file)) in findings(output)


@pytest.mark.parametrize("pattern", ["columns/*.parquet", "col*s", "order/*", "modules/*/*.parquet"])
def test_a_pattern_names_once_the_set_aside_files_that_it_misses(output, pattern):
    with pytest.warns(rolloutd.DatasetWarning, match=r"leaves out .*@.*the pattern does not match"):
        dataset = rolloutd.Dataset(output / pattern)
    assert len(dataset) == 4
    assert len(list(dataset.follow(timeout=0))) == 1


def test_a_pattern_is_silent_where_the_set_aside_files_are_read(output, tmp_path):
    (tmp_path / "link").symlink_to(output)
    for paths in (output / "order*/*", tmp_path / "link/order*/*", [output / "order/*", output / "order"]):
        assert_whole(rolloutd.Dataset(paths).read())
    assert len(rolloutd.Dataset(output / "columns@*/*")) == 4


def test_a_damaged_file_that_is_set_aside_is_named_and_stops_nothing(output):
    (file := set_aside(output, "columns")).write_bytes(b"")
    with pytest.warns(rolloutd.DatasetWarning, match=f"{file} is damaged"):
        assert len(rolloutd.Dataset(output / "columns")) == 4


def test_two_spaces_share_a_folder_and_are_read_and_named(output):
    _, file = sorted((output / "spaces").iterdir())
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert len(rolloutd.Dataset(output / "spaces")) == 8
    assert [file.name in str(warning.message) for warning in caught] == [True]
    assert [kind for kind, _ in findings(output / "spaces")] == ["spaces"]


def test_the_order_of_a_dict_space_does_not_matter(make_daemon, tmp_path):
    daemons = [make_daemon(output={"path": str(tmp_path / "output")}).start() for _ in range(2)]
    pairs, obs = [("a", Discrete(2)), ("b", Discrete(3))], {"a": [1], "b": [2]}
    with (
        daemons[0].writer("s", observation_space=Dict(pairs)) as first,
        daemons[0].writer("s", observation_space=Dict(pairs[::-1])) as beside,
        daemons[1].writer("s", observation_space=Dict(pairs[::-1])) as second,
    ):
        for writer in (first, beside, second):
            writer.write({"obs": obs})
            writer.flush()
        first.publish()
        second.publish()
    assert rolloutd.Dataset(tmp_path / "output/s").read()["obs"]["b"].tolist() == [2, 2, 2]
    assert findings(tmp_path / "output/s") == []


def test_a_set_aside_file_that_cannot_be_reached_once_is_not_left_out_for_good(output, tmp_path, monkeypatch):
    folder = set_aside(output, "order").parent
    folder.rename(tmp_path / "later")
    follower = rolloutd.Dataset(output / "order").follow(timeout=0)
    batches = list(follower)
    (tmp_path / "later").rename(folder)
    with monkeypatch.context() as patch:
        patch.setattr(Filesystem, "open", mock.Mock(side_effect=TimeoutError))
        with pytest.raises(rolloutd.DatasetError, match="TimeoutError"):
            next(follower)
    assert_whole(trees.concat(batches + list(follower)))
