"""One-line hooks that send what RLlib samples to the daemon."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from rolloutd.errors import UsageError
from rolloutd.names import shorten
from rolloutd.rllib.new_stack import write_episodes
from rolloutd.rllib.old_stack import BatchOutput
from rolloutd.rllib.recorder import HookOptions, Recorder

_Config = TypeVar("_Config")


def record(config: _Config, stream: str | None, **options: Any) -> _Config:
    """Have an `AlgorithmConfig` record all that it samples, and return it. Call this after its `api_stack`.

    Args:
        stream: For the steps of training. With None, only evaluation is recorded.
        evaluation: A stream for the steps of evaluation, which are otherwise left out.
        infos: Whether to store the environment's infos.
        options: The rest are those of `Writer`.
    """
    settings: Any = config
    if is_new_stack(config):
        others = settings.callbacks_on_sample_end or []
        others = list(others) if isinstance(others, list | tuple) else [others]
        callback = RecordingCallback(stream, **options)
        # A notebook's cell that is run again must not record each step twice.
        kept = [other for other in others if not (isinstance(other, RecordingCallback) and other.repeats(callback))]
        settings.callbacks(on_sample_end=[*kept, callback])
    else:
        settings.offline_data(output=output(stream, **options), output_write_episodes=False)
    return config


def is_new_stack(config: Any) -> bool:
    if not hasattr(config, "enable_env_runner_and_connector_v2"):
        raise UsageError(f"expected one of RLlib's AlgorithmConfig objects, such as PPOConfig(); got {shorten(config)}")
    return bool(config.enable_env_runner_and_connector_v2)


def output(stream: str | None, **options: Any) -> Callable[[Any], BatchOutput]:
    """For the old API stack: `config.offline_data(output=output(stream), output_write_episodes=False)`.

    The options are those of `record`.
    """
    target = HookOptions(stream, **options)

    # RLlib takes anything but a plain function for a path.
    def rolloutd_output(context: Any) -> BatchOutput:
        return BatchOutput(target.open(context.config, context.worker_index), context.worker)

    return rolloutd_output


class RecordingCallback:
    """For the new API stack: `config.callbacks(on_sample_end=RecordingCallback(stream))`.

    The options are those of `record`.
    """

    def __init__(self, stream: str | None, **options: Any) -> None:
        self.__setstate__(HookOptions(stream, **options))

    def __getstate__(self) -> HookOptions:
        """RLlib copies a config for each runner and checkpoint, and each runner needs a writer of its own."""
        return self._options

    def __setstate__(self, target: HookOptions) -> None:
        self._options = target
        self._recorders: weakref.WeakKeyDictionary[Any, Recorder | None] = weakref.WeakKeyDictionary()

    def __repr__(self) -> str:
        return f"RecordingCallback({self._options.stream!r}, evaluation={self._options.evaluation!r})"

    def repeats(self, other: "RecordingCallback") -> bool:
        """Whether the two would put the same steps into one stream."""
        ours, theirs = self._options, other._options
        pairs = (ours.stream, theirs.stream), (ours.evaluation, theirs.evaluation)
        return any(one is not None and one == another for one, another in pairs)

    def __call__(self, *, env_runner: Any = None, samples: Any = None, **_: Any) -> None:
        if env_runner is None or samples is None:
            raise UsageError("a RecordingCallback is given as config.callbacks(on_sample_end=RecordingCallback(...))")
        if env_runner not in self._recorders:
            self._recorders[env_runner] = self._options.open(env_runner.config, env_runner.worker_index)
        if recorder := self._recorders[env_runner]:
            write_episodes(recorder, env_runner, samples)
