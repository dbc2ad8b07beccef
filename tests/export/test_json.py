import numpy as np
import pytest

from rolloutd.export import windows
from rolloutd.rllib.formats.packed import unpack
from tests.support.exports import episode, export, publish, records, refusal
from tests.support.samples import assert_numbered, assert_same, numbered


def test_a_record_is_a_whole_episode_with_its_observations_packed(images, out):
    folder, episodes = images
    assert "Exported 34 samples" in export(folder, "--format", "json", "--output", out)
    by_id = {record["eps_id"][0]: record for record in records(out)}
    assert len(records(out)) == len(episodes)
    for columns in episodes:
        record = by_id[columns["eps_id"][0]]
        assert record["type"] == "SampleBatch"
        for name, values in columns.items():
            assert_same(unpack(record[name]) if "obs" in name else np.array(record[name]), values, name)


@pytest.mark.parametrize(("chosen", "packed"), [("none", []), ("rewards,new_obs", ["rewards", "new_obs"])])
def test_the_packed_columns_can_be_chosen(flawed, out, chosen, packed):
    export(flawed[0], "--format", "json", "--output", out, "--compress-columns", chosen)
    record = next(record for record in records(out) if record["eps_id"][0] == 2**62)
    assert [name for name, value in record.items() if isinstance(value, str)] == ["type", *packed]
    assert_same(np.array(record["obs"], np.float32), flawed[1][0]["obs"])


@pytest.mark.parametrize(("options", "numbers"), [((), [0, 1, 2, 3]), (("--incomplete", "skip"), [0])])
def test_discarded_episodes_are_left_out_and_incomplete_ones_on_request(flawed, out, options, numbers):
    export(flawed[0], "--format", "json", "--output", out, *options)
    assert sorted(record["eps_id"][0] - 2**62 for record in records(out)) == numbers


def test_modules_are_joined_and_count_is_the_environment_steps(hunt, out):
    folder, agents = hunt
    export(folder, "--format", "json", "--output", out, "--columns", "new_obs,agent_id")
    assert [(record["type"], record["count"]) for record in records(out)] == [("MultiAgentBatch", 12)] * 2
    for (game, agent), columns in agents.items():
        batch = records(out)[game]["policy_batches"]["prey" if agent == "hare" else "predator"]
        assert list(batch) == ["new_obs", "agent_id"]
        assert_same(unpack(batch["new_obs"])[np.array(batch["agent_id"]) == agent], columns["new_obs"])


def test_one_module_is_single_agent_data(hunt, out):
    export(hunt[0], "--format", "json", "--output", out, "--module", "prey")
    assert [(record["type"], record["agent_id"]) for record in records(out)] == [("SampleBatch", ["hare"] * 5)] * 2


def test_an_episode_too_long_to_hold_is_cut_between_steps(hunt, images, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BYTES", 1000)
    monkeypatch.setattr("rolloutd.rllib.exporting.to_json._RECORD_BYTES", 1000)
    assert "Exported 58 samples" in export(hunt[0], "--format", "json", "--output", tmp_path / "hunt")
    steps = []
    for record in records(tmp_path / "hunt"):
        own = {step for b in record["policy_batches"].values() for step in zip(b["eps_id"], b["env_t"], strict=True)}
        assert record["count"] == len(own) < 12
        steps += own
    assert sorted(steps) == [(game, step) for game in range(2) for step in range(12)]

    export(images[0], "--format", "json", "--output", tmp_path / "images")
    parts = [unpack(record["new_obs"]) for record in records(tmp_path / "images") if record["eps_id"][0] == 2**62]
    assert len(parts) > 1
    assert_same(np.concatenate(parts), images[1][0]["new_obs"])


def test_rows_without_episodes_keep_their_order(daemon, stream, out):
    with daemon.writer(f"sparse/{stream}") as writer:
        writer.write(numbered(0, 25))
        writer.publish()
    export(daemon.output / "sparse" / stream, "--format", "json", "--output", out, "--compress-columns", "none")
    (record,) = records(out)
    assert_numbered({name: np.array(record[name], like.dtype) for name, like in numbered(0, 1).items()}, {0: 25})


def test_values_that_json_lists_would_change_are_exact(daemon, stream, out):
    odd = {
        "rewards": np.array([np.nan, -np.inf, 0.1]),
        "tokens": [[1, 2], [], [3]],
        "blob": [b"\0", b"", b"\xff"],
        "text": ["BCJNG", "é\n", ""],
        "infos": [{}, {"lives": 3}, {}],
    }
    with daemon.writer(stream) as writer:
        writer.write(episode(0, 3) | odd)
        writer.publish()
    export(daemon.output / stream, "--format", "json", "--output", out)
    (record,) = records(out)
    assert_same(unpack(record["rewards"]), odd["rewards"])
    assert [list(row) for row in unpack(record["tokens"])] == odd["tokens"]
    assert (list(unpack(record["blob"])), record["text"], record["infos"]) == (odd["blob"], odd["text"], odd["infos"])


def test_unpacked_json_comes_with_the_columns_that_the_new_stack_can_read(daemon, stream, out):
    folder = publish(daemon, stream, [{"rewards": np.zeros(1), "infos": [{"lives": 1}]}])
    said = export(folder, "--format", "json", "--output", out, "--compress-columns", "none")
    assert "with infos (json). To leave those out: --columns rewards,run_id,written_at" in said


def test_packing_is_refused_for_a_column_that_is_not_there_and_for_other_formats(daemon, stream, out):
    folder = publish(daemon, stream, [episode(0, 2)])
    assert "no column 'ob'" in refusal(folder, "--format", "json", "--output", out, "--compress-columns", "ob")
    assert "for --format json" in refusal(folder, "--format", "parquet", "--output", out, "--compress-columns", "obs")
