"""The part of the cameras' benchmark that runs in LeRobot's environment, where both loaders have the same PyTorch."""

import json
import os
import sys
import time

import numpy as np
import torch

from tests.bench.camera_episodes import FPS, JOINTS, LENGTH, STEPS, errors, frames, sample
from tests.support.scenes import CAMERAS

# A window is what a diffusion policy trains on, and a batch is of LeRobot's default size.
_PAST, _AHEAD, _BATCH = [-1, 0], range(16), 8
_WARM_BATCHES, _BATCHES = 8, 64
_KEYS = {camera: f"observation.images.{camera}" for camera in CAMERAS}


def write(folder):
    """LeRobot records the episodes itself, with its default encoder."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    seen, joints = frames(), {"dtype": "float32", "shape": (JOINTS,), "names": None}
    video = {"dtype": "video", "shape": seen.shape[2:], "names": ["height", "width", "channels"]}
    features = dict.fromkeys(_KEYS.values(), video) | {"observation.state": joints, "action": joints}
    dataset = LeRobotDataset.create("bench/cameras", FPS, features, folder)
    for step in range(STEPS):
        row = sample(seen, step)
        rest = {"observation.state": row["obs"]["state"], "action": row["actions"], "task": "watch"}
        dataset.add_frame({key: row["obs"][camera] for camera, key in _KEYS.items()} | rest)
        if row["terminateds"]:
            dataset.save_episode()
    dataset.finalize()
    back = LeRobotDataset("bench/cameras", folder, return_uint8=True)
    items = (back[step] for step in range(LENGTH))
    return errors((np.stack([item[key].permute(1, 2, 0) for key in _KEYS.values()]) for item in items), seen)


def _open(loader, folder):
    """Both give frames as bytes, which is the faster of LeRobot's two ways."""
    if loader == "rolloutd":
        import rolloutd

        past = dict.fromkeys([f"obs.{name}" for name in (*CAMERAS, "state")], _PAST)
        return rolloutd.Dataset(folder).windows(past | {"actions": _AHEAD}), "obs.top"
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    offsets = dict.fromkeys([*_KEYS.values(), "observation.state"], _PAST) | {"action": _AHEAD}
    seconds = {key: [offset / FPS for offset in own] for key, own in offsets.items()}
    options = {"delta_timestamps": seconds, "video_backend": loader, "return_uint8": True}
    return LeRobotDataset("bench/cameras", folder, **options), _KEYS["top"]


def load(loader, folder, workers):
    """The peak is that of the main process, which does the reading only with no workers."""
    from tests.bench.producer import peak_bytes

    windows, camera = _open(loader, folder)
    rows = np.random.default_rng(0).integers(len(windows), size=(_WARM_BATCHES + _BATCHES) * _BATCH).tolist()
    stamps = []
    for batch in torch.utils.data.DataLoader(windows, _BATCH, sampler=rows, num_workers=int(workers)):
        assert batch[camera].numel() == _BATCH * len(_PAST) * 480 * 640 * 3
        stamps.append(time.perf_counter())
    return {"rate": _BATCHES * _BATCH / (stamps[-1] - stamps[_WARM_BATCHES - 1]), "peak": peak_bytes(os.getpid())}


if __name__ == "__main__":
    print(json.dumps(write(sys.argv[2]) if sys.argv[1] == "write" else load(*sys.argv[1:])))
