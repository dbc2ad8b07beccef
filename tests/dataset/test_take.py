"""`take`, and dotted names wherever columns are chosen."""

import pickle

import fsspec
import numpy as np
import pytest

import rolloutd
from rolloutd.columns import trees
from tests.support import cameras, scenes
from tests.support.cameras import expected
from tests.support.samples import IMAGE, assert_same, numbered


@pytest.fixture(scope="module", params=["ten/", "sparse/", "json/", "raw"])
def robot(daemon, request):
    """A dataset of 25 rows, and whether its frames have been through JPEG."""
    name, is_lossy = request.param + "robot", request.param in ("ten/", "sparse/")
    cameras.record(daemon, name, 25, cameras.CODECS if is_lossy else None)
    return daemon.dataset(name), is_lossy


@pytest.mark.parametrize("rows", [[3], [24, 0, 11, 11, -1, 9, 10], range(25), slice(20, 3, -4), [], np.uint8([7])])
def test_take_gives_those_rows_of_read(robot, rows):
    dataset, _ = robot
    got = dataset.take(rows)
    assert_same(got, trees.take(dataset.read(), np.arange(25)[rows if isinstance(rows, slice) else list(rows)]))
    assert all(leaf.flags.writeable for leaf in trees.leaves(got))


def test_rows_are_numbered_after_filters_and_in_a_pickle(hundred):
    odd = rolloutd.Dataset(hundred).filter(index=lambda index: index % 2 == 1)
    assert odd.take([0, 49, 7], "index")["index"].tolist() == [1, 99, 15]
    assert pickle.loads(pickle.dumps(odd)).take([7], "index")["index"].tolist() == [15]


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ([100], IndexError, "no row 100 in a dataset of 100"),
        ([0, -101], IndexError, "no row -101"),
        (np.uint64([2**64 - 1]), IndexError, "no row 18446744073709551615"),
        (3, rolloutd.UsageError, "rows are a list"),
        ([0.5], rolloutd.UsageError, "whole numbers"),
        ([True] * 100, rolloutd.UsageError, "whole numbers"),
    ],
)
def test_rows_that_are_none_are_refused(hundred, rows, error, message):
    with pytest.raises(error, match=message):
        rolloutd.Dataset(hundred).take(rows)


