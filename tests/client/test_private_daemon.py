"""`output=`: a writer that brings its own daemon."""

import contextlib
import gc
import json
import os
import pickle
import shlex
import signal
import stat
import subprocess
import sys
import textwrap
from pathlib import Path

import gymnasium
import psutil
import pytest

import rolloutd
from rolloutd.client import control
from rolloutd.protocol.messages import Report, Status
from tests.support.daemons import wait_for
from tests.support.samples import assert_numbered, numbered

pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.RecordingWarning")

ROOT = Path(__file__).parents[2]
_MARK = "ROLLOUTD_TEST_FOLDER"
_PRELUDE = """\
import multiprocessing, os, sys, time
import rolloutd
from tests.support.samples import numbered
"""


def daemons():
    """The private daemons that this test has started, which have its mark in their environment."""
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if "rolloutd.cli.private" in (process.info["cmdline"] or ())
        and (process.as_dict(["environ"])["environ"] or {}).get(_MARK) == os.environ[_MARK]
    ]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(_MARK, str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    yield
    for process in (left := daemons()):
        process.kill()
    assert not left


@pytest.fixture
def script():
    """Starts a script that has a process group of its own."""
    started = []

    def start(code):
        Path("script.py").write_text(_PRELUDE + textwrap.dedent(code))
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen([sys.executable, "script.py"], text=True, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def assert_published(counts, stream="s"):
    assert_numbered(rolloutd.Dataset(f"out/{stream}").read(), counts)


def lease_folder(writer):
    return Path(writer._producer._link._daemon.address).parent


def kill_daemon(signum=signal.SIGKILL):
    (daemon,) = daemons()
    daemon.send_signal(signum)
    wait_for(lambda: daemon not in daemons(), "the daemon to end")


def test_close_publishes_and_leaves_nothing_behind(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    children = psutil.Process().children()
    with rolloutd.Writer("s", output="out", storage_options={"secret": "hunter2"}) as writer:
        os.chdir("elsewhere")
        writer.write(numbered(0, 5))
        (daemon,), (spool,) = daemons(), tmp_path.glob("out/.rolloutd-*/runs/*")
        assert psutil.Process().children() == children
        assert "hunter2" not in repr([daemon.cmdline(), daemon.environ(), writer._producer.options])
        assert not any(b"hunter2" in path.read_bytes() for path in spool.rglob("*") if path.is_file())
        assert [stat.S_IMODE(path.stat().st_mode) for path in (spool, lease_folder(writer))] == [0o700, 0o700]
    writer.close()
    os.chdir(tmp_path)
    assert_published({0: 5})
    assert not daemons()
    assert not lease_folder(writer).exists()
    assert not list(tmp_path.glob("out/.rolloutd-*"))


def test_writers_and_their_copies_share_a_daemon_until_the_last_has_gone(tmp_path):
    first = rolloutd.Writer("s", output="out")
    other, dropped = rolloutd.Writer("t", output=f"file://{tmp_path}/out/"), rolloutd.Writer("u", output=Path("out"))
    copy = pickle.loads(pickle.dumps(first))
    for writer in (other, dropped, copy):
        writer.write(numbered(0, 3))
        writer.flush()
    (daemon,) = daemons()
    first.close()
    assert_published({0: 3})
    assert not Path("out/t").exists()
    other.close()
    copy.close()
    assert daemons() == [daemon]
    del dropped
    gc.collect()
    wait_for(lambda: not daemons(), "the daemon to end")
    assert_published({0: 3}, "u")


@pytest.mark.slow
def test_a_relative_output_is_the_very_folder_that_it_names(tmp_path):
    output = "C:/ mes données $HOME "
    with contextlib.ExitStack() as stack:
        for source in range(2):
            (tmp_path / str(source)).mkdir()
            os.chdir(tmp_path / str(source))
            stack.enter_context(rolloutd.Writer("s", output=output)).write(numbered(0, 3, source))
    for source in range(2):
        assert_numbered(rolloutd.Dataset(tmp_path / str(source) / output / "s").read(), {source: 3})


@pytest.mark.slow
def test_a_timeout_names_a_command_that_finds_the_private_daemon():
    with rolloutd.Writer("s", output="out") as writer:
        writer.write(numbered(0, 3))
        (daemon,) = daemons()
        daemon.suspend()
        try:
            writer.write(numbered(3, 5))
            with pytest.raises(rolloutd.UnavailableError) as caught:
                writer.flush(0.2)
        finally:
            daemon.resume()
        command = shlex.split(str(caught.value).split("`")[1])
        report = subprocess.check_output([sys.executable, "-m", *command, "--json"])
        assert [stream["name"] for stream in json.loads(report)["streams"]] == ["s"]


@pytest.mark.slow
def test_a_pickled_recorder_starts_a_daemon_of_its_own():
    with rolloutd.record(gymnasium.make("CartPole-v1"), "s", output="out") as original:
        pickled = pickle.dumps(original)
    assert not daemons()
    with pickle.loads(pickled) as env:
        env.reset(seed=0)
        seen = [env.step(step % 2)[0].tolist() for step in range(5)]
    assert rolloutd.Dataset("out/s").read()["new_obs"].tolist() == seen


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_async_writer(anyio_backend):
    async with rolloutd.AsyncWriter("s", output="out") as writer:
        await writer.write(numbered(0, 5))
    assert_published({0: 5})


@pytest.mark.slow
def test_a_killed_daemon_is_restarted_on_its_spool():
    with rolloutd.Writer("s", output="out", linger=0) as writer:
        address = str(lease_folder(writer) / "rolloutd.sock")
        spool = control.ask([address], Status(), Report, 30).spool
        for start, signum in [(0, signal.SIGKILL), (100, signal.SIGTERM), (200, signal.SIGKILL)]:
            writer.flush()
            for row in range(start, start + 100):
                writer.write(numbered(row, row + 1))
            kill_daemon(signum)
            writer.publish()
            assert control.ask([address], Status(), Report, 30).spool == spool
        writer.write(numbered(300, 301))
        writer.flush()
        kill_daemon()
    assert_published({0: 301})


_FLUSH_AND_WAIT = """
    writer = rolloutd.Writer("s", output="out")
    writer.write(numbered(0, 5))
    writer.flush()
    print("flushed", flush=True)
    time.sleep(100)
"""


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGINT, signal.SIGHUP])
def test_a_signal_to_the_writers_group_loses_no_acknowledged_row(script, signum):
    process = script(_FLUSH_AND_WAIT)
    assert process.stdout.readline() == "flushed\n"
    os.killpg(process.pid, signum)
    process.communicate()
    wait_for(lambda: not daemons(), "the daemon to end")
    assert_published({0: 5})


@pytest.mark.slow
@pytest.mark.parametrize("has_rebooted", [False, True])
def test_the_next_use_publishes_what_a_crash_of_both_has_left(script, has_rebooted):
    process = script(_FLUSH_AND_WAIT)
    assert process.stdout.readline() == "flushed\n"
    unused = rolloutd.Writer("other", output="out")
    process.kill()
    process.wait()
    kill_daemon()
    unused._producer.close_descriptors()
    if has_rebooted:
        subprocess.run(["rm", "-r", lease_folder(unused)], check=True)
    assert not Path("out/s").exists()
    rolloutd.Writer("other", output="out").close()
    assert_published({0: 5})
    assert not list(Path("out").glob(".rolloutd-*"))


@pytest.mark.slow
def test_an_interrupted_notebook_goes_on(script):
    process = script("""
        try:
            writer = rolloutd.Writer("s", output="out")
            writer.write(numbered(0, 5))
            print("running", flush=True)
            time.sleep(100)
        except KeyboardInterrupt:
            writer.write(numbered(5, 8))
        writer = rolloutd.Writer("s", output="out")
        writer.write(numbered(0, 2, source=1))
    """)
    assert process.stdout.readline() == "running\n"
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate() == ("", "")
    assert_published({0: 8, 1: 2})


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_write_through_copies_after_the_original_has_closed(script, method):
    Path("yaml.py").write_text("raise SystemExit('the daemon has imported a module beside the script')")
    process = script(f"""
        def work(writer, source, closed):
            closed.wait()
            os.chdir("/")
            writer.write(numbered(0, 4, source))

        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            with rolloutd.Writer("s", output="out") as writer:
                closed = context.Event()
                workers = [context.Process(target=work, args=(writer, source, closed)) for source in range(2)]
                for worker in workers:
                    worker.start()
            closed.set()
            for worker in workers:
                worker.join()
    """)
    assert process.communicate() == ("", "")
    assert_published({0: 4, 1: 4})
    wait_for(lambda: not daemons(), "the daemon to end")


@pytest.mark.slow
def test_many_processes_that_start_at_once_share_one_daemon(script):
    process = script("""
        from rolloutd import Writer

        def work(source):
            barrier.wait()
            with Writer("s", output="out") as writer:
                writer.write(numbered(0, 20, source))
                barrier.wait()

        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(32)
        workers = [context.Process(target=work, args=(source,)) for source in range(32)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    """)
    assert process.communicate() == ("", "")
    assert_published(dict.fromkeys(range(32), 20))
    assert len({file.name.rpartition("-")[0] for file in Path("out/s").iterdir()}) == 1, "the files are of one log"
    wait_for(lambda: not daemons(), "the daemon to end")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "out", "address": "x.sock"}, "not both"),
        ({"storage_options": {"key": "k"}}, "goes with output="),
        ({"output": ""}, "a folder or a URL"),
        ({"output": "a\0b"}, "a folder or a URL"),
        ({"output": 3}, "a folder or a URL"),
        ({"output": "out", "storage_options": "key=k"}, "is a dict"),
        ({"output": "out", "storage_options": {"session": object()}}, "must fit JSON"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(rolloutd.UsageError, match=message):
        rolloutd.Writer("s", **options)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("file/out", "file is no folder that this user may write to"),
        pytest.param("nosuch://bucket", "needs an fsspec driver for nosuch://", marks=pytest.mark.slow),
        pytest.param("s3:/bucket", "must be a local path or a URL", marks=pytest.mark.slow),
    ],
)
def test_a_daemon_that_cannot_start_says_why(output, message):
    Path("file").touch()
    with pytest.raises(rolloutd.ConfigError, match=message) as caught:
        rolloutd.Writer("s", output=output)
    assert "output.path" not in str(caught.value)
    assert not daemons()


