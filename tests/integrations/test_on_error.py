"""`on_error="warn"` and `close(publish=True)`, in each kind of recorder."""

import contextlib
import pickle
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv

import rolloutd
from tests.integrations.test_pettingzoo_parallel import Field
from tests.integrations.test_pettingzoo_turns import Table
from tests.support.daemons import wait_for
from tests.support.environments import Counting, Fleet

pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.RecordingWarning")


class Kind(NamedTuple):
    make: Callable
    # What `step` takes, given one action.
    spread: Callable
    rows_a_step: int = 1
    options: Mapping = {}


KINDS = {
    "single": Kind(lambda: Counting(length=500), lambda action: action),
    "vector": Kind(lambda: SyncVectorEnv([lambda: Counting(length=500)] * 2), lambda action: [action] * 2, 2),
    "batched": Kind(lambda: Fleet([500, 500]), lambda action: [action] * 2, 2, {"autoreset_mode": "Disabled"}),
    "parallel": Kind(lambda: Field({"a": (0, 500), "b": (0, 500)}), lambda a: {k: np.float32([a]) for k in "ab"}, 2),
    "turns": Kind(lambda: Table("a" * 500), lambda action: action),
}


@pytest.fixture(params=KINDS.values(), ids=KINDS)
def kind(request):
    return request.param


def recorded(kind, stream, address, **options):
    return rolloutd.record(kind.make(), stream, address=address, on_error="warn", **kind.options, **options)


def play(env, kind, steps, **extras):
    for _ in range(steps):
        env.add(**extras)
        env.step(kind.spread(1))


@contextlib.contextmanager
def listening():
    told = []
    with warnings.catch_warnings(record=True, action="always") as said:
        yield told
    told += [str(each.message) for each in said if each.category is rolloutd.RecordingWarning]


def holes(dataset):
    return [episode.has_holes for episode in dataset.episodes(["t"])]


def test_refused_last_steps_are_counted_told_and_marked(daemon, stream, kind):
    env = recorded(kind, stream, daemon.address)
    with listening() as told:
        env.reset()
        play(env, kind, 3)
        play(env, kind, 20, surprise=1)
        env.close(publish=True)
        env.close()
    lost, dataset = 20 * kind.rows_a_step, rolloutd.Dataset(daemon.output / stream)
    assert (len(dataset), env.writer.dropped) == (3 * kind.rows_a_step, lost)
    assert set(holes(dataset)) == {True}
    first, total = told
    assert "'surprise' is new" in first
    assert f"{lost} samples were dropped in all" in total


def test_steps_after_a_close_are_in_the_next_total(daemon, stream):
    env = recorded(kind := KINDS["single"], stream, daemon.address)
    with listening() as told:
        env.reset()
        play(env, kind, 1)
        play(env, kind, 1, surprise=1)
        env.close()
        play(env, kind, 2)
        env.close()
    assert "3 samples were dropped in all" in told[-1]


def test_a_run_that_loses_nothing_says_nothing(daemon, stream, kind):
    env = recorded(kind, stream, daemon.address)
    env.reset()
    play(env, kind, 3)
    env.close(publish=True)
    dataset = rolloutd.Dataset(daemon.output / stream)
    assert (len(dataset), env.writer.dropped, set(holes(dataset))) == (3 * kind.rows_a_step, 0, {False})


def test_a_stream_that_refuses_the_first_step_stops_no_loop(daemon, stream, kind):
    with daemon.writer(stream) as writer:
        for module in ["a", "b"] if hasattr(kind.make(), "agent_iter") or isinstance(kind.make(), Field) else [None]:
            writer.append({"other": 1}, module)
    with listening() as told:
        env = recorded(kind, stream, daemon.address)
        env.reset()
        play(env, kind, 5)
        env.close()
    assert (env.writer.dropped, len(told)) == (5 * kind.rows_a_step, 2)


@pytest.mark.parametrize("was_running", [False, True], ids=["missing", "killed"])
def test_a_daemon_that_is_away_stops_no_loop(make_daemon, kind, was_running):
    daemon = make_daemon().start() if was_running else make_daemon()
    env = recorded(kind, "s", daemon.address, timeout=0.3, buffer_size=8 << 10, linger=0)
    with listening() as told:
        env.reset()
        if was_running:
            play(env, kind, 2)
            daemon.kill()
        play(env, kind, 300)
        lost = env.writer.dropped
        assert lost
        daemon.start()
        env.writer.flush(60)
        env.close()
    dataset = daemon.dataset("s")
    assert len(dataset) + env.writer.dropped == (300 + 2 * was_running) * kind.rows_a_step
    assert set(holes(dataset)) == {True}
    assert len(told) < 6
    assert f"{env.writer.dropped} samples were dropped in all" in told[-1]


def test_closing_without_a_daemon_closes_the_environment_and_says_what_is_not_safe(make_daemon):
    daemon = make_daemon()
    env = recorded(kind := KINDS["vector"], "s", daemon.address, timeout=0.05)
    with listening() as told:
        env.reset()
        play(env, kind, 2)
        env.close(publish=True)
    assert env.unwrapped.closed
    assert "4 samples of stream 's' are unacknowledged" in told[-1]
    daemon.start()
    wait_for(lambda: not env.writer.unacknowledged)


