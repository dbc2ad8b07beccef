import gymnasium
import numpy as np
import pytest

from tests.support.samples import numbered


def _steps(start, stop, source=0, shape=(4,)):
    """Episodes of five steps, whose rewards are their source."""
    rows = numbered(start, stop, source, shape)
    episode, t = np.divmod(rows["index"], 5)
    rest = {"eps_id": 1000 * source + episode, "t": t, "terminateds": t == 4, "rewards": rows["source"] * 1.0}
    return rows | rest | {"infos": [{"at": index} for index in range(start, stop)]}


@pytest.fixture
def steps():
    return _steps


@pytest.fixture
def fill(daemon, stream):
    """Writes three runs of 35 rows in turns, with labels. Gives the folder, and the runs' ids by source."""

    def write(prefix="ten/", modules=(None,), shape=(4,)):
        space = gymnasium.spaces.Box(0, 1e9, shape)
        writers = [
            daemon.writer(
                prefix + stream, metadata={"seed": source, "config": {"lr": source // 2}}, observation_space=space
            )
            for source in range(3)
        ]
        for start in range(0, 35, 7):
            for source, writer in enumerate(writers):
                for module in modules:
                    writer.write(_steps(start, start + 7, source, shape), module)
                writer.label(1000 * source + start // 7, score=start, note="first")
                writer.label(1000 * source + start // 7, note="second")
                writer.flush()
        for writer in writers:
            writer.close(publish=True)
        return daemon.output / (prefix + stream), [writer.run_id for writer in writers]

    return write
