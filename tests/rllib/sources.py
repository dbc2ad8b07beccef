"""Small files in RLlib's formats, with rows that can be told apart."""

import json

import numpy as np

from rolloutd.rllib.formats.packed import pack


def batch(start, stop, **changes):
    """Steps `start` to `stop` of episodes of five, whose ids no float holds."""
    steps = np.arange(start, stop)
    return {
        "type": "SampleBatch",
        "obs": pack(np.stack([steps, -steps], axis=1).astype(np.float32)),
        "actions": steps.tolist(),
        "rewards": [1.0] * len(steps),
        "terminateds": (steps % 5 == 4).tolist(),
        "eps_id": (2**60 + 1 + steps // 5).tolist(),
        "t": (steps % 5).tolist(),
    } | changes


def by_policy(**batches):
    policies = {name: {k: v for k, v in columns.items() if k != "type"} for name, columns in batches.items()}
    return {"type": "MultiAgentBatch", "count": 5, "policy_batches": policies}


def text(*records):
    return b"".join((r if isinstance(r, bytes) else json.dumps(r).encode()) + b"\n" for r in records)


def write(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text(*records))
    return path


def steps(dataset):
    return dataset.read("actions")["actions"].tolist()
