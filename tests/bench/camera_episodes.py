"""The episodes that both rolloutd and LeRobot get. No two frames are alike."""

from pathlib import Path

import numpy as np

from tests.support import scenes

FPS, LENGTH, STEPS, JOINTS = 30, 150, 600, 14
_KEPT = Path(__file__).parents[2] / ".tools" / "rollouts" / f"cameras-{STEPS}.npy"


def frames():
    """By step and camera. They are rendered once, which takes some minutes."""
    if not _KEPT.exists():
        _KEPT.parent.mkdir(parents=True, exist_ok=True)
        rendered = [[scenes.frame(step, camera) for camera in scenes.CAMERAS] for step in range(STEPS + 1)]
        np.save(_KEPT.with_suffix(".tmp.npy"), rendered)
        _KEPT.with_suffix(".tmp.npy").rename(_KEPT)
    return np.load(_KEPT)


def sample(seen, step):
    """After `STEPS`, new episodes have the same frames again."""

    def observation(number):
        return dict(zip(scenes.CAMERAS, seen[number], strict=True)) | {"state": np.full(JOINTS, number, np.float32)}

    episode, t = divmod(step, LENGTH)
    rest = {"actions": np.full(JOINTS, step, np.float32), "eps_id": episode, "t": t, "terminateds": t == LENGTH - 1}
    return {"obs": observation(step % STEPS), "new_obs": observation(step % STEPS + 1)} | rest


def errors(got, seen):
    """The mean absolute error of the first frames in levels of 255, and their PSNR."""
    differences = [np.abs(one.astype(np.float32) - other) for one, other in zip(got, seen, strict=False)]
    with np.errstate(divide="ignore"):
        psnr = 10 * np.log10(255**2 / np.mean([np.mean(each**2) for each in differences]))
    return {"error": float(np.mean([each.mean() for each in differences])), "psnr": float(psnr)}
