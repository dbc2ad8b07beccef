"""What needs neither PyTorch nor JAX. tests/full/test_foreign_arrays.py has the rest."""

import numpy as np
import pytest

from rolloutd.columns.foreign import to_numpy, widen
from rolloutd.errors import ColumnError


class Foreign:
    def __array__(self, dtype=None, copy=None):
        return np.int16([[1, 2]])


class Proxy:
    def __getattr__(self, name):
        return self


def test_an_object_with_the_array_protocol_keeps_its_values_and_dtype():
    np.testing.assert_array_equal(to_numpy(Foreign()), np.int16([[1, 2]]), strict=True)


def test_a_numpy_array_is_not_copied():
    array = np.arange(6)[::2]
    assert to_numpy(array) is array


def test_a_numpy_scalar_becomes_an_array_without_axes():
    array = to_numpy(np.float16(2))
    assert (type(array), array.dtype, array.shape, array.item()) == (np.ndarray, np.float16, (), 2)


@pytest.mark.parametrize("value", [None, 1, 0.5, "a", b"a", [1], (1,), {"a": 1}, Foreign])
def test_anything_else_gives_none(value):
    assert to_numpy(value) is None


def test_a_proxy_that_has_every_attribute_is_no_array():
    assert to_numpy(Proxy()) is None


def test_an_array_that_withholds_its_values_raises_with_its_reason():
    class Remote:
        def __array__(self, dtype=None, copy=None):
            raise TypeError("on another device")

    with pytest.raises(ColumnError, match=r"this Remote does not give its values to NumPy \(on another device"):
        to_numpy(Remote())


@pytest.mark.parametrize("dtype", ["?", "u1", "f2", ">f8", "U3", "V2", "O"])
def test_widening_leaves_standard_dtypes_alone(dtype):
    array = np.zeros(2, dtype)
    assert widen(array) is array
