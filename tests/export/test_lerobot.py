"""LeRobot exports, read as plain files. `tests/full/test_lerobot.py` loads them with LeRobot itself."""

import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

from rolloutd import Column, Dataset
from rolloutd.columns import trees
from rolloutd.export import windows
from tests.support import scenes
from tests.support.exports import episode, publish, refusal
from tests.support.robots import (
    Exported,
    distance,
    frame_numbers,
    nearest,
    numbered_frames,
    observing,
    robot_episode,
)

ADDED = ["next.done", "next.truncated", "timestamp", "frame_index", "episode_index", "index", "task_index"]
TOP, WRIST = "observation.images.top", "observation.images.wrist"


@pytest.fixture(scope="session")
def robot(daemon):
    """The folder and the rows of three interleaved episodes, in the order in which they end."""
    episodes = [robot_episode(0, 5), robot_episode(1, 8, end="truncateds"), robot_episode(2, 13)]
    return publish(daemon, "sparse/lerobot-robot", episodes), trees.concat(episodes)


@pytest.fixture
def exported(daemon, stream, out):
    def run(rows, *arguments, **options):
        with daemon.writer(stream, **options) as writer:
            writer.write(rows)
            writer.publish()
        return Exported(daemon.output / stream, out, *arguments)

    return run


def refused(folder, out, *arguments):
    message = refusal(folder, "--format", "lerobot", "-o", out, "--fps", 30, *arguments)
    assert not out.exists()
    return message


def test_a_robot_needs_no_options(robot, out):
    folder, rows = robot
    got = Exported(folder, out)
    assert list(got.features) == [TOP, WRIST, "observation.state", "action", "next.reward", *ADDED]
    assert [got.info[f"total_{what}"] for what in ("episodes", "frames", "tasks")] == [3, 26, 1]
    np.testing.assert_array_equal(got["observation.state"], rows["obs"]["state"])
    np.testing.assert_array_equal(got["action"], rows["actions"])
    np.testing.assert_array_equal(got["next.reward"], rows["rewards"])
    assert np.flatnonzero(got["next.done"]).tolist() == [4, 12, 25]
    assert np.flatnonzero(got["next.truncated"]).tolist() == [12]
    assert got["frame_index"].tolist() == rows["t"].tolist()
    assert got["timestamp"].tolist() == (rows["t"] / 30).astype(np.float32).tolist()
    assert got["index"].tolist() == list(range(26))
    assert [(e["dataset_from_index"], e["dataset_to_index"]) for e in got.episodes] == [(0, 5), (5, 13), (13, 26)]
    assert [origin["eps_id"] for origin in got.origins] == [2**62, 2**62 + 1, 2**62 + 2]
    for name, camera in {TOP: "top", WRIST: "wrist"}.items():
        assert nearest(got.frames(name), rows["obs"][camera]) == list(range(26))
        assert distance(got.frames(name), rows["obs"][camera]) < 8
    assert set(got.tasks) == {"sparse/lerobot-robot"}
    for note in ("final observation is left out", "Video is lossy", "Episodes with no task: 3"):
        assert note in got.printed


def test_statistics_are_those_of_the_values(robot, out):
    folder, rows = robot
    got = Exported(folder, out, "--images", "png")
    state = rows["obs"]["state"].astype(float)
    expected = {"min": state.min(0), "max": state.max(0), "mean": state.mean(0), "std": state.std(0), "count": [26]}
    expected |= {f"q{percent:02}": np.percentile(state, percent, axis=0) for percent in (1, 10, 50, 90, 99)}
    assert got.stats["observation.state"].keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(got.stats["observation.state"][key], values)
    np.testing.assert_allclose(got.episodes[1]["stats/observation.state/mean"], state[5:13].mean(0))
    pixels = rows["obs"]["top"].reshape(-1, 3) / 255
    np.testing.assert_allclose(got.stats[TOP]["mean"], pixels.mean(0).reshape(3, 1, 1), atol=0.01)
    np.testing.assert_allclose(got.stats[TOP]["std"], pixels.std(0).reshape(3, 1, 1), atol=0.01)


def test_png_keeps_every_pixel(robot, out):
    folder, rows = robot
    got = Exported(folder, out, "--images", "png")
    np.testing.assert_array_equal(got.frames(TOP), rows["obs"]["top"])
    assert got.info["video_path"] is None
    assert "lossy" not in got.printed


