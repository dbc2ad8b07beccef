from functools import partial
from pathlib import Path

import av
import gymnasium
import numpy as np
import pytest
from PIL import Image

from rolloutd.export.video.canvas import Canvas
from tests.support import exports, scenes
from tests.support.exports import episode, publish
from tests.support.robots import decoded, distance, frame_numbers, nearest, numbered_frames, observing, robot_episode

# The pictures begin below three lines of text, and have this gap between them.
TOP, GAP = 72, 4

video = partial(exports.export, verb="video")
refusal = partial(exports.refusal, verb="video")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def games(daemon):
    """Episode 1 is the best whole one, 2 is the latest whole one, and 3 is unfinished."""
    episodes = [robot_episode(0, 3), robot_episode(1, 5), robot_episode(2, 7), robot_episode(3, 10, end=None)]
    for number, (columns, reward) in enumerate(zip(episodes, [1, 2.5, -1, 9], strict=True)):
        columns |= {"eps_id": np.full_like(columns["t"], number), "rewards": np.full(len(columns["t"]), reward, float)}
    return publish(daemon, "sparse/video-games", episodes), episodes


def tiles(file, *sizes):
    """The pictures in a video's one row, each back at its own size."""
    frames, left, result = decoded(file), 0, []
    for height, width in sizes:
        right = left + round(width * (frames.shape[1] - TOP) / height)
        crops = (Image.fromarray(frame[TOP:, left:right]) for frame in frames)
        result.append(np.stack([crop.resize((width, height), Image.Resampling.BOX) for crop in crops]))
        left = right + GAP
    return result


def test_a_path_alone_gives_the_latest_whole_episode(games):
    folder, episodes = games
    printed = video(folder)
    assert "Wrote episode 2 to episode-2.mp4: 7 steps at 30 fps, with a return of -7" in printed
    assert "--episode 3 shows the newest" in printed
    assert [file.name for file in Path().iterdir()] == ["episode-2.mp4"]
    for frames, camera in zip(tiles("episode-2.mp4", (48, 64), (36, 52)), ["top", "wrist"], strict=True):
        assert nearest(frames, episodes[2]["obs"][camera]) == list(range(7))
        assert distance(frames, episodes[2]["obs"][camera]) < 4


def test_the_file_is_what_browsers_play(games):
    video(games[0], "--fps", 12.5, "-o", "new/a%d.mp4")
    with av.open("new/a%d.mp4") as container:
        (stream,) = container.streams
        assert (stream.codec_context.name, stream.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 12.5)
    content = Path("new/a%d.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")


def test_each_frame_shows_its_step_reward_and_return(games):
    assert "Wrote episode 1 " in video(games[0], "--best", "--columns", "obs.top")
    canvas, blank = Canvas("episode 1", {"obs.top": (48, 64)}), [np.zeros((48, 64, 3), np.uint8)]
    texts = [[f"step {step}", "reward 2.5", f"return {2.5 * (step + 1):g}"] for step in range(5)]
    wrong = [[step, "reward 0", total] for step, _, total in texts]
    headers = [canvas.draw(blank, figures)[:TOP] for figures in texts + wrong]
    assert nearest(decoded("episode-1.mp4")[:, :TOP], headers) == list(range(5))


def test_an_episode_is_chosen_by_its_id(games):
    folder, episodes = games
    assert "The episode is unfinished." in video(folder, "--episode", 3, "--columns", "obs.wrist,obs.top")
    assert distance(tiles("episode-3.mp4", (36, 52))[0], episodes[3]["obs"]["wrist"]) < 4


def test_a_file_is_replaced_only_on_request(games):
    Path("episode-2.mp4").write_text("mine")
    assert "--overwrite" in refusal(games[0])
    assert Path("episode-2.mp4").read_text() == "mine"
    video(games[0], "--overwrite")
    assert len(decoded("episode-2.mp4")) == 7


def test_an_id_is_no_path(daemon, stream):
    video(publish(daemon, stream, [observing(numbered_frames(2), eps_id=["../a/b"] * 2)]), "--episode", "../a/b")
    assert [file.name for file in Path().iterdir()] == ["episode-___a_b.mp4"]


