"""RLlib's own algorithms train from the daemon's files, and from the exports that `train_from` asks for."""

import sys

import gymnasium
import numpy as np
import pyarrow.fs
import pytest
from gymnasium import spaces
from ray.rllib.algorithms.bc import BC, BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.iql import IQLConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.offline.json_reader import JsonReader

import rolloutd
from rolloutd.rllib.training import train_from
from tests.ray.configs import exported, items, old_stack, train_batch
from tests.rllib.truth import SAMPLES
from tests.support.evolved import expected, publish_evolved, written
from tests.support.exports import episode, export, publish

no_cluster = pytest.mark.no_cluster


class Lamps(gymnasium.Env):
    """A picture that is bright or dark, and a reward for saying which."""

    observation_space = spaces.Box(0, 255, (42, 42, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def __init__(self, config=None):
        pass

    def _look(self):
        self.lit = int(self.np_random.integers(2))
        return np.full((42, 42, 3), 200 * self.lit, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._look(), {}

    def step(self, action):
        self.t, reward = self.t + 1, float(action == self.lit)
        return self._look(), reward, self.t == 10, False, {"t": self.t}


def play(daemon, stream, env, policy, steps, **extras):
    env = rolloutd.record(env, stream, address=daemon.address)
    obs, _ = env.reset(seed=0)
    for _ in range(steps):
        env.add(**extras)
        obs, _, terminated, truncated, _ = env.step(policy(obs))
        if terminated or truncated:
            obs, _ = env.reset()
    env.close()
    daemon.publish(stream)
    return daemon.output / stream


@pytest.fixture(scope="module")
def cartpole(daemon):
    return play(daemon, "expert", gymnasium.make("CartPole-v1"), lambda obs: 0, 50)


@pytest.fixture(scope="module")
def lamps(daemon):
    """With byte cells, and with extra columns that RLlib cannot take."""
    return play(daemon, "lamps", Lamps(), lambda obs: int(obs.any()), 200, tokens=[1, 2], blob=b"\0")


def best_return(config, goal, rounds, updates):
    """Trains until an evaluation is above the goal."""
    algorithm, best = config.debugging(seed=0).build_algo(), -np.inf
    try:
        for _ in range(rounds):
            for _ in range(updates):
                algorithm.train()
            if (best := max(best, algorithm.evaluate()["env_runners"]["episode_return_mean"])) > goal:
                break
    finally:
        algorithm.stop()
    return best


def evaluated(config, env):
    """On request only, with the policy's likeliest actions."""
    config.environment(env).reporting(metrics_num_episodes_for_smoothing=3)
    return config.evaluation(evaluation_interval=10**6, evaluation_duration=3, evaluation_config={"explore": False})


def test_bc_learns_from_images_in_byte_cells_through_a_filesystem(lamps):
    config = evaluated(BCConfig(), Lamps).training(lr=1e-2, train_batch_size_per_learner=50)
    config.offline_data(map_batches_kwargs={"concurrency": 1})
    config.rl_module(model_config={"conv_filters": [[4, 8, 8], [4, 6, 6]]})
    dataset = rolloutd.Dataset(lamps, filesystem=pyarrow.fs.LocalFileSystem())
    assert best_return(train_from(config, dataset), 9.9, rounds=20, updates=10) == 10


@no_cluster
def test_marwil_gets_images_from_the_episodes_that_it_is_sent_to(lamps, tmp_path):
    config = MARWILConfig().training(train_batch_size_per_learner=50)
    config.rl_module(model_config={"conv_filters": [[4, 8, 8], [4, 6, 6]]})
    folder = exported(config, lamps, "whole returns", tmp_path / "episodes")
    assert train_from(config, folder).input_read_batch_size == 5
    assert config.observation_space == Lamps.observation_space
    batch = train_batch(config, items(folder))
    assert (batch["obs"].dtype, set(np.unique(batch["obs"]))) == (np.float32, {0, 200})


@no_cluster
def test_each_stack_is_sent_to_its_own_format(cartpole, tmp_path):
    config = old_stack(BCConfig()).environment("CartPole-v1")
    lines = exported(config, cartpole, "old API stack", tmp_path / "json")
    assert train_from(config, lines).input_ == [str(file) for file in sorted(lines.iterdir())]
    assert config.action_space == spaces.Discrete(2)
    with pytest.raises(rolloutd.DatasetError, match=r"new API stack .* --format parquet"):
        train_from(BCConfig(), lines)


@no_cluster
def test_sparse_files_are_exported_unless_new_obs_is_not_wanted(daemon, tmp_path):
    source = play(daemon, "sparse/lamps", Lamps(), lambda obs: 0, 20)
    folder = exported(BCConfig(), source, "sparse new_obs", tmp_path / "full")
    config = BCConfig().environment(observation_space=Lamps.observation_space, action_space=Lamps.action_space)
    assert train_from(config, folder).input_ == [str(folder)]
    assert {"obs", "new_obs"} <= set(config.input_read_method_kwargs["columns"])
    config = train_from(BCConfig().offline_data(ignore_final_observation=True), source)
    assert "new_obs" not in config.input_read_method_kwargs["columns"]


@no_cluster
def test_other_end_flags_are_sent_to_an_export_that_rllib_reads_rightly(make_daemon, tmp_path):
    columns = episode(0, 3, end="truncateds")
    columns["dones"] = columns.pop("terminateds") | columns["truncateds"]
    given = {"observation_space": spaces.Box(0, 255, (4,)), "action_space": spaces.Discrete(2)}
    source = publish(make_daemon().start(), "flags", [columns], **given)
    folder = exported(BCConfig(), source, "needs the column 'terminateds'", tmp_path / "out")
    config = train_from(BCConfig().environment(**given), folder)
    assert "terminateds" in config.input_read_method_kwargs["columns"]

    source = publish(make_daemon(output={"format": "json"}).start(), "flags", [columns], **given)
    with pytest.warns(rolloutd.DatasetWarning, match="--format json"):
        train_from(old_stack(BCConfig()), source)
    export(source, "--format", "json", "--output", tmp_path / "json")
    batch = JsonReader(str(tmp_path / "json")).next()
    assert (batch["terminateds"][-1], batch["truncateds"][-1]) == (False, True)


@no_cluster
def test_rows_that_the_dataset_hides_never_reach_rllib(daemon, tmp_path):
    source = play(daemon, "ten/lamps", Lamps(), lambda obs: 0, 20)
    with pytest.raises(rolloutd.DatasetError, match="leaves some out"):
        train_from(BCConfig(), rolloutd.Dataset(source).filter(t=0))
    with daemon.writer("ten/lamps") as writer:
        writer.label(rolloutd.Dataset(source).read("eps_id")["eps_id"][0], discard=True)
        writer.publish()
    assert train_from(BCConfig(), source).input_ == [str(daemon.files("ten/lamps")[1])]


@no_cluster
def test_multi_agent_data_is_taken_a_module_at_a_time(make_daemon):
    daemon = make_daemon(streams={"lines": {"format": "json"}}).start()
    steps = {"obs": np.ones((2, 1)), "actions": [0, 1], "rewards": [0, 1], "new_obs": np.ones((2, 1))}
    for stream in ("rows", "lines"):
        with daemon.writer(stream, observation_space=spaces.Box(0, 1), action_space=spaces.Discrete(2)) as writer:
            for module in ("cat", "mouse"):
                writer.write(steps | {"terminateds": [False, True]}, module)
    with pytest.raises(rolloutd.UsageError, match=r"dataset\['cat'\]"):
        train_from(BCConfig(), daemon.dataset("rows"))
    assert train_from(BCConfig(), daemon.dataset("rows")["cat"]).input_ == [str(daemon.output / "rows/module=cat")]
    config = old_stack(BCConfig()).environment(observation_space=spaces.Box(0, 1), action_space=spaces.Discrete(2))
    folder = exported(config, daemon.dataset("lines")["cat"], "--module cat", daemon.root / "cat")
    assert len(train_from(config, folder).input_) == 1


@no_cluster
def test_what_rllibs_defaults_cannot_take_is_named(daemon, hundred):
    lake = play(daemon, "lake", gymnasium.make("FrozenLake-v1"), lambda obs: 0, 5)
    with pytest.raises(rolloutd.DatasetError, match=r"no Discrete.* --flatten"):
        train_from(BCConfig(), lake)
    with pytest.raises(rolloutd.DatasetError, match="needs the columns"):
        train_from(BCConfig().offline_data(ignore_final_observation=True), hundred)
    with pytest.raises(rolloutd.UsageError, match="AlgorithmConfig"):
        train_from({}, lake)


@no_cluster
def test_a_second_call_keeps_nothing_of_the_first_data(lamps, cartpole):
    config = train_from(BCConfig(), lamps).offline_data(dataset_num_iters_per_learner=7)
    again, fresh = train_from(config, cartpole), train_from(BCConfig(), cartpole)
    for name in ("input_", "input_read_method_kwargs", "observation_space", "_learner_connector"):
        assert getattr(again, name) == getattr(fresh, name)
    assert again.dataset_num_iters_per_learner == 7


@no_cluster
@pytest.mark.parametrize("sample", ["new_rows_cartpole", "new_rows_cartpole_unpacked"])
def test_rllibs_own_rows_are_taken_as_they_are(sample):
    config = train_from(BCConfig().environment("CartPole-v1"), SAMPLES / sample)
    assert {"obs", "new_obs"} <= set(config.input_read_method_kwargs["columns"])


@no_cluster
@pytest.mark.parametrize("how", ["ten", "json"])
def test_columns_that_differ_between_files_reach_rllib_only_through_an_export(daemon, stream, tmp_path, how):
    given = {"observation_space": spaces.Box(0, 400, (2,)), "action_space": spaces.Discrete(2)}
    source = publish_evolved(daemon, f"{how}/{stream}", **given)
    config = old_stack(BCConfig()) if how == "json" else BCConfig()
    folder = exported(config, source, "differ between the files", tmp_path / "export")
    assert train_from(config.environment(**given), folder).input_ != "sampler"
    got = rolloutd.Dataset(folder).read()
    assert not {"logp", "value"} & set(got)
    assert got["obs"][np.argsort(got["index"])].tolist() == expected()["obs"].tolist()


@no_cluster
def test_an_added_column_that_training_does_not_need_is_left_out(daemon, stream):
    with daemon.writer(stream, observation_space=spaces.Box(0, 400, (2,)), action_space=spaces.Discrete(2)) as writer:
        writer.write(written(0, 12))
        writer.publish()
    with daemon.writer(stream, evolve=True) as writer:
        writer.write(written(24, 36) | {"value": np.ones(12)})
        writer.publish()
    with pytest.warns(rolloutd.DatasetWarning, match=r"\['value'\] differ between the files.* --having value"):
        config = train_from(BCConfig(), daemon.output / stream)
    assert "value" not in config.input_read_method_kwargs["columns"]


@no_cluster
def test_algorithms_that_ignore_the_data_are_refused(cartpole):
    with pytest.raises(rolloutd.UsageError, match=r"DQN .* ignores offline data; use BC, MARWIL, IQL or CQL"):
        train_from(DQNConfig(), cartpole)
    with pytest.raises(rolloutd.UsageError, match="IQL only on its new API stack"):
        train_from(old_stack(IQLConfig()), cartpole)


class OwnCloning(BC):
    pass


@no_cluster
@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: old_stack(DQNConfig()), "not been run with DQN on RLlib's old"),
        (lambda: BCConfig(OwnCloning), "not been run with OwnCloning on RLlib's new"),
        (lambda: old_stack(BCConfig()).framework("tf2"), "not been run with 'tf2'"),
        (lambda: IQLConfig().rl_module(model_config={"use_lstm": True}), "recurrent module only for BC and MARWIL"),
        (lambda: CQLConfig().training(n_step=3), "set n_step=1"),
    ],
)
def test_what_has_not_been_run_is_warned_of(daemon, stream, make, problem):
    config = make()
    stream = stream if config.enable_rl_module_and_learner else f"json/{stream}"
    source = play(daemon, stream, gymnasium.make("CartPole-v1"), lambda obs: 0, 5)
    with pytest.warns(rolloutd.DatasetWarning, match=problem):
        train_from(config, source)


@no_cluster
def test_another_release_of_ray_is_warned_of(cartpole, monkeypatch, recwarn):
    train_from(BCConfig(), cartpole)
    assert not [warning for warning in recwarn if warning.category is rolloutd.DatasetWarning]
    monkeypatch.setattr("ray.__version__", "2.610.0")
    with pytest.warns(rolloutd.DatasetWarning, match=r"tested with RLlib 2\.61, and this is 2\.610\.0") as caught:
        train_from(BCConfig(), cartpole)
    assert caught[0].filename == __file__


@no_cluster
def test_a_missing_decoder_is_named_before_training(cartpole, tmp_path, monkeypatch):
    export(cartpole, "--format", "episodes", "--output", tmp_path)
    monkeypatch.setitem(sys.modules, "msgpack_numpy", None)
    with pytest.raises(rolloutd.UsageError, match=r"rolloutd\[rllib\]"):
        train_from(MARWILConfig(), tmp_path)
