"""On one host, the label that is given last holds."""

import random
from unittest import mock

import pytest

from tests.support.daemons import patched
from tests.support.raw_client import JSON, TEXT, RawClient, array, batch, cells


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_last_label_holds_whenever_each_writer_sends_it(daemon, stream, seed):
    # Files of ten rows split the batches.
    stream, rng, expected = f"ten/{stream}", random.Random(seed), {}
    with daemon.writer(stream, linger=3600) as slow, daemon.writer(stream, linger=3600) as other:
        slow.write({"eps_id": range(5)})
        for number in range(200):
            writer, episode, names = rng.choice([slow, other]), rng.randrange(5), rng.sample("abcdefgh", 2)
            writer.label(episode, **dict.fromkeys(names, number))
            expected.setdefault(episode, {}).update(dict.fromkeys(names, number))
            if rng.random() < 0.05:
                writer.flush()
    assert daemon.dataset(stream).labels == expected


_CLOCK = """
    import pathlib
    from rolloutd.server.commit import stream_log
    stream_log.time_ns = lambda: int(pathlib.Path({clock!r}).read_text())
"""


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [False, True])
def test_the_last_label_holds_after_the_clock_has_stepped_back(make_daemon, tmp_path, restarts):
    clock = tmp_path / "clock"
    clock.write_text("1")
    command = patched(_CLOCK.format(clock=str(clock)))
    daemon = make_daemon().start(command=command)
    with daemon.writer("s") as writer:
        writer.write({"eps_id": [1]})
    for now in (5000, 3000, 2000, 4000, 6000):
        clock.write_text(str(now))
        with daemon.writer("s") as writer, mock.patch("rolloutd.client.writer.time_ns", return_value=now):
            writer.label(1, given_at=now)
        if restarts:
            daemon.kill()
            daemon.start(command=command)
        assert daemon.dataset("s").labels == {1: {"given_at": now}}


@pytest.mark.parametrize("delays", [[1, 2], [-1], [2**63 - 1]])
def test_delays_that_do_not_fit_their_batch_are_refused(daemon, stream, delays):
    with RawClient(daemon.address) as client:
        client.join(stream, {"eps_id": array("int64"), "name": TEXT, "value": JSON}, "@labels")
        client.send(batch([bytes(8), *cells(b"a"), *cells(b"1")], table="@labels", delays=delays))
        assert client.receive()["reason"] == "protocol"
