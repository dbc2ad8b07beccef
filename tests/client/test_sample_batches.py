"""RLlib's batches, by stand-ins with their names. tests/ray has the real ones."""

import anyio
import numpy as np
import pytest

import rolloutd
from rolloutd.errors import RecordingWarning


class SampleBatch(dict):
    __module__ = "ray.rllib.policy.sample_batch"

    def __getitem__(self, key):
        raise AssertionError("RLlib notes each key that is asked for as one that the policy needs")


class MultiAgentBatch:
    __module__ = "ray.rllib.policy.sample_batch"

    def __init__(self, **policies):
        self.policy_batches = {policy: SampleBatch(columns) for policy, columns in policies.items()}


def steps(*numbers):
    return {"t": np.array(numbers), "infos": np.array([{"n": n} for n in numbers])}


def test_the_default_policy_alone_is_a_single_agent_stream(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write(SampleBatch(steps(0, 1)))
        writer.write(MultiAgentBatch(default_policy=steps(2), idle={}))
        writer.write(MultiAgentBatch())
    dataset = daemon.dataset(stream)
    assert dataset.modules == []
    assert list(dataset.read()["infos"]) == [{"n": 0}, {"n": 1}, {"n": 2}]


def test_policies_are_modules_and_the_default_one_stays_one_when_it_acts_alone(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write(MultiAgentBatch(default_policy=steps(0), prey=steps(5, 6)))
        writer.write(MultiAgentBatch(default_policy=steps(1)))
        writer.write(SampleBatch(steps(7)), "prey")
    rows = daemon.dataset(stream).read()
    assert {module: rows[module]["t"].tolist() for module in rows} == {"default_policy": [0, 1], "prey": [5, 6, 7]}


@pytest.mark.parametrize(
    ("second", "arguments", "error"),
    [
        ({"b": {"t": np.array([0.5]), "infos": [{}]}}, {}, rolloutd.ColumnError),
        ({"no good": steps(1)}, {}, rolloutd.UsageError),
        ({"b": steps(1)}, {"module_id": "a"}, rolloutd.UsageError),
        ({"b": steps(1)}, {"lanes": [0]}, rolloutd.UsageError),
    ],
)
def test_a_batch_with_one_bad_policy_queues_none(daemon, stream, second, arguments, error):
    with daemon.writer(stream) as writer:
        writer.write(MultiAgentBatch(a=steps(0), b=steps(0)))
        with pytest.raises(error):
            writer.write(MultiAgentBatch(a=steps(1), **second), **arguments)
    assert len(daemon.dataset(stream)) == 2


def test_a_full_buffer_takes_or_drops_all_policies_together(make_daemon):
    daemon = make_daemon()
    with daemon.writer("late", on_full="drop", buffer_size=1) as writer:
        writer.write(MultiAgentBatch(a=steps(0), b=steps(0, 1)))
        with pytest.warns(RecordingWarning):
            writer.write(MultiAgentBatch(a=steps(1), b=steps(2, 3)))
        assert (writer.unacknowledged, writer.dropped) == (3, 3)
        daemon.start()
    assert daemon.dataset("late").read()["b"]["t"].tolist() == [0, 1]


def test_columns_with_a_value_a_sequence_are_left_out_even_where_they_would_fit(daemon, stream):
    with daemon.writer(stream) as writer:
        for lengths in ([1, 1], [2]):
            states = {"state_in_0": np.zeros((len(lengths), 3)), "state_out_0": np.ones((2, 3))}
            writer.write(SampleBatch(states, seq_lens=np.array(lengths), state_in_use=[True, False]))
    assert daemon.dataset(stream).columns == ["state_out_0", "state_in_use", "run_id", "written_at"]


def test_text_is_not_taken_for_a_compressed_column(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write(SampleBatch(obs=np.array(["BCJNG", "go north"]), note=np.array(["BCJNGA==", "BCJNGA=="])))
    rows = daemon.dataset(stream).read()
    assert (list(rows["obs"]), list(rows["note"])) == (["BCJNG", "go north"], ["BCJNGA==", "BCJNGA=="])


def test_the_async_writer_takes_them_too(daemon, stream):
    async def write():
        async with rolloutd.AsyncWriter(stream, daemon.address) as writer:
            await writer.write(MultiAgentBatch(a=steps(0), b=steps(1, 2)))
            await writer.write(SampleBatch(steps(3)), "a")

    anyio.run(write)
    rows = daemon.dataset(stream).read()
    assert (rows["a"]["t"].tolist(), rows["b"]["t"].tolist()) == ([0, 3], [1, 2])
