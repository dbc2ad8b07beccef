"""The real `TensorDict`, whose length and iteration go by rows, as a batch, a sample and a column."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

from rolloutd.columns import trees


def steps():
    rows = [
        TensorDict(obs={"x": torch.full((2,), float(t), requires_grad=True)}, action=torch.tensor(t), note=f"step {t}")
        for t in range(3)
    ]
    return torch.stack(rows)


WAYS = {
    "write": lambda writer: writer.write(steps()),
    "append": lambda writer: [writer.append(row) for row in steps()],
    "lazy stack": lambda writer: writer.write(lazy_stack(list(steps()))),
    "inside a dict": lambda writer: writer.write({key: steps()[key] for key in ("obs", "action", "note")}),
    "a row each": lambda writer: writer.write(
        {key: [row[key] for row in steps()] for key in ("obs", "action", "note")}
    ),
    "episode": lambda writer: writer.episode().write(steps()),
    "rollout": lambda writer: writer.write_rollout(steps().unsqueeze(1)),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_call_takes_one(daemon, stream, way):
    with daemon.writer(stream) as writer:
        WAYS[way](writer)
    rows = daemon.dataset(stream).read(["obs", "action", "note"])
    assert rows["obs"]["x"].dtype == np.float32
    assert trees.map(np.ndarray.tolist, rows) == {
        "obs": {"x": [[0, 0], [1, 1], [2, 2]]},
        "action": [0, 1, 2],
        "note": ["step 0", "step 1", "step 2"],
    }


def test_a_lazy_stack_keeps_the_keys_and_lengths_that_differ_by_row(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write(lazy_stack([TensorDict(a=torch.ones(2), b=torch.tensor(7)), TensorDict(a=torch.ones(3))]))
    rows = daemon.dataset(stream).read()
    assert ([row.tolist() for row in rows["a"]], rows["b"].tolist()) == ([[1, 1], [1, 1, 1]], [7, None])
