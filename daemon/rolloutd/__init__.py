"""rolloutd records reinforcement-learning rollouts into Parquet, exactly once and bit for bit.

Names load when they are first used, so a rollout process pays for the writer alone.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rolloutd import moved
from rolloutd.errors import (
    AccessError,
    ColumnError,
    ConfigError,
    DatasetError,
    DatasetWarning,
    Error,
    InDoubtError,
    LimitError,
    ProtocolError,
    RecordingWarning,
    RefusedError,
    UnavailableError,
    UsageError,
    VersionError,
)

if TYPE_CHECKING:
    from rolloutd import rllib as rllib
    from rolloutd.client.async_writer import AsyncWriter
    from rolloutd.client.episode import Episode
    from rolloutd.client.writer import Writer
    from rolloutd.columns.declared import Column
    from rolloutd.dataset.dataset import Dataset
    from rolloutd.dataset.replay.replay import Replay
    from rolloutd.integrations.record import record
    from rolloutd.integrations.torch import TorchDataset as TorchDataset

moved.install()

_HOMES = {
    "AsyncWriter": "client.async_writer",
    "Column": "columns.declared",
    "Dataset": "dataset.dataset",
    "Episode": "client.episode",
    "Replay": "dataset.replay.replay",
    # Not in `__all__`, so that `import *` and `help` work without PyTorch.
    "TorchDataset": "integrations.torch",
    "Writer": "client.writer",
    "record": "integrations.record",
}

__all__ = [
    "AccessError",
    "AsyncWriter",
    "Column",
    "ColumnError",
    "ConfigError",
    "Dataset",
    "DatasetError",
    "DatasetWarning",
    "Episode",
    "Error",
    "InDoubtError",
    "LimitError",
    "ProtocolError",
    "RecordingWarning",
    "RefusedError",
    "Replay",
    "UnavailableError",
    "UsageError",
    "VersionError",
    "Writer",
    "record",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("rolloutd")
    if name == "rllib":
        return import_module("rolloutd.rllib")
    if name not in _HOMES:
        raise AttributeError(f"module 'rolloutd' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"rolloutd.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "rllib"]
