"""Large batches are compressed by the writer, and none the worse for it."""

import signal

import numpy as np
import pytest

from tests.support.samples import assert_same

_SHAPE = (4, 84, 84)


def frames(start, rows=16, is_noise=False):
    """Transitions whose `new_obs` is the next `obs`, but for each seventh."""
    steps = np.arange(start, start + rows + 1)
    obs = np.broadcast_to(steps.astype(np.uint8).reshape(-1, 1, 1, 1), (rows + 1, *_SHAPE)).copy()
    if is_noise:
        obs = np.random.default_rng(start).integers(0, 256, obs.shape, np.uint8)
    new_obs = obs[1:].copy()
    new_obs[steps[:-1] % 7 == 0, -1, -1, -1] ^= 1
    return {"obs": obs[:-1], "new_obs": new_obs, "index": steps[:-1], "done": steps[:-1] % 7 == 0}


def assert_holds(dataset, batches):
    expected = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    assert_same(dataset.read(list(expected)), expected)


@pytest.mark.parametrize("prefix", ["", "sparse/", "json/"])
def test_frames_and_noise_come_back_though_the_arrays_are_reused(daemon, stream, prefix):
    sizes = [(16, False), (3, False), (200, False), (16, True), (16, False), (1, False)]
    starts = np.cumsum([0, *(rows for rows, _ in sizes)])
    batches = [frames(start, *size) for start, size in zip(starts, sizes, strict=False)]
    with daemon.writer(prefix + stream) as writer:
        for batch in batches:
            writer.write(lent := {name: column.copy() for name, column in batch.items()})
            for column in lent.values():
                column[...] = 0
    assert_holds(daemon.dataset(prefix + stream), batches)


def test_single_samples_are_compressed_together(daemon, stream):
    batch = frames(0, 100)
    with daemon.writer(stream, linger=600) as writer:
        for row in range(100):
            writer.append({name: column[row] for name, column in batch.items()})
    assert_holds(daemon.dataset(stream), [batch])


@pytest.mark.slow
def test_the_buffer_holds_compressed_batches_through_a_kill(make_daemon):
    daemon = make_daemon().start()
    batches = [frames(start) for start in range(0, 480, 16)]
    with daemon.writer("s", buffer_size=4 << 20) as writer:
        writer.write(batches[0])
        writer.flush()
        daemon.process.send_signal(signal.SIGSTOP)
        # As they are, these would take six times the buffer. A batch that is sent alone keeps up to four `new_obs` raw.
        for batch in batches[1:]:
            writer.write(batch)
        assert writer.unacknowledged == 464
        daemon.kill()
        daemon.start(wait=False)
    assert_holds(daemon.dataset("s"), batches)
    assert daemon.metric("rolloutd_received_bytes_total", stream="s") > 464 * np.prod(_SHAPE)


@pytest.mark.slow
def test_a_compressed_batch_is_converted_to_the_columns_that_its_stream_turns_out_to_have(make_daemon):
    daemon = make_daemon().start()
    first, second = frames(0), frames(16)
    with daemon.writer("s") as writer:
        writer.write(first)
    assert daemon.stop() == 0
    with daemon.writer("s", on_full="drop") as writer:
        writer.write(second | {"index": second["index"].astype(np.int32)})
        daemon.start()
    assert_holds(daemon.dataset("s"), [first, second])
