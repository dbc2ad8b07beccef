"""Columns with a codec, from a writer through the daemon to a reader."""

import json
import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest

import rolloutd
from tests.support import cameras, scenes
from tests.support import raw_client as raw
from tests.support.cameras import CODECS, JPEG, PNG, expected, through_jpeg
from tests.support.daemons import cli, patched
from tests.support.samples import assert_same

# Such a daemon logs a line for each frame that it encodes.
COUNTING = patched(
    """
    import os
    from rolloutd.columns import codecs
    encode = codecs.encode
    codecs.encode = lambda node, pixels: os.write(2, b"encoding a frame\\n") and encode(node, pixels)
    """
)


def assert_recorded(columns, rows):
    for name in ("obs", "new_obs"):
        assert_same(columns[name], expected(rows, name), name)


@pytest.mark.parametrize("prefix", ["", "ten/", "sparse/"])
def test_png_loses_nothing_and_jpeg_loses_once(daemon, stream, prefix):
    cameras.record(daemon, prefix + stream, 25)
    dataset = daemon.dataset(prefix + stream)
    assert_recorded(dataset.read(), range(25))
    assert_recorded(next(dataset.batches(13)), range(13))
    assert_recorded(dataset.episode(1), range(7, 14))
    assert_recorded(batch := dataset.sample(9, seed=0), batch["index"])
    assert_recorded(batch := rolloutd.Replay(dataset).sample(9), batch["index"])
    assert_recorded(batch := next(pickle.loads(pickle.dumps(dataset)).follow(timeout=0)), batch["index"])
    assert cli("verify", daemon.output / (prefix + stream)).returncode == 0


@pytest.mark.parametrize(
    ("codec", "dtype", "shape"),
    [("png", dtype, shape) for dtype in ("uint8", "uint16") for shape in [(9, 7), *((9, 7, n) for n in range(1, 5))]]
    + [("jpeg", "uint8", shape) for shape in [(9, 7), (9, 7, 1), (9, 7, 3), (1, 1, 3)]],
)
def test_each_kind_of_frame_keeps_its_type_and_shape(daemon, stream, codec, dtype, shape):
    frames = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (3, *shape), dtype, endpoint=True)
    if codec == "jpeg":
        frames = np.broadcast_to(frames[:, :1, :1], frames.shape)
    with daemon.writer(stream, columns={"frame": rolloutd.Column(codec=codec)}) as writer:
        writer.write({"frame": frames})
    got = daemon.dataset(stream).read()["frame"]
    assert (got.dtype, got.shape) == (frames.dtype, frames.shape)
    assert np.abs(got.astype(int) - frames).max() <= 2 * (codec == "jpeg")


@pytest.mark.parametrize("new_obs", ["full", "sparse"])
def test_each_observation_is_encoded_once_also_across_a_crash(make_daemon, new_obs):
    daemon = make_daemon(output={"new_obs": new_obs}).start(command=COUNTING)
    cameras.record(daemon, "s", 2 * cameras.LENGTH)
    daemon.kill()
    assert not daemon.files("s")
    assert json.loads((daemon.spool / "spool.json").read_text())["version"] == 2
    daemon.start(command=COUNTING)
    assert_recorded(daemon.dataset("s").read(), range(2 * cameras.LENGTH))
    assert daemon.log.count("encoding a frame") == 2 * (cameras.LENGTH + 1) * len(CODECS["obs"])


def test_frames_that_a_writer_has_compressed_and_raw_images_beside_them(daemon, stream):
    flat = np.arange(9, dtype=np.uint8).repeat(480 * 640 * 3).reshape(9, 480, 640, 3)
    seen = {"coded": flat, "raw": flat[::-1]}
    rows = {name: {key: own[start:][:8] for key, own in seen.items()} for start, name in enumerate(("obs", "new_obs"))}
    with daemon.writer(stream, columns={"obs.coded": PNG}) as writer:
        writer.write(rows | {"mask": flat[:8, ..., 0].repeat(3, axis=1)})
    got = daemon.dataset(stream).read()
    assert_same({name: got[name] for name in rows}, rows)
    assert got["mask"][:, 0, 0].tolist() == list(range(8))


