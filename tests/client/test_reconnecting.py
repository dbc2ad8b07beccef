"""A writer whose daemon is late, restarts or never comes."""

import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import rolloutd
from tests.support.daemons import wait_for
from tests.support.samples import assert_numbered, numbered


def test_a_writer_that_starts_first_waits_for_the_daemon(make_daemon):
    daemon = make_daemon()
    with daemon.writer("s") as writer:
        daemon.start(wait=False)
        writer.write(numbered(0, 5))
    assert_numbered(daemon.dataset("s").read(), {0: 5})


def test_with_no_daemon_the_error_says_where_and_what_to_do(make_daemon):
    daemon = make_daemon()
    with daemon.writer("s", timeout=0.2) as writer, pytest.raises(rolloutd.UnavailableError) as raised:
        writer.write(numbered(0, 5))
    for part in (daemon.address, "rolloutd serve", "0 samples of stream 's' are unacknowledged"):
        assert part in str(raised.value)


@pytest.mark.slow
def test_samples_are_kept_through_a_timeout_and_resent_to_the_next_daemon(make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("s", buffer_size=20_000) as writer:
        writer.write(numbered(0, 5))
        writer.flush()
        daemon.kill()
        writer.write(numbered(5, 12))
        with pytest.raises(rolloutd.UnavailableError, match=f"{daemon.address}.*7 samples.*rolloutd serve") as raised:
            writer.flush(timeout=0.1)
        assert raised.value.unacknowledged == writer.unacknowledged == 7
        daemon.start(wait=False)
        for start in range(12, 3012, 100):  # more than the buffer holds
            writer.write(numbered(start, start + 100))
    assert_numbered(daemon.dataset("s").read(), {0: 3012})


@pytest.mark.slow
def test_the_buffer_is_bounded_and_a_write_past_it_queues_nothing(make_daemon):
    daemon = make_daemon().start()
    writer = daemon.writer("s", buffer_size=100_000, timeout=2)
    writer.write(numbered(0, 1))
    writer.flush()
    daemon.process.send_signal(signal.SIGSTOP)
    written = 1
    with pytest.raises(rolloutd.UnavailableError, match="not keeping up"):  # noqa: PT012
        for written in range(1, 100_000, 100):
            writer.write(numbered(written, written + 100))
    # A row takes at least 32 bytes, once its `new_obs` is left out.
    assert writer.unacknowledged == written - 1 <= 100_000 // 32 + 100
    daemon.process.send_signal(signal.SIGCONT)
    writer.close(timeout=60)
    assert_numbered(daemon.dataset("s").read(), {0: written})


@pytest.mark.slow
def test_a_slow_writer_learns_that_its_daemon_is_gone_before_its_buffer_is_full(make_daemon):
    daemon = make_daemon().start()
    writer = daemon.writer("s", timeout=1)
    written = [0]

    def write_one():
        try:
            writer.write(numbered(written[0], written[0] + 1))
        except rolloutd.UnavailableError as error:
            return error
        written[0] += 1
        return None

    assert write_one() is None
    daemon.kill()
    assert wait_for(write_one).unacknowledged > 0
    daemon.start()
    writer.close(timeout=60)
    assert_numbered(daemon.dataset("s").read(), {0: written[0]})


@pytest.mark.slow
def test_publish_lasts_through_a_restart(make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("s") as writer:
        writer.write(numbered(0, 5))
        writer.flush()
        daemon.kill()
        daemon.start(wait=False)
        writer.publish()
        assert len(rolloutd.Dataset(daemon.output / "s")) == 5


def test_a_daemon_with_a_new_spool_takes_a_writer_that_has_nothing_in_doubt(make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("s") as writer:
        writer.write(numbered(0, 5))
        writer.flush()
        assert daemon.stop() == 0
        shutil.rmtree(daemon.spool)
        daemon.start()
        writer.write(numbered(5, 9))
    assert_numbered(daemon.dataset("s").read(), {0: 9})


@pytest.mark.slow
def test_samples_in_doubt_are_counted_and_not_sent_again(make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("s") as writer:
        writer.write(numbered(0, 5))
        writer.publish()
        daemon.process.send_signal(signal.SIGSTOP)
        writer.write(numbered(100, 103))
        with pytest.raises(rolloutd.UnavailableError):
            writer.flush(timeout=0.5)
        daemon.kill()
        shutil.rmtree(daemon.spool)
        daemon.start()
        with pytest.raises(rolloutd.InDoubtError, match="3 samples were sent and never acknowledged") as raised:
            writer.flush()
        assert raised.value.samples == 3
        writer.write(numbered(5, 9))
    assert_numbered(daemon.dataset("s").read(), {0: 9})


@pytest.mark.slow
def test_a_late_refusal_raises_at_the_next_call_and_the_writer_goes_on(make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("s") as writer:
        writer.write({"x": [1]})
        writer.flush()
        assert daemon.stop() == 0
        # Another daemon takes over, at whose destination the stream has other columns.
        other = make_daemon().start()
        with other.writer("s") as first:
            first.write({"y": [0.5]})
        assert other.stop() == 0
        writer.write({"x": [2, 3]})
        other.configure(listen=daemon.settings["listen"])
        other.start()
        with pytest.raises(rolloutd.ColumnError, match=r"2 samples from earlier calls were refused.*'x' is new"):
            writer.flush()
        writer.write({"y": [1.5]})
    assert other.dataset("s").read()["y"].tolist() == [0.5, 1.5]


@pytest.mark.parametrize("ending", ["", "raise SystemExit(3)", "1 / 0", "del writer"])
def test_a_script_that_ends_without_close_still_flushes(daemon, stream, ending):
    script = f"""
import rolloutd
writer = rolloutd.Writer({stream!r}, {daemon.address!r}, linger=600)
for x in range(100):
    writer.append({{"x": x}})
{ending}
"""
    subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert daemon.dataset(stream).read()["x"].tolist() == list(range(100))


def test_a_script_says_so_when_its_last_samples_cannot_be_flushed(make_daemon):
    daemon = make_daemon().start()
    script = f"""
import os, rolloutd
writer = rolloutd.Writer("s", {daemon.address!r}, timeout=1, linger=600)
writer.write({{"x": [1, 2, 3]}})
os.kill({daemon.process.pid}, 9)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert "3 samples of stream 's' are unacknowledged" in result.stderr


def test_samples_are_sent_without_a_flush(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.append({"x": 1})
        wait_for(lambda: daemon.stream(stream)["samples"] == 1)


def test_a_closed_writer_refuses_calls_and_leaves_no_thread(daemon, stream):
    writer = daemon.writer(stream)
    writer.write({"x": np.arange(3)})
    writer.close()
    writer.close()
    with pytest.raises(rolloutd.UsageError, match="is closed"):
        writer.append({"x": 1})
    wait_for(lambda: not [thread for thread in threading.enumerate() if thread.name == f"rolloutd {stream}"])
    assert daemon.stream(stream)["producers"] == 0
