import numpy as np
import pytest

from rolloutd.columns.decode import select
from tests.support.exports import IMAGE, episode, publish


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def images(daemon):
    """The folder and the episodes of a stream of byte cells with sparse `new_obs`, interleaved over several files."""
    episodes = [episode(n, steps, IMAGE, np.uint8) for n, steps in enumerate([14, 1, 8])]
    episodes.append(episode(3, 11, IMAGE, np.uint8, end="truncateds"))
    return publish(daemon, "sparse/export-images", episodes), episodes


@pytest.fixture(scope="session")
def flawed(daemon):
    """Episode 0 is whole, 1 unfinished, 2 without its step 3, 3 without its start, and 4 is discarded."""
    episodes = [episode(0, 5), episode(1, 4, end=None), episode(2, 7), episode(3, 6), episode(4, 5)]
    kept = [slice(None), slice(None), [0, 1, 2, 4, 5, 6], slice(2, None), slice(None)]
    folder = publish(daemon, "ten/export-flawed", list(map(select, episodes, kept)))
    with daemon.writer("ten/export-flawed") as writer:
        writer.label(2**62 + 4, discard=True)
        writer.publish()
    return folder, episodes


@pytest.fixture(scope="session")
def hunt(daemon):
    """Two episodes of 12 steps, with two agents of module `predator` throughout and one of `prey` in steps 0 to 4."""
    agents = {}
    with daemon.writer("sparse/export-hunt") as writer:
        for game in range(2):
            for seat, (agent, steps, shape) in enumerate([("wolf", 12, (4,)), ("fox", 12, (4,)), ("hare", 5, (2,))]):
                own = {"eps_id": np.full(steps, game), "env_t": np.arange(steps), "agent_id": [agent] * steps}
                agents[game, agent] = episode(3 * game + seat, steps, shape) | own
                writer.write(agents[game, agent], module_id="prey" if agent == "hare" else "predator")
        writer.publish()
    return daemon.output / "sparse/export-hunt", agents