class Arm(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Dict(
        top=gymnasium.spaces.Box(0, 255, (*cameras.SIZE, 3), np.uint8), state=gymnasium.spaces.Box(-99, 99, (3,))
    )

    def reset(self, seed=None, options=None):
        self.steps = -1
        return self.step(0)[0], {}

    def step(self, action):
        self.steps += 1
        seen = cameras.observation(self.steps)
        return {"top": seen["top"], "state": seen["state"]}, 1.0, self.steps == 5, False, {}


@pytest.mark.parametrize("columns", [{"obs": {"top": JPEG}}, {"obs.top": JPEG}], ids=["nested", "dotted"])
@pytest.mark.parametrize("members", [0, 3])
def test_a_recorder_takes_a_codec_beside_its_space(record, read, columns, members):
    env = record(gymnasium.vector.SyncVectorEnv([Arm] * members) if members else Arm(), columns=columns)
    env.reset()
    for _ in range(5):
        env.step(np.zeros(members, int) if members else 0)
    got = read(env)
    assert sorted(got["t"].tolist()) == sorted([*range(5)] * (members or 1))
    for name, ahead in (("obs", 0), ("new_obs", 1)):
        frames = [through_jpeg(cameras.observation(int(t) + ahead)["top"]) for t in got["t"]]
        assert_same(got[name]["top"], np.stack(frames))
        assert got[name]["state"][:, 0].tolist() == (got["t"] + ahead).tolist()


def test_a_live_learner_gets_the_pixels_that_the_files_will_have(daemon, stream):
    dataset = rolloutd.Dataset(daemon.output / stream, allow_empty=True)
    cameras.record(daemon, stream, 9)
    with dataset.follow(live=daemon.address, timeout=0) as follower:
        batches = list(follower)
    assert not daemon.files(stream)
    assert [index for batch in batches for index in batch["index"]] == list(range(9))
    for batch in batches:
        assert_recorded(batch, batch["index"])


def test_the_files_and_inspect_tell_what_is_lossy(daemon, stream):
    cameras.record(daemon, stream, 3, {"obs.top": rolloutd.Column(codec="jpeg", quality=70), "obs.depth": PNG})
    top = daemon.dataset(stream).read("obs.top")["obs.top"]
    assert_same(top[0], through_jpeg(cameras.observation(0)["top"], 70))
    metadata = json.loads(pq.read_metadata(daemon.files(stream)[0]).metadata[b"rolloutd"])
    assert (metadata["version"], metadata["lossy"]) == (2, ["obs.top", "new_obs.top"])
    text = " ".join(cli("inspect", daemon.output / stream).stdout.split())
    assert "lossy obs.top, new_obs.top: not the values that were written" in text
    assert "obs.top uint8[48, 64, 3] as JPEG (lossy, quality 70) obs.depth uint16[48, 64] as PNG" in text
    assert json.loads(cli("inspect", "--json", daemon.output / stream).stdout)["lossy"] == metadata["lossy"]


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (JPEG, np.zeros((8, 8), np.uint16), r"uint16\[8, 8\], which JPEG cannot hold. It takes uint8"),
        (JPEG, np.zeros((8, 8, 4), np.uint8), "1 or 3 channels last"),
        (JPEG, np.zeros((1, 70_000), np.uint8), "sides of up to 65,500"),
        (PNG, np.zeros((8, 8, 3), np.float32), "It takes uint8 or uint16"),
        (PNG, np.zeros((3, 8, 8), np.uint8), "convert or transpose"),
        (PNG, np.zeros((4, 8, 8, 3), np.uint8), "PNG cannot hold"),
        (PNG, np.zeros((0, 8), np.uint8), "PNG cannot hold"),
        (PNG, np.zeros(8, np.uint8), "PNG cannot hold"),
        (PNG, "text", "a codec is for an array, and column 'x' is text"),
        (PNG, None, "where the first frame is None, give the Column its dtype and shape"),
        (PNG, {"top": np.zeros((8, 8), np.uint8)}, r"the images without one are \['x.top'\]"),
    ],
)
def test_what_a_codec_cannot_hold_is_refused_and_fixes_nothing(daemon, stream, column, value, message):
    with daemon.writer(stream, columns={"x": column}) as writer:
        with pytest.raises(rolloutd.ColumnError, match=message):
            writer.append({"x": value})
        writer.append({"x": np.zeros((8, 8), np.uint8)})
    assert daemon.dataset(stream).read()["x"].shape == (1, 8, 8)


@pytest.mark.parametrize(
    "options",
    [
        {"codec": "webp"},
        {"codec": "png", "quality": 90},
        {"quality": 90},
        {"codec": "jpeg", "quality": 0},
        {"codec": "jpeg", "quality": 0.95},
        {"codec": "jpeg", "quality": True},
        {"codec": "png", "dtype": bytes},
        {"codec": "png", "cell": False},
    ],
)
def test_a_column_that_makes_no_sense_is_refused_at_once(options):
    with pytest.raises(rolloutd.UsageError, match=r"codec|quality"):
        rolloutd.Column(**options)


