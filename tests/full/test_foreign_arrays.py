"""Arrays of the real PyTorch, JAX and ml_dtypes."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

from rolloutd.columns.foreign import to_numpy, widen
from rolloutd.columns.tagged import dumps, loads
from rolloutd.errors import ColumnError

# Exact in every narrow float.
VALUES = [0.5, -2.0, 1.5]
NARROW_FLOATS = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]


def assert_array(got, values, dtype):
    assert type(got) is np.ndarray
    np.testing.assert_array_equal(got, np.array(values, dtype), strict=True)


@pytest.mark.parametrize("name", ["bool", "uint8", "int32", "float16", "float32", "complex64"])
def test_a_standard_dtype_is_kept(name):
    assert_array(to_numpy(torch.tensor([1, 0], dtype=getattr(torch, name))), [1, 0], name)
    assert_array(to_numpy(jnp.array([1, 0], name)), [1, 0], name)


@pytest.mark.parametrize("name", NARROW_FLOATS)
def test_a_narrow_float_is_widened_to_float32(name):
    dtype = getattr(ml_dtypes, name)
    assert_array(to_numpy(torch.tensor(VALUES).to(getattr(torch, name))), VALUES, np.float32)
    assert_array(to_numpy(jnp.array(VALUES, dtype)), VALUES, np.float32)
    assert_array(widen(np.array(VALUES, dtype)), VALUES, np.float32)
    assert_array(to_numpy(dtype(1.5)), 1.5, np.float32)


def test_a_narrow_integer_stays_an_integer():
    assert_array(widen(np.array([-8, 7], ml_dtypes.int4)), [-8, 7], np.int8)
    assert_array(widen(np.array([0, 15], ml_dtypes.uint4)), [0, 15], np.uint8)


def test_a_tensor_in_a_graph_is_read_and_stays_in_it():
    weights = torch.nn.Parameter(torch.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=torch.float64))
    doubled = (2 * weights).T
    assert_array(to_numpy(doubled), [[2, 6], [4, 8]], np.float64)
    doubled.sum().backward()
    assert_array(to_numpy(weights.grad), [[2, 2], [2, 2]], np.float64)


def test_a_lazy_or_sparse_tensor_gives_its_values():
    conjugate = torch.tensor([1 + 2j]).conj()
    assert_array(to_numpy(conjugate), [1 - 2j], np.complex64)
    assert_array(to_numpy(conjugate.imag), [-2], np.float32)
    assert_array(to_numpy(torch.eye(2).to_sparse()), np.eye(2), np.float32)


def test_an_array_without_values_raises():
    with pytest.raises(ColumnError, match="does not give its values"):
        to_numpy(torch.empty(2, device="meta"))
    with pytest.raises(ColumnError, match="does not give its values"):
        jax.jit(to_numpy)(jnp.ones(2))


def test_foreign_arrays_in_infos_come_back_as_numpy():
    info = {
        "logp": torch.tensor(0.5, requires_grad=True),
        "value": jnp.array(VALUES, jnp.bfloat16),
        "scalar": ml_dtypes.bfloat16(1.5),
        "key": jax.random.key(0),
    }
    unstorable = []
    loaded = loads(dumps(info, lambda path, _: unstorable.append(path)))
    assert_array(loaded["logp"], 0.5, np.float32)
    assert_array(loaded["value"], VALUES, np.float32)
    assert (type(loaded["scalar"]), loaded["scalar"]) == (np.float32, 1.5)
    assert unstorable == ["key"]
