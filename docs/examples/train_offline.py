"""Offline Q-learning on CartPole, from the recorded steps of a noisy expert, in NumPy alone.

rolloutd run -- python train_offline.py    records the data first
python train_offline.py FOLDER             learns from a stream that is already there
"""

import argparse

import gymnasium
import numpy as np

import rolloutd

ENVS, STEPS, NOISE = 32, 2000, 0.7
FEATURES, ROUNDS, BATCH, N_STEP, GAMMA, RIDGE = 200, 60, 16384, 3, 0.98, 1e-2
EVALUATIONS = 20


def record(seed):
    """The expert mostly acts at random, so the data shows how poles fall as well as how they are caught."""
    rng = np.random.default_rng(seed)
    env = rolloutd.record(gymnasium.make_vec("CartPole-v1", ENVS), "noisy-cartpole", infos=False)
    obs, _ = env.reset(seed=seed)
    for _ in range(STEPS):
        expert = obs @ [0.1, 0.5, 10, 2] > 0
        obs, *_ = env.step(np.where(rng.random(ENVS) < NOISE, rng.integers(2, size=ENVS), expert))
    env.writer.publish()
    env.close()
    return "rollouts/noisy-cartpole"


class Agent:
    """Each action's value is linear in random features of the observation."""

    def __init__(self, scale, rng):
        self.frequencies = rng.normal(size=(len(scale), FEATURES)) / (3 * scale[:, None])
        self.phases = rng.uniform(0, 2 * np.pi, FEATURES)
        self.weights = np.zeros((FEATURES, 2))

    def features(self, obs):
        return np.cos((obs @ self.frequencies + self.phases).astype(np.float32)).astype(np.float64)

    def values(self, obs):
        return self.features(obs) @ self.weights

    def fit(self, obs, actions, targets):
        for action in (0, 1):
            own = self.features(obs[actions == action])
            gram = own.T @ own + RIDGE * np.eye(FEATURES)
            self.weights[:, action] = np.linalg.solve(gram, own.T @ targets[actions == action])


def train(dataset, seed):
    """Fitted Q-iteration. The discounts are zero after a fall, and not at the time limit."""
    replay = rolloutd.Replay(dataset, seed=seed, columns=["obs", "actions", "rewards", "new_obs"])
    agent = Agent(replay.sample(BATCH)["obs"].std(axis=0), np.random.default_rng(seed))
    for _ in range(ROUNDS):
        batch = replay.sample(BATCH, n_step=N_STEP, gamma=GAMMA)
        later = agent.values(batch["new_obs"]).max(axis=1).clip(0, 1 / (1 - GAMMA))
        agent.fit(batch["obs"], batch["actions"], batch["rewards"] + batch.discounts * later)
    return agent


def evaluate(agent, seed):
    env = gymnasium.make_vec("CartPole-v1", EVALUATIONS)
    obs, _ = env.reset(seed=seed)
    returns, is_running = np.zeros(EVALUATIONS), np.ones(EVALUATIONS, bool)
    while is_running.any():
        obs, rewards, terminated, truncated, _ = env.step(agent.values(obs).argmax(axis=1))
        returns += rewards * is_running
        is_running &= ~(terminated | truncated)
    return returns.mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Learn CartPole from recorded steps.")
    parser.add_argument("folder", nargs="?", help="recorded CartPole-v1; by default, record some")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    dataset = rolloutd.Dataset(options.folder or record(options.seed))
    print(f"recorded: {len(dataset)} samples, mean return {dataset.episodes(finished=True).returns.mean():.0f}")
    print(f"learned: mean return {evaluate(train(dataset, options.seed), options.seed + 1):.0f}")
