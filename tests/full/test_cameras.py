"""Frames and windows with PyTorch, Hugging Face's `datasets` and object stores."""

import re
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import rolloutd
from tests.support import cameras, scenes
from tests.support.cameras import expected
from tests.support.samples import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork.*:DeprecationWarning")

PAGE = (Path(__file__).parents[2] / "docs/cameras.md").read_text()


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """`load_dataset` would otherwise report each use to its makers."""
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, depth = scenes.frame(0), scenes.depth(0)
    names = {
        "camera": SimpleNamespace(read=lambda: frame, read_depth=lambda: depth),
        "arm": SimpleNamespace(joints=lambda: np.ones(7, np.float32), command=lambda: np.zeros(7, np.float32)),
    }
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, names)
    assert names["frames"].shape[1:] == (2, 3, 480, 640)
    assert_same(names["small"].take([5])["obs"]["top"][0], cameras.through_jpeg(frame))
    assert_same(np.asarray(names["steps"][29]["obs"]["depth"]), depth)


def assert_loaded(windows, start):
    loader = DataLoader(windows, 4, shuffle=True, num_workers=2, multiprocessing_context=start)
    seen = []
    for batch in loader:
        index, t = batch["index"].numpy(), batch["index"].numpy() % cameras.LENGTH
        assert batch["obs.top"].dtype == torch.uint8
        assert_same(batch["obs.top"][:, 0].numpy(), expected(index - (t > 0))["top"])
        assert batch["obs.top_is_pad"][:, 0].tolist() == (t == 0).tolist()
        seen += index.tolist()
    assert sorted(seen) == list(range(len(windows)))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_data_loader_gives_each_window_once(daemon, stream, start):
    cameras.record(daemon, f"ten/{stream}", 25)
    windows = daemon.dataset(f"ten/{stream}").windows({"obs.top": [-1, 0], "index": 0})
    assert windows[3]["index"] == 3  # the workers inherit open files
    assert_loaded(windows, start)


def test_rows_windows_and_a_replay_come_from_an_object_store(make_daemon, server, root):
    options = server.options()
    daemon = make_daemon(output={"path": root, "storage_options": options, "max_num_samples_per_file": 10}).start()
    cameras.record(daemon, "coded", 25)
    cameras.record(daemon, "raw", 12, None)
    daemon.publish()
    raw, coded = (rolloutd.Dataset(f"{root}/{name}", options) for name in ("raw", "coded"))
    assert_same(raw.take([11, 2])["obs"], expected([11, 2], is_lossy=False))
    assert_same(coded.take([24, 2, 13])["new_obs"], expected([24, 2, 13], "new_obs"))
    batch = rolloutd.Replay(coded, on_disk=True).sample(9)
    assert_same(batch["obs"], expected(batch["index"]))
    assert_loaded(coded.windows({"obs.top": [-1, 0], "index": 0}), "fork")


@pytest.mark.parametrize("prefix", ["ten/", "sparse/"])
def test_hugging_face_opens_frames_as_images_and_tensors_as_lists(daemon, stream, prefix):
    grid, frame = np.arange(6, dtype=np.float16).reshape(2, 3), cameras.observation(0)["wrist"]
    columns = cameras.CODECS | {"views": rolloutd.Column(ragged=True, codec="png"), "grey": cameras.PNG}
    with daemon.writer(prefix + stream, columns=columns) as writer:
        for index in range(12):
            row = cameras.sample(index) | {
                "grid": grid + index,
                "views": [frame] * (1 + index % 2),
                "grey": frame[..., 0],
            }
            row |= {
                name: row[name] | {"pose": np.eye(4), "held": True, "task": "reach"} if prefix == "ten/" else row[name]
                for name in ("obs", "new_obs")
            }
            writer.append(row | {"infos": {"a": index}})
    daemon.publish(prefix + stream)
    steps = datasets.load_dataset("parquet", data_files=f"{daemon.output / prefix / stream}/*.parquet", split="train")
    assert isinstance(steps.features["obs"]["top"], datasets.Image)
    assert isinstance(steps.features["new_obs"]["depth"], datasets.Image)
    row = steps[11]
    for key, values in expected([11]).items():
        assert np.array_equal(np.asarray(row["obs"][key]), values[0]), key
    assert [np.array_equal(view, frame) for view in row["views"]] == [True, True]
    assert np.array_equal(row["grey"], frame[..., 0])
    assert row["grid"] == (grid + 11).tolist()
    assert prefix != "ten/" or (row["obs"]["pose"], row["obs"]["task"]) == (np.eye(4).tolist(), "reach")


def test_hugging_face_gets_the_tensors_of_a_stream_without_a_codec(daemon, stream):
    rows = {"grid": np.arange(24, dtype=np.float32).reshape(4, 2, 3), "obs": expected(range(4), is_lossy=False)}
    with daemon.writer(stream) as writer:
        writer.write(rows)
    steps = datasets.Dataset.from_dict(daemon.dataset(stream).read(["grid", "obs.top"])).with_format("numpy")
    assert_same(steps[:]["grid"], rows["grid"])
    assert np.array_equal(steps[2]["obs.top"], rows["obs"]["top"][2])
