"""`rolloutd run` among schedulers, shells and terminals."""

import contextlib
import os
import pty
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

import rolloutd
from tests.cli.conftest import _LOGIN, Terminal
from tests.cli.test_run import LISTENING, WAITING
from tests.support.daemons import ROLLOUTD, wait_for
from tests.support.samples import assert_numbered, numbered


@pytest.mark.slow
@pytest.mark.parametrize("group", ["shared", "alone"])
def test_a_signal_arrives_once_whoever_else_gets_it(spawn, group):
    run = spawn("run", "--", sys.executable, "-c", LISTENING, group)
    assert run.stdout.readline() == "ready\n"
    everyone = [psutil.Process(run.pid), *psutil.Process(run.pid).children()]
    # `run` is held back, so that a copy from it could not merge with the sender's own.
    run.send_signal(signal.SIGSTOP)
    os.waitpid(run.pid, os.WUNTRACED)
    for process in everyone:
        process.send_signal(signal.SIGUSR1)
    assert run.stdout.readline() == "SIGUSR1\n"
    os.killpg(run.pid, signal.SIGHUP)
    if group == "alone":
        run.send_signal(signal.SIGCONT)
    assert run.stdout.readline() == "SIGHUP\n"
    run.send_signal(signal.SIGCONT)
    run.terminate()
    assert (run.stdout.read(), run.wait()) == ("", 7)
    assert not any(process.is_running() for process in everyone)


def test_signals_are_still_passed_on_when_the_helpers_were_killed(spawn):
    run = spawn("run", "--", *WAITING)
    run.stdout.readline()
    for process in psutil.Process(run.pid).children():
        if process.name() not in ("sh", "cat"):
            process.kill()
    assert "may get a signal twice" in run.stderr.readline()
    run.terminate()
    assert run.wait() == 128 + signal.SIGTERM


def test_a_terminal_that_closes_does_not_change_the_status(spawn):
    ours, theirs = pty.openpty()
    script = 'trap "exit 9" HUP; echo "$ROLLOUTD_ADDRESS"; while :; do sleep 0.05; done'
    login = [sys.executable, "-c", _LOGIN]
    run = Terminal(spawn("run", "sh", "-c", script, before=login, stdin=theirs, start_new_session=False), ours)
    os.close(theirs)
    run.expect(".sock")
    with rolloutd.Writer("walk", run.screen.strip()) as writer:
        writer.write(numbered(0, 5))
    os.close(ours)
    assert run.process.wait(60) == 9
    assert_numbered(rolloutd.Dataset("rollouts/walk").read(), {0: 5})


def test_in_a_shells_pipeline_the_command_reads_the_terminal_before_and_after_ctrl_z():
    ours, theirs = pty.openpty()
    argv = [sys.executable, "-c", _LOGIN, "/bin/bash", "--norc", "+o", "history", "-o", "pipefail"]
    with contextlib.ExitStack() as stack:
        shell = Terminal(stack.enter_context(subprocess.Popen(argv, stdin=theirs)), ours)
        os.close(theirs)
        stack.callback(os.close, ours)

        def type_and_expect(keys, text):
            os.write(ours, keys.encode())
            shell.expect(text)

        script = 'echo ready; read a; echo "got $a"; read b; echo "got $b"; exit 3'
        type_and_expect(shlex.join([*ROLLOUTD, "run", "sh", "-c", script]) + " | sed -u 's/^/> /'\n", "> ready")
        type_and_expect("one\n", "> got one")
        type_and_expect("\x1a", "Stopped")
        # The shell reports its own children. Until the command has stopped too, it could read the next key.
        (command,) = [child for child in psutil.Process(shell.process.pid).children(True) if child.name() == "sh"]
        wait_for(lambda: command.status() == psutil.STATUS_STOPPED, "the command to stop")
        os.write(ours, b"fg; exit $?\n")
        wait_for(lambda: os.tcgetpgrp(ours) != shell.process.pid, "the job to return")
        type_and_expect("two\n", "> got two")
        assert shell.exit_status() == 3
