"""How a remote runner's warnings and errors reach the driver.

RLlib answers an exception in a remote runner by restarting the runner, and tells the driver only that it has died. So a
runner keeps its reports and goes on, and the driver fetches them after each iteration, evaluation and stop.
"""

import contextlib
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rolloutd.errors import Error, RecordingWarning
from rolloutd.rllib.recording.ray_internals import caller, print_in_driver, wrap

_MAX_WARNINGS = 100


class Report(NamedTuple):
    """The driver passes on one report for each `key`."""

    key: str
    kind: type[Exception]
    text: str


class RunnerReports:
    """Fetching removes nothing, because RLlib drops an answer that comes late."""

    def __init__(self) -> None:
        self._warnings: deque[Report] = deque(maxlen=_MAX_WARNINGS)
        self._error: Report | None = None
        self.has_unfetched_error = False

    @classmethod
    def of(cls, runner: Any) -> "RunnerReports":
        reports: RunnerReports = vars(runner).setdefault("_rolloutd_reports", cls())
        return reports

    def fetch(self) -> list[Report]:
        self.has_unfetched_error = False
        return [*self._warnings, *filter(None, [self._error])]

    @contextlib.contextmanager
    def collecting(self, runner_index: int | None, will_be_fetched: bool) -> Iterator[None]:
        """Keep the block's warnings and its error, if RLlib is calling a remote runner. Any other caller gets them."""
        if not caller("FaultAwareApply", "apply"):
            yield
            return
        caught: list[warnings.WarningMessage] = []
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", RecordingWarning)
                yield
        except Exception as error:
            kind, cause = (type(error), str(error)) if isinstance(error, Error) else (Error, repr(error))
            text = f"env runner {runner_index} has not recorded its steps: {cause}"
            if not self.has_unfetched_error:
                print_in_driver(f"rolloutd: {text}")
                self._error, self.has_unfetched_error = Report(uuid.uuid4().hex, kind, text), will_be_fetched
            if not will_be_fetched:
                raise
        finally:
            for warning in caught:
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
                if warning.category is RecordingWarning:
                    self._keep_warning(str(warning.message), will_be_fetched)

    def _keep_warning(self, text: str, will_be_fetched: bool) -> None:
        if will_be_fetched:
            self._warnings.append(Report(text, RecordingWarning, text))
        else:
            print_in_driver(f"rolloutd: {text}")


def relay_reports(algorithm: Any) -> None:
    """Have `train`, `evaluate` and `stop` repeat the remote runners' warnings, and raise their errors."""
    if "_rolloutd_reported" in vars(algorithm):
        return
    algorithm._rolloutd_reported = set()

    def relay_after(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        _relay(algorithm)
        return result

    def relay_before(cleanup: Callable[[], None]) -> None:
        try:
            _relay(algorithm)
        finally:
            cleanup()

    # `train` calls `log_result`, and `stop` calls `cleanup`, also where Tune runs the algorithm as an actor.
    wrap(algorithm, "log_result", relay_after)
    wrap(algorithm, "evaluate", relay_after)
    wrap(algorithm, "cleanup", relay_before)


def _relay(algorithm: Any) -> None:
    groups = [algorithm.env_runner_group, algorithm.eval_env_runner_group]
    timeout = algorithm.config.sample_timeout_s
    reports = {
        report.key: report
        for group in groups
        if group is not None
        for answer in group.foreach_env_runner(_fetch, local_env_runner=False, timeout_seconds=timeout)
        for report in answer
        if report.key not in algorithm._rolloutd_reported
    }
    algorithm._rolloutd_reported.update(reports)
    errors = [report for report in reports.values() if report.kind is not RecordingWarning]
    for report in reports.values():
        if report.kind is RecordingWarning:
            warnings.warn(report.text, RecordingWarning, stacklevel=3)
    if errors:
        raise errors[0].kind("\n".join(report.text for report in errors))


def _fetch(runner: Any) -> list[Report]:
    return RunnerReports.of(runner).fetch()
