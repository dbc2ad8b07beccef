"""Synthetic rollouts for `bench`, and the two ways in which it writes them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    batch_rows: int
    # For each producer: enough for a few seconds, through the daemon and through plain pyarrow.
    batches: int
    baseline_batches: int

    def make(self, seed: int, count: int) -> Iterator[Columns]:
        """`count` batches, which repeat after far more bytes than any codec here looks back."""
        rng = np.random.default_rng(seed)
        steps = self.batch_rows * (16 if self.name == "image" else 500)
        obs = _frames(rng, steps + 1) if self.name == "image" else rng.normal(size=(steps + 1, 4)).astype(np.float32)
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


WORKLOADS = {
    "vector": Workload("vector", "4 float32, batches of 200", 200, 20_000, 10_000),
    "image": Workload("image", "4x84x84 uint8, batches of 64", 64, 1_000, 40),
}


def _frames(rng: np.random.Generator, count: int) -> NDArray[np.uint8]:
    """Stacks of four screens, on each of which five sprites have moved over a fixed maze."""
    maze = np.kron(rng.choice(np.array([0, 0, 87, 142], np.uint8), (28, 28)), np.ones((3, 3), np.uint8))
    screens = np.repeat(maze[None], count + 3, axis=0)
    paths = np.abs(np.cumsum(rng.integers(-2, 3, (count + 3, 5, 2)), axis=0) + rng.integers(0, 78, (5, 2))) % 78
    sprites = rng.integers(0, 256, (5, 6, 6), np.uint8)
    for screen, places in zip(screens, paths, strict=True):
        for sprite, (y, x) in zip(sprites, places, strict=True):
            screen[y : y + 6, x : x + 6] = sprite
    return np.stack([screens[shift : shift + count] for shift in range(4)], axis=1)


def through_daemon(batches: Iterator[Columns], address: str, stream: str) -> None:
    import rolloutd

    with rolloutd.Writer(stream, address, timeout=600) as writer:
        for columns in batches:
            writer.write(columns)


def through_pyarrow(batches: Iterator[Columns], folder: str) -> None:
    """What people write by hand: tensor columns, default settings, a file a process, no sync."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    writer = None
    for columns in batches:
        arrays = {
            name: pa.FixedShapeTensorArray.from_numpy_ndarray(column) if column.ndim > 1 else pa.array(column)
            for name, column in columns.items()
        }
        table = pa.table(arrays)
        writer = writer or pq.ParquetWriter(os.path.join(folder, f"{os.getpid()}.parquet"), table.schema)
        writer.write_table(table)
    if writer:
        writer.close()
