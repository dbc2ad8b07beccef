"""Two bindfs mounts of one folder: as on many clusters, a lock holds only within one, and open files block `rmdir`."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import rolloutd
from tests.cli.conftest import short_folder, spawn  # noqa: F401
from tests.cli.test_run import WAITING, kill, write_to
from tests.support.daemons import ROLLOUTD, wait_for
from tests.support.machines import needs_root
from tests.support.samples import assert_numbered, numbered

pytestmark = [needs_root, pytest.mark.skipif(not os.path.exists("/dev/fuse"), reason="bindfs needs FUSE")]


def host(name, boot=None):
    """What to put before a command to give it a host name, and a boot id or else process ids of its own."""
    if boot is None:
        return ["unshare", "--uts", "--pid", "--fork", "--mount-proc", "sh", "-c", f'hostname {name}; exec "$@"', "sh"]
    path = Path(f"boot-{boot}").absolute()
    path.write_text(boot)
    script = f'hostname {name} && mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@"'
    return ["unshare", "--uts", "--mount", "sh", "-c", script, path]


@pytest.fixture(autouse=True)
def _mounts(short_folder):  # noqa: F811
    """`a` and `b` both show `real`."""
    Path("real").mkdir()
    with contextlib.ExitStack() as stack:
        for name in ("a", "b"):
            (path := Path(name).absolute()).mkdir()
            process = stack.enter_context(subprocess.Popen(["bindfs", "-f", "real", path]))
            stack.callback(process.terminate)
            wait_for(path.is_mount, "bindfs")
        yield


@pytest.fixture
def start(spawn):  # noqa: F811
    return lambda folder, before=(): spawn("run", "--spool", folder, "--", *WAITING, before=before)


def command(before, *arguments):
    return subprocess.run([*before, *ROLLOUTD, *arguments], capture_output=True, text=True, timeout=120)


def assert_finished(rows):
    assert_numbered(rolloutd.Dataset("rollouts/walk").read(), {0: rows})
    assert os.listdir("real/runs") == []


@pytest.mark.parametrize("other", ["same host", "container", "other host"])
def test_a_live_run_keeps_its_spool_even_while_suspended(start, other):
    before = {"same host": [], "container": host("node2"), "other host": host("node2", "2")}[other]
    live = start("a")
    with rolloutd.Writer("walk", live.stdout.readline().strip()) as writer:
        writer.write(numbered(0, 5))
        writer.flush()
        os.killpg(live.pid, signal.SIGSTOP)
        second = command(before, "run", "--spool", "b", "--", "true")
        os.killpg(live.pid, signal.SIGCONT)
        assert second.returncode == 0
        assert not Path("rollouts/walk").exists()
        assert (f"--host {os.uname().nodename}" in second.stderr) == bool(before)
        writer.write(numbered(5, 9))
    assert "WARNING" not in live.communicate()[1]
    assert live.returncode == 0
    assert_finished(9)


@pytest.mark.parametrize("story", ["kill", "reboot", "container on a local volume", "container on one mount"])
def test_a_dead_owners_spool_is_taken_with_nobodys_help(start, story):
    first, second = {
        "kill": (("a", []), ("b", [])),
        "reboot": (("a", host("node1", "1")), ("b", host("node1", "2"))),
        "container on a local volume": (("real", host("pod1")), ("real", host("pod2"))),
        "container on one mount": (("a", host("pod1")), ("a", host("pod2"))),
    }[story]
    killed = start(*first)
    write_to(killed, 7)
    processes = psutil.Process(killed.pid).children(recursive=True)
    kill(killed)
    wait_for(lambda: all(map(has_ended, processes)), "the container to end")
    assert command(second[1], "drain", "--spool", second[0]).stdout == "Published 7 samples.\n"
    assert_finished(7)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_host_that_is_gone_is_drained_by_name(start):
    killed = start("a", host("node1", "1"))
    write_to(killed, 7)
    kill(killed)
    passed_over = command([], "drain", "--spool", "b", "--host", "node3")
    assert f"`rolloutd drain --spool {Path('b').absolute()} --host node1`" in passed_over.stderr
    assert not Path("rollouts/walk").exists()
    assert command([], "drain", "--spool", "b", "--host", "node1").stdout == "Published 7 samples.\n"
    assert_finished(7)


def test_serve_keeps_its_spool_from_other_hosts_until_it_is_declared_gone(make_daemon):
    output = {"path": str(Path("rollouts").absolute())}
    first, second = (make_daemon(spool={"path": str(Path(name).absolute())}, output=output) for name in ("a", "b"))
    first.start(command=[*host("node1", "1"), *ROLLOUTD])
    with first.writer("walk") as writer:
        writer.write(numbered(0, 7))
    assert second.start(wait=False).process.wait(60) == 1
    assert "--host node1" in second.log
    assert "--host node1" in command([], "drain", "--spool", "b").stderr
    assert not Path("rollouts/walk").exists()

    first.kill()
    assert command([], "drain", "--spool", "b", "--host", "node1").stdout == "Published 7 samples.\n"
    assert_numbered(second.start().dataset("walk").read(), {0: 7})


def test_runs_that_start_together_on_several_hosts_lose_nothing(start):
    runs = [start("ab"[number % 2], host(f"node{number % 2}", str(number % 2))) for number in range(4)]
    for source, run in enumerate(runs):
        write_to(run, 20, source)
    for run in runs:
        run.stdin.close()
    assert [run.wait() for run in runs] == [0] * 4
    assert_numbered(rolloutd.Dataset("rollouts/walk").read(), dict.fromkeys(range(4), 20))
    assert os.listdir("real/runs") == []