def test_multi_agent_rows_are_taken_by_module(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write(numbered(0, 3), "fox"), writer.write(numbered(5, 9), "hare")
    dataset = daemon.dataset(stream)
    with pytest.raises(rolloutd.UsageError, match=r"dataset\['fox'\]"):
        dataset.take([0])
    assert dataset["hare"].take([1])["index"].tolist() == [6]


def test_a_dotted_name_picks_a_leaf_in_every_reader(robot):
    dataset, is_lossy = robot
    names = ["new_obs.top", "index", "obs.state"]
    batches = [
        dataset.read(names),
        dataset.take([9, 2], names),
        next(dataset.batches(8, shuffle=True, columns=names)),
        dataset.sample(8, columns=names),
        dataset.episodes(names)[1],
        next(dataset.follow(columns=names, timeout=0)),
        next(dataset.groups("eps_id", 7, columns=names, timeout=0)),
        rolloutd.Replay(dataset, columns=names).sample(8),
    ]
    for batch in batches:
        assert list(batch) == names
        assert_same(batch["new_obs.top"], expected(batch["index"], "new_obs", is_lossy)["top"])
        assert_same(batch["obs.state"], expected(batch["index"])["state"])
    both = dataset.take([4], ["obs", "obs.depth"])
    assert_same(both["obs"]["depth"], both["obs.depth"])
    assert dataset.stats("obs.state")["obs.state"]["max"].tolist() == [27, 0, 0.5]
    assert dataset.filter({"obs.state": lambda state: state[:, 0] == 9}).read()["index"].tolist() == [8]
    with pytest.raises(rolloutd.UsageError, match=r"no column 'obs.side'; it has \['obs.top', 'obs.wrist'"):
        dataset.read("obs.side")


def test_a_replay_takes_a_leaf_of_new_obs_from_the_last_step_or_from_the_next_obs(robot, tmp_path):
    dataset, is_lossy = robot
    without = dataset.save(tmp_path / "s", lambda batch: {k: v for k, v in batch.items() if k != "new_obs"})
    for source in (dataset, without):
        batch = rolloutd.Replay(source, columns=["index", "terminateds", "new_obs.top"]).sample(40, n_step=3)
        last, is_known = batch["index"] + batch.steps - 1, ~batch["terminateds"] | (source is dataset)
        assert batch.steps.max() == 3
        assert_same(batch["new_obs.top"][is_known], expected(last[is_known], "new_obs", is_lossy)["top"])


def test_names_reach_into_tuples_and_optional_columns_and_a_dot_of_ones_own_comes_first(daemon, stream):
    with daemon.writer(stream, evolve=True) as writer:
        writer.append({"pair": (1, {"x": 2.0}), "a": {"b": 1}, "a.b": 5}), writer.publish()
        writer.append({"pair": (3, {"x": 4.0}), "a": {"b": 2}, "a.b": 6, "late": {"ids": [1, 2], "text": "hi"}})
    dataset = daemon.dataset(stream)
    got = dataset.read(["pair.1.x", "a.b", "late.text"])
    assert {name: values.tolist() for name, values in got.items()} == {
        "pair.1.x": [2.0, 4.0],
        "a.b": [5, 6],
        "late.text": [None, "hi"],
    }
    assert dataset.having("late.text").read("late.ids", pad=0)["late.ids"].tolist() == [[1, 2]]


class Metered(fsspec.AbstractFileSystem):
    """The local disk as a store that counts the bytes that are fetched from it."""

    cachable, fetched = False, 0

    def ls(self, path, detail=True, **options):
        return fsspec.filesystem("file").ls(path, detail)

    def _open(self, path, mode="rb", **options):
        return fsspec.spec.AbstractBufferedFile(self, path, cache_type="none")

    def cat_file(self, path, start=None, end=None):
        self.fetched += len(data := fsspec.filesystem("file").cat_file(path, start, end))
        return data


def fetched_for(folder, read):
    """The bytes that `read` fetches once the footers are known."""
    dataset = rolloutd.Dataset(folder, filesystem=(store := Metered()))
    dataset.take(range(len(dataset)), "index")
    store.fetched = 0
    read(dataset)
    return store.fetched


@pytest.mark.parametrize("new_obs", ["full", "sparse"])
@pytest.mark.parametrize("codec", [cameras.PNG, None])
def test_a_row_of_one_camera_costs_one_frame(make_daemon, new_obs, codec):
    daemon, shape = make_daemon(output={"new_obs": new_obs}).start(), (300, 300, 3)
    frames = np.random.default_rng(0).integers(0, 256, (2, 13, *shape), np.uint8)
    with daemon.writer("s", columns=codec and {"obs.top": codec, "obs.wrist": codec}) as writer:
        seen = {"top": frames[0], "wrist": frames[1], "state": np.arange(13)}
        writer.write(
            {"obs": trees.take(seen, range(12)), "new_obs": trees.take(seen, range(1, 13)), "index": range(12)}
        )
    assert_same(daemon.dataset("s").take([7, 2])["new_obs"], trees.take(seen, [8, 3]))
    size = frames[0, 0].nbytes
    for row in range(12):
        assert (
            size
            < fetched_for(daemon.output / "s", lambda dataset, row=row: dataset.take([row], "obs.top"))
            < 1.1 * size
        )
    assert (
        fetched_for(daemon.output / "s", lambda dataset: dataset.take(range(12), ["obs.state", "new_obs.state"]))
        < size / 10
    )


def test_a_row_of_a_game_costs_one_of_its_writers_pages(daemon, stream):
    with daemon.writer(stream, linger=600) as writer:
        for start in range(0, 256, 32):
            writer.write(numbered(start, start + 32, shape=IMAGE))
    assert_same(
        daemon.dataset(stream).take([200, 5, 201], "obs")["obs"], numbered(0, 256, shape=IMAGE)["obs"][[200, 5, 201]]
    )
    whole = fetched_for(daemon.output / stream, lambda dataset: dataset.read("obs"))
    assert fetched_for(daemon.output / stream, lambda dataset: dataset.take([70], "obs")) < whole / 6


def test_a_damaged_frame_raises_with_the_files_name_and_spares_the_others(daemon, stream):
    frames = np.stack([scenes.frame(step, "top", 240, 320) for step in range(3)])
    with daemon.writer(stream, columns={"top": cameras.PNG}) as writer:
        writer.write({"top": frames})
    dataset, (file,) = daemon.dataset(stream), daemon.files(stream)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(rolloutd.DatasetError, match=f"{file.name} is damaged"):
        dataset.take([1])
    assert_same(dataset.take([0, 2])["top"], frames[::2])
