"""What version 1 pickled loads and goes on. When this fails, mend the code or `rolloutd.moved`, never the pickles."""

import os
import pickle

import anyio
import numpy as np
import pytest
from gymnasium import spaces

import rolloutd
from tests.released import content_v1 as content
from tests.released.making_pickles import OUTPUT, PICKLES, RLLIB_SAMPLES, TESTS
from tests.support.samples import assert_same
from tests.support.spaces import assert_same_space


@pytest.fixture(autouse=True)
def _in_the_tests_folder(monkeypatch):
    monkeypatch.chdir(TESTS)


def load(name):
    return pickle.loads((PICKLES / f"{name}.pickle").read_bytes())


def assert_rows(got, stream, rows, module=None):
    expected = content.STREAMS[stream][1][module](rows)
    assert_same({name: got[name] for name in expected}, expected)


def row_numbers(batches):
    return [batch["obs"][:, 0].tolist() for batch in batches]


def test_a_dataset_reads_filters_and_follows():
    dataset = load("dataset")
    assert_rows(dataset.read(), "parquet/vectors", range(3))
    assert dataset.labels == content.labels(range(6))
    assert_rows(dataset.filter(actions=0).read(), "parquet/vectors", [0, 2])
    assert row_numbers(dataset.episodes()) == [[0, 1, 2]]
    assert row_numbers(follower := dataset.follow(timeout=0)) == [[0, 1, 2]]
    assert follower.labels == content.labels(range(6))
    assert_rows(pickle.loads(pickle.dumps(dataset)).read(), "parquet/vectors", range(3))


def test_a_filtered_dataset_keeps_its_rows():
    assert_rows(load("filtered").read(), "parquet/vectors", [1, 3, 5])


def test_datasets_of_every_kind_of_column():
    assert_rows(load("modules")["right"].read(), "json/agents", range(6), "right")
    assert_rows(load("values").read(), "parquet/values", range(6))
    assert_rows(load("spaces").read(), "parquet/spaces", range(6))
    for space in (load("spaces").observation_space, load("space")):
        assert_same_space(space, content.STREAMS["parquet/spaces"][0]["observation_space"])


@pytest.mark.parametrize(
    ("name", "folder"), [("rllib_json", "jsonwriter_cartpole"), ("rllib_parquet", "new_rows_cartpole")]
)
def test_a_dataset_of_rllibs_files(name, folder):
    columns = ["obs", "actions", "rewards", "eps_id"]
    assert_same(load(name).read(columns), rolloutd.Dataset(f"{RLLIB_SAMPLES}/{folder}").read(columns))


def test_half_read_iterators_go_on():
    assert row_numbers(load("batches")) == [[2, 3], [4, 5]]
    assert list(map(row_numbers, load("shards"))) == [[[1], [2]], [[4], [5]]]
    assert row_numbers(load("shuffled")) == [[1, 0], [4, 2]]
    expected = rolloutd.Dataset(f"{RLLIB_SAMPLES}/jsonwriter_cartpole").read("obs")["obs"][4:]
    assert_same(np.concatenate([batch["obs"] for batch in load("rllib_batches")]), expected)


def test_episodes_are_read():
    assert row_numbers(load("episodes")) == [[0, 1, 2], [3, 4, 5]]
    assert row_numbers([load("episode")]) == [[3, 4, 5]]


def test_a_follower_and_a_cursor_give_the_stream_that_was_still_to_come():
    dataset = rolloutd.Dataset([f"{OUTPUT}/parquet/vectors", f"{OUTPUT}/sparse/vectors"], include_discarded=True)
    for follower in (load("follower"), dataset.follow((PICKLES / "cursor.txt").read_text(), timeout=0)):
        (batch,) = follower
        assert_rows(batch, "sparse/vectors", range(6))
        assert list(dataset.follow(follower.cursor, timeout=0)) == []


def test_a_replay_buffer_is_sampled():
    batch = load("replay").sample(200)
    steps = zip(batch["obs"][:, 0].tolist(), batch["rewards"].tolist(), batch["new_obs"][:, 0].tolist(), strict=True)
    assert set(steps) == {(row, row / 2, 255 if row % 3 == 2 else row + 1) for row in range(6)}


def test_writers_record_with_their_options(make_daemon, monkeypatch):
    daemon = make_daemon().start()
    monkeypatch.chdir(os.path.dirname(daemon.address))
    with load("writer") as writer:
        writer.append({"obs": 1, "tokens": np.arange(1)})

    async def record():
        async with load("async_writer") as writer:
            await writer.append({"obs": 2, "tokens": np.arange(2)})

    anyio.run(record)
    dataset = daemon.dataset("s")
    assert dataset.read()["obs"].tolist() == [1, 2]
    assert [tokens.tolist() for tokens in dataset.read()["tokens"]] == [[0], [0, 1]]
    assert dataset.observation_space == spaces.Discrete(9)
    assert [run.metadata for run in dataset.runs.values()] == [{"seed": 7}] * 2
