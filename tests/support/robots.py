"""A robot's episodes, and plain readers for the videos and LeRobot datasets that are made from them."""

import io
import json
from functools import cache

import av
import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from rolloutd.columns import trees
from tests.support import scenes
from tests.support.exports import episode, export

SIZES = {"top": (48, 64), "wrist": (36, 52)}


@cache
def _frame(step, camera):
    return scenes.frame(step, camera, *SIZES[camera])


def robot_episode(number, steps, end="terminateds"):
    """The scene moves fast, so that no frame resembles its neighbours."""
    times = 7 * np.arange(steps + 1) + 100 * number
    seen = {camera: np.stack([_frame(time, camera) for time in times.tolist()]) for camera in SIZES}
    rng = np.random.default_rng(number)
    seen["state"] = rng.normal(size=(steps + 1, 6)).astype(np.float32)
    return episode(number, steps, end=end) | {
        "obs": trees.map(lambda values: values[:-1], seen),
        "new_obs": trees.map(lambda values: values[1:], seen),
        "actions": rng.normal(size=(steps, 3)).astype(np.float32),
    }


def observing(obs, **others):
    """One finished episode with these observations."""
    columns = episode(0, len(next(trees.leaves(obs))))
    del columns["new_obs"]
    return columns | {"obs": obs} | others


def numbered_frames(count, side=32):
    """Frames whose 16 squares spell their number in bits, which survives any lossy codec."""
    bits = (np.arange(count)[:, None] >> np.arange(16) & 1).astype(np.uint8).reshape(count, 4, 4)
    return (255 * bits).repeat(side // 4, axis=1).repeat(side // 4, axis=2)


def frame_numbers(frames):
    """The numbers in `numbered_frames`, from `[frame, height, width]` between 0 and 255."""
    step = frames.shape[1] // 4
    bits = frames[:, step // 2 :: step, step // 2 :: step] > 127
    return (bits.reshape(-1, 16) << np.arange(16)).sum(axis=1).tolist()


def decoded(file):
    with av.open(str(file)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def distance(one, other):
    return np.abs(np.asarray(one, float) - other).mean()


def nearest(frames, originals):
    """For each frame, the position of the original that is most like it."""
    return [int(np.argmin([distance(frame, original) for original in originals])) for frame in frames]


class Exported:
    """Runs a LeRobot export at 30 fps, and reads it without LeRobot."""

    def __init__(self, folder, out, *arguments):
        self.out = out
        self.printed = export(folder, "--format", "lerobot", "--output", out, "--fps", 30, *arguments)
        self.info = json.loads((out / "meta/info.json").read_text())
        self.stats = json.loads((out / "meta/stats.json").read_text())
        self.features = self.info["features"]
        self.rows = pq.read_table(sorted(out.glob("data/*/*")), partitioning=None)
        self.episodes = pq.read_table(sorted(out.glob("meta/episodes/*/*")), partitioning=None).to_pylist()
        self.origins = list(map(json.loads, (out / "meta/rolloutd_episodes.jsonl").read_text().splitlines()))

    def __getitem__(self, feature):
        return np.array(self.rows[feature].to_pylist())

    @property
    def tasks(self):
        """Each row's."""
        texts = pq.read_table(self.out / "meta/tasks.parquet")["task"].to_pylist()
        return [texts[number] for number in self["task_index"]]

    def frames(self, camera):
        if self.features[camera]["dtype"] == "image":
            return np.stack([Image.open(io.BytesIO(cell["bytes"])) for cell in self.rows[camera].to_pylist()])
        parts = []
        for entry in self.episodes:
            own = {key.rpartition("/")[2]: value for key, value in entry.items() if key.startswith(f"videos/{camera}/")}
            frames = decoded(self.out / self.info["video_path"].format(video_key=camera, **own))
            parts.append(frames[round(own["from_timestamp"] * 30) : round(own["to_timestamp"] * 30)])
        return np.concatenate(parts)
