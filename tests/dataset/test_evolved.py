"""`Dataset` and its followers on streams whose columns have changed, and on unions of streams."""

import pickle
import shutil
from itertools import pairwise

import numpy as np
import pytest

import rolloutd
from rolloutd import DatasetError, DatasetWarning, UsageError
from rolloutd.columns import trees
from rolloutd.columns.decode import select
from tests.support.evolved import IS_NEW, ROWS, STEPS, assert_rows, assert_whole, expected, publish_evolved, written
from tests.support.samples import assert_same

NEW, OLD = np.flatnonzero(IS_NEW).tolist(), np.flatnonzero(~IS_NEW).tolist()


@pytest.fixture(scope="module", params=["ten", "sparse", "json"])
def dataset(daemon, request):
    return rolloutd.Dataset(publish_evolved(daemon, f"{request.param}/evolved"))


def indices(dataset):
    return sorted(dataset.read("index")["index"].tolist())


def append(daemon, stream, *samples, **options):
    with daemon.writer(stream, **options) as writer:
        for sample in samples:
            writer.append(sample)
            writer.publish()
    return daemon.output / stream


def test_every_way_of_reading_gives_each_row_exactly(dataset):
    assert len(dataset) == ROWS
    assert_whole([dataset.read()])
    assert_whole(dataset.batches(7))
    assert_whole(dataset.batches(7, shuffle=True, seed=0))
    assert_whole(dataset.batches(7, shuffle=True, seed=0, shuffle_bytes=1))
    assert_whole(dataset.sample(8, return_iterator=True, materialize="raw"))
    assert_whole(batch for shard in dataset.sample(8, num_shards=2) for batch in shard)
    assert_whole(dataset.follow(timeout=0))


@pytest.mark.parametrize("name", ["value", "logp", "new_obs"])
def test_a_changed_column_reads_alone(dataset, name):
    assert_same(dataset.read(name)[name], expected()[name][dataset.read("index")["index"]])


def test_an_episode_is_joined_across_the_change(dataset):
    episodes = list(dataset.episodes(finished=True))
    assert_whole(episodes)
    for episode in episodes:
        assert episode["t"].tolist() == list(range(STEPS))
        assert (episode.total_reward, episode.has_holes) == (episode["rewards"].sum(), False)


@pytest.mark.parametrize("how", ["sparse", "json"])
def test_widened_images_come_back_exact(daemon, stream, how):
    assert_whole([rolloutd.Dataset(publish_evolved(daemon, f"{how}/{stream}", (32, 32))).read()], (32, 32))


def test_a_sparse_new_obs_is_exact_where_only_one_of_the_two_has_widened(daemon, stream):
    seen = [np.float32([0]), np.float32([1]), np.float32([2]), np.array([0.1]), np.array([0.2])]
    steps = [{"obs": obs, "new_obs": new_obs} for obs, new_obs in pairwise(seen)]
    rows = rolloutd.Dataset(append(daemon, f"sparse/{stream}", *steps, evolve=True)).read()
    assert_same([rows["obs"], rows["new_obs"]], [np.array(seen[:-1], float), np.array(seen[1:], float)])


def test_filters_take_a_column_that_some_files_lack(dataset):
    assert indices(dataset.filter(value=1.8)) == [18]
    assert indices(dataset.filter(value=[1.8, 4.0, 99])) == [18, 40]
    assert indices(dataset.filter(value=None)) == OLD
    assert indices(dataset.filter(logp=-3)) == [3]
    assert indices(dataset.filter(obs=lambda obs: obs[:, 0] == 107.1)) == [19]
    assert indices(dataset.having("value").filter(value=lambda value: value > 4.5)) == [46, 47]
    with pytest.raises(TypeError) as error:
        dataset.filter(value=lambda value: value > 4.5)
    assert "having('value')" in error.value.__notes__[0]


def test_having_gives_plain_arrays(dataset):
    for name, rows, dtype in (("value", NEW, np.float64), ("logp", OLD, np.float32)):
        having = dataset.having(name)
        assert indices(having) == rows
        reads = [having.read()], having.batches(5, shuffle=True), having.episodes(), having.follow(timeout=0)
        for got in map(trees.concat, ([dict(batch) for batch in read] for read in reads)):
            assert sorted(got["index"].tolist()) == rows
            assert_same(got[name], expected()[name][got["index"]].astype(dtype))
    assert_same(dataset.having("value", "logp").read("value"), {"value": np.zeros(0)})
    assert len(dataset.having("obs")) == ROWS


