import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import rolloutd
from rolloutd.export import windows
from tests.support.exports import IMAGE, episode, export, nested, observations, publish, refusal, states
from tests.support.samples import assert_same

FIRST = 2**62


def data(state, name):
    return np.array(state[name]["data"])


@pytest.mark.parametrize("window", [windows.WINDOW_BYTES, 1])
def test_episodes_are_joined_across_files(images, out, window, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BYTES", window)
    folder, episodes = images
    export(folder, "--format", "episodes", "--output", out)
    assert pq.read_table(out).schema.types == [pa.binary()]
    found = states(out)
    assert len(found) == len(episodes)
    for columns in episodes:
        state = found[str(columns["eps_id"][0])]
        assert_same(data(state, "observations"), observations(columns))
        assert_same(data(state, "actions"), columns["actions"])
        assert_same(data(state, "rewards"), columns["rewards"])
        ends = columns["terminateds"][-1], columns["truncateds"][-1]
        assert (state["t"], state["is_terminated"], state["is_truncated"]) == (len(columns["t"]), *ends)


def test_incomplete_episodes_are_left_out_and_counted(flawed, out):
    said = export(flawed[0], "--format", "episodes", "--output", out)
    assert list(states(out)) == [str(FIRST)]
    assert all(part in said for part in ("1 unfinished", "2 with steps missing", "samples: 14", "--incomplete keep"))


def test_incomplete_episodes_are_cut_into_truncated_ones_on_request(flawed, out):
    folder, episodes = flawed
    export(folder, "--format", "episodes", "--output", out, "--incomplete", "keep")
    expected = {
        f"{FIRST}": (observations(episodes[0]), False),
        f"{FIRST + 1}": (observations(episodes[1]), True),
        f"{FIRST + 2}/0": (observations(episodes[2])[:4], True),
        f"{FIRST + 2}/1": (observations(episodes[2])[4:], False),
        f"{FIRST + 3}": (observations(episodes[3])[2:], False),
    }
    found = states(out)
    assert set(found) == set(expected)
    for name, (seen, is_truncated) in expected.items():
        assert_same(data(found[name], "observations"), seen)
        assert (found[name]["is_truncated"], found[name]["is_terminated"]) == (is_truncated, not is_truncated)


def test_a_new_obs_that_is_not_the_next_obs_is_never_dropped_in_silence(daemon, stream, out):
    columns = episode(0, 4)
    columns["new_obs"] = columns["new_obs"] + np.float32([0, 1, 0, 0])[:, None]
    said = refusal(publish(daemon, stream, [columns]), "--format", "episodes", "--output", out)
    assert "no samples are left" in said
    assert "1 with a new_obs that is not the next obs" in said
    assert not out.exists()


def test_a_final_observation_that_was_never_given_is_reported(daemon, stream, out):
    columns = episode(0, 2) | {"new_obs_missing": np.array([False, True])}
    assert "not a real one: 1" in export(publish(daemon, stream, [columns]), "--format", "episodes", "--output", out)


def test_infos_and_extra_columns_go_where_rllib_keeps_them(daemon, stream, out):
    added = {
        "reset_infos": [{"seed": 7}, {}],
        "infos": [{"speed": np.float32([1, 2])}, {"by": {0: "a", "0": "b"}, "huge": 2**64}],
        "action_logp": np.float32([-1, -2]),
    }
    export(publish(daemon, stream, [episode(0, 2) | added]), "--format", "episodes", "--output", out)
    (state,) = states(out).values()
    tagged = {"by": {"$dict": [[0, "a"], ["0", "b"]]}, "huge": {"$int": hex(2**64)}}
    assert_same(state["infos"]["data"], [{"seed": 7}, added["infos"][0], tagged])
    assert list(state["extra_model_outputs"]) == ["action_logp"]
    assert_same(data(state["extra_model_outputs"], "action_logp"), added["action_logp"])


def test_each_agent_has_its_own_episodes_in_its_modules_folder(hunt, out):
    folder, agents = hunt
    export(folder, "--format", "episodes", "--output", out)
    assert set(states(out / "module=prey")) == {"0/hare", "1/hare"}
    found = states(out / "module=prey") | states(out / "module=predator")
    assert len(found) == len(agents)
    for (game, agent), columns in agents.items():
        assert_same(data(found[f"{game}/{agent}"], "observations"), observations(columns))


def test_observations_with_keys_that_rllib_cannot_read_need_flattening(daemon, stream, out):
    columns = episode(0, 2)
    folder = publish(daemon, stream, [columns | {name: {7: columns[name]} for name in ("obs", "new_obs")}])
    assert "use --flatten" in refusal(folder, "--format", "episodes", "--output", out)
    assert "are now float32[4]" in export(folder, "--format", "episodes", "--output", out, "--flatten")
    assert_same(data(states(out)[str(FIRST)], "observations"), observations(columns))


def test_tuples_come_back_though_no_space_was_recorded(daemon, stream, out):
    columns = nested(episode(0, 2, IMAGE, np.uint8))
    export(publish(daemon, stream, [columns]), "--format", "episodes", "--output", out)
    assert_same(rolloutd.Dataset(out).read("new_obs"), {"new_obs": columns["new_obs"]})


def test_a_space_that_does_not_start_at_zero_is_read_back(daemon, stream, out):
    space = spaces.MultiDiscrete([3, 3], start=[-1, 5])
    folder = publish(daemon, stream, [episode(0, 2) | {"actions": np.array([[-1, 5], [1, 7]])}], action_space=space)
    export(folder, "--format", "episodes", "--output", out)
    assert rolloutd.Dataset(out).action_space == space


@pytest.mark.parametrize("column", ["new_obs", "eps_id"])
def test_a_missing_column_is_named(daemon, stream, out, column):
    columns = {name: values for name, values in episode(0, 2).items() if name != column}
    said = refusal(publish(daemon, stream, [columns]), "--format", "episodes", "--output", out)
    assert f"has no column {column!r}" in said


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["episodes", "json"])
def test_memory_does_not_grow_with_the_episodes_that_are_under_way(daemon, stream, out, monkeypatch, kind):
    monkeypatch.setattr(windows, "WINDOW_BYTES", 2 << 20)
    monkeypatch.setattr("rolloutd.rllib.exporting.to_episodes._GROUP_BYTES", 1)
    episodes = [episode(n, 6, (256, 256), np.uint8) for n in range(60)]
    folder = publish(daemon, f"ten/{stream}", episodes)
    export(publish(daemon, stream, episodes[:1]), "--format", kind, "--output", out / "imports")
    tracemalloc.start()
    try:
        assert "Exported 360 samples" in export(folder, "--format", kind, "--output", out / "all")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # Half of each episode is stored before any ends, and those halves take 22 MiB.
    assert peak < 16 << 20
