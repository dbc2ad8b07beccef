"""Arrays of other libraries as NumPy arrays, and their mappings as dicts, without importing those libraries."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.errors import ColumnError


def to_numpy(value: object) -> NDArray[Any] | None:
    """`value` as a NumPy array, or None if it has no `__array__`.

    The result may share memory with `value` and may be read-only. An array that will not give up its values
    (a meta tensor, a JAX tracer) raises `ColumnError`.
    """
    # The type is asked, so that neither an array class nor a proxy that has every attribute passes for an array.
    if not hasattr(type(value), "__array__"):
        return None
    # Whoever holds a tensor has imported PyTorch already.
    torch = sys.modules.get("torch")
    try:
        if isinstance(value, getattr(torch, "Tensor", ())):
            return _from_torch(value, torch)
        return widen(np.asarray(value))
    except Exception as error:
        raise ColumnError(
            f"this {type(value).__name__} does not give its values to NumPy ({error}); "
            "convert it to a NumPy array first"
        ) from error


def plain(value: Any) -> Any:
    """A mapping of any class as a dict, and any other value as it is.

    A `TensorDict` is a mapping whose length and iteration go by rows, so only its `items` can be trusted.
    """
    if type(value) is dict:
        return value
    tensordict = sys.modules.get("tensordict")
    if tensordict and tensordict.is_tensor_collection(value):
        if isinstance(value, tensordict.NonTensorData | tensordict.NonTensorStack):
            return value.tolist()
        if isinstance(value, tensordict.LazyStackedTensorDict) and value.batch_dims == 1:
            # Its rows may differ in shape, and its own `items` leaves out the keys that some of them lack.
            rows = [plain(row) for row in value.tensordicts]
            return {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}
        return {key: plain(inner) for key, inner in value.items()}
    return dict(value.items()) if isinstance(value, Mapping) else value


def widen(array: NDArray[Any]) -> NDArray[Any]:
    """An array of one of `ml_dtypes`' types in a standard type that holds every value; others as they are.

    bfloat16 and the smaller floats become float32, and int4 and its kin stay integers.
    """
    scalar = array.dtype.type
    if not scalar.__module__.startswith("ml_dtypes"):
        return array
    if scalar.__name__.startswith("int"):
        return array.astype(np.int8)
    if scalar.__name__.startswith("uint"):
        return array.astype(np.uint8)
    return array.astype(np.complex64 if "complex" in scalar.__name__ else np.float32)


def _from_torch(tensor: Any, torch: Any) -> NDArray[Any]:
    # The tensor is moved before it is widened, so that the device allocates nothing and the copy is the small one.
    tensor = tensor.detach().cpu()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        tensor = tensor.to(torch.float32)
    elif tensor.is_complex() and tensor.dtype != torch.complex128:
        tensor = tensor.to(torch.complex64)
    return np.asarray(tensor.resolve_conj().resolve_neg().numpy())
