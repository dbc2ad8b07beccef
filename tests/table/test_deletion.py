"""Files go while readers are at work."""

import shutil

import fsspec
import pytest

import rolloutd
from rolloutd.table.location import Filesystem
from tests.support.samples import numbered

pytestmark = pytest.mark.filterwarnings("error::rolloutd.DatasetWarning")


def flat(batches):
    return [index for batch in batches for index in batch["index"].tolist()]


@pytest.fixture
def files(daemon, stream, tmp_path):
    """Rows 0 to 29, in three files."""
    with daemon.writer(f"ten/{stream}") as writer:
        writer.write(numbered(0, 30))
        writer.publish()
    return sorted(shutil.copytree(daemon.output / "ten" / stream, tmp_path / "s").iterdir())


def test_a_follower_goes_on_and_keeps_its_labels_when_all_that_it_has_read_is_deleted(daemon, stream):
    with daemon.writer(stream) as writer:

        def publish(episode):
            writer.write({"eps_id": [episode], "index": [episode]})
            writer.label(episode, score=episode)
            writer.publish()

        publish(0)
        dataset = rolloutd.Dataset(daemon.output / stream)
        follower = dataset.follow(timeout=0)
        for episode in range(3):
            assert flat(follower) == [episode]
            for file in daemon.files(stream) + daemon.files(f"{stream}@labels"):
                file.unlink()
            publish(episode + 1)
    assert follower.labels == {episode: {"score": episode} for episode in range(3)}
    assert dataset.labels == {0: {"score": 0}}


@pytest.mark.parametrize("last", [None, 30])
def test_a_follower_warns_of_a_file_that_goes_unread_and_gives_its_rows_if_it_comes_back(files, tmp_path, last):
    dataset = rolloutd.Dataset(files[0].parent).filter(source=0)
    files[1].rename(tmp_path / "away")
    follower = dataset.follow(timeout=0, last=last)
    with pytest.warns(rolloutd.DatasetWarning, match=f"{files[1].name} has gone"):
        assert flat(follower) == [*range(10), *range(20, 30)]
    (tmp_path / "away").rename(files[1])
    assert flat(follower) == list(range(10, 20))


def test_a_follower_takes_the_rows_of_a_deleted_file_from_its_copy(files):
    shutil.copy(files[0], files[0].with_name("copy.parquet"))
    follower = rolloutd.Dataset(files[0].parent).follow(timeout=0)
    files[0].unlink()
    with pytest.warns(rolloutd.DatasetWarning, match=f"{files[0].name} has gone"):
        assert sorted(flat(follower)) == list(range(30))


def test_a_file_that_goes_between_the_listing_and_its_footer_is_left_out_with_a_warning(files, monkeypatch):
    list_folder = Filesystem.list

    def list_then_delete(filesystem, folder):
        listing = list_folder(filesystem, folder)
        if files[0].name in listing.files:
            files[0].unlink()
        return listing

    monkeypatch.setattr(Filesystem, "list", list_then_delete)
    with pytest.warns(rolloutd.DatasetWarning, match=f"{files[0].name} has gone"):
        assert flat([rolloutd.Dataset(files[0].parent).read()]) == list(range(10, 30))


def test_an_object_that_goes_while_it_is_open_is_not_called_damaged(files, tmp_path, monkeypatch):
    memory = fsspec.filesystem("memory")
    memory.put(str(files[0].parent), f"/{tmp_path.name}", recursive=True)
    dataset = rolloutd.Dataset(f"memory://{tmp_path.name}")

    def gone(*_):
        raise FileNotFoundError("The specified key does not exist.")

    monkeypatch.setattr("fsspec.implementations.memory.MemoryFile.read", gone, raising=False)
    with pytest.raises(rolloutd.DatasetError, match="has gone since it was listed"):
        dataset.read()


def test_a_link_to_nowhere_is_an_error(files):
    files[0].with_name("link.parquet").symlink_to("nowhere")
    with pytest.raises(rolloutd.DatasetError, match=r"cannot read .*link\.parquet"):
        rolloutd.Dataset(files[0].parent)
