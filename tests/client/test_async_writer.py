import pickle
import signal

import anyio
import numpy as np
import pytest

import rolloutd
from tests.support.samples import assert_numbered, numbered

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


async def test_tasks_share_a_writer(daemon, stream):
    async def produce(source):
        for start in range(0, 60, 3):
            await writer.write(numbered(start, start + 2, source))
            await writer.append({name: column[0] for name, column in numbered(start + 2, start + 3, source).items()})

    async with pickle.loads(pickle.dumps(rolloutd.AsyncWriter(stream, daemon.address))) as writer:
        async with anyio.create_task_group() as tasks:
            for source in range(5):
                tasks.start_soon(produce, source)
        await writer.publish()
        assert_numbered(rolloutd.Dataset(daemon.output / stream).read(), dict.fromkeys(range(5), 60))


async def test_episodes_labels_rollouts_and_errors(daemon, stream):
    async with rolloutd.AsyncWriter(stream, daemon.address) as writer:
        await writer.write_rollout({"x": np.array([[1], [2]]), "terminateds": np.array([[False], [True]])})
        async with writer.episode() as episode:
            await episode.append({"x": 3, "terminateds": False})
            with pytest.raises(rolloutd.ColumnError, match="'x'"):
                await episode.append({"x": 0.5, "terminateds": False})
            await episode.write({"x": [4], "terminateds": [True]})
        await episode.label(success=True)
    dataset = daemon.dataset(stream)
    assert [dataset.read()[name].tolist() for name in ("x", "t")] == [[1, 2, 3, 4], [0, 1, 0, 1]]
    assert dataset.labels == {episode.id: {"success": True}}


async def test_the_loop_runs_while_calls_wait_and_a_cancelled_call_queues_nothing(make_daemon):
    daemon = make_daemon()
    # With this timeout, a call that held the loop would never be cancelled.
    async with rolloutd.AsyncWriter("s", daemon.address, buffer_size=1000, timeout=600) as writer:
        for first in (writer.write(numbered(100, 101)), writer.write_rollout({"other": np.zeros((2, 2))})):
            with anyio.move_on_after(0.05) as scope:
                await first
            assert scope.cancelled_caught
        daemon.start()
        await writer.write(numbered(0, 1))
        await writer.flush()
        daemon.process.send_signal(signal.SIGSTOP)
        await writer.write(numbered(1, 100))
        sample = {name: column[0] for name, column in numbered(0, 1).items()}
        for call in (writer.write(numbered(100, 101)), writer.append(sample), writer.label(1, a=1), writer.flush()):
            with anyio.move_on_after(0.05) as scope:
                await call
            assert scope.cancelled_caught
        daemon.process.send_signal(signal.SIGCONT)
    assert_numbered(daemon.dataset("s").read(), {0: 100})
