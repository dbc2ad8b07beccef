"""RLlib's packing of arrays into text, with a reader that runs nothing."""

from typing import Any

import numpy as np

from rolloutd.rllib.formats.packed import is_packed, pack, unpack


def compression_supported() -> bool:
    """Always true. lz4 is optional for RLlib, and is installed with rolloutd."""
    return True


def is_compressed(data: object) -> bool:
    """Whether this is a packed value. Unlike RLlib's function, it is false for any other text or bytes."""
    return is_packed(data)


def pack_if_needed(data: Any) -> Any:
    """An array packed, and anything else as it is."""
    return pack(data) if isinstance(data, np.ndarray) else data


def unpack_if_needed(data: Any) -> Any:
    """A packed value unpacked, and anything else as it is."""
    return unpack(data) if is_packed(data) else data
