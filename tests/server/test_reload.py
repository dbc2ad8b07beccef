import json
import os
import subprocess

import pytest

import rolloutd
from rolloutd.server.service import reload_socket
from tests.support.daemons import cli, patched, wait_for
from tests.support.machines import as_user, needs_root
from tests.support.samples import assert_numbered, numbered

SUCCESS = "rolloutd_config_last_reload_successful"


def sizes(daemon):
    return [(path.suffix, len(rolloutd.Dataset(path))) for path in daemon.files("s")]


def test_new_output_settings_apply_to_a_writer_that_stays_connected(make_daemon):
    daemon = make_daemon(output={"max_num_samples_per_file": 10}).start()
    with daemon.writer("s") as writer:
        writer.write(numbered(0, 10))
        writer.publish()
        assert "restart" not in daemon.reload(streams={"s": {"max_num_samples_per_file": 20, "format": "json"}})
        writer.write(numbered(10, 55))
        writer.publish()
    assert sizes(daemon) == [(".parquet", 10), (".json", 20), (".json", 20), (".json", 5)]
    assert_numbered(daemon.dataset("s").read(), {0: 55})


def test_a_shorter_age_cuts_rows_that_wait(make_daemon):
    daemon = make_daemon(output={"max_file_age": "1h"}).start()
    with daemon.writer("s") as writer:
        writer.write(numbered(0, 5))
    daemon.reload(output={"max_file_age": "10ms"})
    wait_for(lambda: daemon.files("s"), "the file")
    assert daemon.metric("rolloutd_max_file_age_seconds", stream="s") == 0.01


def test_another_path_frees_files_that_are_stuck(make_daemon, tmp_path):
    daemon = make_daemon(output={"max_num_samples_per_file": 10}).start()
    with daemon.writer("s") as writer:
        writer.write(numbered(0, 5))
        daemon.output.touch()
        writer.write(numbered(5, 35))
    wait_for(lambda: daemon.stream("s")["error"], "publishing to fail")
    assert daemon.metric("rolloutd_unpublished_age_seconds", stream="s") > 0

    daemon.reload(output={"path": str(tmp_path / "elsewhere")})
    assert_numbered(daemon.dataset("s").read(), {0: 35})
    status = daemon.stream("s")
    assert (status["error"], status["unpublished_age"]) == (None, 0)
    assert "cannot publish" in status["last_error"]


@pytest.mark.slow
def test_reloads_under_load_lose_and_double_nothing(make_daemon, tmp_path):
    daemon, roots = make_daemon().start(), [tmp_path / "a", tmp_path / "b"]
    with daemon.writer("s", linger=0) as writer:
        for turn in range(12):
            output = {"path": str(roots[turn % 2]), "format": ["json", "parquet", "parquet"][turn % 3]}
            daemon.reload(output=output | {"max_num_samples_per_file": 7 + turn})
            writer.write(numbered(100 * turn, 100 * turn + 100))
        writer.publish()
    folders = [root / "s" for root in roots if (root / "s").exists()]
    assert sorted(index for f in folders for index in rolloutd.Dataset(f).read()["index"]) == list(range(1200))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("limits:\n  max_streams: 1\n  max_stream: 2\n", "line 3"),
        ("limits: [", "line 1"),
        ("limits: {max_streams: 1}\noutput: {path: /dev/null/data}\n", "cannot publish to"),
        ("limits: {max_streams: 1}\nspool: {path: /tmp/other}\noutput: {path: SPOOL/data}\n", "must be apart"),
    ],
)
def test_a_bad_file_changes_nothing(make_daemon, text, cause):
    daemon = make_daemon().start()
    daemon.config.write_text(text.replace("SPOOL", str(daemon.spool)))
    (line,) = daemon.reload().splitlines()
    assert cause in line
    assert daemon.metric(SUCCESS) == 0
    for stream in "ab":
        with daemon.writer(stream) as writer:
            writer.write(numbered(0, 1))

    daemon.reload(limits={"max_streams": 2})
    assert daemon.metric(SUCCESS) == 1
    with pytest.raises(rolloutd.LimitError), daemon.writer("c") as writer:
        writer.write(numbered(0, 1))


