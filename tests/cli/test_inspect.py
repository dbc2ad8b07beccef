import json
import os
import pty
import shutil
import sys

import gymnasium
import numpy as np
import pytest
from click.testing import CliRunner

import rolloutd
from rolloutd.cli import cli, plot
from rolloutd.dataset.inspect import images
from rolloutd.formats.parquet import ParquetReader
from tests.cli.conftest import Terminal
from tests.support.evolved import publish_evolved


def run(*arguments):
    return CliRunner().invoke(cli, ["inspect", *map(str, arguments)], catch_exceptions=False)


def figures(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout, parse_constant=pytest.fail)


def episode(number, rewards, finished=True, **more):
    steps = np.arange(len(rewards))
    ends = (steps == steps[-1]) & finished
    return {"eps_id": np.full(len(steps), number), "rewards": np.array(rewards, float), "terminateds": ends, **more}


@pytest.fixture
def publish(daemon, stream):
    """Writes batches into files of ten rows, and gives their folder."""

    def write(*batches, labels=(), **options):
        with daemon.writer(f"ten/{stream}", **options) as writer:
            for batch in batches:
                columns = dict(batch)
                writer.write(columns, module_id=columns.pop("module", None))
            for number, given in dict(labels).items():
                writer.label(number, **given)
            writer.publish()
        return daemon.output / "ten" / stream

    return write


@pytest.fixture
def drawn(monkeypatch):
    """The figures that `--plot` makes, in place of their files."""
    made = []
    monkeypatch.setattr(plot, "save", lambda figure, path: made.append(figure))
    return made


@pytest.mark.slow
def test_a_recording_is_described_as_dataset_reads_it(daemon, stream):
    envs = gymnasium.make_vec("CartPole-v1", 3, vectorization_mode="sync")
    envs = rolloutd.record(envs, f"sparse/{stream}", address=daemon.address, metadata={"seed": 7})
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(250):
        envs.step(envs.action_space.sample())
    envs.close()
    dataset, folder = daemon.dataset(f"sparse/{stream}"), daemon.output / "sparse" / stream
    finished, got = dataset.episodes(finished=True), figures(folder)

    assert (got["samples"], got["files"]) == (len(dataset), len(dataset.files))
    assert got["stored_bytes"] == sum(map(os.path.getsize, dataset.files))
    assert (got["episodes"]["count"], got["episodes"]["finished"]) == (len(dataset.episodes()), len(finished))
    for name, values in (("returns", finished.returns), ("lengths", finished.lengths)):
        for measure in ("mean", "std", "min", "median", "max"):
            assert got["episodes"][name][measure] == pytest.approx(getattr(np, measure)(values))
    columns = {column["name"]: column for column in got["columns"]}
    assert list(columns) == dataset.columns
    assert (columns["new_obs"]["type"], columns["new_obs"]["raw_bytes"]) == ("float32[4]", 16 * len(dataset))
    assert got["spaces"]["action"] == "Discrete(2)"
    assert [run["id"] for run in got["runs"]] == list(dataset.runs)
    assert "seed=7" in run(folder).stdout


def test_stored_sizes_go_to_their_columns_whatever_the_names(publish):
    noise = np.random.default_rng(0).integers(0, 256, (10, 64, 64), np.uint8)
    got = figures(
        publish({"a": {"b": np.zeros_like(noise), "c": np.arange(10)}, "none": np.zeros((10, 0)), "a.x": noise})
    )
    stored = {column["name"]: column["stored_bytes"] for column in got["columns"]}
    assert stored["none"] == 0 < stored["a"] < 1000 < noise.nbytes < stored["a.x"]
    assert got["compression_ratio"] == (2 * noise.nbytes + 3 * 80) / got["stored_bytes"]


def test_discarded_and_unfinished_episodes_are_counted_apart(publish):
    labels = {1: {"won": True}, 2: {"won": False, "discard": True}, 99: {"won": True}}
    folder = publish(episode(1, [1] * 12), episode(2, [9] * 5), episode(3, [5], finished=False), labels=labels)
    got = figures(folder)
    assert (got["samples"], got["discarded_samples"]) == (13, 5)
    assert {"count": 2, "finished": 1, "unfinished": 1, "discarded": 1}.items() <= got["episodes"].items()
    assert got["episodes"]["returns"]["mean"] == 12
    assert got["labels"]["won"] == {"episodes": 2, "values": {"True": 1, "False": 1}}
    assert "1 episode with 5 samples" in run(folder).stdout