def test_images_of_every_form_are_shown(daemon, stream):
    colour = np.stack([scenes.frame(step, "top", 35, 45) for step in (0, 20)])
    depth = np.stack([scenes.depth(step, "top", 35, 45) for step in (0, 20)])
    depth[:, 0, 0] = 65535
    obs = {"first": np.moveaxis(colour, -1, 1), "floats": colour / 255, "grey": colour[..., 0], "depth": depth}
    near, far = depth.min(), depth[depth < 65535].max()
    assert f"obs.depth is shown with {near} as black and {far} as" in video(
        publish(daemon, stream, [observing(obs)]), "-o", "a.mp4"
    )
    stretched = (255 * (depth[..., None].astype(float) - near) / (far - near)).clip(0, 255)
    for frames, expected in zip(
        tiles("a.mp4", *[(35, 45)] * 4), [colour, colour, colour[..., :1], stretched], strict=True
    ):
        assert distance(frames, expected) < 3


def test_atari_frame_stacks(daemon, stream, record):
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    env = gymnasium.make("ALE/Breakout-v5", obs_type="grayscale", max_episode_steps=12)
    env = record(gymnasium.wrappers.FrameStackObservation(env, 4))
    stacks = [env.reset(seed=0)[0], *(env.step(2 + step // 4 % 2)[0] for step in range(12))]
    env.close()
    daemon.dataset(stream)
    stacks = np.stack(stacks[:-1])[..., None]
    assert "obs is taken as a stack of 4 frames" in video(daemon.output / stream, "-o", "newest.mp4")
    video(daemon.output / stream, "-o", "all.mp4", "--whole-stacks")
    shown = [*tiles("all.mp4", *[(210, 160)] * 4), *tiles("newest.mp4", (210, 160))]
    # Only the paddle moves, in these rows.
    paddles = [stacks[:, age, 189:193] for age in range(4)]
    assert nearest([frames[:, 189:193] for frames in shown], paddles) == [0, 1, 2, 3, 3]


def test_multi_agent_data_shows_one_agent(daemon, stream):
    frames = numbered_frames(6)
    with daemon.writer(stream) as writer:
        writer.write(episode(0, 3) | {"agent_id": ["referee"] * 3}, module_id="blind")
        for agent, own in {"left": frames[:3], "right": frames[3:]}.items():
            writer.write(observing(own, agent_id=[agent] * 3), module_id="players")
        writer.publish()
    folder = daemon.output / stream
    printed = video(folder, "-o", "left.mp4")
    assert "This is module 'players'" in printed
    assert "This is agent 'left'" in printed
    video(folder, "-o", "right.mp4", "--agent", "right")
    assert frame_numbers(tiles("right.mp4", (32, 32))[0][..., 0]) == [3, 4, 5]
    assert "its agents are ['left', 'right']" in refusal(folder, "--agent", "middle")
    assert "has no images to show" in refusal(folder, "--module", "blind")


def test_data_without_episodes_is_shown_whole(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write({"camera": numbered_frames(4)})
        writer.publish()
    assert "the video has all rows" in video(daemon.output / stream)
    assert frame_numbers(tiles("rows.mp4", (32, 32))[0][..., 0]) == [0, 1, 2, 3]
    assert "no column 'eps_id'" in refusal(daemon.output / stream, "--best")


def test_many_cameras_go_into_further_rows():
    canvas = Canvas("", {str(number): (481, 641) for number in range(6)})
    frame = canvas.draw([np.full((481, 641, 1), 200 + number, np.uint8) for number in range(6)], ["step 0"])
    assert frame.shape == (1070, 2576, 3)
    assert [frame[y, x, 0] for y, x in [(300, 300), (300, 2300), (900, 300), (900, 900)]] == [200, 203, 204, 205]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--episode", "9"], "there is no episode '9' here, or it is discarded; the latest are [0, 1, 2, 3]"),
        (["--best", "--latest"], "only one of"),
        (["--columns", "obs.state"], "choose --columns among ['obs.top', 'obs.wrist'"),
        (["-o", "a.gif"], "ends in .mp4"),
        (["--agent", "a"], "leave --agent out"),
    ],
)
def test_bad_options_are_explained(games, arguments, message):
    assert message in refusal(games[0], *arguments)
    assert not list(Path().iterdir())


def test_a_video_stays_out_of_the_stream(games):
    assert "lies inside" in refusal(games[0], "-o", games[0] / "a.mp4")