def test_an_unexpected_error_in_a_reload_leaves_the_daemon_running(make_daemon):
    broken = patched("from rolloutd.output.stores import drivers; drivers.check_driver = lambda path: 1 / 0")
    daemon = make_daemon().start(command=broken)
    output = daemon.output
    assert "cannot reload" in daemon.reload(output={"path": "memory://bucket"})
    (daemon.root / "daemon.log").write_text("")  # its traceback is expected
    assert daemon.metric(SUCCESS) == 0
    with daemon.writer("s") as writer:
        writer.write(numbered(0, 5))
        writer.publish()
    assert_numbered(rolloutd.Dataset(output / "s").read(), {0: 5})


def test_settings_that_need_a_restart_are_named_and_the_others_apply(make_daemon):
    daemon = make_daemon().start()
    said = daemon.reload(max_memory="64MiB", spool={"max_size": "1GiB"}, log={"format": "journal"})
    assert "<4>these changed settings need a restart: spool.max_size, max_memory\n" in said
    assert daemon.status().spool_max_size == 10 << 30


def reload_and_wait(daemon, **options):
    """As the units do."""
    return cli("check-config", "--quiet", "--reload", daemon.process.pid, daemon.config, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [("limits: [", "line 1"), ("output: {path: /dev/null/data}", "cannot publish to")],
    ids=["a bad file", "a file that only the daemon can refuse"],
)
def test_a_failed_reload_fails_its_command_and_shows_in_the_metrics(make_daemon, text, cause):
    daemon = make_daemon().start()
    daemon.config.write_text(text)
    result = reload_and_wait(daemon)
    assert (result.returncode, cause in result.stderr, daemon.metric(SUCCESS)) == (78, True, 0)

    daemon.configure()
    result = reload_and_wait(daemon)
    assert (result.returncode, result.stderr, daemon.metric(SUCCESS)) == (0, "", 1)


def test_the_command_agrees_with_the_daemon_and_warns_if_a_new_start_would_fail(make_daemon):
    daemon = make_daemon(limits={"max_streams": "${STREAMS}"}).start(env=os.environ | {"STREAMS": "5"})
    result = reload_and_wait(daemon)
    assert (result.returncode, daemon.metric(SUCCESS)) == (0, 1)
    assert "a new start would fail" in result.stderr


@pytest.mark.slow
def test_a_reload_that_hangs_fails_in_time(make_daemon):
    hasty = patched("from rolloutd.server import daemon; daemon._RELOAD_SECONDS = 0.1")
    daemon = make_daemon().start(command=hasty)
    daemon.config.unlink()
    os.mkfifo(daemon.config)
    result = reload_and_wait(daemon)
    assert (result.returncode, "hung mount" in result.stderr, daemon.metric(SUCCESS)) == (78, True, 0)
    assert daemon.stop() == 0


def test_a_daemon_that_dies_in_a_reload_fails_the_command(make_daemon):
    dying = patched("import os; from rolloutd.server import daemon; daemon.reloaded = lambda *configs: os._exit(1)")
    result = reload_and_wait(make_daemon().start(command=dying))
    assert (result.returncode, "ended before it had reloaded" in result.stderr) == (1, True)


def test_a_daemon_that_takes_no_requests_gets_the_signal(make_daemon):
    deaf = patched(
        "from rolloutd.server.service import reload_socket; reload_socket._address = lambda pid: '/dev/null/x'"
    )
    daemon = make_daemon().start(command=deaf)
    assert "cannot listen for reloads" in daemon.log
    daemon.config.write_text("limits: [")
    result = reload_and_wait(daemon)
    assert (result.returncode, "was sent SIGHUP" in result.stderr) == (78, True)
    wait_for(lambda: daemon.metric(SUCCESS) == 0, "the failure to show")


@needs_root
def test_another_user_cannot_ask_for_a_reload(make_daemon):
    daemon = make_daemon().start()
    ask = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(input()); print(s.recv(4096).decode())"
    address = reload_socket._address(daemon.process.pid)
    answer = subprocess.check_output([*as_user(4001, 4001), "/usr/bin/python3", "-c", ask], input=address, text=True)
    assert "only root and the daemon's own user" in json.loads(answer)
    assert "reloaded" not in daemon.log
