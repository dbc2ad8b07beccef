import itertools

import pytest

import rolloutd
from tests.support.daemons import Daemon

pytest.register_assert_rewrite("tests.support.samples", "tests.support.spaces")

_numbers = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def _no_daemon_but_ours():
    """A writer that is given no address must never reach a real daemon of the person running the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLOUTD_ADDRESS", "/nonexistent/rolloutd.sock")
        yield


@pytest.fixture
def make_daemon(tmp_path):
    """Makes daemons that are not started yet, and ends them after the test."""
    daemons = []

    def make(**settings):
        daemons.append(Daemon(tmp_path / f"daemon-{len(daemons)}", **settings))
        return daemons[-1]

    yield make
    for daemon in daemons:
        daemon.close()
        assert daemon.process is None or "Traceback" not in daemon.log, daemon.log


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    """One running daemon for all tests that need no settings and no restart of their own. Use it with `stream`.

    A stream under `ten/` rotates every 10 rows, one under `sparse/` also has sparse `new_obs`, and one
    under `json/` is written as JSON.
    """
    ten = {"max_num_samples_per_file": 10}
    streams = {"ten/*": ten, "sparse/*": ten | {"new_obs": "sparse"}, "json/*": ten | {"format": "json"}}
    shared = Daemon(tmp_path_factory.mktemp("daemon"), streams=streams)
    try:
        yield shared.start()
        assert shared.stop() == 0
        assert "Traceback" not in shared.log, shared.log
    finally:
        shared.close()


@pytest.fixture
def stream():
    """A name that the shared daemon has not seen."""
    return f"stream-{next(_numbers)}"


@pytest.fixture
def record(daemon, stream):
    return lambda env, **options: rolloutd.record(env, stream, address=daemon.address, **options)


@pytest.fixture
def read(daemon, stream):
    def close_and_read(env):
        env.close()
        return daemon.dataset(stream).read()

    return close_and_read
