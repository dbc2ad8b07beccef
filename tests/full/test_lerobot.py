"""Exports, loaded by the real LeRobot. It takes seconds to import, so each test asks one process for all it needs."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

from rolloutd.columns import trees
from tests.support import scenes
from tests.support.exports import export, publish
from tests.support.robots import distance, frame_numbers, nearest, numbered_frames, observing, robot_episode
from tests.support.stores import TOOLS

HERE = Path(__file__).parent
TOP, WRIST = "observation.images.top", "observation.images.wrist"


def exported(folder, out, *arguments):
    export(folder, "--format", "lerobot", "--fps", 30, "--output", out, *arguments)
    return str(out)


def lerobot(tmp_path, **requests):
    reader = [TOOLS / "lerobot/bin/python", HERE / "lerobot_reader.py", json.dumps(requests), tmp_path / "results"]
    command = [sys.executable, HERE.parent / "ray/isolated", *reader]
    done = subprocess.run(
        command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return pickle.loads((tmp_path / "results").read_bytes())


def pixels(frames):
    """LeRobot gives colours first, from 0 to 1."""
    return (255 * np.moveaxis(frames, -3, -1)).round()


def test_lerobot_reads_a_robots_episodes_and_windows_of_them(daemon, stream, tmp_path):
    lengths = [5, 8, 13]
    episodes = [robot_episode(n, steps) | {"task": [f"task {n % 2}"] * steps} for n, steps in enumerate(lengths)]
    folder, rows = publish(daemon, f"sparse/{stream}", episodes), trees.concat(episodes)
    av1 = exported(folder, tmp_path / "av1")
    offsets = {TOP: [-2, 0], "observation.state": [-1, 0], "action": [0, 1, 2, 3]}
    results = lerobot(
        tmp_path,
        av1={"root": av1},
        h264={"root": exported(folder, tmp_path / "h264", "--images", "h264", "--max-file-size", 1)},
        png={"root": exported(folder, tmp_path / "png", "--images", "png")},
        windows={"root": av1, "delta_timestamps": {name: [n / 30 for n in own] for name, own in offsets.items()}},
        one={"root": av1, "episodes": [1]},
        edited={"root": av1, "without_episodes": [0]},
    )
    for got in (results["av1"], results["h264"], results["png"]):
        np.testing.assert_array_equal(got["observation.state"], rows["obs"]["state"])
        np.testing.assert_array_equal(got["action"], rows["actions"])
        np.testing.assert_array_equal(got["next.reward"], rows["rewards"].astype(np.float32))
        np.testing.assert_array_equal(got["next.done"], rows["terminateds"])
        assert got["task"].tolist() == [task for columns in episodes for task in columns["task"]]
        for name, camera in {TOP: "top", WRIST: "wrist"}.items():
            assert nearest(pixels(got[name]), rows["obs"][camera]) == list(range(26))
            assert distance(pixels(got[name]), rows["obs"][camera]) < (1e-9 if got is results["png"] else 8)
            np.testing.assert_allclose(got["stats"][name]["mean"].ravel(), got[name].mean((0, 2, 3)), atol=0.02)
        np.testing.assert_allclose(got["stats"]["action"]["std"], rows["actions"].std(0), rtol=1e-5)
        assert got["policy_features"] == {
            TOP: ("VISUAL", (3, 48, 64)),
            WRIST: ("VISUAL", (3, 36, 52)),
            "observation.state": ("STATE", (6,)),
            "action": ("ACTION", (3,)),
        }

    first = np.arange(26) - rows["t"]
    last = first + np.repeat(lengths, lengths) - 1
    for name, own in offsets.items():
        wanted = np.arange(26)[:, None] + own
        within = wanted.clip(first[:, None], last[:, None])
        np.testing.assert_array_equal(results["windows"][name], results["av1"][name][within])
        np.testing.assert_array_equal(results["windows"][f"{name}_is_pad"], wanted != within)

    assert nearest(pixels(results["one"][TOP]), rows["obs"]["top"]) == list(range(5, 13))
    assert nearest(pixels(results["edited"][TOP]), rows["obs"]["top"]) == list(range(5, 26))


def test_lerobot_reads_every_kind_of_feature(daemon, stream, tmp_path):
    colour = np.stack([scenes.frame(step, "top", 35, 45) for step in (0, 20)])
    depth = np.stack([scenes.depth(step, "top", 35, 45) for step in (0, 20)])
    obs = {"odd": colour, "grey": colour[..., 0], "range": depth, "depth": depth / np.float32(1000)}
    numbers = {
        "pose": np.arange(24, dtype=np.float32).reshape(2, 3, 4),
        "grid": np.arange(294, dtype=np.uint8).reshape(2, 7, 7, 3),
        "half": np.float16([[0.5, 1], [2, 3]]),
        "contacts": np.array([[True, False], [False, True]]),
    }
    folder = publish(daemon, stream, [observing(obs, phase=["reach", "grasp"], **numbers)])
    requests = {codec: {"root": exported(folder, tmp_path / codec, "--images", codec)} for codec in ("av1", "h264")}
    for got in lerobot(tmp_path, **requests).values():
        assert distance(pixels(got["observation.images.odd"]), colour) < 8
        assert distance(pixels(got["observation.images.grey"]), colour[..., :1]) < 8
        np.testing.assert_array_equal(got["observation.images.range"][:, 0], depth)
        np.testing.assert_allclose(got["observation.images.depth"][:, 0], depth, rtol=1e-6)
        np.testing.assert_allclose(got["stats"]["observation.images.depth"]["mean"], depth.mean(), rtol=0.05)
        for name, values in numbers.items():
            np.testing.assert_array_equal(got[name], values)
        assert got["phase"].tolist() == ["reach", "grasp"]


def test_a_long_export_keeps_its_timestamps_within_tolerance(daemon, stream, tmp_path):
    """The first episode lasts 2,100 s, and the others 1,100 s in all. Left whole, the first fails from 2,048 s on."""
    lengths = [14_700, *[385] * 20]
    frames = numbered_frames(sum(lengths))
    with daemon.writer(stream) as writer:
        for number, own in enumerate(np.split(frames, np.cumsum(lengths)[:-1])):
            writer.write(observing(own, eps_id=np.full(len(own), number)))
        writer.publish()
    rows = sorted({*range(0, len(frames), 97), *range(4890, 4910), *range(14_680, 14_710), len(frames) - 1})
    # At 7 fps, as at 30, some times lie nearly halfway between two float32.
    root = exported(daemon.output / stream, tmp_path / "out", "--fps", 7, "--images", "h264")
    got = lerobot(tmp_path, long={"root": root, "rows": rows})["long"]
    assert got["length"] == len(frames)
    assert frame_numbers(pixels(got["observation.image"])[..., 0]) == rows
