"""What the hooks of both API stacks share: one runner's writers, and what becomes of their errors."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any

import numpy as np

from rolloutd.client.on_error import ErrorPolicy
from rolloutd.client.writer import Writer
from rolloutd.columns import trees
from rolloutd.errors import RecordingWarning, UnavailableError
from rolloutd.rllib.formats.action_scales import ACTIONS_NORMALIZED
from rolloutd.rllib.recording import alterations
from rolloutd.rllib.recording.alterations import ALTERED_BY, Alteration
from rolloutd.rllib.recording.ray_internals import caller, wrap
from rolloutd.rllib.recording.reports import RunnerReports
from rolloutd.rllib.recording.spaces import Spaces, fitting_space

if TYPE_CHECKING:
    from rolloutd.rllib.recording.options import HookOptions

# A runner that may drop steps waits briefly for the daemon. After a wait in vain, a runner does not wait for a while.
_BRIEF_WAIT_SECONDS = 0.5
_NO_WAIT_SECONDS = 30.0


class Recorder:
    """One runner's part of a hook. Each stream that it writes to is a run, which begins with the first rows."""

    def __init__(self, options: "HookOptions", config: Any, runner_index: int | None) -> None:
        self.options = options
        self._config, self._runner_index = config, runner_index
        self._warns = options.for_writer().get("on_error") == "warn"
        self._is_evaluating = bool(config.get("in_evaluation"))
        self._runs: dict[tuple[str, bool], StreamRun] = {}
        self._alterations: dict[Alteration, None] = {}
        self._told: set[str] = set()
        self._reports = RunnerReports()
        self._will_be_fetched = False
        self._no_wait_until = 0.0

    def attach(self, runner: Any, will_be_fetched: bool) -> None:
        """`will_be_fetched` says whether the driver fetches this runner's reports."""
        self._reports, self._will_be_fetched = RunnerReports.of(runner), will_be_fetched
        wrap(runner, "stop", self._stop)
        config = self._config
        has_evaluation_runners = config.evaluation_interval or config.evaluation_num_env_runners
        if config.custom_evaluation_function and self._runner_index and not has_evaluation_runners:
            self.note(alterations.CUSTOM_EVALUATION)

    def _stop(self, stop: Callable[[], None]) -> None:
        try:
            # Nothing fetches reports from now on, and RLlib would wait a minute for a remote runner that raises.
            is_remote = caller("FaultAwareApply", "apply")
            with (
                contextlib.suppress(Exception) if is_remote else contextlib.nullcontext(),
                self._reports.collecting(self._runner_index, will_be_fetched=False),
                contextlib.ExitStack() as closing,
            ):
                closing.callback(self.options.release_output)
                while self._runs:
                    closing.callback(self._runs.popitem()[1].close)
        finally:
            stop()

    @property
    def stream(self) -> str | None:
        """Where the steps that are being sampled go."""
        return self.options.evaluation if self._is_evaluating else self.options.stream

    @property
    def writer(self) -> Writer:
        return self.run().writer

    def run(self, suffix: str = "") -> "StreamRun":
        key = f"{self.stream}{suffix}", self._is_evaluating
        if key not in self._runs:
            options = self.options.for_writer()
            options["metadata"] = self._describe() | dict(options.get("metadata") or {})
            self._runs[key] = StreamRun(key[0], options, self.options.has_infos)
        return self._runs[key]

    def _describe(self) -> dict[str, Any]:
        config = self._config
        env, algorithm = config.get("env"), getattr(config, "algo_class", None)
        settings = sorted({alteration.setting for alteration in self._alterations})
        return {
            "env_id": getattr(env, "__name__", env),
            "algorithm": getattr(algorithm, "__name__", algorithm),
            "seed": config.get("seed"),
            "runner": self._runner_index,
            "evaluation": self._is_evaluating,
            ACTIONS_NORMALIZED: bool(config.get("normalize_actions")),
        } | ({ALTERED_BY: settings} if settings else {})

    def note(self, alteration: Alteration) -> None:
        """Put an alteration into the metadata of runs that have not begun, and warn of it after the sample."""
        self._alterations[alteration] = None

    def warn_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            stream = self.stream or self.options.stream or self.options.evaluation
            warnings.warn(f"stream {stream!r}: {text}", RecordingWarning, stacklevel=2)

    @contextlib.contextmanager
    def sample(self, evaluation_shares_episodes: bool) -> Iterator[bool]:
        """The block handles one call of the runner's `sample`, and is told whether to write its steps."""
        is_borrowed = not self._config.get("in_evaluation") and caller("Algorithm", "evaluate") is not None
        self._is_evaluating = is_borrowed or bool(self._config.get("in_evaluation"))
        if is_borrowed and evaluation_shares_episodes:
            self.note(alterations.SHARED_EPISODES)
        # The driver raises once its iteration has ended, which a timeout for each sample would put off for hours.
        is_resting = self._reports.has_unfetched_error and monotonic() < self._no_wait_until
        with self._reports.collecting(self._runner_index, self._will_be_fetched):
            try:
                yield self.stream is not None and not is_resting
                if not is_resting:
                    self.flush()
            except Exception as error:
                if not self._warns or isinstance(error, Warning):
                    if isinstance(error, UnavailableError):
                        self._no_wait_until = monotonic() + _NO_WAIT_SECONDS
                    raise
                self.warn_once(f"a runner's steps are not recorded, because of {error!r}")
            finally:
                for alteration in self._alterations:
                    if alteration.warning:
                        self.warn_once(alteration.warning)

    def write(self, columns: Mapping[str, Any], module_id: str | None, spaces: Callable[[], Spaces]) -> None:
        self.run().write(columns, module_id, spaces)

    def flush(self) -> None:
        for run in self._runs.values():
            run.flush()


