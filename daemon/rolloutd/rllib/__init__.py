"""RLlib's helper functions under their own names, and the hooks that send its sampling to the daemon.

Names load when they are first used. Only the hooks and `train_from` have a use for Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rolloutd.rllib.compression import compression_supported, is_compressed, pack_if_needed, unpack_if_needed
    from rolloutd.rllib.formats.packed import pack, unpack
    from rolloutd.rllib.formats.primitives import convert_numpy_to_python_primitives
    from rolloutd.rllib.formats.spaces_from_dicts import gym_space_from_dict, space_from_dict
    from rolloutd.rllib.formats.spaces_to_dicts import gym_space_to_dict, space_to_dict
    from rolloutd.rllib.hooks import RecordingCallback, output, record
    from rolloutd.rllib.records import from_json
    from rolloutd.rllib.serialization import check_if_args_kwargs_serializable, deserialize_type, serialize_type
    from rolloutd.rllib.training import train_from

_NAMES_BY_MODULE = {
    "compression": ("compression_supported", "is_compressed", "pack_if_needed", "unpack_if_needed"),
    "formats.packed": ("pack", "unpack"),
    "formats.primitives": ("convert_numpy_to_python_primitives",),
    "formats.spaces_from_dicts": ("gym_space_from_dict", "space_from_dict"),
    "formats.spaces_to_dicts": ("gym_space_to_dict", "space_to_dict"),
    "hooks": ("RecordingCallback", "output", "record"),
    "records": ("from_json",),
    "serialization": ("check_if_args_kwargs_serializable", "deserialize_type", "serialize_type"),
    "training": ("train_from",),
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = [
    "RecordingCallback",
    "check_if_args_kwargs_serializable",
    "compression_supported",
    "convert_numpy_to_python_primitives",
    "deserialize_type",
    "from_json",
    "gym_space_from_dict",
    "gym_space_to_dict",
    "is_compressed",
    "output",
    "pack",
    "pack_if_needed",
    "record",
    "serialize_type",
    "space_from_dict",
    "space_to_dict",
    "train_from",
    "unpack",
    "unpack_if_needed",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rolloutd.rllib' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
