import gc
import sys

import duckdb
import numpy as np
import pytest

import rolloutd
from tests.support.daemons import wait_for
from tests.support.samples import assert_same


def test_an_episode_numbers_its_steps_and_a_refused_one_takes_no_number(daemon, stream):
    with daemon.writer(stream) as writer, writer.episode() as first, writer.episode() as second:
        first.append({"x": 0})
        second.write({"x": [1, 2]})
        with pytest.raises(rolloutd.ColumnError, match=r"0\.5"):
            first.append({"x": 0.5})
        with pytest.raises(rolloutd.ColumnError, match="adds 'eps_id' and 't'"):
            first.append({"x": 3, "t": 9})
        first.write({"x": np.array([3, 4])})
    expected = {
        "eps_id": np.array([first.id, second.id, second.id, first.id, first.id]),
        "t": np.array([0, 0, 1, 1, 2]),
    }
    assert_same(daemon.dataset(stream).read(["eps_id", "t"]), expected)


def test_each_agent_of_an_episode_counts_its_own_steps(daemon, stream):
    with daemon.writer(stream) as writer, writer.episode() as episode:
        for agent, module in [("a", "one"), ("b", "one"), ("c", "two"), ("a", "one")]:
            episode.append({"agent_id": agent}, module_id=module)
    assert {module: c["t"].tolist() for module, c in daemon.dataset(stream).read().items()} == {
        "one": [0, 0, 1],
        "two": [0],
    }


@pytest.mark.slow
def test_labels_come_later_outlive_a_kill_and_the_latest_holds(make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("s") as writer:
        good, bad, restored = (writer.episode() for _ in range(3))
        for x, episode in enumerate([good, bad, restored, bad, good]):
            episode.append({"x": x})
        writer.publish()
        good.label(success=np.False_, reward=0.25)
        bad.discard()
        restored.discard()
    with daemon.writer("s") as reviewer:
        reviewer.label(good.id, success=True)
        reviewer.label(np.int64(restored.id), discard=False)
    daemon.kill()
    dataset = daemon.start().dataset("s")
    assert_same(dataset.labels[good.id], {"success": True, "reward": 0.25})
    assert (len(dataset), dataset.read()["x"].tolist()) == (3, [0, 2, 4])
    assert len(daemon.dataset("s", include_discarded=True)) == 5
    query = f"SELECT arg_max(value, written_at) FROM '{daemon.output}/s@labels/*.parquet' WHERE name = 'success'"
    assert duckdb.sql(query).fetchall() == [("true",)]
    assert daemon.metric("rolloutd_published_samples_total", stream="s") == 0


def test_a_bad_label_raises(daemon, stream):
    with daemon.writer(stream) as writer:
        for arguments, labels, message in [
            ([1], {}, "at least one label"),
            ([1], {"discard": "yes"}, "discard is True or False"),
            ([1.5], {"a": 1}, "'eps_id'"),
            ([1], {"a": object()}, "'value'"),
        ]:
            with pytest.raises(rolloutd.Error, match=message):
                writer.label(*arguments, **labels)


def test_a_rollout_buffer_is_stored_by_environment_and_numbered_across_calls(daemon, stream):
    x = np.arange(12).reshape(2, 3, 2)  # call, time, env
    ends, keep = np.isin(x, [2, 7]), ~np.isin(x, [4, 9])
    with daemon.writer(stream) as writer:
        for call in range(2):
            infos = [[{"x": int(value)} for value in step] for step in x[call]]
            columns = {"obs": {"x": x[call]}, "terminateds": ends[call], "infos": infos, "logp": list(x[call] * 0.5)}
            writer.write_rollout(columns, keep=keep[call])
        with pytest.raises(
            rolloutd.ColumnError, match=r"'logp': expected the shape \[3, 2, \.\.\.\], got float64\[6\]"
        ):
            writer.write_rollout(columns | {"logp": np.zeros(6)})
    got = daemon.dataset(stream).read()
    order = [0, 2, 1, 3, 5, 6, 8, 10, 7, 11]
    assert got["obs"]["x"].tolist() == (got["logp"] * 2).tolist() == [info["x"] for info in got["infos"]] == order
    assert got["t"].tolist() == [0, 1, 0, 1, 2, 0, 1, 2, 3, 0]
    episodes = [got["obs"]["x"][got["eps_id"] == episode].tolist() for episode in dict.fromkeys(got["eps_id"])]
    assert episodes == [[0, 2], [1, 3, 5, 7], [6, 8, 10], [11]]


def test_rows_in_lanes_are_stored_in_runs(daemon, stream):
    with daemon.writer(stream, linger=600) as writer:
        for step in range(3):
            writer.write({"x": [step, 10 + step], "tokens": [[step] * step, [7]]}, lanes=[0, 1])
            writer.append({"x": 20 + step, "tokens": []}, lane=2)
    got = daemon.dataset(stream).read()
    assert got["x"].tolist() == [0, 1, 2, 10, 11, 12, 20, 21, 22]
    assert [row.tolist() for row in got["tokens"]] == [[], [1], [2, 2], [7], [7], [7], [], [], []]


@pytest.mark.slow
def test_nothing_piles_up_with_the_number_of_episodes(daemon, stream):
    """What makes a recorder slower as episodes add up is state that grows with them, in it or on its disk."""

    def state_after(episodes):
        for _ in range(episodes):
            writer.episode().append({"x": 1})
        writer.publish()
        wait_for(lambda: daemon.stream(stream)["spool_bytes"] == 0)
        gc.collect()
        return sys.getallocatedblocks(), (daemon.spool / "streams" / stream / "checkpoint").stat().st_size

    with daemon.writer(stream) as writer:
        few, many = state_after(10), state_after(100_000)
    assert many[0] - few[0] < 5000
    assert many[1] - few[1] < 20
