"""What the hooks do before RLlib has sampled anything. tests/ray has the rest."""

import copy
import pickle
import socket
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

import rolloutd
from rolloutd import addresses
from rolloutd.rllib.hooks import RecordingCallback, output, record
from rolloutd.rllib.recording.options import HookOptions


def test_the_hooks_and_the_training_helper_import_no_ray():
    code = "import sys; sys.modules['ray'] = None; from rolloutd.rllib import hooks, training"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("hook", [output, RecordingCallback])
@pytest.mark.parametrize(
    ("stream", "options", "message"),
    [
        ("no good", {}, "not a stream name"),
        (None, {}, "name a stream"),
        ("a", {"timeout": -1}, "timeout is a number"),
        ("a", {"evaluation": True}, "name of a stream"),
        ("a", {"evaluation": "a/eval"}, "inside the other"),
        ("a", {"infos": "no"}, "True or False"),
        ("a", {"on_error": "ignore"}, "on_error is"),
        ("a", {"evolve": 1}, "evolve is"),
        ("a", {"output": 7}, "a folder or a URL"),
        ("a", {"output": "rollouts", "address": "d.sock"}, "not both"),
    ],
)
def test_mistakes_are_named_in_the_driver(hook, stream, options, message):
    with pytest.raises(rolloutd.UsageError, match=message):
        hook(stream, **options)


def test_a_hook_in_the_wrong_place_says_where_it_goes():
    with pytest.raises(rolloutd.UsageError, match="on_sample_end="):
        RecordingCallback("a")()
    with pytest.raises(rolloutd.UsageError, match="AlgorithmConfig"):
        record(SimpleNamespace(), "a")


def write_a_step(target, observation_spaces=()):
    recorder = copy.deepcopy(target).open({}, 1)
    with recorder.writer:
        recorder.write({"obs": np.zeros((1, 2), np.float32)}, None, lambda: (observation_spaces, ()))


def test_a_relative_address_holds_in_a_runner_with_another_folder(daemon, stream, monkeypatch, tmp_path):
    (tmp_path / "d.sock").symlink_to(daemon.address)
    monkeypatch.chdir(tmp_path)
    target = HookOptions(stream, address="d.sock", timeout=5)
    monkeypatch.chdir("/")
    write_a_step(target)
    assert len(daemon.dataset(stream)) == 1


def test_a_runner_uses_its_own_address_where_the_drivers_socket_is_not(daemon, stream, monkeypatch):
    target = HookOptions(stream, timeout=5)
    monkeypatch.setenv("ROLLOUTD_ADDRESS", daemon.address)
    write_a_step(target)
    assert len(daemon.dataset(stream)) == 1


@pytest.mark.parametrize("fitting", [spaces.Box(0, 1, (2,)), None])
def test_only_a_space_that_the_values_are_in_is_stored(daemon, stream, fitting):
    others = [spaces.Dict(a=spaces.Box(0, 1, (2,))), spaces.Box(0, 1, (8,)), spaces.Discrete(2), spaces.Text(2)]
    write_a_step(HookOptions(stream, address=daemon.address), [*others, fitting])
    assert daemon.dataset(stream).observation_space == fitting


def test_a_dropping_runner_goes_on_without_a_daemon_and_keeps_its_steps(make_daemon):
    daemon = make_daemon()
    recorder = HookOptions("late", address=daemon.address, on_full="drop").open({}, 1)
    for t in range(3):
        recorder.write({"t": [t]}, None, lambda: ((), ()))
        recorder.flush()
    daemon.start()
    recorder.writer.close()
    assert daemon.dataset("late").read()["t"].tolist() == [0, 1, 2]


def restored_beside(daemon, monkeypatch, address):
    """A hook that was made with `address` in the environment, and is unpickled where `daemon` is the user's own."""
    monkeypatch.setenv("ROLLOUTD_ADDRESS", address)
    saved = pickle.dumps(HookOptions("s", timeout=5))
    monkeypatch.delenv("ROLLOUTD_ADDRESS")
    monkeypatch.setattr(addresses, "user_socket", lambda: daemon.address)
    return pickle.loads(saved)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_restored_hook_leaves_the_socket_of_a_run_that_has_ended(make_daemon, monkeypatch, is_killed):
    daemon = make_daemon().start()
    with tempfile.TemporaryDirectory(prefix="rolloutd-", dir="/tmp") as folder:
        with socket.socket(socket.AF_UNIX) as left:
            left.bind(f"{folder}/rolloutd.sock")
        write_a_step(restored_beside(daemon, monkeypatch, f"{folder}{'' if is_killed else '/gone'}/rolloutd.sock"))
    assert len(daemon.dataset("s")) == 1


def test_a_restored_hook_keeps_the_socket_of_a_daemon_that_is_restarting(daemon, make_daemon, monkeypatch):
    restarting = make_daemon()
    target = restored_beside(daemon, monkeypatch, restarting.address)
    restarting.start()
    write_a_step(target)
    assert len(restarting.dataset("s")) == 1


def test_the_driver_publishes_at_its_end_what_a_killed_runner_has_flushed(tmp_path):
    code = """if True:
        import os, pickle, subprocess, sys
        from rolloutd.rllib import RecordingCallback

        options = RecordingCallback("s", output="rollouts").__getstate__()
        runner = '''if True:
            import os, pickle, sys
            recorder = pickle.load(sys.stdin.buffer).open({}, 1)
            recorder.write({"t": [0, 1]}, None, lambda: ((), ()))
            recorder.flush()
            os._exit(0)
        '''
        subprocess.run([sys.executable, "-c", runner], input=pickle.dumps(options), cwd="/", check=True)
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert rolloutd.Dataset(tmp_path / "rollouts/s").read()["t"].tolist() == [0, 1]
