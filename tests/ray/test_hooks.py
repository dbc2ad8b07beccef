"""PPO records through the daemon exactly the steps that it sampled."""

import uuid
from collections import Counter

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

import rolloutd
from rolloutd.columns.module_ids import of_policy
from rolloutd.columns.trees import leaves
from rolloutd.rllib.hooks import RecordingCallback, output, record
from tests.support.rllib_envs import OBSERVATIONS, Counting, Turns
from tests.support.rllib_runners import STACKS, ppo


def witness(folder):
    """A user's own callbacks, which save each observation that RLlib has sampled an action for."""

    class Witness(RLlibCallback):
        def on_sample_end(self, *, samples, worker=None, env_runner=None, **_):
            if (worker or env_runner).config.in_evaluation:
                return
            if worker:
                seen = [batch["obs"] for batch in samples.policy_batches.values()]
            else:
                chunks = [c for e in samples for c in getattr(e, "agent_episodes", {0: e}).values()]
                seen = [chunk.get_observations()[:-1] for chunk in chunks if len(chunk)]
            np.save(folder / uuid.uuid4().hex, np.concatenate([np.empty((0, 3)), *seen]))

    return Witness


def counted(arrays):
    return Counter(map(tuple, np.concatenate(list(arrays)).tolist()))


def train(config, iterations=2):
    algorithm = config.build_algo()
    try:
        return [algorithm.train() for _ in range(iterations)][-1]
    finally:
        algorithm.stop()


def assert_one_id_an_episode(rows):
    pairs = set(zip(rows["eps_id"].tolist(), rows["obs"][:, 0].tolist(), strict=True))
    assert len(pairs) == len(set(rows["eps_id"])) == len(set(rows["obs"][:, 0])) > 2


@STACKS
def test_remote_runners_record_each_step_once_and_evaluation_stays_out(stack, daemon, stream, tmp_path, monkeypatch):
    # The cluster is running already, so its workers do not inherit this.
    monkeypatch.setenv("ROLLOUTD_ADDRESS", daemon.address)
    config = ppo(stack, Counting, runners=2).callbacks(witness(tmp_path))
    config.evaluation(evaluation_interval=1, evaluation_duration=2)
    result = train(record(config, stream, metadata={"trial": 7}))

    dataset = daemon.dataset(stream)
    rows = dataset.read()
    assert len(dataset) == result["num_env_steps_sampled_lifetime"] >= 120
    assert counted([rows["obs"]]) == counted(map(np.load, tmp_path.glob("*.npy")))
    assert (dataset.observation_space, dataset.action_space) == (OBSERVATIONS, spaces.Discrete(3))
    assert sorted((run.metadata["runner"], run.metadata["trial"]) for run in dataset.runs.values()) == [(1, 7), (2, 7)]
    episode, t = rows["obs"][:, 0], rows["t"]
    assert_one_id_an_episode(rows)
    np.testing.assert_array_equal(t, rows["obs"][:, 1])
    np.testing.assert_array_equal(rows["new_obs"], np.stack([episode, t + 1, rows["actions"]], 1))
    np.testing.assert_array_equal(rows["rewards"], (t + 1) / 2)
    np.testing.assert_array_equal(rows["terminateds"], (episode % 2 == 0) & (t == 6))
    np.testing.assert_array_equal(rows["truncateds"], t == 11)
    assert (rows["action_logp"] <= 0).all()
    if stack == "new":
        assert list(rows["infos"]) == [{"t": step + 1} for step in t]
        assert list(rows["reset_infos"]) == [{} if step else {"start": True} for step in t]
    else:
        assert list(rows["infos"]) == [{"t": step} if step else {"start": True} for step in t]