def test_files_roll_between_episodes_and_chunks_between_files(robot, out, monkeypatch):
    monkeypatch.setattr("rolloutd.export.lerobot.files._FILES_A_CHUNK", 2)
    monkeypatch.setattr("rolloutd.export.lerobot.files.MAX_VIDEO_SECONDS", 0.45)
    monkeypatch.setattr(windows, "STREAMED_BYTES", 60_000)
    folder, rows = robot
    got = Exported(folder, out, "--max-file-size", 1, "--images", "h264")
    assert [(e["data/chunk_index"], e["data/file_index"]) for e in got.episodes] == [(0, 0), (0, 1), (1, 0)]
    assert got.episodes[2][f"videos/{TOP}/from_timestamp"] == 0
    assert nearest(got.frames(TOP), rows["obs"]["top"]) == list(range(26))
    np.testing.assert_array_equal(got["action"], rows["actions"])


def test_columns_are_renamed_joined_and_left_out(robot, out):
    folder, rows = robot
    got = Exported(
        *(folder, out, "--exclude", "obs.wrist,rewards", "--robot-type", "arm", "--names", "action=x,y,grip"),
        *("--map", "observation.images.front=obs.top", "--map", "observation.state=t,obs.state"),
        *("--map", "next.state=new_obs.state"),
    )
    assert list(got.features) == ["observation.images.front", "observation.state", "next.state", "action", *ADDED]
    np.testing.assert_array_equal(got["observation.state"], np.column_stack([rows["t"], rows["obs"]["state"]]))
    np.testing.assert_array_equal(got["next.state"], rows["new_obs"]["state"])
    assert got.features["observation.state"]["names"][:2] == ["t", "obs.state.0"]
    assert got.features["action"]["names"] == ["x", "y", "grip"]
    assert got.info["robot_type"] == "arm"
    assert "final observation" not in got.printed


def test_only_the_chosen_columns_are_exported(robot, out):
    got = Exported(robot[0], out, "--columns", "obs.state,written_at")
    assert list(got.features) == ["observation.state", "written_at", *ADDED]
    assert "Most policies need action" in got.printed


VECTOR, PICTURE = np.ones((2, 3), np.float32), np.zeros((2, 32, 32, 3), np.uint8)


@pytest.mark.parametrize(
    ("obs", "expected"),
    [
        (VECTOR, {"observation.state": [3]}),
        (PICTURE, {"observation.image": [32, 32, 3]}),
        ({"joints": VECTOR, "grip": VECTOR[:, 0]}, {"observation.state": [4]}),
        ({"state": VECTOR, "force": VECTOR}, {"observation.state": [3], "observation.force": [3]}),
        (
            {"pixels": {"a/left": PICTURE}, "agent_pos": VECTOR, "environment_state": VECTOR},
            {"observation.images.a_left": [32, 32, 3], "observation.state": [3], "observation.environment_state": [3]},
        ),
        ({"inertia": np.ones((2, 40, 40))}, {"observation.inertia": [40, 40]}),
        ({"grid": np.ones((2, 7, 7, 3), np.uint8)}, {"observation.grid": [7, 7, 3]}),
    ],
)
def test_observations_get_lerobots_names(exported, obs, expected):
    got = exported(observing(obs), "--images", "png")
    assert {name: f["shape"] for name, f in got.features.items() if name.startswith("observation")} == expected


def test_what_lerobot_cannot_hold_is_noted(exported):
    extra = {"points": [np.ones(2), np.ones(3)], "value": [1.0, None], "infos": [{}, {"a": 1}], "timestamp": [5.0, 6.0]}
    extra["action_logp"] = [-1.0, -2.0]
    hints = {"points": Column(ragged=True), "value": Column(optional=True)}
    got = exported(observing(np.array([[1.0, np.nan], [3, 4]]), phase=["reach", "grasp"], **extra), columns=hints)
    assert "points (list of float64), value (optional float64), infos (json). --having value exports" in got.printed
    assert got["recorded.timestamp"].tolist() == [5, 6]
    assert "that column is 'recorded.timestamp'" in got.printed
    assert got["recorded.action_logp"].tolist() == [-1, -2]
    assert got["phase"].tolist() == ["reach", "grasp"]
    assert got.stats["observation.state"]["mean"] == [2, 4]
    assert "Some values of observation.state are NaN" in got.printed