@pytest.mark.parametrize("evolve", [False, True])
@pytest.mark.parametrize(
    ("first", "second"),
    [(JPEG, None), (None, JPEG), (None, PNG), (PNG, JPEG), (JPEG, rolloutd.Column(codec="jpeg", quality=50))],
)
def test_no_writer_gets_a_loss_or_a_codec_other_than_it_asks_for(daemon, stream, first, second, evolve):
    cameras.record(daemon, stream, 1, first and {"obs.top": first})
    with pytest.raises(rolloutd.ColumnError, match=r"'obs.top' is stored as uint8.*give the same in columns="):
        cameras.record(daemon, stream, 1, second and {"obs.top": second}, evolve=evolve)
    assert len(daemon.dataset(stream)) == 1


def test_a_lossless_codec_needs_no_request(daemon, stream):
    cameras.record(daemon, stream, 3, {"obs.top": PNG})
    cameras.record(daemon, stream, range(3, 9), None)
    assert_same(daemon.dataset(stream).read()["new_obs"], expected(range(9), "new_obs", is_lossy=False))


def test_a_camera_can_join_a_stream_that_evolves(daemon, stream):
    frame = scenes.frame(0, "top", *cameras.SIZE)
    with daemon.writer(stream, evolve=True, columns={"side": JPEG}) as new, daemon.writer(stream, evolve=True) as old:
        new.append({"n": 0}), new.publish()
        new.append({"n": 1, "side": frame}), new.flush()
        old.append({"n": 2}), old.flush()
        with pytest.raises(rolloutd.ColumnError, match=r"stored as .*JPEG"):
            old.append({"n": 3, "side": frame})
        with pytest.raises(rolloutd.ColumnError, match=r"stored as .*JPEG"):
            new.append({"n": 3, "side": frame + 0.5})
        new.append({"n": 3, "side": frame})
    dataset = daemon.dataset(stream)
    assert_same(dataset.read()["side"].tolist(), [None, through_jpeg(frame)] * 2)
    assert_same(dataset.having("side").take([1])["side"], through_jpeg(frame)[None])


def test_streams_with_other_codecs_open_as_a_union(daemon, stream):
    cameras.record(daemon, f"{stream}/coded", 4)
    cameras.record(daemon, f"{stream}/raw", 4, None)
    daemon.publish()
    folders = [daemon.output / stream / name for name in ("coded", "raw")]
    with pytest.raises(rolloutd.DatasetError, match="union=True"):
        rolloutd.Dataset(folders)
    got = rolloutd.Dataset(folders, union=True).take([5, 1])["obs"]["top"]
    assert_same(got, np.concatenate([expected([1], is_lossy=False)["top"], expected([1])["top"]]))


def test_json_files_take_no_codec_and_rows_that_have_one_go_to_parquet(make_daemon):
    daemon = make_daemon().start()
    cameras.record(daemon, "s", 3)
    daemon.kill()
    daemon.configure(output={"format": "json"})
    daemon.start()
    with pytest.raises(rolloutd.RefusedError, match=r"set output\.format to parquet"):
        cameras.record(daemon, "other", 1)
    assert_recorded(daemon.dataset("s").read(), range(3))
    assert [file.suffix for file in daemon.files("s")] == [".parquet"]


WITHOUT_LIBRARIES = "import sys; sys.modules.update(simplejpeg=None, imagecodecs=None, xxhash=None)"


def test_a_daemon_without_the_library_refuses_new_frames_and_publishes_those_it_has(make_daemon):
    daemon = make_daemon().start()
    cameras.record(daemon, "s", 9)
    daemon.kill()
    daemon.start(command=patched(WITHOUT_LIBRARIES))
    for name in ("s", "other"):
        with pytest.raises(
            rolloutd.RefusedError, match=r"simplejpeg.*rolloutd\[images\].* in the daemon's environment"
        ):
            cameras.record(daemon, name, 1)
    assert_recorded(daemon.dataset("s").read(), range(9))
    assert not daemon.files("other")


