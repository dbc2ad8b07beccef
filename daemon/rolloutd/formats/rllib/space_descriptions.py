"""The spaces that an episode of RLlib's names, as our files describe them."""

import base64
import io
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Room for a 4K camera's bounds.
_MAX_BOUND_BYTES = 128 << 20


def described(spaces: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By role. A space with a part of a kind that gymnasium lacks is left out, and its values are not."""
    if not spaces:
        return {}
    from rolloutd.columns.spaces import describe

    try:
        built = {role: _space(space) for role, space in spaces.items()}
    except (AssertionError, AttributeError, zlib.error) as error:  # older gymnasium checks with `assert`
        raise ValueError(f"its spaces cannot be read: {error}") from error
    return {role: describe(space) for role, space in built.items() if space is not None}


def _space(fields: Mapping[str, Any]) -> Any:
    from gymnasium import spaces

    match fields["space"]:
        case "box":
            low, high = _array(fields["low"]), _array(fields["high"])
            return spaces.Box(low, high, low.shape, np.dtype(fields["dtype"]).type)
        case "discrete":
            return spaces.Discrete(int(fields["n"]), start=int(fields.get("start", 0)))
        case "multi-binary":
            return spaces.MultiBinary(fields["n"])
        case "multi-discrete":
            start = _array(fields["start"]) if "start" in fields else None
            return spaces.MultiDiscrete(_array(fields["nvec"]), np.dtype(fields["dtype"]).type, start=start)
        case "tuple":
            parts = list(map(_space, fields["spaces"]))
            return None if any(part is None for part in parts) else spaces.Tuple(parts)
        case "dict":
            pairs = [(key, _space(inner)) for key, inner in fields["spaces"].items()]
            return None if any(part is None for _, part in pairs) else spaces.Dict(pairs)
    return None


def _array(text: str) -> NDArray[Any]:
    """From base64 of zlib of `.npy`. `np.load` would allocate whatever size the header claims."""
    file = io.BytesIO(zlib.decompressobj().decompress(base64.b64decode(text), _MAX_BOUND_BYTES))
    np.lib.format.read_magic(file)
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
    return np.frombuffer(file.read(), dtype).reshape(shape, order="F" if is_fortran else "C")