def test_rows_that_the_daemon_refuses_later_are_counted(make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("s") as writer:
        writer.append({"other": 1})
    daemon.stop()
    env = recorded(kind := KINDS["single"], "s", daemon.address, on_full="drop", linger=0)
    with listening() as told:
        env.reset()
        for _ in range(3):
            play(env, kind, 2)
            with pytest.raises(rolloutd.UnavailableError):
                env.writer.flush(0.05)  # this ends a batch
        daemon.start()
        env.close()
    assert "6 samples were dropped in all" in told[-1]


@pytest.mark.parametrize("error", [ValueError("the environment's own"), KeyboardInterrupt()])
@pytest.mark.parametrize("call", ["step", "reset", "close"])
def test_the_environments_own_exceptions_pass(daemon, stream, kind, error, call):
    def fail(*arguments, **keywords):
        raise error

    env = recorded(kind, stream, daemon.address)
    env.reset()
    setattr(env.unwrapped, call, fail)
    with pytest.raises(type(error)) as raised:
        env.step(kind.spread(1)) if call == "step" else getattr(env, call)()
    assert (raised.value, raised.value.__context__, env.writer.dropped) == (error, None, 0)
    delattr(env.unwrapped, call)
    env.close()


class Unreadable(dict):
    def __init__(self, error):
        super().__init__(key=1)
        self.error = error

    def items(self):
        raise self.error


def test_ctrl_c_within_the_recorder_passes_and_a_wrong_extra_does_not(daemon, stream, kind):
    env = recorded(kind, stream, daemon.address)
    env.reset()
    with pytest.raises(KeyboardInterrupt):
        env.add(value=Unreadable(KeyboardInterrupt()))
    with listening() as told:
        play(env, kind, 3, rewards=1)
        env.close()
    assert (len(told), len(daemon.dataset(stream))) == (1, 3 * kind.rows_a_step)
    assert "add() are left out" in told[0]


def test_steps_before_the_first_reset_are_counted(daemon, stream, kind):
    env = recorded(kind, stream, daemon.address)
    env.unwrapped.reset()
    with listening():
        play(env, kind, 3)
        env.reset()
        play(env, kind, 2)
        env.close()
    dataset = daemon.dataset(stream)
    assert (env.writer.dropped, len(dataset)) == (3 * kind.rows_a_step, 2 * kind.rows_a_step)
    assert set(holes(dataset)) == {False}


@pytest.mark.parametrize("name", ["single", "batched", "parallel"])
def test_an_observation_that_cannot_be_copied_spoils_no_row(daemon, stream, name):
    env = recorded(kind := KINDS[name], stream, daemon.address)
    step, broken = env.unwrapped.step, Unreadable(OSError("gone"))
    with listening() as told:
        env.reset()
        play(env, kind, 2)
        env.unwrapped.step = lambda action: ({"a": broken} if name == "parallel" else broken, *step(action)[1:])
        play(env, kind, 1)
        del env.unwrapped.step
        play(env, kind, 3)
        env.reset()
        play(env, kind, 1)
        env.close()
    dataset = daemon.dataset(stream)
    assert len(dataset) + env.writer.dropped == 7 * kind.rows_a_step
    assert sorted(set(holes(dataset))) == [False, True]
    rows = (dataset["a"] if name == "parallel" else dataset).read()
    assert ((rows["new_obs"] - rows["obs"])[:, -1] == 1).all()
    assert "OSError: gone" in told[0]


def test_steps_after_an_exception_of_a_vector_environment_are_counted_and_marked(daemon, stream):
    env = recorded(kind := KINDS["vector"], stream, daemon.address)
    env.reset()
    play(env, kind, 1)
    with pytest.raises(RuntimeError):
        env.step([0, 99])
    with listening():
        play(env, kind, 2)
        env.close()
    assert (env.writer.dropped, holes(daemon.dataset(stream))) == (4, [True, True])


def test_an_agent_that_does_not_fit_its_module_costs_the_others_nothing(record, daemon, stream):
    field = Field({"a": (0, 9), "b": (0, 9)}, spaces={"b": Box(0, 9, (2,))})
    env = record(field, on_error="warn", module_of=lambda agent: "team")
    with listening() as told:
        env.reset()
        play(env, KINDS["parallel"], 3)
        env.close()
    assert (daemon.dataset(stream)["team"].read()["agent_id"].tolist(), env.writer.dropped) == (["a"] * 3, 3)
    assert "a module has one pair of spaces" in told[0]


def test_a_pickled_recorder_goes_on_warning(daemon, stream):
    env = pickle.loads(pickle.dumps(recorded(kind := KINDS["single"], stream, daemon.address)))
    with listening(), env:
        env.reset()
        play(env, kind, 1)
        play(env, kind, 1, surprise=1)
    assert env.writer.dropped == 1


def test_a_wrong_on_error_is_refused(record):
    with pytest.raises(rolloutd.UsageError, match='"raise" or "warn"'):
        record(Counting(), on_error="ignore")
