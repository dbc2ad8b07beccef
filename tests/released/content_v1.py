"""What the files and the spool in `v1/` were given. Neither they nor these values may ever change.

The files have the first part. The spool has a pending cut of the second, and the third as batches.
"""

import hashlib

import numpy as np
from gymnasium import spaces

from rolloutd import Column
from rolloutd.columns.spaces.extra import FlexDict, Repeated, Simplex

PARTS = [range(6), range(6, 12), range(12, 18)]
METADATA = {"seed": 7, "betas": (0.9, float("inf"))}
# By the first part of a stream's name.
OUTPUTS = {
    "parquet": {},
    "json": {"format": "json"},
    "sparse": {"new_obs": "sparse"},
    "lz4": {"compression": "lz4"},
    "zstd": {"compression": "zstd"},
    "none": {"compression": "none"},
}
_DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "g", "c8", "c16"]


def _objects(values):
    return np.fromiter(values, object)


def _bits(rows, dtype, *shape):
    """Bit patterns that no release of any library can change."""
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    data = np.frombuffer(b"".join(hashlib.shake_128(bytes([row])).digest(size) for row in rows), np.uint8)
    return (data % 2 if np.dtype(dtype) == bool else data).view(dtype).reshape(len(rows), *shape)


def _arrays(rows):
    columns = {np.dtype(dtype).name: _bits(rows, dtype) for dtype in _DTYPES}
    columns |= {f"{name}_vector": _bits(rows, name, 3) for name in ("bool", "int16", "float16", "float64")}
    return columns | {"tensor": _bits(rows, "f4", 2, 3), "cell": _bits(rows, "u2", 5), "empty": _bits(rows, "f4", 0, 2)}


def _values(rows):
    index = np.array(rows)
    infos = [{}, {1: (None, b"\xff"), "$a": {2}}, {"x": np.float32("nan"), "y": np.eye(2, dtype=np.int8), "z": 2**70}]
    return {
        "text": _objects("é\0😀" * (row % 3) for row in rows),
        "bytes": _objects(bytes(range(row)) for row in rows),
        "infos": _objects(infos[row % 3] for row in rows),
        "tokens": _objects(np.arange(row % 4, dtype=np.int32) for row in rows),
        "maybe": _objects(np.float64(row) if row % 2 else None for row in rows),
        "maybe_image": _objects(np.full((32, 32), row, np.uint8) if row % 2 else None for row in rows),
        "chat": _objects([{"role": "user", "text": str(row)}] * (row % 3) for row in rows),
        "nested": {"z": index, "a": (index / 4, {7: index > 3}), "none": {}, "unit": ()},
    }


_BOX = spaces.Box(np.float32([-np.inf, 0]), np.float32([99, np.inf]))
_SPACE = spaces.Dict(
    [
        ("graph", spaces.Graph(_BOX, spaces.Discrete(3))),
        ("one_of", spaces.OneOf([_BOX, spaces.Text(3, charset="ab")])),
        ("sequence", spaces.Sequence(spaces.Text(3, charset="ab"))),
        ("stacked", spaces.Sequence(spaces.Tuple([_BOX, spaces.Discrete(30, start=-1)]), stack=True)),
        ("repeated", Repeated(spaces.MultiBinary(2), 3)),
        ("flex", FlexDict([("shares", Simplex((2,))), ("dials", spaces.MultiDiscrete([20, 30]))])),
    ]
)


def _of_spaces(rows):
    def points(row):
        return np.full((1 + row % 2, 2), row, np.float32)

    def graph(row):
        edges = (np.array([2]), np.array([[0, 1]], np.int32)) if row % 2 else (None, None)
        return spaces.GraphInstance(points(row), *edges)

    obs = {
        "graph": _objects(map(graph, rows)),
        "one_of": _objects((np.int64(row % 2), "ab" if row % 2 else points(row)[0]) for row in rows),
        "sequence": _objects(("a", "bb")[: row % 3] for row in rows),
        "stacked": _objects((points(row), np.full(1 + row % 2, row)) for row in rows),
        "repeated": _objects(np.ones((row % 3, 2), np.int8) for row in rows),
        "flex": {"shares": np.full((len(rows), 2), 0.5, np.float32), "dials": np.array([[row, 1] for row in rows])},
    }
    return {"obs": obs}


def _transitions(rows, shape):
    """Episodes of three steps. The final observation of each is no row's `obs`."""
    index = np.array(rows)
    is_last = index % 3 == 2

    def obs(values):
        return np.broadcast_to(values.astype(np.uint8).reshape(-1, *[1] * len(shape)), (len(rows), *shape)).copy()

    return {
        "obs": obs(index),
        "actions": index % 2,
        "rewards": index / 2,
        "new_obs": obs(np.where(is_last, 255, index + 1)),
        "terminateds": is_last & (index % 2 == 0),
        "truncateds": is_last & (index % 2 == 1),
        "eps_id": index // 3,
        "t": index % 3,
    }


_KINDS = {
    "arrays": ({"columns": {"cell": Column(cell=True)}}, {None: _arrays}),
    "values": ({"columns": {"tokens": Column(ragged=True)}}, {None: _values}),
    "spaces": ({"observation_space": _SPACE, "action_space": spaces.Discrete(2)}, {None: _of_spaces}),
    # Large enough for the writer to compress.
    "frames": ({}, {None: lambda rows: _transitions(rows, (3, 128, 128))}),
    "vectors": ({}, {None: lambda rows: _transitions(rows, (4,))}),
    "agents": ({}, {"left": lambda rows: _transitions(rows, (2,)), "right": lambda rows: _transitions(rows, (3, 3))}),
}
_NAMES = [f"{output}/{kind}" for output in ("parquet", "json") for kind in _KINDS]
_NAMES += ["sparse/frames", "sparse/vectors", "lz4/frames", "zstd/vectors", "none/vectors"]
# Each stream's options for its writer, and by module the function that gives its rows.
STREAMS = {name: _KINDS[name.partition("/")[2]] for name in _NAMES}
LABELLED = "parquet/vectors"


def labels(rows):
    return {row // 3: {"discard": row == 3, "score": (row, "a")} for row in rows if row % 3 == 0}
