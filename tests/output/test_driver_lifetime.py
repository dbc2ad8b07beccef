"""When a store makes a new driver, and when it closes one."""

import asyncio
import gc
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from rolloutd.disk import Disk
from rolloutd.errors import StoreError
from rolloutd.output.opening import open_store
from rolloutd.output.stores import driver_thread, drivers
from tests.output.test_contract import ignore, stage
from tests.support.daemons import wait_for
from tests.support.stores import store_threads


class FolderNamedDriver:
    """A listing does what the folder's name says."""

    def __init__(self):
        self.is_closed = False
        self.is_waiting, self.may_go_on = threading.Event(), threading.Event()

    async def names(self, folder):
        if folder == "fail":
            raise OSError("no credentials")
        if folder == "wait":
            self.is_waiting.set()
            await asyncio.to_thread(self.may_go_on.wait)
        assert not self.is_closed
        yield "a"

    async def size(self, url):
        return None

    async def close(self):
        self.is_closed = True


@pytest.fixture
def made(monkeypatch):
    """The drivers that stores have made."""
    made = []

    async def connect(settings):
        made.append(FolderNamedDriver())
        return made[-1]

    monkeypatch.setattr(drivers, "connect", connect)
    yield made
    for driver in made:
        driver.may_go_on.set()


@pytest.fixture
def no_pause(monkeypatch):
    monkeypatch.setattr(driver_thread, "_MIN_DRIVER_SECONDS", 0)


@pytest.fixture
def root():
    fs, root = fsspec.filesystem("memory"), f"memory://{secrets.token_hex(4)}"
    fs.mkdir(root)
    yield root
    fs.rm(root, recursive=True)


def store_at(root, timeout=60):
    return open_store(root, {}, timeout, "owner", Disk())


def fail(store, folder="fail"):
    with pytest.raises(StoreError):
        store.list(folder)


@pytest.mark.parametrize(("folder", "timeout"), [("fail", 60), ("wait", 0.5)])
def test_a_driver_that_failed_or_hung_is_closed_and_made_anew(made, no_pause, root, folder, timeout):
    store = store_at(root, timeout)
    fail(store, folder)
    wait_for(lambda: store.list("s").files == ["a"] and len(made) == 2, "a new driver")
    wait_for(lambda: made[0].is_closed, "the old driver to be closed")
    assert not made[1].is_closed


def test_a_driver_is_kept_through_what_is_no_failure_of_its_own(made, no_pause, root):
    store = store_at(root)
    with pytest.raises(FileNotFoundError):
        store.open("s/absent")
    store.list("s")
    assert len(made) == 1


def test_many_failures_in_a_short_time_make_one_new_driver(made, root, monkeypatch):
    monkeypatch.setattr(driver_thread, "_MIN_DRIVER_SECONDS", 3600)
    store = store_at(root)
    for _ in range(20):
        fail(store)
    assert len(made) == 1
    monkeypatch.setattr(driver_thread, "_MIN_DRIVER_SECONDS", 0)
    for _ in range(20):
        store.list("s")
    assert len(made) == 2


def test_a_replaced_driver_finishes_its_other_calls_before_it_is_closed(made, no_pause, root):
    store = store_at(root)
    with ThreadPoolExecutor(1) as threads:
        slow = threads.submit(store.list, "wait")
        wait_for(lambda: made and made[0].is_waiting.is_set())
        fail(store)
        for _ in range(3):
            store.list("s")
        made[0].may_go_on.set()
        assert slow.result().files == ["a"]
    wait_for(lambda: made[0].is_closed, "the old driver to be closed")


@pytest.fixture
def no_collector():
    """A daemon may not collect cycles for days."""
    gc.disable()
    yield
    gc.enable()


def test_a_store_is_shared_and_closes_when_its_last_user_lets_go(made, root, no_collector):
    before = store_threads()
    first, second = store_at(root), store_at(root)
    (thread,) = store_threads() - before
    del first
    second.list("s")
    assert not made[0].is_closed
    del second
    wait_for(lambda: not thread.is_alive(), "the store's thread to end")
    assert made[0].is_closed
    assert store_at(root).list("s").files == ["a"]


def test_a_store_that_has_failed_closes_when_another_takes_its_place(made, root, no_collector):
    fail(store_at(root))
    # The store's thread may hold the error a moment longer.
    wait_for(lambda: store_at(f"{root}/other") and made[0].is_closed, "the old store to close")


def test_a_new_driver_leaves_the_upload_of_the_one_before_it_alone(no_pause, root, tmp_path, monkeypatch):
    put_file, has_arrived, may_go_on = MemoryFileSystem.put_file, threading.Event(), threading.Event()

    def first_is_slow(self, *arguments, **options):
        put_file(self, *arguments, **options)
        if not has_arrived.is_set():
            has_arrived.set()
            may_go_on.wait(60)

    monkeypatch.setattr(MemoryFileSystem, "put_file", first_is_slow)
    store, staged = store_at(root), str(stage(tmp_path, 10))
    with ThreadPoolExecutor(1) as threads:
        slow = threads.submit(store.put, staged, f"{root}/s/a.parquet", ignore)
        wait_for(has_arrived.is_set)
        with mock.patch.object(MemoryFileSystem, "ls", side_effect=EOFError):
            fail(store, root)
        store.put(staged, f"{root}/s/b.parquet", ignore)
        may_go_on.set()
        slow.result()
    assert sorted(store.list(f"{root}/s").files) == ["a.parquet", "b.parquet"]


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_filesystem_with_a_client_as_sftp_has_is_disconnected(root, monkeypatch, has_failed):
    client, initialize = mock.Mock(), MemoryFileSystem.__init__

    def connect(self, **options):
        initialize(self, **options)
        self.client = client

    monkeypatch.setattr(MemoryFileSystem, "__init__", connect)
    store = store_at(root)
    store.list(root)
    assert not client.close.called
    if has_failed:
        monkeypatch.setattr(MemoryFileSystem, "ls", mock.Mock(side_effect=EOFError))
        fail(store, root)
    else:
        del store
    wait_for(lambda: client.close.called, "the client to be closed")
