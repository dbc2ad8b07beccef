"""PPO on 64 CartPoles for three seeds, all recorded to one stream and then told apart.

rolloutd run -- python ppo.py
"""

import gymnasium
import numpy as np

import rolloutd

SEEDS = (0, 1, 2)
ENVS, STEPS, UPDATES, EPOCHS = 64, 64, 10, 8
GAMMA, LAMBDA, CLIP, LEARNING_RATE = 0.99, 0.95, 0.2, 1.0
SCALE = np.array([2.4, 1.0, 0.1, 1.0])


class Agent:
    """A logistic policy, and a value function that is linear in the observation and its squares."""

    def __init__(self):
        self.policy, self.critic = np.zeros(4), np.zeros(9)

    def p_right(self, obs):
        return 1 / (1 + np.exp(-(obs / SCALE) @ self.policy))

    def logp(self, obs, actions):
        p = self.p_right(obs)
        return np.log(np.where(actions == 1, p, 1 - p))

    def features(self, obs):
        return np.concatenate([obs, obs**2, np.ones_like(obs[..., :1])], axis=-1, dtype=np.float64)

    def value(self, obs):
        return self.features(obs) @ self.critic

    def update(self, obs, actions, old_logp, advantages):
        returns = advantages + self.value(obs)
        self.critic = np.linalg.lstsq(self.features(obs), returns, rcond=None)[0]
        advantages = (advantages - advantages.mean()) / advantages.std()
        for _ in range(EPOCHS):
            ratio = np.exp(self.logp(obs, actions) - old_logp)
            is_clipped = np.where(advantages > 0, ratio > 1 + CLIP, ratio < 1 - CLIP)
            weights = ~is_clipped * ratio * advantages * (actions - self.p_right(obs))
            self.policy += LEARNING_RATE * weights @ (obs / SCALE) / len(obs)


def estimate_advantages(errors, done):
    """GAE, from temporal-difference errors of shape [time, env]."""
    advantages, later = np.zeros_like(errors), 0.0
    for step in reversed(range(len(errors))):
        advantages[step] = later = errors[step] + GAMMA * LAMBDA * ~done[step] * later
    return advantages


def train(seed):
    env = rolloutd.record(gymnasium.make_vec("CartPole-v1", ENVS), "ppo", metadata={"seed": seed})
    agent, rng = Agent(), np.random.default_rng(seed)
    obs, _ = env.reset(seed=seed)
    done = np.zeros(ENVS, bool)
    for version in range(UPDATES):
        steps = []
        for _ in range(STEPS):
            actions = (rng.random(ENVS) < agent.p_right(obs)).astype(np.int64)
            logp, values = agent.logp(obs, actions), agent.value(obs)
            env.add(action_logp=logp, value=values, policy_version=version)
            new_obs, rewards, terminated, truncated, _ = env.step(actions)
            errors = rewards + GAMMA * ~terminated * agent.value(new_obs) - values
            # The step after an end is a reset. The recorder leaves it out, and so must the learner.
            is_transition, done = ~done, terminated | truncated
            steps.append((obs, actions, logp, errors, done, is_transition))
            obs = new_obs
        *inputs, errors, ends, keep = map(np.stack, zip(*steps, strict=True))
        agent.update(*(column[keep] for column in (*inputs, estimate_advantages(errors, ends))))
    env.writer.publish()
    env.close()


def compare_seeds():
    dataset = rolloutd.Dataset("rollouts/ppo")
    rows = dataset.read(["run_id", "policy_version", "t", "terminateds", "truncateds"])
    is_last = rows["terminateds"] | rows["truncateds"]
    for run_id, run in dataset.runs.items():
        ends = is_last & (rows["run_id"] == run_id)
        lengths, versions = rows["t"][ends] + 1, rows["policy_version"][ends]
        early, late = lengths[versions == 0].mean(), lengths[versions >= UPDATES - 3].mean()
        print(f"seed {run.metadata['seed']}: episodes grew from {early:.0f} to {late:.0f} steps")


if __name__ == "__main__":
    for seed in SEEDS:
        train(seed)
    compare_seeds()
