"""PyTorch's and JAX's arrays through a real daemon, by every way in."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import rolloutd
from tests.support.environments import Counting
from tests.support.samples import assert_same


@pytest.fixture(params=["torch", "jax"])
def array(request):
    def make(values, dtype="float32"):
        if request.param == "jax":
            return jnp.array(values, dtype)
        return torch.tensor(values, dtype=getattr(torch, dtype), requires_grad="float" in dtype)

    return make


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "bfloat16", "float32"])
def test_samples_and_batches_keep_their_values_and_dtype(daemon, stream, array, dtype):
    values = [[0, 1], [1, 1]]
    with daemon.writer(stream) as writer:
        writer.append({"scalar": array(1, dtype), "nested": {"pair": (array(values, dtype).T,)}})
        writer.write({"scalar": array([0], dtype), "nested": {"pair": (array([values], dtype),)}})
    columns, stored = daemon.dataset(stream).read(), dtype.replace("bfloat16", "float32")
    assert_same(columns["scalar"], np.array([1, 0], stored))
    assert_same(columns["nested"], {"pair": (np.array([values] * 2, stored),)})


def test_a_list_or_tuple_of_scalars_is_a_column(daemon, stream, array):
    scalars = [array(0.5), array(1.5)]
    with daemon.writer(stream) as writer:
        writer.episode().write({"tuple": tuple(scalars), "list": scalars})
    columns = daemon.dataset(stream).read()
    assert_same([columns["tuple"], columns["list"]], [np.float32([0.5, 1.5])] * 2)


def test_ragged_rows_may_be_empty(daemon, stream, array):
    with daemon.writer(stream) as writer:
        writer.write({"tokens": [array([]), array([1, 2], "int32")], "logp": [[], [array(-0.5, "bfloat16")]]})
    columns = daemon.dataset(stream).read()
    assert_same(list(columns["tokens"]), [np.int32([]), np.int32([1, 2])])
    assert_same(list(columns["logp"]), [np.float32([]), np.float32([-0.5])])


def test_a_rollout_buffer_is_written_as_it_is(daemon, stream, array):
    buffer = {"value": array([[0, 1], [2, 3]]), "steps": [array([0, 1]), array([2, 3])]}
    with daemon.writer(stream) as writer:
        writer.write_rollout(buffer | {"terminateds": array([[1, 0], [0, 0]])}, keep=array([[1, 1], [0, 1]], "bool"))
    columns = daemon.dataset(stream).read()
    assert_same([columns["value"], columns["steps"]], [np.float32([0, 1, 3])] * 2)
    assert columns["t"].tolist() == [0, 0, 1]


def test_scalar_labels_are_plain_values_and_can_discard(daemon, stream, array):
    with daemon.writer(stream) as writer:
        writer.write({"eps_id": [1, 2]})
        writer.label(array(1, "int32"), score=array(0.5, "bfloat16"))
        writer.label(2, discard=array(True, "bool"))
    dataset = daemon.dataset(stream)
    assert_same(dataset.labels, {1: {"score": 0.5}, 2: {"discard": True}})
    assert len(dataset) == 1


def test_a_recorder_takes_actions_rewards_and_added_columns(daemon, stream, array):
    with rolloutd.record(Counting(), stream, address=daemon.address) as env:
        env.reset()
        for _ in range(2):
            env.add(logp=array(-0.5, "bfloat16"))
            env.step(array(3, "int32"))
    columns = daemon.dataset(stream).read()
    assert_same(columns["actions"], np.int64([3, 3]))
    assert_same(columns["rewards"], np.float64([0, 1.5]))
    assert_same(columns["logp"], np.float32([-0.5, -0.5]))


def test_a_vector_recorder_takes_one_value_an_environment_in_any_container(daemon, stream, array):
    env = rolloutd.record(gymnasium.vector.SyncVectorEnv([Counting] * 2), stream, address=daemon.address)
    env.reset()
    env.add(whole=array([1, 2]), listed=[array(1), array(2)], zipped=(array(1), array(2)))
    env.step([0, 0])
    env.close()
    columns = daemon.dataset(stream).read()
    assert_same([columns[name] for name in ("whole", "listed", "zipped")], [np.float32([1, 2])] * 3)


def test_a_tensor_may_be_overwritten_as_soon_as_a_call_returns(daemon, stream):
    tensor = torch.ones(2, 3)
    with daemon.writer(stream, linger=3600) as writer:
        writer.write({"x": tensor})
        tensor.zero_()
    assert daemon.dataset(stream).read()["x"].all()


def test_a_tensor_without_values_is_refused_by_its_columns_name(daemon, stream):
    with daemon.writer(stream) as writer:
        for _ in ("before", "after the first sample"):
            with pytest.raises(rolloutd.ColumnError, match=r"column 'logp'.*does not give its values"):
                writer.append({"logp": torch.empty(2, device="meta")})
            writer.append({"logp": torch.ones(2)})