def test_having_takes_nested_and_json_columns(daemon, stream):
    more = {"state": {"h": np.ones((2, 2), np.float32), "name": "x"}, "infos": {}}
    samples = {"index": 0}, {"index": 1} | more, {"index": 2}
    dataset = rolloutd.Dataset(append(daemon, stream, *samples, evolve=True))
    assert dataset.read()["infos"].tolist() == [None, {}, None]
    assert indices(dataset.having("infos")) == [1]
    state = {"h": np.ones((1, 2, 2), np.float32), "name": np.array(["x"], object)}
    assert_same(dataset.having("state").read()["state"], state)


def test_having_tells_of_a_mistake(dataset):
    with pytest.warns(DatasetWarning, match="no file so far has the column 'valeu'.*'value'"):
        assert len(dataset.having("valeu")) == 0
    for wrong in ((), (["value"],)):
        with pytest.raises(UsageError, match="names of columns"):
            dataset.having(*wrong)


def test_pickled_copies_read_the_same(dataset):
    assert_whole([pickle.loads(pickle.dumps(dataset)).read()])
    batches = dataset.batches(7, shuffle=True, seed=0)
    assert_whole([next(batches), *pickle.loads(pickle.dumps(batches))])
    having = pickle.loads(pickle.dumps(dataset.having("value")))
    for values in (having.read()["value"], np.concatenate([batch["value"] for batch in having.follow(timeout=0)])):
        assert_same(values, np.array(NEW) / 10)