@pytest.mark.slow
def test_a_failed_publish_is_told_and_close_can_be_repeated():
    writer = rolloutd.Writer("s", output="out")
    writer.write(numbered(0, 5))
    writer.flush()
    Path("out/s").touch()
    with pytest.raises(rolloutd.UnavailableError, match=r"safe in its spool.*out/s.*close again"):
        writer.close(timeout=2)
    Path("out/s").unlink()
    with pytest.warns(rolloutd.RecordingWarning, match="the private daemon says.*out/s"):
        writer.close()
    assert_published({0: 5})


@pytest.mark.parametrize("on_full", ["block", pytest.param("drop", marks=pytest.mark.slow)])
def test_a_writer_that_finds_no_daemon_says_so_once_and_goes_on_waiting(script, make_daemon, on_full):
    daemon = make_daemon()
    process = script(f"""
        with rolloutd.Writer("s", {daemon.address!r}, on_full={on_full!r}) as writer:
            writer.write(numbered(0, 5))
            while writer.unacknowledged:
                time.sleep(0.01)
            writer.publish()
    """)
    notice = process.stderr.readline()
    assert all(part in notice for part in (daemon.address, "output=", "rolloutd serve", "rolloutd run")), notice
    daemon.start()
    assert process.communicate() == ("", "")
    assert_numbered(rolloutd.Dataset(daemon.output / "s").read(), {0: 5})
