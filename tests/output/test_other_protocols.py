"""fsspec protocols with no driver of ours, and what is common to all URLs."""

import secrets
import sys
import threading
import traceback

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from rolloutd.config import Output
from rolloutd.errors import ConfigError, StoreError
from rolloutd.output.opening import check_output, options_for
from rolloutd.output.store import StagedFileError
from rolloutd.output.stores.remote import RemoteStore, describe_error
from rolloutd.redaction import find_secrets
from tests.output.test_contract import ignore, stage
from tests.support.daemons import wait_for


@pytest.fixture
def fs():
    return fsspec.filesystem("memory")


@pytest.fixture
def root(fs):
    root = f"memory://{secrets.token_hex(4)}"
    fs.mkdir(root)
    yield root
    fs.rm(root, recursive=True)


def test_a_failed_upload_leaves_nothing(fs, root, tmp_path, monkeypatch):
    def half(self, source, target, **options):
        self.pipe_file(target, b"half")
        raise EOFError

    monkeypatch.setattr(MemoryFileSystem, "put_file", half)
    with pytest.raises(StoreError, match=r"uploading .* failed: EOFError"):
        RemoteStore(root, {}, 60, "owner").put(str(stage(tmp_path, 10)), f"{root}/s/a.parquet", ignore)
    assert fs.find(root) == []


def test_an_upload_that_was_given_up_never_becomes_visible(fs, root, tmp_path, monkeypatch):
    release, threads = threading.Event(), []

    def late(self, source, target, **options):
        threads.append(threading.current_thread())
        release.wait()
        self.pipe_file(target, b"0123456789")

    monkeypatch.setattr(MemoryFileSystem, "put_file", late)
    with pytest.raises(StoreError, match=r"uploading .* made no progress for 1 s"):
        RemoteStore(root, {}, 1, "owner").put(str(stage(tmp_path, 10)), f"{root}/s/a.parquet", ignore)
    release.set()
    wait_for(lambda: not threads[0].is_alive())
    assert fs.find(f"{root}/s") == []


def test_a_driver_that_hangs_while_it_connects_holds_up_only_its_calls(root, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(MemoryFileSystem, "__init__", lambda self, **options: release.wait())
    store = RemoteStore(root, {}, 0.1, "owner")
    with pytest.raises(StoreError, match="no progress"):
        store.list(root)
    release.set()


def test_only_our_own_unfinished_copies_are_swept(fs, root, tmp_path):
    fs.pipe({f"{root}/.incoming/{owner}-earlier": b"half" for owner in ("owner", "other")})
    RemoteStore(root, {}, 60, "owner").put(str(stage(tmp_path, 10)), f"{root}/s/a.parquet", ignore)
    assert [path.rpartition("/")[2] for path in fs.find(root)] == ["other-earlier", "a.parquet"]


def test_the_first_part_of_a_path_is_never_created(fs, tmp_path):
    store = RemoteStore("memory://absent/output", {}, 60, "owner")
    with pytest.raises(StoreError, match="absent does not exist"):
        store.put(str(stage(tmp_path, 10)), "memory://absent/output/s/a.parquet", ignore)
    assert not fs.exists("memory://absent")


def test_a_short_read_is_the_stores_fault_and_not_the_files(fs, root, monkeypatch):
    fs.pipe_file(f"{root}/a", b"0123456789")
    monkeypatch.setattr(MemoryFileSystem, "cat_file", lambda *args, **options: b"012")
    with RemoteStore(root, {}, 60, "owner").open(f"{root}/a") as file, pytest.raises(StoreError, match="3 bytes"):
        file.read()


def test_a_deleted_staged_file_is_not_the_stores_fault(root, tmp_path):
    with pytest.raises(StagedFileError):
        RemoteStore(root, {}, 60, "owner").put(str(tmp_path / "gone"), f"{root}/s/a.parquet", ignore)


def test_not_even_a_traceback_shows_a_secret(root, monkeypatch):
    password = secrets.token_hex(8)

    def refuse(self, path, **options):
        raise RuntimeError(f"bad login {password}\nrequest 17")

    monkeypatch.setattr(MemoryFileSystem, "ls", refuse)
    with pytest.raises(StoreError) as caught:
        RemoteStore(root, {"password": password}, 60, "owner").list(root)
    assert str(caught.value) == f"listing {root} failed: bad login ***"
    assert password not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("root", "options", "said", "cause"),
    [
        ("sftp://me:p%40ss@host/x", {}, "login p@ss failed", "login *** failed"),
        ("az://c", {"connection_string": "AccountName=a;AccountKey=c2VjcmV0=="}, "key c2VjcmV0==", "key ***"),
        ("az://c", {}, "GET https://a.example/c?sig=abc failed", "GET https://a.example/c?*** failed"),
        ("gs://b", {"token": {"private_key": "one\ntwo"}}, "bad one\ntwo", "bad ***"),
        ("s3://b", {"key": "e"}, "the key e is wrong", "the key *** is wrong"),
    ],
)
def test_secrets_are_masked_wherever_they_were_given(root, options, said, cause):
    assert describe_error(OSError(said), find_secrets(root, options)) == cause


@pytest.mark.parametrize(
    ("url", "package", "extra"),
    [
        ("s3://b", "s3fs", "s3"),
        ("gs://b", "gcsfs", "gcs"),
        ("abfs://c", "adlfs", "azure"),
        ("simplecache::s3://b", "s3fs", "s3"),
    ],
)
def test_a_missing_driver_is_named_with_its_install_command(monkeypatch, url, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ConfigError, match=f"`pip install {package}`.*`{extra}` extra"):
        check_output(Output(path=url))


def test_an_unknown_protocol_is_refused():
    with pytest.raises(ConfigError, match="driver for s4://"):
        check_output(Output(path="s4://bucket"))


@pytest.mark.parametrize(("now", "are_passed"), [("gcs://new", True), ("/local", True), ("s3://new", False)])
def test_an_earlier_output_path_never_gets_the_options_of_another_driver(now, are_passed):
    assert bool(options_for("gs://old", Output(path=now, storage_options={"token": "t"}))) == are_passed
