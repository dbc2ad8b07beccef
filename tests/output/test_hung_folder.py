"""A folder that never answers, as on a dead NFS server. Opening a FIFO hangs in the same way."""

import errno
import os
import threading

import anyio
import psutil
import pytest

from rolloutd.config import Output
from rolloutd.disk import Disk
from rolloutd.output import opening
from rolloutd.output.stores.local import LocalStore
from rolloutd.server.shared import in_thread
from tests.support.samples import assert_numbered, numbered


@pytest.mark.slow
def test_a_hung_folder_holds_up_neither_other_places_nor_the_exit(make_daemon, tmp_path):
    hung = [f"hung-{number}" for number in range(9)]
    fifos = [tmp_path / "nfs" / name / "stuck.parquet" for name in hung]
    for fifo in fifos:
        fifo.parent.mkdir(parents=True)
        os.mkfifo(fifo)
    streams = {"hung-*": {"path": str(tmp_path / "nfs"), "max_num_samples_per_file": 5}}
    daemon = make_daemon(streams=streams, shutdown_timeout="0.5s").start()

    def record(name):
        with daemon.writer(name) as writer:
            writer.write(numbered(0, 5))

    threads = [threading.Thread(target=record, args=(name,)) for name in hung]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    record("well")

    assert_numbered(daemon.dataset("well").read(), {0: 5})
    assert "stream 'well': cannot look" not in daemon.log
    assert daemon.stop() == 0
    for fifo in fifos:
        fifo.unlink()
    daemon.start().publish()
    assert [len(list(fifo.parent.iterdir())) for fifo in fifos] == [1] * len(hung)


def test_a_hung_folder_does_not_hold_up_the_start(monkeypatch, caplog):
    release = threading.Event()
    monkeypatch.setattr(opening, "_LOOK_SECONDS", 0.01)
    monkeypatch.setattr(opening, "_check_folder", lambda path: release.wait())
    opening.check_output(Output(path="/nfs"))
    release.set()
    assert "/nfs does not answer" in caplog.text


def test_an_abandoned_thread_counts_until_it_returns():
    async def main():
        limiter, release, started = anyio.CapacityLimiter(1), threading.Event(), threading.Event()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(in_thread, limiter, lambda: (started.set(), release.wait()), True)
            await anyio.to_thread.run_sync(started.wait)
            tasks.cancel_scope.cancel()
        assert limiter.available_tokens == 0
        release.set()
        with pytest.raises(ZeroDivisionError):
            await in_thread(limiter, lambda: 1 / 0, abandon=True)
        assert limiter.available_tokens == 1

    anyio.run(main)


def test_a_copy_that_hangs_keeps_no_staged_file_open(tmp_path):
    (staged := tmp_path / "staged").write_bytes(data := os.urandom(3 << 19))
    open_files = []

    class OtherFilesystem(Disk):
        def link(self, source, target):
            if source == str(staged):
                raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
            super().link(source, target)

        def write(self, *arguments):
            open_files.extend(file.path for file in psutil.Process().open_files())
            super().write(*arguments)

    target = tmp_path / "output/s/file"
    LocalStore(str(tmp_path / "output"), "owner", OtherFilesystem()).put(str(staged), str(target), lambda size: None)
    assert target.read_bytes() == data
    assert open_files
    assert str(staged) not in open_files