def test_each_module_changes_by_itself(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write(written(0, 12), module_id="hare")
    dataset = rolloutd.Dataset(publish_evolved(daemon, stream, module_id="fox"))
    assert_whole([dataset.read()["fox"]])
    assert_whole(batch["fox"] for batch in dataset.follow(timeout=0) if "fox" in batch)
    assert_whole([rolloutd.Dataset(daemon.output / stream / "module=fox").read()])
    assert_same(dataset["hare"].read(list(written(0, 12))), written(0, 12))
    having = dataset.having("value")
    assert (indices(having["fox"]), len(having["hare"])) == (NEW, 0)
    assert_same(next(having.batches(ROWS, columns="value"))["fox"]["value"], np.array(NEW) / 10)
    assert [list(batch) for batch in having.follow(columns="value", timeout=0)] == [["fox"]]
    assert [episode.id for episode in having.episodes("value")] == [1, 3]


def test_a_follower_and_its_cursor_go_on_across_a_change(daemon, stream):
    stream, early = f"sparse/{stream}", {}

    def follow():
        dataset = early["dataset"] = daemon.dataset(stream)
        follower = early["follower"] = dataset.follow(timeout=0)
        first = next(follower)
        early["cursor"] = follower.cursor
        assert_same(trees.concat([first, *follower])["obs"], written(0, 18)["obs"])
        with pytest.warns(DatasetWarning, match="no file so far has the column 'value'"):
            early["having"] = dataset.having("value").follow(columns=["value"], timeout=0)
        assert not list(early["having"])

    publish_evolved(daemon, stream, before_change=follow)
    resumed = [dataset.follow(early["cursor"], timeout=0) for dataset in (early["dataset"], daemon.dataset(stream))]
    for follower, start in ((early["follower"], 18), (resumed[0], 10), (resumed[1], 10)):
        rest = trees.concat(list(follower))
        assert sorted(rest["index"].tolist()) == list(range(start, ROWS))
        assert_rows(rest)
    assert_same(trees.concat(list(early["having"])), {"value": np.array(NEW) / 10})
    assert_same(early["dataset"].read("obs")["obs"], written(0, 18)["obs"])


def test_a_follower_awaits_a_column_only_of_a_stream_that_evolves(daemon, stream):
    append(daemon, stream, {"a": 0})
    with pytest.raises(UsageError, match="no column 'value'"):
        daemon.dataset(stream).follow(columns=["value"])
    append(daemon, stream, {"a": 1, "b": 1}, evolve=True)
    with pytest.warns(DatasetWarning, match="'value', so it is None until one does"):
        follower = daemon.dataset(stream).follow(columns=["value"], timeout=0)
    assert [batch["value"].tolist() for batch in follower] == [[None], [None]]
    append(daemon, stream, {"a": 2, "value": 0.5}, evolve=True)
    assert [batch["value"].tolist() for batch in follower] == [[0.5]]


def test_episodes_end_by_whichever_flags_their_rows_have(daemon, stream):
    flags = [{"done": True}, {"done": False}, {"terminateds": False, "truncateds": True}]
    samples = [{"eps_id": number, "rewards": 1.0} | own for number, own in enumerate(flags)]
    dataset = rolloutd.Dataset(append(daemon, stream, *samples, evolve=True))
    assert [episode.finished for episode in dataset.episodes()] == [True, False, True]


def test_rows_with_no_episode_or_reward_are_told_of(daemon, stream):
    samples = {"a": 0}, {"a": 1, "eps_id": 7, "t": 0, "rewards": 2.0}, {"a": 2, "eps_id": 7, "t": 1}
    dataset = rolloutd.Dataset(append(daemon, stream, *samples, evolve=True))
    with pytest.warns(DatasetWarning, match="lack 'eps_id'"), pytest.warns(DatasetWarning, match="lack 'rewards'"):
        episodes = dataset.episodes()
    assert [(e.id, e["a"].tolist(), e.total_reward) for e in episodes] == [(None, [0], 0), (7, [1, 2], 2)]


def test_a_union_reads_streams_as_if_one_had_evolved(daemon, stream):
    for start in range(0, ROWS, 6):
        with daemon.writer(f"{'json' if IS_NEW[start] else 'sparse'}/{stream}") as writer:
            writer.write(written(start, start + 6))
            writer.publish()
    folders = [daemon.output / how / stream for how in ("sparse", "json")]
    with pytest.raises(DatasetError, match="union=True"):
        rolloutd.Dataset(folders)
    for paths in (folders, folders[::-1]):
        union = rolloutd.Dataset(paths, union=True)
        assert_whole([union.read()])
        assert_whole(union.episodes())
        assert_whole(pickle.loads(pickle.dumps(union)).follow(timeout=0))
        assert indices(union.having("value")) == NEW


def test_a_stream_that_evolves_joins_another_only_on_request(daemon, stream, dataset):
    other = append(daemon, stream, select(written(0, 1), 0))
    with pytest.raises(DatasetError, match="union=True"):
        rolloutd.Dataset([*dataset.files, other])
    assert len(rolloutd.Dataset([*dataset.files, other], union=True)) == ROWS + 1


@pytest.mark.parametrize(
    ("one", "other"),
    [(np.zeros(3), np.zeros(4)), (1, 0.5), (1, np.uint64(1)), (True, 2), (1.5, "text"), ({"k": 1}, {"k": 1, "m": 2})],
)
def test_a_union_refuses_what_would_change_a_value(daemon, stream, one, other):
    folders = [append(daemon, f"{stream}/{name}", {"odd": value}) for name, value in (("a", one), ("b", other))]
    for union in (False, True):
        with pytest.raises(DatasetError, match="odd") as refusal:
            rolloutd.Dataset(folders, union=union)
        assert all(str(folder) in str(refusal.value) for folder in folders)
        assert "union=True" not in str(refusal.value)


@pytest.mark.parametrize("order", ["iuf", "ifu", "fiu"])
def test_a_union_finds_its_dtype_in_any_order(daemon, stream, order):
    values = {"i": np.int32(-(2**31)), "u": np.uint32(2**32 - 1), "f": 0.1}
    folders = [append(daemon, f"{stream}/{n}", {"a": values[kind]}) for n, kind in enumerate(order)]
    assert_same(np.sort(rolloutd.Dataset(folders, union=True).read()["a"]), np.array([-(2**31), 0.1, 2**32 - 1]))


def test_a_file_that_was_set_aside_is_read_once_the_stream_evolves(daemon, make_daemon, stream):
    folder = append(daemon, stream, {"index": 0})
    shutil.copytree(append(make_daemon().start(), stream, {"index": 1, "b": 1}), f"{folder}@0123456789abcdef")
    with pytest.warns(DatasetWarning, match="leaves out"):
        follower = rolloutd.Dataset(folder).follow(timeout=0)
    assert [batch["index"].tolist() for batch in follower] == [[0]]
    append(daemon, stream, {"index": 2, "c": 1}, evolve=True)
    assert sorted(index for batch in follower for index in batch["index"].tolist()) == [1, 2]
    assert indices(rolloutd.Dataset(folder)) == [0, 1, 2]
