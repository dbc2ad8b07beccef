import os
import shutil
import signal
import sys
from contextlib import closing
from pathlib import Path

import pytest

import rolloutd
from rolloutd.config import Config, Output, SpoolSettings
from rolloutd.disk import Disk
from rolloutd.server import private
from rolloutd.spool.folder import Spool
from rolloutd.spool.owner import Owner
from tests.support.daemons import cli
from tests.support.samples import assert_numbered, numbered

# Prints its daemon's address, so that the test can write there, and ends with its input.
WAITING = ["sh", "-c", 'echo "$ROLLOUTD_ADDRESS"; cat']

# Prints each signal that it gets, until SIGTERM.
LISTENING = """
import os, signal, sys
if "alone" in sys.argv:
    os.setpgrp()
signals = {signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
print("ready", flush=True)
while (received := signal.sigwait(signals)) != signal.SIGTERM:
    print(received.name, flush=True)
sys.exit(7)
"""

# Holds `run` where it makes its spool, until a SIGINT is waiting for it.
SLOW_START = """
import signal, sys, time
def hold(event, arguments):
    if event == "tempfile.mkdtemp":
        print("starting", flush=True)
        while signal.SIGINT not in signal.sigpending():
            time.sleep(0.01)
sys.addaudithook(hold)
"""


def spools():
    return [path for path in Path(".rolloutd/runs").iterdir() if path.is_dir()]


def write_to(run, rows, source=0):
    with rolloutd.Writer("walk", run.stdout.readline().strip()) as writer:
        writer.write(numbered(0, rows, source))


def kill(run):
    os.killpg(run.pid, signal.SIGKILL)
    run.wait()


@pytest.mark.slow
def test_a_script_without_close_is_published_and_nothing_is_left_behind(short_folder):
    script = "import rolloutd, tests.support.samples as s; w = rolloutd.Writer('walk'); w.write(s.numbered(0, 25))"
    result = cli("run", "--max-num-samples-per-file", 10, "--", sys.executable, "-c", script)
    assert (result.returncode, result.stdout) == (0, "")
    assert result.stderr == f"rolloutd: 25 samples in 3 files at {Path('rollouts/walk').absolute()}\n"
    assert_numbered(rolloutd.Dataset("rollouts/walk").read(), {0: 25})
    assert not spools()
    assert not list(short_folder.iterdir())


def test_input_output_arguments_and_status_are_the_commands_own():
    result = cli("run", "sh", "-c", 'cat; echo "$1" >&2; exit 3', "sh", "--output", input="no line end")
    assert (result.returncode, result.stdout, result.stderr) == (3, "no line end", "--output\n")


def test_death_by_a_signal_gives_the_status_that_a_shell_would():
    assert cli("run", "--", "sh", "-c", "kill -KILL $$").returncode == 128 + signal.SIGKILL


@pytest.mark.slow
def test_the_status_survives_a_parent_that_ignores_its_children(spawn):
    ignore = (
        "import os, signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); os.execv(sys.argv[1], sys.argv[1:])"
    )
    assert spawn("run", "--", "sh", "-c", "exit 3", before=[sys.executable, "-c", ignore]).wait(60) == 3


@pytest.mark.parametrize(("name", "status"), [("./missing", 127), ("./plain", 126)])
def test_a_command_that_cannot_run_is_named(name, status):
    Path("plain").touch()
    result = cli("run", "--", name)
    assert result.returncode == status
    assert f"cannot run {name!r}" in result.stderr


def test_an_unwritable_output_starts_no_command_and_leaves_no_spool():
    Path("file").touch()
    assert cli("run", "--output", "file/rollouts", "--", "touch", "ran").returncode == 78
    assert os.listdir() == ["file"]


@pytest.mark.slow
def test_each_signal_is_forwarded_once(spawn):
    run = spawn("run", "--", sys.executable, "-c", LISTENING)
    assert run.stdout.readline() == "ready\n"
    for signum in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        run.send_signal(signum)
    assert {run.stdout.readline() for _ in range(3)} == {"SIGINT\n", "SIGHUP\n", "SIGUSR1\n"}
    run.terminate()
    assert (run.stdout.read(), run.wait()) == ("", 7)


@pytest.mark.slow
@pytest.mark.parametrize("group", ["shared", "alone"])
def test_ctrl_c_reaches_the_command_once(terminal, group):
    run = terminal("run", "--", sys.executable, "-c", LISTENING, group)
    run.expect("ready")
    # Held back, so that a copy from `run` could not merge with the terminal's own.
    run.process.send_signal(signal.SIGSTOP)
    os.waitpid(run.process.pid, os.WUNTRACED)
    run.press_ctrl_c()
    run.expect("SIGINT" if group == "shared" else "^C")
    run.process.send_signal(signal.SIGCONT)
    run.expect("SIGINT")
    run.process.terminate()
    assert run.exit_status() == 7
    assert run.screen.count("SIGINT") == 1


