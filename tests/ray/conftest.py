import os
import socket
from pathlib import Path

import numpy as np
import pytest

import rolloutd
from tests.support.samples import numbered


def _is_isolated():
    return (
        [name for _, name in socket.if_nameindex()] == ["lo"]
        and os.environ.get("RAY_USAGE_STATS_ENABLED") == "0"
        and (Path.home() / "ray_bootstrap_config.yaml").is_file()
    )


# At import, so before any test module can start Ray.
if not _is_isolated():
    raise pytest.UsageError("Ray asks cloud metadata addresses, so its tests run only through tests/ray/isolated")


def pytest_configure(config):
    config.addinivalue_line("markers", "no_cluster: the test uses Ray's libraries and starts no cluster")


@pytest.fixture(autouse=True)
def _cluster_unless_marked(request):
    if not request.node.get_closest_marker("no_cluster"):
        request.getfixturevalue("cluster")


@pytest.fixture(scope="session")
def cluster(_no_daemon_but_ours):
    # So that workers can import the tests' functions, and the same rolloutd as the tests.
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(Path(__file__).parents[2]), str(Path(rolloutd.__file__).parents[1])]
    )
    # By default the actors that read Parquet footers leave RLlib's offline training no CPU.
    os.environ["RAY_DATA_PARQUET_FOOTER_NUM_ACTORS"] = "1"
    import ray
    import ray.data
    import torch

    # The networks are tiny, and threads that wait for each other crawl on a busy machine.
    torch.set_num_threads(1)

    # More CPUs than a small machine has, so that tasks that wait for batches leave room for those that read them.
    ray.init(
        address="local",
        num_cpus=4,
        resources={"reader": 4, "mapper": 4},
        object_store_memory=512 << 20,
        include_dashboard=False,
        log_to_driver=False,
    )
    ray.data.DataContext.get_current().enable_progress_bars = False
    yield
    ray.shutdown()


@pytest.fixture(scope="session")
def hundred(daemon):
    """The folder of rows 0 to 99, in ten files with sparse `new_obs`. It is shared, so no test may change it."""
    with daemon.writer("sparse/hundred") as writer:
        writer.write(numbered(0, 100))
        writer.publish()
    return daemon.output / "sparse/hundred"


@pytest.fixture(scope="session")
def varied(daemon):
    """The folder of 20 rows with a column of every kind."""
    with daemon.writer("ten/varied") as writer:
        for n in range(20):
            writer.append(
                {
                    "index": n,
                    "obs": {"image": np.full((32, 32, 3), n, np.uint8), "pair": (np.float16(n), np.arange(3) > n % 3)},
                    "phase": np.complex64(n + 1j),
                    "nothing": np.zeros((0, 2), np.float32),
                    "tokens": list(range(n % 4 + 1)),
                    "text": f"é{n}",
                    "blob": b"\0" * n,
                    "infos": {"lives": np.int32(n), "seen": (1, "a")} if n % 2 else {},
                }
            )
        writer.publish()
    return daemon.output / "ten/varied"


@pytest.fixture(scope="session")
def agents(daemon):
    """The folder of 40 rows of module `predator` and 20 of `prey`."""
    with daemon.writer("ten/agents") as writer:
        writer.write(numbered(0, 40), module_id="predator")
        writer.write(numbered(0, 20, shape=(2,)), module_id="prey")
        writer.publish()
    return daemon.output / "ten/agents"
