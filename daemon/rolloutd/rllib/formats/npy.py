"""A space's arrays as RLlib writes them: base64 of zlib of a `.npy` file."""

import base64
import io
import math
import tokenize
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

# NumPy parses a header as a Python literal, and that of a plain array is far shorter.
_MAX_HEADER = 2048


def encode(array: NDArray[Any]) -> str:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return base64.b64encode(zlib.compress(file.getvalue())).decode("ascii")


def decode(text: str, max_size: int) -> NDArray[Any]:
    """A read-only array of numbers that takes at most `max_size` bytes. Raises `ValueError` for anything else."""
    try:
        return _decode(base64.b64decode(text, validate=True), max_size)
    # All of these can come out of NumPy's parser.
    except (zlib.error, SyntaxError, TypeError, LookupError, RecursionError, MemoryError, tokenize.TokenError) as error:
        raise ValueError(f"an array is damaged: {error}") from error


def _decode(compressed: bytes, max_size: int) -> NDArray[Any]:
    head = io.BytesIO(zlib.decompressobj().decompress(compressed, _MAX_HEADER))
    if np.lib.format.read_magic(head) != (1, 0):
        raise ValueError("an array is not in version 1.0 of the .npy format")
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(head)
    if dtype.kind not in "biuf":
        raise ValueError(f"an array has the dtype {dtype}, and only numbers are read")
    size = math.prod(shape) * dtype.itemsize
    if not 0 <= size <= max_size:
        raise ValueError(f"an array of shape {shape} is too large")
    inflater = zlib.decompressobj()
    data = inflater.decompress(compressed, head.tell() + size + 1)
    if len(data) != head.tell() + size or not inflater.eof:
        raise ValueError(f"an array's bytes do not fill its shape {shape}")
    return np.frombuffer(data, dtype, offset=head.tell()).reshape(shape, order="F" if is_fortran else "C")