def test_images_of_every_form_become_cameras(exported):
    colour = np.stack([scenes.frame(step, "top", 35, 45) for step in (0, 20)])
    depth = np.stack([scenes.depth(step, "top", 35, 45) for step in (0, 20)])
    grey = colour[..., 0]
    obs = {
        "first": np.moveaxis(colour, -1, 1),
        "floats": colour / np.float32(255),
        "rgba": np.concatenate([colour, np.full_like(colour[..., :1], 255)], axis=-1),
        "dark": colour // 16,
        "grey": grey,
        "stack": np.stack([grey // 2] * 3 + [grey], axis=1),
        "range": depth,
        "depth": depth / np.float32(1000),
    }
    got = exported(observing(obs), "--images", "png")
    expected = {"first": colour, "floats": colour, "rgba": colour, "dark": obs["dark"], "range": depth}
    expected |= {"depth": obs["depth"]} | dict.fromkeys(["grey", "stack"], np.stack([grey] * 3, axis=-1))
    for name, frames in expected.items():
        np.testing.assert_array_equal(got.frames(f"observation.images.{name}"), frames)
    for note in (
        "obs.floats is rounded to 8 bits, with 0 as black and 1 as white",
        "obs.rgba is taken as opacity",
        "obs.stack is taken as a stack of 4 frames",
        "obs.range is taken as depth in mm",
        "obs.depth is taken as depth in m,",
    ):
        assert note in got.printed


def test_frames_that_are_stored_with_a_codec_are_exported_as_they_are_read(exported, daemon, stream):
    hints = {"obs": {"top": Column(codec="jpeg"), "wrist": Column(codec="png")}}
    got = exported(robot_episode(0, 5), "--images", "png", columns=hints)
    stored = daemon.dataset(stream).read("obs")["obs"]
    np.testing.assert_array_equal(got.frames(TOP), stored["top"])
    np.testing.assert_array_equal(got.frames(WRIST), stored["wrist"])


@pytest.mark.parametrize("codec", ["av1", "h264"])
def test_a_video_keeps_an_odd_size(exported, codec):
    frames = np.stack([scenes.frame(step, "top", 35, 45) for step in (0, 20, 40)])
    assert distance(exported(observing(frames), "--images", codec, "--crf", 10).frames("observation.image"), frames) < 6


def test_tasks_come_from_a_column_a_label_the_run_or_the_option(daemon, stream, tmp_path):
    with daemon.writer(stream, metadata={"goal": "tidy up"}, columns={"goal": Column(str, optional=True)}) as writer:
        writer.write(episode(0, 2) | {"goal": ["reach", "grasp"]})
        writer.write(episode(1, 1))
        writer.write(episode(2, 1))
        writer.label(2**62 + 1, goal="räum auf", task="stack")
    with daemon.writer(stream, columns={"goal": Column(str, optional=True)}) as writer:
        writer.write(episode(3, 1))
        writer.publish()
    folder = daemon.output / stream
    got = Exported(folder, tmp_path / "all", "--task-from", "goal", "--task", "idle")
    assert got.tasks == ["reach", "grasp", "räum auf", "tidy up", "idle"]
    assert got.episodes[0]["tasks"] == ["reach", "grasp"]
    assert "Episodes that have --task, for lack of 'goal': 1." in got.printed
    assert Exported(folder, tmp_path / "one", "--task", "idle").tasks == ["idle"] * 5
    assert Exported(folder, tmp_path / "default").tasks == [stream, stream, "stack", stream, stream]
    assert "add --task TEXT" in refused(folder, tmp_path / "none", "--task-from", "goal")
    assert "among ['goal', 'task']" in refused(folder, tmp_path / "none", "--task-from", "gaol")


def test_incomplete_episodes_are_skipped_or_cut(flawed, tmp_path):
    skipped = Exported(flawed[0], tmp_path / "skip")
    assert [entry["length"] for entry in skipped.episodes] == [5]
    assert "They are left out" in skipped.printed
    kept = Exported(flawed[0], tmp_path / "keep", "--incomplete", "keep")
    ends = kept["next.truncated"][kept["next.done"]].tolist()
    runs = [(o["eps_id"] - 2**62, o["t"], e["length"]) for o, e in zip(kept.origins, kept.episodes, strict=True)]
    expected = {(0, 0, 5): False, (1, 0, 4): True, (2, 0, 3): True, (2, 4, 3): False, (3, 2, 4): False}
    assert dict(zip(runs, ends, strict=True)) == expected


def test_data_without_end_flags_counts_as_whole(exported):
    got = exported({"state": VECTOR, "action": VECTOR, "eps_id": ["a", "b"]})
    assert list(got.features) == ["observation.state", "action", *ADDED]
    assert got["episode_index"].tolist() == [0, 1]
    assert "no end flags" in got.printed


def test_steps_are_put_in_order(exported):
    columns = observing(numbered_frames(6))
    got = exported(trees.take(columns, np.array([3, 4, 5, 0, 1, 2])))
    assert frame_numbers(got.frames("observation.image")[..., 0]) == list(range(6))


def test_each_agent_of_a_module_has_episodes_of_its_own(hunt, out):
    folder, agents = hunt
    assert "choose a --module" in refused(folder, out)
    got = Exported(folder, out, "--module", "predator")
    order = [(origin["eps_id"], origin["agent_id"]) for origin in got.origins]
    assert order == [(0, "wolf"), (0, "fox"), (1, "wolf"), (1, "fox")]
    np.testing.assert_array_equal(got["observation.state"], np.concatenate([agents[key]["obs"] for key in order]))


def test_actions_of_both_scales_get_the_environments(daemon, stream, out):
    for number, is_normalized in enumerate([True, False]):
        options = {"metadata": {"actions_normalized": is_normalized}, "action_space": spaces.Box(0, 10, (2,))}
        folder = publish(daemon, stream, [episode(number, 1) | {"actions": np.zeros((1, 2), np.float32)}], **options)
    assert Exported(folder, out)["action"].tolist() == [[5, 5], [0, 0]]


def test_an_episode_that_is_too_long_for_a_video_is_split(exported):
    got = exported(observing(numbered_frames(1030)), "--fps", 1, "--images", "h264")
    assert [(e["length"], e["videos/observation.image/file_index"]) for e in got.episodes] == [(515, 0), (515, 1)]
    assert [origin["t"] for origin in got.origins] == [0, 515]
    assert np.flatnonzero(got["next.truncated"]).tolist() == [514]
    assert "Episodes of over 1,024 s: 1." in got.printed


def test_an_episode_is_never_in_memory_whole(exported, monkeypatch):
    sizes, take = [], Dataset.take
    monkeypatch.setattr(windows, "STREAMED_BYTES", 20 * 64 * 64)
    monkeypatch.setattr(
        Dataset, "take", lambda self, rows, columns: sizes.append(len(rows)) or take(self, rows, columns)
    )
    got = exported(observing(numbered_frames(200, 64)), "--images", "h264")
    assert frame_numbers(got.frames("observation.image")[..., 0]) == list(range(200))
    assert max(sizes) <= 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--map", "action"], "write it as FEATURE=A,B"),
        (["--map", "a=t", "--map", "a=rewards"], "given twice"),
        (["--map", "a=obs.nose"], "--map names 'obs.nose', and the columns are ['obs.top'"),
        (["--map", "a=obs"], "cannot join 'obs.top'"),
        (["--map", "../a=obs.top"], "--map cannot make '../a'"),
        (["--map", "index=t"], "a meaning of its own"),
        (["--exclude", "nose"], "--exclude names 'nose'"),
        (["--exclude", "obs,actions,rewards"], "no column is left"),
        (["--names", "action=x,y"], "has the shape [3], and --names gives it 2 names"),
        (["--names", "actions=x"], "--names is for one of the features"),
        (["--images", "png", "--crf", "3"], "--crf is for video"),
        (["--flatten"], "join columns with --map"),
        (["--task", ""], "not empty"),
        (["--fps", "1000"], "--images h264"),
    ],
)
def test_bad_options_are_explained(robot, out, arguments, message):
    assert message in refused(robot[0], out, *arguments)


