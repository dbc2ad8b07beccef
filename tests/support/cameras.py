"""A robot's small cameras, and what the codecs should make of their frames."""

from functools import cache

import numpy as np
import simplejpeg

import rolloutd
from tests.support import scenes

SIZE = (48, 64)
JPEG, PNG = rolloutd.Column(codec="jpeg"), rolloutd.Column(codec="png")
CODECS = {"obs": {"top": JPEG, "wrist": PNG, "depth": PNG}}
# Episodes have this many steps.
LENGTH = 7


@cache
def observation(step, size=SIZE):
    return {
        "top": scenes.frame(step, "top", *size),
        "wrist": scenes.frame(step, "wrist", *size),
        "depth": scenes.depth(step, "top", *size),
        "state": np.float32([step, -step, 0.5]),
    }


def sample(index, size=SIZE):
    """Each episode has one observation more than it has steps."""
    episode, t = divmod(index, LENGTH)
    seen = {"obs": observation(index + episode, size), "new_obs": observation(index + episode + 1, size)}
    rest = {"actions": np.float32([index, t]), "rewards": float(index), "terminateds": t == LENGTH - 1}
    return seen | rest | {"eps_id": episode, "t": t, "index": index}


def record(daemon, stream, rows, columns=CODECS, size=SIZE, **options):
    """`rows` is a count or a range. Batches are of 1, 2 and 3 rows in turn."""
    with daemon.writer(stream, columns=columns, **options) as writer:
        for index in range(rows) if isinstance(rows, int) else rows:
            writer.append(sample(index, size))
            if index % 6 in (0, 2, 5):
                writer.flush()


def through_jpeg(frame, quality=95):
    """The frame after one loss."""
    return simplejpeg.decode_jpeg(simplejpeg.encode_jpeg(frame, quality, colorsubsampling="420", fastdct=False))


def expected(rows, column="obs", is_lossy=True, size=SIZE):
    seen = [sample(int(index), size)[column] for index in rows]
    stacked = {key: np.stack([each[key] for each in seen]) for key in seen[0]}
    return stacked | {"top": np.stack(list(map(through_jpeg, stacked["top"])))} if is_lossy else stacked