def test_a_writer_needs_no_library_and_a_reader_only_for_frames(daemon, stream):
    script = f"""{WITHOUT_LIBRARIES}
import numpy, rolloutd
with rolloutd.Writer({stream!r}, {daemon.address!r}, columns={{"obs.top": rolloutd.Column(codec="png")}}) as writer:
    writer.append({{"obs": {{"top": numpy.zeros((4, 4), "uint8"), "state": 7}}}})
    writer.publish()
dataset = rolloutd.Dataset({str(daemon.output / stream)!r})
print(dataset.read("obs.state"))
dataset.read("obs")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "{'obs.state': array([7])}\n"
    assert "pip install 'rolloutd[images]'" in result.stderr
    checked = subprocess.run(
        [*patched(WITHOUT_LIBRARIES), "verify", daemon.output / stream], capture_output=True, text=True
    )
    assert "rolloutd[images]" in checked.stdout
    assert "damaged" not in checked.stdout


def image(*shape, **fields):
    return {"kind": "image", "dtype": "uint8", "shape": shape, "cell": True, "codec": "png"} | fields


@pytest.mark.parametrize(
    "node",
    [image(4, 4, codec="gif"), image(4, 4, cell=False), image(4, 4, codec="jpeg"), image(4, 4, quality=9), image(4)],
)
def test_the_daemon_refuses_a_bad_codec_from_any_client(daemon, stream, node):
    with raw.RawClient(daemon.address) as client:
        assert client.hello(stream)["takes_codecs"]
        assert client.ask("declare", table="", layout=raw.record({"x": node}))["reason"] == "columns"


@pytest.mark.parametrize(
    ("pixels", "rows", "reason"),
    [(bytes(7), 2, "columns"), (bytes(4 * 70_000), 70_000, "limit")],
    ids=["short", "many"],
)
def test_a_batch_with_bad_frames_is_refused_and_not_stored(daemon, stream, pixels, rows, reason):
    with raw.RawClient(daemon.address).join(stream, {"x": image(2, 2)}) as client:
        client.send(raw.batch([bytes([1, 2, 3, 4])], codec="lz4") + raw.batch([pixels], rows, sequence=2))
        replies = list(iter(client.receive, None))
    assert (replies[-1]["reason"], replies[-1]["sequence"]) == (reason, 2)
    assert daemon.dataset(stream).read()["x"].tolist() == [[[1, 2], [3, 4]]]


SMALL = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)


def test_a_writer_whose_first_row_lacks_a_lossy_column_is_not_given_it(daemon, stream):
    with daemon.writer(stream, evolve=True, columns={"cam": JPEG}) as writer:
        writer.append({"n": 0, "cam": SMALL})
    with daemon.writer(stream) as writer:
        for row in ({"n": 1}, {"n": 1, "cam": SMALL}):
            with pytest.raises(rolloutd.ColumnError, match="JPEG"):
                writer.append(row)
    assert len(daemon.dataset(stream)) == 1


def test_small_frames_need_no_request_for_png_either(daemon, stream):
    for columns in ({"cam": PNG}, None):
        with daemon.writer(stream, columns=columns) as writer:
            writer.append({"cam": SMALL})
    assert_same(daemon.dataset(stream).read()["cam"], np.stack([SMALL] * 2))


def test_a_codec_that_comes_to_nothing_gives_a_warning(daemon, stream):
    for name, row, message in [
        ("observation.top", {"n": 0, "obs": {"top": SMALL}}, r"named 'observation.top'; .* are \['obs.top'\]"),
        ("obs.top", {"n": 1}, "has 'obs.top' without a codec"),
    ]:
        writer = daemon.writer(stream, evolve=True, columns={name: PNG})
        with writer, pytest.warns(rolloutd.RecordingWarning, match=message):
            writer.append(row)


def test_a_new_obs_that_comes_later_gets_the_codec_in_every_run(daemon, stream):
    for _ in range(2):
        with daemon.writer(stream, evolve=True, columns={"obs": JPEG}) as writer:
            writer.append({"obs": SMALL})
            writer.append({"obs": SMALL, "new_obs": SMALL})
    assert_same(daemon.dataset(stream).read()["new_obs"].tolist(), [None, through_jpeg(SMALL)] * 2)


@pytest.mark.filterwarnings("error")
def test_only_some_modules_need_have_the_camera(daemon, stream, tmp_path):
    with daemon.writer(stream, columns={"obs.top": PNG}) as writer:
        writer.append({"obs": {"top": SMALL}}, "arm")
        writer.append({"obs": np.zeros(3)}, "base")
    dataset = daemon.dataset(stream)
    assert_same(dataset.read()["arm"]["obs"]["top"][0], SMALL)
    saved = dataset.save(tmp_path / "s", codecs={"obs.top": JPEG})
    assert_same(saved.read()["arm"]["obs"]["top"][0], through_jpeg(SMALL))
    with pytest.raises(rolloutd.ColumnError, match=r"no module has one named 'obs\.side'"):
        dataset.save(tmp_path / "t", codecs={"obs.side": JPEG})


def test_a_dotted_name_with_more_than_a_codec_is_told_to_nest(daemon, stream):
    column = rolloutd.Column("uint8", codec="png")
    with daemon.writer(stream, columns={"obs.top": column}) as writer:
        with pytest.raises(rolloutd.UsageError, match="nest it"):
            writer.append({"obs": {"top": SMALL}})
        writer.append({"obs.top": SMALL})
