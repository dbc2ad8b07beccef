import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pyarrow.parquet as pq
import pytest

import rolloutd
from tests.support.daemons import cli, wait_for
from tests.support.samples import assert_numbered, numbered


def serve(*flags):
    return cli("serve", "--metrics", "off", *flags)


def test_with_no_file_it_serves_the_users_socket_and_the_working_folder(spawn, short_folder, monkeypatch):
    process = spawn("serve", "--metrics", "127.0.0.1:0")
    address = short_folder / "rolloutd" / "rolloutd.sock"
    assert f"listening on {address}" in process.stderr.readline()
    monkeypatch.delenv("ROLLOUTD_ADDRESS")
    monkeypatch.setattr("rolloutd.addresses.SYSTEM_SOCKET", str(short_folder / "system.sock"))
    with rolloutd.Writer("walk") as writer:
        writer.write(numbered(0, 5))
    process.terminate()
    assert process.wait() == 0
    assert_numbered(rolloutd.Dataset("rollouts/walk").read(), {0: 5})
    assert Path(".rolloutd").is_dir()
    assert not address.exists()


@pytest.mark.slow
@pytest.mark.parametrize("shared", ["socket", "spool", "metrics"])
def test_a_second_daemon_is_refused_and_the_first_is_unharmed(daemon, stream, short_folder, shared):
    taken = {"socket": daemon.address, "spool": str(daemon.spool), "metrics": urlsplit(daemon.status().metrics).netloc}
    with daemon.writer(stream) as writer:
        writer.write(numbered(0, 5))
        writer.flush()
        second = serve(f"--{shared}", taken[shared])
        writer.write(numbered(5, 9))
    assert second.returncode == 1
    assert taken[shared] in second.stderr
    assert "Traceback" not in second.stderr
    assert not list(short_folder.rglob("*.sock"))
    assert_numbered(daemon.dataset(stream).read(), {0: 9})


def test_a_file_that_is_no_socket_is_left_alone(short_folder):
    notes = short_folder / "notes"
    notes.write_text("mine")
    result = serve("--socket", notes)
    assert (result.returncode, notes.read_text()) == (78, "mine")
    assert "is not a socket" in result.stderr


@pytest.mark.slow
def test_another_programs_socket_is_left_alone(short_folder):
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(path := str(short_folder / "other.sock"))
        other.listen()
        result = serve("--socket", path)
    assert result.returncode == 1
    assert "another process is listening" in result.stderr
    assert Path(path).is_socket()


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda signum: signum.name)
def test_a_signal_under_load_loses_and_repeats_nothing(make_daemon, signum):
    daemon = make_daemon(output={"max_num_samples_per_file": 730}).start()
    enough = threading.Event()
    acknowledged = {0: 0, 1: 0}

    def produce(source):
        with daemon.writer("walk", timeout=60) as writer:
            while not enough.is_set():
                writer.write(numbered(acknowledged[source], acknowledged[source] + 100, source))
                writer.flush()
                acknowledged[source] += 100

    with ThreadPoolExecutor() as pool:
        producers = [pool.submit(produce, source) for source in acknowledged]
        try:
            wait_for(lambda: len(daemon.files("walk")) >= 2 and all(acknowledged.values()), "some load")
            status = daemon.stop(signum)
            promised = sum(acknowledged.values())
            files = list((daemon.output / "walk").iterdir())
            visible = sum(pq.read_table(file, page_checksum_verification=True).num_rows for file in files)
            has_stale_socket = Path(daemon.address).is_socket()
        finally:
            enough.set()
        daemon.start()
        for producer in producers:
            producer.result()

    if signum == signal.SIGKILL:
        assert has_stale_socket
    else:
        assert (status, has_stale_socket) == (0, False)
        assert visible >= promised
    assert_numbered(daemon.dataset("walk").read(), acknowledged)


@pytest.mark.slow
def test_after_a_kill_the_next_start_publishes_without_being_asked(make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("walk") as writer:
        writer.write(numbered(0, 25))
    daemon.kill()
    assert not daemon.files("walk")
    daemon.start()
    wait_for(lambda: daemon.files("walk"), "the recovered file")
    assert_numbered(daemon.dataset("walk").read(), {0: 25})


@pytest.mark.slow
def test_a_second_signal_stops_the_wait_for_a_broken_output(make_daemon):
    daemon = make_daemon(shutdown_timeout="1h").start()
    with daemon.writer("walk") as writer:
        writer.write(numbered(0, 5))
    daemon.output.write_text("in the way")
    daemon.process.terminate()
    wait_for(lambda: "stopping" in daemon.log, "the first signal to arrive")
    assert daemon.stop() == 0
    assert "5 rows stay in the spool" in daemon.log

    daemon.output.unlink()
    assert cli("drain", "--config", daemon.config).stdout == "Published 5 samples.\n"
    assert_numbered(daemon.dataset("walk").read(), {0: 5})


def test_a_hangup_reloads_also_with_no_file_and_under_nohup(spawn, short_folder):
    address = short_folder / "rolloutd.sock"
    process = spawn("serve", "--metrics", "off", "--socket", address, before=["nohup"])
    assert "listening" in process.stderr.readline()
    process.send_signal(signal.SIGHUP)
    assert "reloaded" in process.stderr.readline()
    assert cli("status", "--address", address).returncode == 0


def test_a_bad_config_exits_78_with_one_line():
    Path("bad.yaml").write_text("output:\n  compresion: zstd\n")
    result = serve("--config", "bad.yaml")
    assert result.returncode == 78
    (line,) = result.stderr.splitlines()
    assert "bad.yaml" in line
    assert "did you mean output.compression" in line


def test_an_unwritable_output_is_named_before_anything_is_made(tmp_path):
    # Permissions would not stop root, and a file in the way stops everyone.
    Path("file").touch()
    result = serve("--output", "file/rollouts")
    assert result.returncode == 78
    assert f"cannot publish to {tmp_path / 'file/rollouts'}" in result.stderr
    assert not Path(".rolloutd").exists()
