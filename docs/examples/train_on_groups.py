"""A toy language model learns from groups of completions, which a worker in another process rewards.

python train_on_groups.py
"""

import itertools
import multiprocessing

import numpy as np

import rolloutd

# Token 0 ends a completion. The right completion of prompt p is token p + 1, alone.
PROMPTS, TOKENS, MAX_TOKENS, GROUP, ROUNDS = 3, 4, 4, 8, 60


def open_stream():
    return rolloutd.Dataset("rollouts/groups", allow_empty=True)


def reward():
    """It knows each completion only by its request's id."""
    done = 0
    with rolloutd.Writer("groups", output="rollouts", linger=0) as writer, open_stream().follow(live=True) as rows:
        while done < ROUNDS * PROMPTS * GROUP:
            batch = next(rows)
            pairs = zip(batch["prompt"], batch["tokens"], strict=True)
            rewards = [float(tokens[0] == prompt + 1) - 0.1 * abs(len(tokens) - 2) for prompt, tokens in pairs]
            writer.label(batch["eps_id"], reward=rewards)
            done += len(rewards)


def probabilities(logits):
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def complete(logits, rng):
    tokens = []
    while len(tokens) < MAX_TOKENS and tokens[-1:] != [0]:
        tokens.append(rng.choice(TOKENS, p=probabilities(logits[len(tokens)])))
    return np.int32(tokens)


def update(logits, group):
    """REINFORCE, with the group's mean reward as the baseline."""
    own, tokens = logits[group["prompt"][0]], group["tokens"]
    advantages = (group["reward"] - group["reward"].mean())[:, None] * ~group["tokens_is_pad"]
    length = tokens.shape[1]
    own[:length] += np.einsum("rt,rtv->tv", advantages, np.eye(TOKENS)[tokens] - probabilities(own[:length]))


def main():
    logits, rng, means = np.zeros((PROMPTS, MAX_TOKENS, TOKENS)), np.random.default_rng(0), []
    worker = multiprocessing.get_context("spawn").Process(target=reward, daemon=True)
    columns = {"tokens": rolloutd.Column("int32", ragged=True)}
    with (
        rolloutd.Writer("groups", output="rollouts", columns=columns, linger=0) as writer,
        open_stream().groups(by="group", size=GROUP, labels=["reward"], pad=0, live=True, timeout=60) as groups,
    ):
        worker.start()
        for number in range(ROUNDS):
            for prompt, member in itertools.product(range(PROMPTS), range(GROUP)):
                name = f"round-{number}/prompt-{prompt}"
                row = {"group": name, "prompt": prompt, "tokens": complete(logits[prompt], rng)}
                writer.episode(f"{name}/{member}").append(row)
            for group in itertools.islice(groups, PROMPTS):
                update(logits, group)
                means.append(group["reward"].mean())  # a real learner saves `groups.cursor` with its weights
        worker.join()
    print(f"{len(means)} groups; the mean reward went from {np.mean(means[:6]):.2f} to {np.mean(means[-6:]):.2f}")


if __name__ == "__main__":
    main()
