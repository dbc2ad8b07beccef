"""Rollouts for `bench`, and the two ways in which it writes them."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rolloutd

Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    observe: Callable[[np.random.Generator, int], NDArray[Any]]
    batch_rows: int
    distinct_batches: int
    # Each producer writes enough for a few seconds, through the daemon and through plain pyarrow.
    batches: int
    baseline_batches: int

    def make(self, seed: int, count: int) -> Iterator[Columns]:
        """`count` batches, which repeat after far more bytes than any codec here looks back."""
        rng = np.random.default_rng(seed)
        steps = self.batch_rows * self.distinct_batches
        obs = self.observe(rng, steps + 1)
        columns: Columns = {
            "obs": obs[:-1],
            "actions": rng.integers(0, 2, steps),
            "rewards": np.ones(steps, np.float32),
            "new_obs": obs[1:].copy(),
            "terminateds": rng.random(steps) < 0.02,
            "truncateds": np.zeros(steps, bool),
        }
        starts = range(0, steps, self.batch_rows)
        distinct = [{name: column[i : i + self.batch_rows] for name, column in columns.items()} for i in starts]
        return islice(cycle(distinct), count)


def _vectors(rng: np.random.Generator, count: int) -> NDArray[np.float32]:
    return rng.normal(size=(count, 4)).astype(np.float32)


def _frames(rng: np.random.Generator, count: int) -> NDArray[np.uint8]:
    """Stacks of four screens, on each of which five sprites have moved over a fixed maze."""
    maze = np.kron(rng.choice(np.array([0, 0, 87, 142], np.uint8), (28, 28)), np.ones((3, 3), np.uint8))
    screens = np.repeat(maze[None], count + 3, axis=0)
    paths = np.abs(np.cumsum(rng.integers(-2, 3, (count + 3, 5, 2)), axis=0) + rng.integers(0, 78, (5, 2))) % 78
    sprites = rng.integers(0, 256, (5, 6, 6), np.uint8)
    for screen, places in zip(screens, paths, strict=True):
        for sprite, (y, x) in zip(sprites, places, strict=True):
            screen[y : y + 6, x : x + 6] = sprite
    return _stacked(screens)


def _pacman(rng: np.random.Generator, count: int) -> NDArray[np.uint8]:
    """Random play, in grey, scaled down by averaging as the usual preprocessing does."""
    import ale_py
    import gymnasium

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    screens = []
    with gymnasium.make("ALE/MsPacman-v5", obs_type="grayscale") as env:
        height, width = env.reset(seed=int(rng.integers(1 << 31)))[0].shape
        rows, columns = (np.arange(84) * size // 84 for size in (height, width))
        area = np.outer(np.diff(rows, append=height), np.diff(columns, append=width))
        for action in rng.integers(0, 9, count + 3):
            screen, _, terminated, truncated, _ = env.step(action)
            screens.append(np.add.reduceat(np.add.reduceat(screen.astype(int), rows), columns, axis=1) // area)
            if terminated or truncated:
                env.reset()
    return _stacked(np.array(screens, np.uint8))


def _stacked(screens: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.stack([screens[shift : len(screens) - 3 + shift] for shift in range(4)], axis=1)


WORKLOADS = {
    "vector": Workload("vector", "4 float32, batches of 200", _vectors, 200, 500, 20_000, 10_000),
    "image": Workload("image", "4x84x84 uint8, batches of 64", _frames, 64, 16, 1_000, 40),
    "atari": Workload("atari", "Ms. Pac-Man, 4x84x84 uint8, batches of 64", _pacman, 64, 16, 1_000, 40),
}


def through_daemon(batches: Iterator[Columns], address: str, stream: str) -> None:
    with rolloutd.Writer(stream, address, timeout=600) as writer:
        for columns in batches:
            writer.write(columns)


def tensor_table(columns: Columns) -> Any:
    import pyarrow as pa

    tensor = pa.FixedShapeTensorArray.from_numpy_ndarray
    return pa.table({name: tensor(values) if values.ndim > 1 else pa.array(values) for name, values in columns.items()})


def through_pyarrow(batches: Iterator[Columns], folder: str) -> None:
    """What people write by hand: tensor columns, default settings, a file a process, no sync."""
    import pyarrow.parquet as pq

    writer = None
    for columns in batches:
        table = tensor_table(columns)
        writer = writer or pq.ParquetWriter(os.path.join(folder, f"{os.getpid()}.parquet"), table.schema)
        writer.write_table(table)
    if writer:
        writer.close()
