"""The `Store` contract. The full suite runs the same class over object stores."""

import os
import random
import secrets
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import fsspec
import pytest

from rolloutd.disk import Disk
from rolloutd.output.opening import open_store
from rolloutd.output.stores.upload import PART_SIZE

SIZES = pytest.mark.parametrize("size", [1000, 2 * PART_SIZE + 1000], ids=["small", "in parts"])


class Place(NamedTuple):
    """`fs` is another's view of the store."""

    root: str
    options: dict
    fs: Any

    def store(self, timeout=60.0):
        return open_store(self.root, self.options, timeout, "owner", Disk())

    def write(self, url, data):
        if "://" not in url:
            os.makedirs(os.path.dirname(url), exist_ok=True)
        self.fs.pipe_file(url, data)


def stage(folder, size):
    path = folder / f"{secrets.token_hex(8)}.tmp"
    path.write_bytes(random.Random(path.name).randbytes(size))
    return path


def ignore(size):
    pass


@pytest.fixture(params=["same filesystem", "other filesystem", "other protocol"])
def place(request, tmp_path):
    if request.param == "same filesystem":
        yield Place(str(tmp_path / "output"), {}, fsspec.filesystem("file"))
    elif request.param == "other filesystem":
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            assert os.stat(folder).st_dev != tmp_path.stat().st_dev, "set TMPDIR to a folder outside /dev/shm"
            yield Place(f"{folder}/output", {}, fsspec.filesystem("file"))
    else:
        fs, top = fsspec.filesystem("memory"), f"memory://{secrets.token_hex(4)}"
        fs.mkdir(top)
        yield Place(f"{top}/output", {}, fs)
        fs.rm(top, recursive=True)


class TestStoreContract:
    def test_a_folder_that_does_not_exist_is_empty(self, place):
        assert place.store().list(f"{place.root}/stream") == ([], [])

    def test_removing_takes_just_the_named_files_and_can_be_repeated(self, place):
        names = [f"{number} +%.parquet" for number in range(20)]
        for name in (*names, "0 +%.parquet.longer"):
            place.write(f"{place.root}/stream/{name}", b"data")
        for _ in range(2):
            place.store().remove(f"{place.root}/stream", names)
            assert place.store().list(f"{place.root}/stream").files == ["0 +%.parquet.longer"]

    def test_a_missing_file_is_not_found(self, place):
        place.write(f"{place.root}/stream/a.parquet.longer", b"other")
        with pytest.raises(FileNotFoundError):
            place.store().open(f"{place.root}/stream/a.parquet")

    @SIZES
    def test_a_file_arrives_whole_with_progress_and_is_never_seen_in_part(self, place, tmp_path, size):
        store, staged, folder = place.store(), stage(tmp_path, size), f"{place.root}/stream"
        reports, sizes_seen = [], set()

        def look(sent):
            reports.append(sent)
            sizes_seen.update(entry["size"] for entry in place.fs.find(folder, detail=True).values())

        store.put(str(staged), f"{folder}/a.parquet", look)
        store.make_durable(f"{folder}/a.parquet")

        assert place.fs.cat_file(f"{folder}/a.parquet") == staged.read_bytes()
        assert store.list(folder) == (["a.parquet"], [])
        assert sizes_seen <= {size}
        assert reports == sorted(reports)
        is_linked = "://" not in folder and os.path.samefile(staged, f"{folder}/a.parquet")
        assert is_linked or reports[-1] == size
        assert is_linked or size < PART_SIZE or any(0 < sent < size for sent in reports)

    @SIZES
    def test_a_file_that_is_there_is_never_replaced(self, place, tmp_path, size):
        url = f"{place.root}/stream/a.parquet"
        place.write(url, b"theirs")
        with pytest.raises(FileExistsError):
            place.store().put(str(stage(tmp_path, size)), url, ignore)
        assert place.fs.cat_file(url) == b"theirs"
        assert len(place.fs.find(place.root)) == 1

    def test_a_file_is_read_from_any_position(self, place):
        url, data = f"{place.root}/stream/a.parquet", random.Random(0).randbytes(1_500_000)
        place.write(url, data)
        with place.store().open(url) as file:
            assert file.seek(-8, os.SEEK_END) == len(data) - 8
            assert (file.read(100), file.read(1), file.tell()) == (data[-8:], b"", len(data))
            file.seek(5)
            assert (file.read(3), file.read()) == (data[5:8], data[8:])

    def test_a_listing_has_one_level_and_is_never_stale(self, place):
        store, folder = place.store(), f"{place.root}/stream"
        place.write(f"{folder}/a.parquet", b"1")
        assert store.list(folder) == (["a.parquet"], [])
        for name in ("/b.parquet", "/module=x/c.parquet", "@labels/d.parquet", "-2/e.parquet"):
            place.write(folder + name, b"1")
        place.fs.rm_file(f"{folder}/a.parquet")
        assert store.list(folder) == (["b.parquet"], ["module=x"])

    def test_threads_publish_side_by_side_to_every_kind_of_folder(self, place, tmp_path):
        store = place.store()
        folders = ["ALE/Pong-v5", "ALE/Pong-v5@labels", "team/module=a.b", "team@0123abcd/module=a.b"]
        files = {f"{place.root}/{folder}/a.parquet": stage(tmp_path, 1000) for folder in folders}

        def publish(url):
            with store.lock(url.rpartition("/")[0]):
                store.put(str(files[url]), url, ignore)

        with ThreadPoolExecutor(len(files)) as threads:
            list(threads.map(publish, files))
        for url, staged in files.items():
            assert place.fs.cat_file(url) == staged.read_bytes()
            assert store.list(url.rpartition("/")[0]).files == ["a.parquet"]
