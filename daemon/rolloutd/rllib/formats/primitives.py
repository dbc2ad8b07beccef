"""NumPy's values as Python's own."""

from typing import Any

import numpy as np


def convert_numpy_to_python_primitives(obj: Any) -> Any:
    """`obj` with Python's scalars in place of NumPy's, and lists in place of arrays, at any depth."""
    if isinstance(obj, dict):
        return {key: convert_numpy_to_python_primitives(value) for key, value in obj.items()}
    if isinstance(obj, list | tuple):
        items = map(convert_numpy_to_python_primitives, obj)
        return list(items) if isinstance(obj, list) else tuple(items)
    if not isinstance(obj, np.ndarray | np.generic):
        return obj
    if obj.dtype.kind == "O":
        return convert_numpy_to_python_primitives(obj.tolist())
    # `tolist` leaves long doubles as they are.
    return obj.astype({"g": float, "G": complex}.get(obj.dtype.char, obj.dtype), copy=False).tolist()