class StreamRun:
    """A runner's writer for one stream. Spaces among the writer's `options` win over RLlib's."""

    def __init__(self, stream: str, options: Mapping[str, Any], has_infos: bool) -> None:
        self.writer, self._policy = ErrorPolicy.open(stream, **options)
        self._options = options
        self._left_out = () if has_infos else ("infos", "reset_infos")
        self._drops = options.get("on_full") == "drop"
        drops_late = options.get("on_full") == "wait_then_drop"
        self._timeout_policy = ErrorPolicy(self.writer, "warn") if drops_late else self._policy
        self._begun: set[str | None] = set()
        self._has_unflushed = False
        # When to wait for the daemon again, if the last flush has timed out.
        self._no_wait_until: float | None = None

    def write(self, columns: Mapping[str, Any], module_id: str | None, spaces: Callable[[], Spaces]) -> None:
        try:
            self.write_or_raise(columns, module_id, spaces)
        except Exception as error:  # noqa: BLE001
            episodes = np.unique(columns.get("eps_id", [])).tolist()
            self._policy.handle(error, samples=len(next(trees.leaves(dict(columns)))), episodes=episodes)

    def write_or_raise(self, columns: Mapping[str, Any], module_id: str | None, spaces: Callable[[], Spaces]) -> None:
        if module_id not in self._begun:
            observations, actions = spaces()
            self.writer.set_spaces(
                module_id,
                self._space("observation_space", observations, columns.get("obs")),
                self._space("action_space", actions, columns.get("actions")),
            )
        self.writer.write({name: columns[name] for name in columns if name not in self._left_out}, module_id)
        self._begun.add(module_id)
        self._has_unflushed = True

    def _space(self, option: str, candidates: Any, column: Any) -> Any:
        given = self._options.get(option)
        return fitting_space(candidates, column) if given is None else given

    def flush(self) -> None:
        """Make the steps safe before the algorithm gets them, because RLlib may kill a runner at any time."""
        has_timed_out = self._no_wait_until is not None
        if not self._has_unflushed or monotonic() < (self._no_wait_until or 0.0):
            return
        try:
            self.writer.flush(_BRIEF_WAIT_SECONDS if self._drops or has_timed_out else None)
        except UnavailableError as error:
            # The steps stay queued, and the writer warns once it has to drop any.
            if not self._drops:
                self._timeout_policy.handle(error, "the runner goes on with steps that are not yet safe")
            self._no_wait_until = monotonic() + _NO_WAIT_SECONDS
        except Exception as error:  # noqa: BLE001
            self._policy.handle(error)
        else:
            self._no_wait_until, self._has_unflushed = None, False

    def close(self) -> None:
        self._policy.close()
