"""Episodes to export, the command that does it, and plain readers for what it writes."""

import json

import click
import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from gymnasium import spaces

from rolloutd import Error
from rolloutd.cli import cli
from rolloutd.columns import trees
from rolloutd.columns.decode import select

IMAGE = (32, 32, 3)
NESTED = spaces.Dict(
    image=spaces.Box(0, 255, IMAGE, np.uint8), pair=spaces.Tuple([spaces.Box(0, 255, (3,)), spaces.Discrete(3)])
)


def export(*arguments, verb="export"):
    """What the command prints. It runs in this process, to be quick, so its errors are raised as they are."""
    result = CliRunner().invoke(cli, [verb, *map(str, arguments)], catch_exceptions=False, standalone_mode=False)
    return result.output


def refusal(*arguments, verb="export"):
    with pytest.raises((Error, click.ClickException)) as caught:
        export(*arguments, verb=verb)
    return str(caught.value)


def episode(number, steps, shape=(4,), dtype=np.float32, end="terminateds"):
    """Columns in which every value follows from the episode's number."""
    rng = np.random.default_rng(number)
    seen = (rng.random((steps + 1, *shape)) * 255).astype(dtype)
    is_last = np.arange(steps) == steps - 1
    return {
        "obs": seen[:-1],
        "actions": rng.integers(0, 2, steps),
        "rewards": rng.random(steps),
        "new_obs": seen[1:],
        "terminateds": is_last & (end == "terminateds"),
        "truncateds": is_last & (end == "truncateds"),
        "eps_id": np.full(steps, 2**62 + number),
        "t": np.arange(steps),
    }


def observations(columns):
    return trees.concat([columns["obs"], select(columns["new_obs"], slice(-1, None))])


def publish(daemon, stream, episodes, **options):
    """The folder of these episodes, which take turns to write three rows each."""
    with daemon.writer(stream, **options) as writer:
        for start in range(0, max(len(columns["rewards"]) for columns in episodes), 3):
            for columns in episodes:
                if start < len(columns["rewards"]):
                    writer.write(select(columns, slice(start, start + 3)))
        writer.publish()
    return daemon.output / stream


def nested(columns):
    """With observations of `NESTED`, made from images."""

    def observed(images):
        return {"image": images, "pair": (images[:, 0, 0].astype(np.float32), images[:, 0, 0, 0].astype(np.int64) % 3)}

    return columns | {name: observed(columns[name]) for name in ("obs", "new_obs")}


def records(folder):
    return [json.loads(line) for file in sorted(folder.glob("*.json")) for line in file.read_text().splitlines()]


def states(folder):
    """The episodes in episode files, by id."""
    items = pq.read_table(folder)["item"].to_pylist()
    return {state["id_"]: state for state in map(_with_arrays, map(msgspec.msgpack.decode, items))}


def _with_arrays(value):
    if isinstance(value, list):
        return list(map(_with_arrays, value))
    if not isinstance(value, dict):
        return value
    if b"nd" not in value:
        return {key: _with_arrays(inner) for key, inner in value.items()}
    values = np.frombuffer(value[b"data"], value[b"type"])
    return values.reshape(value[b"shape"]) if value[b"nd"] else values[0]