def test_returns_that_are_not_finite_leave_the_json_strict(publish):
    returns = [np.nan, np.inf, 1e308, 1.7e308, 2]
    folder = publish(*(episode(n, [value]) for n, value in enumerate(returns)), metadata={"loss": np.nan})
    got = figures(folder, "--plot", "out.png")["episodes"]["returns"]
    assert got == {"count": 3, "not_finite": 2, "mean": None, "std": None, "min": 2, "median": 1e308, "max": 1.7e308}
    assert "without 2 NaN or infinite" in run(folder).stdout


def test_multi_agent_data_is_described_whole_and_by_module(publish, drawn):
    def part(number, agent, rewards, finished=True):
        steps = {"agent_id": [agent] * len(rewards), "env_t": np.arange(len(rewards))}
        return episode(number, rewards, finished, module=agent[:-1], **steps)

    first = part(1, "fox0", [1, 1, 1]), part(1, "fox1", [2, 2]), part(1, "hare0", [-1])
    folder = publish(*first, part(2, "fox0", [5]), part(2, "hare0", [0], finished=False))
    got = figures(folder, "--plot", "out.png")
    whole, fox = got["episodes"], got["modules"]["fox"]["episodes"]
    assert (whole["finished"], whole["unfinished"], whole["returns"]["mean"], whole["lengths"]["mean"]) == (1, 1, 6, 3)
    assert (fox["finished"], fox["returns"]["min"], fox["returns"]["max"]) == (2, 5, 7)
    assert [line.get_ydata().tolist() for line in drawn[0].axes[0].lines] == [[7, 5], [-1]]
    assert list(figures(folder / "module=hare")["modules"]) == ["hare"]


@pytest.mark.parametrize(
    ("columns", "discard", "count"),
    [
        pytest.param({"x": np.arange(3)}, False, None, id="no episodes"),
        pytest.param({"eps_id": np.zeros((3, 2))}, False, None, id="ids that are arrays"),
        pytest.param({"eps_id": ["a", "b", "a"], "rewards": ["x"] * 3}, True, 2, id="text"),
        pytest.param({"eps_id": np.ones(3, int), "obs": np.zeros((3, 8, 8))}, True, 0, id="all discarded"),
    ],
)
def test_data_with_no_episodes_or_rewards_is_shown_and_drawn(publish, drawn, columns, discard, count):
    folder = publish(columns, labels={1: {"discard": discard}})
    episodes = figures(folder)["episodes"]
    assert (episodes and episodes["count"]) == count
    assert (episodes and episodes["returns"]) is None
    assert run(folder, "--plot", "out.png").exit_code == 0
    assert len(drawn[0].axes) == 1


def test_frames_are_the_best_episodes_and_no_others_are_read(publish, drawn, monkeypatch):
    def frames(first):
        return {"camera": np.arange(first, first + 15, dtype=np.uint8).reshape(-1, 1, 1) * np.ones((8, 8), np.uint8)}

    folder = publish(*(episode(n, [n == 2] * 15, obs=frames(50 * n), new_obs=frames(0)) for n in range(4)))
    reads, read = [], ParquetReader.read
    monkeypatch.setattr(ParquetReader, "read", lambda *arguments: reads.extend(arguments[2]) or read(*arguments))
    assert run(folder, "--plot", "out.png").exit_code == 0
    shown = [round(image.get_array()[0, 0] * 255) for axes in drawn[0].axes for image in axes.images]
    assert shown == list(range(100, 115, 2))
    assert (reads.count("obs"), reads.count("new_obs")) == (2, 0)


