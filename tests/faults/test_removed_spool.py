"""A spool's folder, or a part of it, is removed while it is open."""

import errno
import json
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from rolloutd.disk import Disk
from rolloutd.errors import InUseError
from rolloutd.spool.folder import Spool


class FillingDisk(Disk):
    is_full = False

    def write(self, fd, offset, parts):
        if self.is_full:
            raise OSError(errno.ENOSPC, "No space left on device")
        super().write(fd, offset, parts)


def opened(path, disk=None):
    return closing(Spool(str(path), disk or Disk()))


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("part", ["a", "a/spool", "a/spool/staging", "a/spool/lock", "a/spool/spool.json"])
def test_what_was_removed_is_made_again_once(tmp_path, caplog, part):
    path = tmp_path / "a/spool"
    with opened(path) as spool, ThreadPoolExecutor(4) as threads:
        assert not spool.restore()
        remove(tmp_path / part)
        assert sum(threads.map(lambda _: spool.restore(), range(8))) == 1
        assert [record.levelname for record in caplog.records] == ["ERROR"]
        assert json.loads((path / "spool.json").read_text()) == {"version": 1, "id": spool.id, "log": spool.log_id}
        assert Path(spool.staging).is_dir()
        assert stat.S_IMODE(path.stat().st_mode) == 0o700
        with pytest.raises(InUseError):
            opened(path)


def test_a_folder_that_a_log_has_made_again_becomes_private(tmp_path):
    with opened(tmp_path / "spool") as spool:
        remove(tmp_path / "spool")
        (tmp_path / "spool").mkdir(0o755)
        assert spool.restore()
        assert stat.S_IMODE((tmp_path / "spool").stat().st_mode) == 0o700


def test_a_folder_that_another_daemon_has_taken_is_left_to_it(tmp_path):
    path = tmp_path / "spool"
    with opened(path) as spool:
        remove(path)
        with opened(path) as other, pytest.raises(InUseError, match="in use"):
            spool.restore()
        for _ in range(2):
            with pytest.raises(InUseError, match="restart this one"):
                spool.restore()
        with opened(path) as third:
            assert third.id == other.id


def test_a_restore_that_cannot_write_is_tried_again(tmp_path):
    disk = FillingDisk()
    with opened(tmp_path / "spool", disk) as spool:
        remove(tmp_path / "spool")
        disk.is_full = True
        with pytest.raises(OSError, match="No space"):
            spool.restore()
        disk.is_full = False
        assert spool.restore()


def test_a_spool_opens_on_a_full_disk(tmp_path):
    disk = FillingDisk()
    with opened(tmp_path / "spool", disk) as first:
        Path(first.staging, "file").touch()
    disk.is_full = True
    with opened(tmp_path / "spool", disk) as second:
        assert second.id == first.id
        assert not list(Path(second.staging).iterdir())
        assert not second.restore()
