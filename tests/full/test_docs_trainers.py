"""The recipes of docs/trainers.md, with the real libraries, against what the environments gave."""

import re
from pathlib import Path

import d3rlpy
import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.data import SliceSampler
from torchrl.modules import QValueActor
from torchrl.objectives import DDPGLoss, DQNLoss, SoftUpdate

import rolloutd

PAGE = (Path(__file__).parents[2] / "docs/trainers.md").read_text()
D3RLPY, TORCHRL, SB3 = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
ENV_IDS = pytest.mark.parametrize("env_id", ["Pendulum-v1", "CartPole-v1"])


class Ending(gymnasium.Wrapper):
    """Episodes terminate, are truncated, or both, in turn. `log` has each step by the bytes of its observation."""

    def __init__(self, env, log):
        super().__init__(env)
        self.log, self.episodes = log, 0

    def reset(self, **options):
        self.obs, info = self.env.reset(**options)
        self.episodes, self.t = self.episodes + 1, 0
        return self.obs, info

    def step(self, action):
        obs, reward, _, _, info = self.env.step(action)
        self.t += 1
        is_last = self.t == 1 + self.episodes % 5
        terminated, truncated = is_last and self.episodes % 3 != 0, is_last and self.episodes % 3 != 1
        self.log[self.obs.tobytes()] = np.copy(action), reward, obs, terminated, truncated
        self.obs = obs
        return obs, reward, terminated, truncated, info


@pytest.fixture
def log(env_id, daemon, stream, tmp_path, monkeypatch):
    """Records interleaved episodes, the last of them unfinished, where the recipes look for them."""
    steps = {}
    members = gymnasium.vector.SyncVectorEnv([lambda: Ending(gymnasium.make(env_id), steps)] * 3)
    env = rolloutd.record(members, stream, address=daemon.address)
    env.reset(seed=0), env.action_space.seed(0)
    for number in range(60):
        actions = env.action_space.sample()
        # The first episodes have whole numbers for actions, which d3rlpy would take for discrete ones.
        env.step(actions.round() if number < 6 else actions)
    env.close(publish=True)
    (tmp_path / "rollouts").mkdir()
    (tmp_path / "rollouts/pendulum").symlink_to(daemon.output / stream)
    monkeypatch.chdir(tmp_path)
    assert {step[3:] for step in steps.values()} == {(False, False), (True, False), (False, True), (True, True)}
    return steps


def run(recipe):
    exec(recipe, names := {})
    return names


@ENV_IDS
def test_d3rlpy_gets_each_step_and_trains(log, env_id):
    names = run(D3RLPY)
    buffer, space, left = names["buffer"], names["space"], dict(log)
    for episode in buffer.episodes:
        for index in range(episode.transition_count):
            step = buffer.transition_picker(episode, index)
            action, reward, new_obs, terminated, _ = left.pop(step.observation.tobytes())
            assert (step.action.tolist(), step.reward.tolist()) == (action.ravel().tolist(), [reward])
            assert step.terminal == terminated
            assert terminated or step.next_observation.tobytes() == new_obs.tobytes()
    assert not left

    if env_id == "CartPole-v1":
        config = d3rlpy.algos.DiscreteCQLConfig()
    else:
        config = d3rlpy.algos.IQLConfig(action_scaler=d3rlpy.preprocessing.MinMaxActionScaler(space.low, space.high))
    algorithm = config.create()
    quietly = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    algorithm.fit(buffer, n_steps=3, n_steps_per_epoch=3, **quietly)
    assert space.contains(algorithm.predict(buffer.episodes[0].observations[:1])[0])


@pytest.mark.parametrize("env_id", ["Pendulum-v1"])
def test_d3rlpy_is_not_given_an_episode_with_a_hole(log, capsys):
    whole = rolloutd.Dataset("rollouts/pendulum")
    with_hole = [episode.id for episode in whole.episodes(min_length=3)]
    names = run(D3RLPY.replace('pendulum")', 'pendulum").filter(t=lambda t: t != 1)'))
    assert len(names["episodes"]) == len(whole.episodes()) - len(with_hole)
    assert sorted(map(int, re.findall(r"leaving out episode (\d+)", capsys.readouterr().out))) == sorted(with_hole)


@ENV_IDS
def test_torchrl_gets_each_step_and_trains(log, env_id):
    buffer, left = run(TORCHRL)["buffer"], dict(log)
    for step in buffer[:]:
        action, reward, new_obs, terminated, truncated = left.pop(step["observation"].numpy().tobytes())
        assert step["action"].tolist() == action.tolist()
        assert {name: value.tolist() for name, value in step["next"].items()} == {
            "observation": new_obs.tolist(),
            "reward": [float(np.float32(reward))],
            "terminated": [terminated],
            "truncated": [truncated],
            "done": [terminated or truncated],
        }
    assert not left

    if env_id == "CartPole-v1":
        actor = QValueActor(torch.nn.Linear(4, 2), in_keys=["observation"], action_space="categorical")
        loss = DQNLoss(actor, action_space="categorical")
    else:
        actor = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
        loss = DDPGLoss(
            actor, TensorDictModule(torch.nn.Bilinear(3, 1, 1), ["observation", "action"], ["state_action_value"])
        )
    SoftUpdate(loss, eps=0.9)
    sum(value for name, value in loss(buffer.sample()).items() if name.startswith("loss")).backward()
    assert any(parameter.grad is not None and parameter.grad.any() for parameter in loss.parameters())

    slices = type(buffer)(storage=buffer.storage, sampler=SliceSampler(slice_len=2, traj_key="episode"), batch_size=256)
    pairs = slices.sample().reshape(-1, 2)
    assert torch.equal(pairs["next", "observation"][:, 0], pairs["observation"][:, 1])


@ENV_IDS
def test_stable_baselines3_gets_each_step_and_trains(log, env_id):
    recipe, left = SB3, dict(log)
    if env_id == "CartPole-v1":
        recipe = re.sub(r".*scale_action.*\n", "", SB3).replace("SAC", "DQN").replace("Pendulum-v1", env_id)
    model = run(recipe)["model"]
    assert model.replay_buffer.size() == len(log)
    # These are the rows as the algorithm gets them, where a timeout does not count as done.
    rows = model.replay_buffer._get_samples(np.arange(len(log)))
    for index, obs in enumerate(rows.observations.numpy()):
        action, reward, new_obs, terminated, _ = left.pop(obs.tobytes())
        scale = 2 if env_id == "Pendulum-v1" else 1
        assert rows.actions[index].numpy() * scale == pytest.approx(action.ravel(), abs=1e-6)
        assert (rows.rewards[index].item(), rows.dones[index].item()) == (np.float32(reward), terminated)
        assert rows.next_observations[index].tolist() == new_obs.tolist()

    before = model.policy.parameters_to_vector()
    model.learn(4)
    assert (model.policy.parameters_to_vector() != before).any()