def test_the_flags_go_with_the_format(robot, out):
    assert "needs --fps N" in refusal(robot[0], "--format", "lerobot", "-o", out)
    assert "--map is for --format lerobot" in refusal(robot[0], "--format", "json", "-o", out, "--map", "a=t")


@pytest.mark.parametrize("arguments", [["video"], ["export", "--format", "lerobot", "--fps", "30", "-o", "out"]])
def test_a_missing_pyav_names_the_extra(robot, tmp_path, arguments):
    code = "import sys; sys.modules['av'] = None; from rolloutd.cli import main; main()"
    command = [sys.executable, "-c", code, *arguments, robot[0]]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "pip install 'rolloutd[video]'" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fourth", ["padding", "depth"])
def test_a_fourth_channel_that_is_no_frame_costs_no_colour(exported, fourth):
    frames = np.stack([scenes.frame(step, "top", 48, 64) for step in range(4)])
    extra = np.stack([scenes.depth(step, "top", 48, 64) // 24 * (fourth == "depth") for step in range(4)])
    got = exported(
        observing({"top": np.concatenate([frames, extra[..., None].astype(np.uint8)], -1)}), "--images", "png"
    )
    assert np.array_equal(got.frames(TOP), frames)


def test_a_small_leaf_with_a_codec_is_a_camera_and_doubtful_features_get_a_note(exported):
    frames = np.stack([scenes.frame(step, "top", 24, 32) for step in range(4)])
    obs = {"top": frames, "tactile_image": np.zeros((4, 8, 8), np.float32), "q": np.ones(4), "stamp": np.arange(4)}
    got = exported(observing(obs), columns={"obs.top": Column(codec="png")})
    assert np.shape(got.frames(TOP)) == frames.shape
    assert "observation.tactile_image is no camera" in got.printed
    assert "joins the 64-bit integers of obs.stamp with floats" in got.printed
