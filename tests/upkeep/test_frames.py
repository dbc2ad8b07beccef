"""Frames through compaction, `save` and exports."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import rolloutd
from tests.support import cameras, upkeep
from tests.support.cameras import JPEG, PNG, expected, through_jpeg
from tests.support.daemons import cli
from tests.support.samples import assert_same

pytestmark = pytest.mark.filterwarnings("error::rolloutd.DatasetWarning")


@pytest.fixture
def folder(daemon, stream, request):
    name = getattr(request, "param", "ten/") + stream
    cameras.record(daemon, name, 30)
    daemon.publish(name)
    return daemon.output / name


def files_of(folder, column="obs", key="top"):
    """The encoded frames, as another reader sees them."""
    return [row[key]["bytes"] for row in pq.read_table(folder)[column].to_pylist()]


def assert_recorded(dataset, rows):
    for name in ("obs", "new_obs"):
        assert_same(dataset.read(name)[name], expected(rows, name))


@pytest.mark.parametrize("folder", ["ten/", "sparse/"], indirect=True)
def test_compaction_copies_frames_and_an_open_dataset_finds_them(folder):
    before, opened = files_of(folder), rolloutd.Dataset(folder)
    upkeep.compact(folder)
    (file,) = folder.iterdir()
    assert files_of(folder) == before
    assert pq.read_metadata(file).num_row_groups == 1
    assert_recorded(rolloutd.Dataset(folder), range(30))
    assert_same(opened.take([29, 3])["new_obs"], expected([29, 3], "new_obs"))


@pytest.mark.parametrize("new_obs", ["full", "sparse"])
@pytest.mark.parametrize("folder", ["ten/", "sparse/"], indirect=True)
def test_save_copies_frames(folder, tmp_path, new_obs):
    rows = [index for index in range(30) if index % 4]
    saved = rolloutd.Dataset(folder).filter(index=rows).save(tmp_path / "best", new_obs=new_obs)
    assert files_of(tmp_path / "best") == [files_of(folder)[index] for index in rows]
    assert_recorded(saved, rows)


def test_a_transform_that_leaves_frames_alone_costs_no_second_loss(folder, tmp_path):
    def transform(batch):
        keep = batch["t"] > 1
        return {"camera": batch["obs"]["top"][keep], "obs": {"depth": batch["obs"]["depth"][keep] + 1}}

    saved = rolloutd.Dataset(folder).save(tmp_path / "s", transform)
    rows = [index for index in range(30) if index % cameras.LENGTH > 1]
    table = pq.read_table(tmp_path / "s")
    assert [cell["bytes"] for cell in table["camera"].to_pylist()] == [files_of(folder)[index] for index in rows]
    assert files_of(tmp_path / "s", key="depth")[0].startswith(b"\x89PNG")
    assert_same(saved.read()["obs"]["depth"], expected(rows)["depth"] + 1)


def test_changed_frames_get_jpeg_again_only_on_request(folder, tmp_path):
    def mirror(batch):
        return {"obs": {"top": batch["obs"]["top"][:, :, ::-1]}}

    dataset, mirrored = rolloutd.Dataset(folder), expected(range(30))["top"][:, :, ::-1].copy()
    with pytest.warns(rolloutd.DatasetWarning, match="changes 'obs.top', which is saved with no codec"):
        assert_same(dataset.save(tmp_path / "raw", mirror).read()["obs"]["top"], mirrored)
    saved = dataset.save(tmp_path / "again", mirror, codecs={"obs.top": JPEG})
    assert_same(saved.read()["obs"]["top"], np.stack(list(map(through_jpeg, mirrored))))


def test_a_transform_that_begins_to_change_frames_later_is_told(folder, tmp_path):
    def darken(batch):
        batch["obs"]["top"][batch["index"] > 15] //= 2
        return batch

    with pytest.warns(rolloutd.DatasetWarning, match="some frames of 'obs.top', which JPEG has so encoded twice"):
        saved = rolloutd.Dataset(folder).save(tmp_path / "s", darken)
    assert_same(saved.take(range(16))["obs"], expected(range(16)))


def test_save_gives_a_raw_stream_codecs(daemon, stream, tmp_path):
    cameras.record(daemon, f"sparse/{stream}", 30, None)
    raw = daemon.dataset(f"sparse/{stream}")
    assert_recorded(raw.save(tmp_path / "small", codecs=cameras.CODECS), range(30))
    for options, error, message in [
        ({"codecs": {"obs.state": PNG}}, rolloutd.ColumnError, "which PNG cannot hold"),
        ({"codecs": {"obs.side": PNG}}, rolloutd.ColumnError, "none is named 'obs.side'"),
        ({"codecs": {"rewards": "float32"}}, rolloutd.UsageError, "codecs maps names to columns"),
        ({"codecs": {"obs.top": PNG}, "format": "json"}, rolloutd.UsageError, "holds no codec"),
    ]:
        with pytest.raises(error, match=message):
            raw.save(tmp_path / "refused", **options)
    assert not (tmp_path / "refused").exists()


def test_json_and_exports_get_arrays(folder, tmp_path):
    assert_recorded(rolloutd.Dataset(folder).save(tmp_path / "s", format="json"), range(30))
    for kind in ("json", "parquet"):
        result = cli("export", folder, "--format", kind, "--output", tmp_path / kind)
        assert result.returncode == 0, result.stderr
        top = rolloutd.Dataset(tmp_path / kind).read("obs.top")["obs.top"]
        assert np.array_equal(top, expected(range(30))["top"])


def test_a_lossless_column_that_begins_like_a_camera_stays_lossless(daemon, stream, tmp_path):
    frames = np.stack([np.zeros_like(frame := cameras.observation(0)["top"])] * 10 + [frame])
    with daemon.writer(f"ten/{stream}", columns={"cam": JPEG}) as writer:
        writer.write({"cam": frames, "mask": frames})
    saved = daemon.dataset(f"ten/{stream}").save(tmp_path / "s", lambda batch: batch | {"copy": batch["mask"].copy()})
    assert_same(saved.read(["mask", "copy"]), {"mask": frames, "copy": frames})
