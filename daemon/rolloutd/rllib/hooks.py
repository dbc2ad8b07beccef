"""One-line hooks that send what RLlib samples to the daemon."""

import weakref
from collections.abc import Callable
from itertools import takewhile
from typing import Any, TypeVar

from rolloutd.errors import RecordingWarning, UsageError
from rolloutd.names import shorten
from rolloutd.rllib.formats.sample_batches import is_rllibs
from rolloutd.rllib.recording.new_log import RunnerLog
from rolloutd.rllib.recording.new_stack import EpisodeOutput
from rolloutd.rllib.recording.old_stack import BatchOutput
from rolloutd.rllib.recording.options import HookOptions
from rolloutd.rllib.recording.ray_internals import wrap
from rolloutd.rllib.recording.reports import relay_reports
from rolloutd.rllib.releases import warn_if_untested

_Config = TypeVar("_Config")


def record(config: _Config, stream: str | None, **options: Any) -> _Config:
    """Have an `AlgorithmConfig` record all that it samples, and return it. Call it after `api_stack` and `callbacks`.

    Args:
        stream: For the steps of training. With None, only evaluation is recorded.
        evaluation: A stream for the steps of evaluation, which are otherwise left out.
        infos: Whether to store the environment's infos.
        on_error: With "warn", no failure of recording stops training.
        options: The rest are those of `Writer`, such as `output` and `evolve`.
    """
    settings: Any = config
    if is_new_stack(config):
        callback = RecordingCallback(stream, **options)
        # A notebook's cell that is run again must not record each step twice.
        others = _as_list(settings.callbacks_on_sample_end)
        kept = [other for other in others if not (isinstance(other, RecordingCallback) and other.repeats(callback))]
        settings.callbacks(
            on_algorithm_init=_ending_with(watch_algorithm, settings.callbacks_on_algorithm_init),
            on_environment_created=_ending_with(watch_environment, settings.callbacks_on_environment_created),
            on_sample_end=[*kept, callback],
        )
    else:
        settings.offline_data(output=output(stream, **options), output_write_episodes=False)
    return config


def _as_list(callbacks: Any) -> list[Any]:
    return list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks] if callbacks else []


def _ending_with(ours: Callable[..., None], callbacks: Any) -> list[Any]:
    return [*(other for other in _as_list(callbacks) if other is not ours), ours]


def _options_in(config: Any) -> list[HookOptions]:
    callbacks = _as_list(config.callbacks_on_sample_end)
    return [callback.__getstate__() for callback in callbacks if isinstance(callback, RecordingCallback)]


def watch_algorithm(*, algorithm: Any, **_: Any) -> None:
    """The driver's part of `record` on the new stack. Checkpoints name this function."""
    relay_reports(algorithm)
    hooks = _options_in(algorithm.config)
    for options in hooks:
        options.hold_output()

    def release_after(cleanup: Callable[[], None]) -> None:
        try:
            cleanup()
        finally:
            for options in hooks:
                options.release_output()

    wrap(algorithm, "cleanup", release_after)


def watch_environment(*, env_runner: Any, **_: Any) -> None:
    """Log a runner's steps before its connectors and callbacks get them. Checkpoints name this function."""
    is_wanted = any(options.wants(env_runner.config) for options in _options_in(env_runner.config))
    if is_wanted and is_rllibs(env_runner, "SingleAgentEnvRunner", "MultiAgentEnvRunner"):
        RunnerLog.watch(env_runner)


def is_new_stack(config: Any) -> bool:
    if not hasattr(config, "enable_env_runner_and_connector_v2"):
        raise UsageError(f"expected one of RLlib's AlgorithmConfig objects, such as PPOConfig(); got {shorten(config)}")
    return bool(config.enable_env_runner_and_connector_v2)


def output(stream: str | None, **options: Any) -> Callable[[Any], BatchOutput]:
    """For the old API stack: `config.offline_data(output=output(stream), output_write_episodes=False)`.

    The options are those of `record`.
    """
    warn_if_untested(RecordingWarning, stacklevel=3)
    target = HookOptions(stream, **options)

    # RLlib takes anything but a plain function for a path.
    def rolloutd_output(context: Any) -> BatchOutput:
        return BatchOutput(target.open(context.config, context.worker_index), context.worker)

    return rolloutd_output


class RecordingCallback:
    """For the new API stack: `config.callbacks(on_sample_end=RecordingCallback(stream))`.

    The options are those of `record`. Prefer that function: by itself, this callback gets the steps only after
    connectors and other callbacks, and has no way to raise a remote runner's error in the driver.
    """

    def __init__(self, stream: str | None, **options: Any) -> None:
        warn_if_untested(RecordingWarning, stacklevel=3)
        self.__setstate__(HookOptions(stream, **options))

    def __getstate__(self) -> HookOptions:
        """RLlib copies a config for each runner and checkpoint, and each runner needs a writer of its own."""
        return self._options

    def __setstate__(self, target: HookOptions) -> None:
        self._options = target
        self._outputs: weakref.WeakKeyDictionary[Any, EpisodeOutput | None] = weakref.WeakKeyDictionary()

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
        if env_runner not in self._outputs:
            self._outputs[env_runner] = self._open(env_runner)
        if episode_output := self._outputs[env_runner]:
            episode_output.write(env_runner, samples)

    def _open(self, runner: Any) -> EpisodeOutput | None:
        config = runner.config
        if (recorder := self._options.open(config, runner.worker_index)) is None:
            return None
        recorder.attach(runner, will_be_fetched=watch_algorithm in _as_list(config.callbacks_on_algorithm_init))
        before = takewhile(lambda other: other is not self, _as_list(config.callbacks_on_sample_end))
        return EpisodeOutput(recorder, runner, [other for other in before if not isinstance(other, RecordingCallback)])
