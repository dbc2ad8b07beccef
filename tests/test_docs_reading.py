import re
from pathlib import Path

import gymnasium

import rolloutd

PAGE = Path(__file__).parents[1] / "docs/reading.md"


def test_the_examples_run(daemon, stream, tmp_path, monkeypatch, capsys):
    for seed in range(2):
        env = rolloutd.record(
            gymnasium.make("CartPole-v1"), f"{stream}/cartpole", address=daemon.address, metadata={"seed": seed}
        )
        env.reset(seed=seed)
        env.action_space.seed(seed)
        env.writer.label(env.episode_id, success=True)
        for _ in range(500):
            if any(env.step(env.action_space.sample())[2:4]):
                env.reset()
        env.close()
    daemon.publish(f"{stream}/cartpole")
    (tmp_path / "rollouts").symlink_to(daemon.output / stream)
    monkeypatch.chdir(tmp_path)
    examples, names = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL), {}
    assert len(examples) == 6
    for example in examples:
        exec(example, names)
    assert capsys.readouterr().out.startswith("1000 (4,) Discrete(2)\n")
