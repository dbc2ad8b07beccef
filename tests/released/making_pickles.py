"""Makes the pickles in `v1_pickles/`, with version 1 on the path: `python -m tests.released.making_pickles`."""

import contextlib
import os
import pickle
import tempfile
from pathlib import Path
from unittest import mock

from gymnasium import spaces

import rolloutd
from tests.support.daemons import Daemon

PICKLES = Path(__file__).parent / "v1_pickles"
# A pickle names its files and its socket in full. These paths lead to whichever folder the process runs in.
TESTS = Path(__file__).parent.parent
OUTPUT = "/proc/self/cwd/released/v1/output"
RLLIB_SAMPLES = "/proc/self/cwd/rllib/samples"
SOCKET = "/proc/self/cwd/rolloutd.sock"


def _after_one(iterator):
    next(iterator)
    return iterator


def readers():
    vectors = rolloutd.Dataset(f"{OUTPUT}/parquet/vectors", include_discarded=True)
    two_logs = rolloutd.Dataset([f"{OUTPUT}/parquet/vectors", f"{OUTPUT}/sparse/vectors"], include_discarded=True)
    rllib_json = rolloutd.Dataset(f"{RLLIB_SAMPLES}/jsonwriter_cartpole")
    return {
        "dataset": rolloutd.Dataset(f"{OUTPUT}/parquet/vectors"),
        "filtered": vectors.filter(actions=1),
        "modules": rolloutd.Dataset(f"{OUTPUT}/json/agents"),
        "values": rolloutd.Dataset(f"{OUTPUT}/parquet/values"),
        "spaces": rolloutd.Dataset(f"{OUTPUT}/parquet/spaces"),
        "space": rolloutd.Dataset(f"{OUTPUT}/parquet/spaces").observation_space,
        "rllib_json": rllib_json,
        "rllib_parquet": rolloutd.Dataset(f"{RLLIB_SAMPLES}/new_rows_cartpole"),
        "rllib_batches": _after_one(rllib_json.batches(4)),
        "batches": _after_one(vectors.batches(2)),
        "shuffled": _after_one(vectors.batches(2, shuffle=True, seed=1, transform="copy.copy")),
        "shards": [_after_one(shard) for shard in vectors.sample(1, num_shards=2, shuffle=False)],
        "episodes": vectors.episodes(),
        "episode": vectors.episode(1),
        "replay": rolloutd.Replay(vectors, 10, seed=0),
        "follower": _after_one(two_logs.follow(timeout=0)),
    }


def _writers(daemon):
    options = {"metadata": {"seed": 7}, "observation_space": spaces.Discrete(9)}
    options["columns"] = {"tokens": rolloutd.Column(ragged=True)}
    with contextlib.chdir(os.path.dirname(daemon.address)), rolloutd.Writer("s", SOCKET, **options) as writer:
        yield "writer", pickle.dumps(writer)
        yield "async_writer", pickle.dumps(rolloutd.AsyncWriter("s", SOCKET, **options))


def main():
    PICKLES.mkdir()
    # Readers also note where a link leads, which would be this checkout.
    with contextlib.chdir(TESTS), mock.patch("os.path.realpath", str):
        objects = readers()
        pickles = {name: pickle.dumps(value) for name, value in objects.items()}
    (PICKLES / "cursor.txt").write_text(objects["follower"].cursor)
    with (
        tempfile.TemporaryDirectory() as root,
        contextlib.closing(Daemon(root)) as daemon,
        mock.patch("socket.gethostname", return_value="host"),
    ):
        pickles |= _writers(daemon.start())
    for name, data in pickles.items():
        (PICKLES / f"{name}.pickle").write_bytes(data)


if __name__ == "__main__":
    main()