_RGB = np.random.default_rng(0).integers(0, 255, (2, 10, 12, 3), np.uint8)
_RGBA = np.concatenate([_RGB, 255 * (_RGB[..., :1] > 99).astype(np.uint8)], axis=-1)
_GREY = _RGB[..., 0]


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        pytest.param(_GREY, _GREY, id="grey"),
        pytest.param(_GREY[:, None], _GREY, id="one channel"),
        pytest.param(_RGB, _RGB, id="RGB"),
        pytest.param(np.moveaxis(_RGB, -1, 1), _RGB, id="channels first"),
        pytest.param(_RGBA, _RGBA, id="RGBA"),
        pytest.param(_RGBA / 255, _RGBA, id="floats"),
        pytest.param(np.stack([_GREY * 0] * 3 + [_GREY], 1), _GREY, id="stack first"),
        pytest.param(np.stack([_GREY * 0] * 3 + [_GREY], -1), _GREY, id="stack last"),
        pytest.param(np.stack([_RGB * 0, _RGB], 1), _RGB, id="stack of RGB"),
        pytest.param(np.concatenate([_RGB * 0, _RGB], -1), _RGB, id="RGB stacked in channels"),
        pytest.param(np.array([[[-3, 3], [np.nan, 0]]]), np.array([[[0, 255], [0, 127.5]]]), id="normalized"),
    ],
)
def test_images_of_every_form_become_pictures(samples, expected):
    np.testing.assert_allclose(images.pictures(samples), expected / 255)


@pytest.mark.slow
def test_text_from_files_steers_neither_the_terminal_nor_matplotlib(publish, tmp_path):
    name = "\x1b[2J$\\frac{$\x9b"
    columns = episode(1, [1, 2], **{name: np.zeros((2, 8, 8))})
    folder = publish(columns, labels={1: {name: name}}, metadata={name: name})
    for flags in (["--plot", "out.svg"], ["--json"]):
        assert run(folder, *flags).stdout.replace("\n", "").isprintable()
    assert "\\x1b[2J$\\frac{$\\x9b" in (tmp_path / "out.svg").read_text()


def test_a_plot_that_cannot_be_made_says_why_before_any_reading(monkeypatch):
    assert ".png" in run("nowhere", "--plot", "out.txt").output
    assert "there is no folder gone" in run("nowhere", "--plot", "gone/out.png").output
    monkeypatch.delitem(sys.modules, "rolloutd.cli.plot")
    monkeypatch.setitem(sys.modules, "matplotlib.style", None)
    result = run("nowhere", "--plot", "out.png")
    assert (result.exit_code, "pip install 'rolloutd[plot]'" in result.output) == (1, True)


def test_an_output_path_lists_its_streams_past_a_damaged_one(publish, tmp_path):
    folder = publish(episode(1, [1] * 15))
    for name in ("ALE/Pong", "bad"):
        shutil.copytree(folder, tmp_path / name)
    listed = figures(tmp_path)["folders"]
    assert [(s["name"], s["files"], s["samples"]) for s in listed] == [("ALE/Pong", 2, 15), ("bad", 2, 15)]
    assert "open one in it" in run(tmp_path, "--plot", "out.png").output

    (tmp_path / "bad/x.parquet").touch()
    result = run(tmp_path)
    assert result.exit_code == 1
    assert result.stdout.splitlines()[1].split()[:3] == ["ALE/Pong", "2", "15"]
    assert "x.parquet is damaged" in result.stdout


@pytest.mark.slow
def test_progress_goes_to_the_terminal_and_leaves_piped_json_clean(publish, spawn, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    try:
        terminal = Terminal(spawn("inspect", publish(episode(1, [1])), "--json", stderr=theirs), ours)
        assert terminal.exit_status() == 0
        assert "Reading episodes" in terminal.screen
        assert json.load(terminal.process.stdout)["samples"] == 1
    finally:
        os.close(ours)
        os.close(theirs)


def test_changed_columns_are_listed_with_the_need_for_a_recipe(daemon, stream, tmp_path):
    def before_change():
        assert "docs/evolving.md" not in run(daemon.output / stream).stdout

    folder = publish_evolved(daemon, stream, before_change=before_change)
    got = figures(folder)
    assert (got["samples"], got["episodes"]["finished"], got["episodes"]["with_holes"]) == (48, 4, 0)
    assert list(got["changed_columns"]) == ["obs", "new_obs", "logp", "value"]
    assert got["changed_columns"]["obs"] == {"float32[2]": 1, "float64[2]": 1}
    assert got["changed_columns"]["value"]["absent"] == 1
    assert "without the recipes in docs/evolving.md" in run(folder, "--plot", tmp_path / "plot.png").stdout


def test_streams_whose_columns_differ_take_union(daemon, stream):
    for name in "ab":
        with daemon.writer(f"{stream}/{name}") as writer:
            writer.append({name: 1})
            writer.publish()
    folders = [daemon.output / stream / name for name in "ab"]
    assert "--union" in run(*folders).output
    assert list(figures(*folders, "--union")["changed_columns"]) == ["a", "b"]
