"""Past a limit comes a refusal that names it, and the daemon goes on."""

import resource
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from rolloutd.errors import LimitError
from rolloutd.server.intake.refusals import LOG_BURST
from tests.support.daemons import Daemon, wait_for
from tests.support.raw_client import JSON, RawClient, array, batch, cells, frame, lengths, optional, ragged, record
from tests.support.samples import assert_numbered, numbered

LIMITS = {"max_frame_size": "1MiB", "max_nesting": 2, "max_columns": 8, "max_modules": 2}


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    own = Daemon(tmp_path_factory.mktemp("limits"), limits=LIMITS)
    try:
        yield own.start()
        assert "Traceback" not in own.log, own.log
    finally:
        own.close()


def is_admitted(daemon):
    with RawClient(daemon.address) as client:
        return client.ask("status")["type"] == "report"


def admitted(daemon):
    """A connection that holds a slot. The one before it may take a moment to give its own up."""

    def attempt():
        client = RawClient(daemon.address)
        return client if client.ask("status")["type"] == "report" else client.close()

    return wait_for(attempt, "a free connection")


@pytest.mark.parametrize(
    ("limit", "columns"),
    [
        ("max_frame_size", {"x": np.zeros((1, 2 << 20), np.uint8)}),
        ("max_frame_size", {"x": [bytes(2 << 20)]}),
        ("max_nesting", {"x": {"a": {"b": {"c": np.zeros(1)}}}}),
        ("max_columns", {f"x{number}": np.zeros(1) for number in range(9)}),
    ],
)
def test_a_write_past_a_limit_raises_with_its_name(limited, stream, limit, columns):
    with limited.writer(stream) as writer, pytest.raises(LimitError, match=f"limits.{limit}"):
        writer.write(columns)
    assert not limited.stream(stream).get("samples")


def test_a_write_at_the_limits_is_stored(limited, stream):
    with limited.writer(stream) as writer:
        writer.write({f"x{number}": np.zeros(1) for number in range(7)} | {"y": {"a": {"b": np.zeros(1)}}})
    assert len(limited.dataset(stream)) == 1


def test_a_module_too_many_is_refused_and_the_others_go_on(limited, stream):
    with limited.writer(stream) as writer:
        for module in "ab":
            writer.write(numbered(0, 1), module_id=module)
        with pytest.raises(LimitError, match=r"limits\.max_modules"):
            writer.write(numbered(0, 1), module_id="c")
        writer.write(numbered(1, 2), module_id="a")
    assert (len(dataset := limited.dataset(stream)), dataset.modules) == (3, ["a", "b"])


def test_a_stream_or_a_connection_too_many_is_refused(make_daemon):
    daemon = make_daemon(limits={"max_streams": 1, "max_connections": 3}).start()
    with daemon.writer("first") as first:
        first.write(numbered(0, 1))
        with daemon.writer("second") as second, pytest.raises(LimitError, match=r"limits\.max_streams"):
            second.write(numbered(0, 1))
        with admitted(daemon), admitted(daemon):
            with daemon.writer("first") as late, pytest.raises(LimitError, match=r"limits\.max_connections"):
                late.write(numbered(0, 1))
            first.write(numbered(1, 2))
            first.flush()
    wait_for(lambda: is_admitted(daemon), "a free connection")
    assert daemon.stop() == 0
    assert_numbered(daemon.dataset("first").read(), {0: 2})


@pytest.mark.slow
def test_refusals_are_all_counted_but_do_not_flood_the_log(make_daemon):
    daemon = make_daemon().start()
    with RawClient(daemon.address) as client:
        for _ in range(20 * LOG_BURST):
            assert client.ask("forget", stream="nothing")["type"] == "refused"
        assert daemon.metric("rolloutd_refusals_total", reason="refused") == 20 * LOG_BURST
    assert LOG_BURST <= daemon.log.count("refused process") < 3 * LOG_BURST


def test_connections_leave_descriptors_for_the_spool(make_daemon):
    daemon = make_daemon().start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)))
    with daemon.writer("first") as writer, ExitStack() as stack:
        writer.write(numbered(0, 1))
        newcomer = stack.enter_context(admitted(daemon))
        crowd = [stack.enter_context(RawClient(daemon.address)) for _ in range(100)]
        assert "64 open files" in crowd[-1].receive()["message"]
        newcomer.join("second", {"x": array()}).send(batch([b"a"]))
        assert newcomer.receive() == {"type": "ack", "sequence": 1}
        assert newcomer.ask("publish") == {"type": "done"}
    wait_for(lambda: is_admitted(daemon), "a free connection")
    assert_numbered(daemon.dataset("first").read(), {0: 1})


def test_with_no_descriptor_left_the_daemon_waits_and_loses_nothing(make_daemon):
    """The daemon has never seen a layout, a space or text, so whatever it imports lazily it would import now."""
    daemon = make_daemon().start()
    process = psutil.Process(daemon.process.pid)
    usual = process.rlimit(resource.RLIMIT_NOFILE)
    with RawClient(daemon.address) as early:
        early.hello("early")
        process.rlimit(resource.RLIMIT_NOFILE, (3, usual[1]))
        layout = record({"x": optional(ragged(JSON))})
        space = {"type": "sequence", "stack": True, "space": {"type": "multi_binary", "n": 2}}
        early.send(frame({"type": "declare", "table": "", "layout": layout, "spaces": {"action": space}}))
        wait_for(lambda: "Too many open files" in daemon.log and "its writers wait" in daemon.log, "the spool to fail")
        process.rlimit(resource.RLIMIT_NOFILE, usual)
        assert early.receive()["type"] == "agreed"
        early.send(batch([b"\1", lengths(1), *cells(b'{"$int8":1}')]))
        assert early.receive() == {"type": "ack", "sequence": 1}
        process.rlimit(resource.RLIMIT_NOFILE, (3, usual[1]))
        with RawClient(daemon.address) as waiting:
            early.send(frame({"type": "publish"}))
            wait_for(lambda: "cannot accept" in daemon.log and "cannot encode" in daemon.log, "the shortage")
            process.rlimit(resource.RLIMIT_NOFILE, usual)
            assert waiting.ask("status")["type"] == "report"
        assert early.receive() == {"type": "done"}
    assert daemon.dataset("early").read()["x"].tolist() == [[1]]


@pytest.mark.slow
def test_a_client_that_goes_while_the_spool_is_stuck_frees_its_connection(make_daemon):
    daemon = make_daemon(limits={"max_connections": 2}).start()
    (daemon.spool / "streams").mkdir(exist_ok=True)
    (daemon.spool / "streams" / "stuck").touch()  # where the stream's folder would go
    with admitted(daemon):
        with admitted(daemon) as client:
            client.send(frame({"type": "hello", "stream": "stuck", "producer": 1}) + batch([b"a"]))
            wait_for(lambda: "its writers wait" in daemon.log, "the spool to fail")
            assert not is_admitted(daemon)
        wait_for(lambda: is_admitted(daemon), "a free connection")
