"""DQN in NumPy learns CartPole from two actors in other processes. Every step that it learns from is archived too.

python train_online.py
"""

import multiprocessing
import time

import gymnasium
import numpy as np

import rolloutd

SIZES = [(5, 64), (65, 64), (65, 2)]  # each layer's last row is its bias
BATCH, UPDATES_A_VERSION, STEPS_A_VERSION, GOAL = 128, 50, 200, 195


def layers(flat):
    parts = np.split(flat, np.cumsum([rows * columns for rows, columns in SIZES])[:-1])
    return [part.reshape(size) for part, size in zip(parts, SIZES, strict=True)]


def forward(weights, obs):
    """Every layer's output. The last is the actions' values."""
    outputs = [obs * np.float32([0.5, 0.5, 5, 0.5])]
    for number, layer in enumerate(layers(weights)):
        values = outputs[-1] @ layer[:-1] + layer[-1]
        outputs.append(values if number == len(SIZES) - 1 else np.maximum(values, 0))
    return outputs


def gradient(weights, target_weights, batch):
    rows = np.arange(BATCH)
    best = forward(weights, batch["new_obs"])[-1].argmax(axis=1)
    targets = batch["rewards"] + batch.discounts * forward(target_weights, batch["new_obs"])[-1][rows, best]
    *inputs, values = forward(weights, batch["obs"])
    error = np.zeros_like(values)
    error[rows, batch["actions"]] = (values[rows, batch["actions"]] - targets) / BATCH
    parts = []
    for layer, below in zip(reversed(layers(weights)), reversed(inputs), strict=True):
        parts.insert(0, np.vstack([below.T @ error, error.sum(axis=0)]).ravel())
        error = (error @ layer[:-1].T) * (below > 0)
    return np.concatenate(parts)


def act(seed, shared, version):
    weights, rng = np.frombuffer(shared, np.float32), np.random.default_rng(seed)
    with rolloutd.record(gymnasium.make("CartPole-v1"), "online", output="rollouts", linger=0.01) as env:
        obs, steps = env.reset(seed=seed)[0], 0
        while (current := version.value) >= 0:
            if steps >= (current + 5) * STEPS_A_VERSION:
                time.sleep(0.002)  # the actors keep pace with the learner
                continue
            explores = rng.random() < max(0.05, 1 - current / 20)
            env.add(policy_version=current)
            obs, _, *ends, _ = env.step(int(rng.integers(2) if explores else forward(weights, obs)[-1].argmax()))
            obs, steps = env.reset()[0] if any(ends) else obs, steps + 1


def evaluate(weights):
    env, total = gymnasium.make("CartPole-v1"), 0
    for seed in range(5):
        obs, ends = env.reset(seed=seed)[0], ()
        while not any(ends):
            obs, reward, *ends, _ = env.step(int(forward(weights, obs)[-1].argmax()))
            total += reward
    return total / 5


def learn(weights, version):
    dataset = rolloutd.Dataset("rollouts/online", allow_empty=True)
    columns = ["obs", "actions", "rewards", "new_obs"]
    limits = {"samples_per_insert": 16, "staleness": {"policy_version": 100}}
    with rolloutd.Replay(dataset, 100_000, columns=columns, live=True, **limits) as replay:
        replay.wait(min_size=1000, timeout=60)
        mean, square, score = np.zeros_like(weights), np.zeros_like(weights), 0
        while score < GOAL and version.value < 1000:
            target_weights = weights.copy()
            for _ in range(UPDATES_A_VERSION):
                step = gradient(weights, target_weights, replay.sample(BATCH, n_step=5, timeout=60))
                mean, square = 0.9 * mean + 0.1 * step, 0.99 * square + 0.01 * step**2
                weights -= 1e-3 * mean / (np.sqrt(square) + 1e-8)
            version.value += 1
            score = evaluate(weights) if version.value % 5 == 0 else 0
    return score


def main():
    context = multiprocessing.get_context("spawn")
    shared, version = context.RawArray("f", sum(rows * columns for rows, columns in SIZES)), context.RawValue("q", 0)
    weights = np.frombuffer(shared, np.float32)
    weights[:] = np.random.default_rng(0).normal(0, 0.15, len(weights))
    actors = [context.Process(target=act, args=(seed, shared, version)) for seed in range(2)]
    # A writer starts the private daemon, which the learner then finds. It ends with the last writer.
    with rolloutd.Writer("online", output="rollouts"):
        for actor in actors:
            actor.start()
        try:
            score = learn(weights, version)
        finally:
            version.value = -1
            for actor in actors:
                actor.join()
    print(f"mean return {score:.0f}, from {len(rolloutd.Dataset('rollouts/online')):,} archived steps")


if __name__ == "__main__":
    main()