def test_ctrl_c_ends_the_command_and_its_samples_are_published(terminal):
    run = terminal("run", "--", *WAITING)
    run.expect(".sock")
    with rolloutd.Writer("walk", run.screen.strip()) as writer:
        writer.write(numbered(0, 5))
    run.press_ctrl_c()
    assert run.exit_status() == 128 + signal.SIGINT
    assert_numbered(rolloutd.Dataset("rollouts/walk").read(), {0: 5})


def test_ctrl_c_while_the_daemon_starts_is_not_lost(terminal, monkeypatch):
    # Python imports this module first.
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(SLOW_START)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()), prepend=os.pathsep)
    run = terminal("run", "--", "touch", "ran")
    run.expect("starting")
    run.press_ctrl_c()
    assert run.exit_status() == 128 + signal.SIGINT
    assert not Path("ran").exists()
    assert not spools()


@pytest.mark.slow
def test_several_at_once_in_one_folder_give_one_dataset(spawn):
    runs = [spawn("run", "--", *WAITING) for _ in range(3)]
    for source, run in enumerate(runs):
        write_to(run, 20, source)
    for run in runs:
        run.stdin.close()
    assert [run.wait() for run in runs] == [0, 0, 0]
    assert_numbered(rolloutd.Dataset("rollouts/walk").read(), {0: 20, 1: 20, 2: 20})
    assert not spools()


@pytest.mark.slow
@pytest.mark.parametrize("heir", [["run", "--", "true"], ["drain"]], ids=["run", "drain"])
def test_a_killed_runs_spool_goes_to_its_own_output_and_a_live_one_is_left_alone(spawn, heir):
    killed, live = spawn("run", "--output", "meant", "--", *WAITING), spawn("run", "--output", "live", "--", *WAITING)
    write_to(killed, 7)
    write_to(live, 4)
    kill(killed)

    result = cli(*heir)
    assert result.returncode == 0
    assert "published 7 samples" in (result.stdout + result.stderr).lower()
    assert_numbered(rolloutd.Dataset("meant/walk").read(), {0: 7})
    assert not [*Path().glob("rollouts/**/*.parquet"), *Path().glob("live/**/*.parquet")]
    assert len(spools()) == 1

    live.stdin.close()
    assert live.wait() == 0
    assert_numbered(rolloutd.Dataset("live/walk").read(), {0: 4})
    assert not spools()


@pytest.mark.slow
def test_samples_that_cannot_be_published_give_75_and_wait_for_drain(spawn):
    Path("impatient.yaml").write_text("shutdown_timeout: 100ms")
    run = spawn("run", "--config", "impatient.yaml", "--", *WAITING)
    write_to(run, 5)
    Path("rollouts").write_text("in the way")
    assert "5 rows stay in the spool" in run.communicate()[1]
    assert run.returncode == 75
    assert cli("drain", "--config", "impatient.yaml").returncode == 75

    Path("rollouts").unlink()
    assert cli("drain").returncode == 0
    assert_numbered(rolloutd.Dataset("rollouts/walk").read(), {0: 5})


def test_drain_clears_spools_that_were_half_made_or_half_deleted():
    Path(".rolloutd/runs/new").mkdir(parents=True)
    Path(".rolloutd/runs/.old.deleted/streams").mkdir(parents=True)
    result = cli("drain")
    assert (result.returncode, result.stderr) == (0, "")
    assert not spools()


def test_a_spool_that_was_removed_gets_its_owner_and_its_output_back():
    config = Config(spool=SpoolSettings(path=str(Path(".rolloutd").absolute())), output=Output(path="/meant"))
    with private.new_spool(config) as own:
        with closing(Spool(own.spool.path, Disk())) as spool:
            before = Path(spool.path, "output.json").read_bytes()
            shutil.rmtree(".rolloutd")
            assert spool.restore()
        assert Path(spool.path, "output.json").read_bytes() == before
        assert cli("drain").returncode == 0
        assert len(spools()) == 1


def test_drain_clears_the_record_of_a_host_that_died_as_it_made_its_spool():
    Path(".rolloutd").mkdir()
    record = Path(".rolloutd", Owner.this_process(".", "shared")._replace(host="node2", boot="other").file_name)
    record.touch()
    assert cli("drain", "--host", "node2").returncode == 0
    assert not record.exists()
