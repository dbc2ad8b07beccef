import re
from pathlib import Path

import gymnasium
import numpy as np

import rolloutd

PAGE = (Path(__file__).parents[1] / "docs/curating.md").read_text()


def test_the_examples_run(daemon, stream, tmp_path, monkeypatch):
    for seed in range(2):
        with rolloutd.record(
            gymnasium.make("CartPole-v1"), stream, address=daemon.address, metadata={"seed": seed}
        ) as env:
            env.reset(seed=seed)
            env.action_space.seed(seed)
            for _ in range(3000):
                if any(env.step(env.action_space.sample())[2:4]):
                    env.reset()
    daemon.publish(stream)
    monkeypatch.chdir(tmp_path)
    Path("rollouts").mkdir()
    Path("rollouts/cartpole").symlink_to(daemon.output / stream)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, names)
    assert names["best"].episodes().returns.min() >= 20 > names["dataset"].episodes().returns.min()
    assert np.allclose(names["scaled"].episodes().returns, names["best"].episodes().returns / 100)
    assert np.abs(names["normalized"].mean(axis=0)).max() < 1
