import re
from pathlib import Path

from tests.support.samples import numbered

PAGE = (Path(__file__).parents[1] / "docs/live.md").read_text()


def test_the_examples_run(make_daemon, tmp_path, monkeypatch, capsys):
    daemon = make_daemon(output={"path": str(tmp_path / "rollouts")}).start()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROLLOUTD_ADDRESS", daemon.address)
    with daemon.writer("cartpole") as writer, writer.episode() as episode:
        episode.write(numbered(0, 100))
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, names)
    assert [capsys.readouterr().out] == re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)