@STACKS
def test_agents_that_take_turns_are_recorded_by_module(stack, daemon, stream, tmp_path):
    def policy_of(agent, *_, **__):
        return "default_policy" if agent == "steady" else "others"

    config = ppo(stack, Turns, runners=1).callbacks(witness(tmp_path))
    config.multi_agent(policies={"default_policy", "others"}, policy_mapping_fn=policy_of)
    train(record(config, stream, address=daemon.address))

    dataset = daemon.dataset(stream)
    tables = dataset.read()
    # The old stack's batches repeat the rows of `brief` after it has left.
    sampled = counted(map(np.load, tmp_path.glob("*.npy"))).keys()
    stored = counted(rows["obs"] for rows in tables.values())
    assert set(stored.values()) == {1}
    # The new stack's episodes can lack the last move of `slow`.
    assert {(t, own) for _, t, own in stored.keys() ^ sampled} <= ({(9, 103)} if stack == "new" else set())
    assert dataset.observation_space == {"default_policy": OBSERVATIONS, "others": OBSERVATIONS}
    assert set(tables["others"]["agent_id"]) == {"slow", "late", "brief"}
    assert set(tables["others"]["eps_id"]) == set(tables["default_policy"]["eps_id"])
    for module, rows in tables.items():
        assert_one_id_an_episode(rows)
        assert set(rows["module_id"]) == set(map(policy_of, rows["agent_id"])) == {module}
        assert list(rows["agent_id"]) == [Turns.TURNS[int(own) // 100][0] for own in rows["obs"][:, 2]]
        np.testing.assert_array_equal(rows["t"], rows["obs"][:, 2] % 100)
        given = ~(rows["terminateds"] & (rows["agent_id"] == "slow"))
        np.testing.assert_array_equal(rows["new_obs"][given, 2] % 100, rows["t"][given] + 1)
        if stack == "new":
            np.testing.assert_array_equal(rows["env_t"], rows["obs"][:, 1])
            np.testing.assert_array_equal(rows["new_obs_missing"], ~given)
        else:
            np.testing.assert_array_equal(rows["env_t"][given], rows["new_obs"][given, 1] - 1)


@STACKS
def test_a_local_runner_records_a_recurrent_policy_and_evaluation_on_request(stack, daemon, stream):
    config = ppo(stack, Counting).evaluation(evaluation_interval=1, evaluation_duration=2).debugging(seed=0)
    recurrent = {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 3}
    options = {"address": daemon.address, "evaluation": f"{stream}-eval", "infos": False}
    if stack == "new":
        config.rl_module(model_config=recurrent).callbacks(on_sample_end=RecordingCallback(stream, **options))
    else:
        config.training(model=recurrent).offline_data(output=output(stream, **options), output_write_episodes=False)
    steps = sum(train(config, 1)["num_env_steps_sampled_lifetime"] for _ in range(2))

    rows = daemon.dataset(stream).read()
    assert len(rows["t"]) == steps
    assert_one_id_an_episode(rows)  # though both runs had one seed
    assert next(leaves(rows["state_out" if stack == "new" else "state_out_0"])).shape[-1] == 4
    assert "infos" not in rows
    assert len(daemon.dataset(f"{stream}-eval").episodes(finished=True)) == 4


class Nested(TransformObservation):
    def __init__(self, config=None):
        space = spaces.Dict(seen=OBSERVATIONS, tail=spaces.Box(0, 1, (2,)))
        super().__init__(Counting(), lambda obs: {"seen": obs, "tail": np.ones(2, np.float32)}, space)


@STACKS
def test_flattened_observations_get_the_space_that_they_are_in(stack, daemon, stream):
    config = ppo(stack, Nested).env_runners(env_to_module_connector=lambda *_, **__: FlattenObservations())
    train(record(config, stream, address=daemon.address), 1)
    dataset = daemon.dataset(stream)
    rows = dataset.read()
    assert dataset.observation_space.shape == rows["obs"].shape[1:] == (5,)
    np.testing.assert_array_equal(rows["new_obs"][:, 1], rows["t"] + 1)


@pytest.mark.no_cluster
@pytest.mark.parametrize("lookback", [1, 4])
def test_agents_keep_their_steps_wherever_a_chunk_ends(daemon, stream, lookback):
    config = ppo("new", Turns).env_runners(num_envs_per_env_runner=1, episode_lookback_horizon=lookback)
    config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    runner = MultiAgentEnvRunner(config=record(config, stream, address=daemon.address))
    chunks = [chunk for steps in [1] * 13 + [5] * 13 for chunk in runner.sample(num_timesteps=steps)]
    # RLlib drops the last move of `slow` from an episode that is cut after that move.
    dropped = sum(chunk.is_done and "slow" not in chunk.agent_episodes for chunk in chunks)
    dataset = daemon.dataset(stream)
    rows = dataset["shared"].read()
    assert len(dataset) == sum(chunk.agent_steps() for chunk in chunks) + dropped
    np.testing.assert_array_equal(rows["env_t"], rows["obs"][:, 1])
    np.testing.assert_array_equal(rows["t"], rows["obs"][:, 2] % 100)
    np.testing.assert_array_equal(rows["new_obs_missing"], rows["terminateds"] & (rows["agent_id"] == "slow"))
    assert rows["new_obs_missing"].any()


@pytest.mark.no_cluster
def test_a_policy_whose_id_is_no_module_id_is_stored_as_import_stores_it(daemon, stream):
    config = ppo("new", Turns).multi_agent(policies={"red team"}, policy_mapping_fn=lambda *_, **__: "red team")
    MultiAgentEnvRunner(config=record(config, stream, address=daemon.address)).sample(num_timesteps=5)
    assert set(daemon.dataset(stream)[of_policy("red team")].read()["module_id"]) == {"red team"}


def test_agents_that_share_the_old_stacks_default_policy_are_one_table(daemon, stream):
    train(record(ppo("old", Turns), stream, address=daemon.address), 1)
    rows = daemon.dataset(stream).read()
    assert set(rows["agent_id"]) == {"steady", "slow", "late", "brief"}
    np.testing.assert_array_equal(rows["t"], rows["obs"][:, 2] % 100)


@pytest.mark.no_cluster
def test_record_keeps_the_users_function_and_twice_is_once(daemon, stream):
    calls = []
    config = ppo("new", Counting).callbacks(on_sample_end=lambda samples, **_: calls.append(sum(map(len, samples))))
    config.env_runners(episodes_to_numpy=False)
    for _ in range(2):
        assert record(config, stream, address=daemon.address) is config
    SingleAgentEnvRunner(config=config).sample(num_timesteps=30)
    assert calls == [len(daemon.dataset(stream))]


@pytest.mark.no_cluster
@pytest.mark.parametrize("bulk", [False, True])
def test_the_writer_takes_rllibs_batches_compressed_and_leaves_them_so(daemon, stream, bulk):
    obs = {"image": np.arange(24, dtype=np.uint8).reshape(3, 2, 4), "speed": np.float32([[1], [2], [3]])}
    columns = {"rewards": np.ones(3), "seq_lens": np.array([2, 1]), "state_in_0": np.zeros((2, 4))}
    batch = SampleBatch(columns | {"obs": dict(obs), "note": np.array(["a", "b", "c"])}).compress(bulk)
    with daemon.writer(stream) as writer:
        writer.write(batch)
        writer.write(MultiAgentBatch({"default_policy": batch}, 3))
        writer.write(SampleBatch())
        with pytest.raises(rolloutd.ColumnError, match="padded"):
            writer.write(SampleBatch(columns).right_zero_pad(2))
    rows = daemon.dataset(stream).read()
    assert list(rows) == ["rewards", "obs", "note", "run_id", "written_at"]
    np.testing.assert_array_equal(rows["obs"]["image"], np.tile(obs["image"], (2, 1, 1)))
    assert np.asarray(batch["obs"]["image"]).dtype.kind == "U"
