"""What the hooks of both API stacks share: where the steps go, and one runner's writer."""

import os
from collections.abc import Callable, Iterable, Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any

import numpy as np

from rolloutd import addresses, moved, names
from rolloutd.client.writer import Writer
from rolloutd.columns.module_ids import DEFAULT_POLICY, of_policy
from rolloutd.columns.spaces import kind_of
from rolloutd.errors import UnavailableError, UsageError
from rolloutd.rllib.formats.action_scales import ACTIONS_NORMALIZED

if not TYPE_CHECKING:
    __getattr__ = moved.resolver(__name__)

# With on_full="drop", a runner waits briefly for the daemon. After a wait in vain, it does not wait for a while.
_BRIEF_WAIT_SECONDS = 0.5
_NO_WAIT_SECONDS = 30.0

# A module's possible observation spaces and its possible action spaces, the likeliest first.
Spaces = tuple[Iterable[Any], Iterable[Any]]


class HookOptions:
    """A hook's arguments. They are checked in the driver, and travel to the runners with the config."""

    def __init__(
        self, stream: str | None, *, evaluation: str | None = None, infos: bool = True, **options: Any
    ) -> None:
        if not isinstance(evaluation, str | None):
            raise UsageError(
                f"evaluation is the name of a stream for evaluation's steps; got {names.shorten(evaluation)}"
            )
        if not isinstance(infos, bool):
            raise UsageError(f"infos is True or False; got {names.shorten(infos)}")
        streams = [name for name in (stream, evaluation) if name is not None]
        if not streams:
            raise UsageError("name a stream, or one for evaluation")
        for name in streams:
            Writer(name, **options).close()  # it connects only once it has samples
        if len(streams) == 2 and names.nested(*streams):
            raise UsageError(f"one of the streams {streams} would lie inside the other; name them side by side")
        self.stream, self.evaluation = stream, evaluation
        self._infos, self._options = infos, options
        # Runners have neither the driver's working folder nor, in a cluster that ran before it, its environment.
        chosen = options.get("address") or os.environ.get(addresses.ENVIRONMENT_VARIABLE)
        self._address = addresses.candidates(chosen)[0] if chosen else None

    def open(self, config: Any, runner_index: int | None) -> "Recorder | None":
        """Make a runner's recorder. Returns None if the runner's steps are not wanted."""
        stream = self.evaluation if config.get("in_evaluation") else self.stream
        if stream is None:
            return None
        metadata = _describe(config, runner_index) | dict(self._options.get("metadata") or {})
        return Recorder(stream, {**self._options, "address": self._address_here(), "metadata": metadata}, self._infos)

    def _address_here(self) -> str | None:
        """A socket from the driver's environment may be on another host, or have ended since a checkpoint was made."""
        own = os.environ.get(addresses.ENVIRONMENT_VARIABLE)
        if self._options.get("address") or not (own and self._address):
            return self._address
        return own if os.path.isabs(self._address) and not os.path.exists(self._address) else self._address


def _describe(config: Any, runner_index: int | None) -> dict[str, Any]:
    env, algorithm = config.get("env"), getattr(config, "algo_class", None)
    return {
        "env_id": getattr(env, "__name__", env),
        "algorithm": getattr(algorithm, "__name__", algorithm),
        "seed": config.get("seed"),
        "runner": runner_index,
        "evaluation": bool(config.get("in_evaluation")),
        ACTIONS_NORMALIZED: bool(config.get("normalize_actions")),
    }


class Recorder:
    """`options` are those of `Writer`. Spaces among them win over RLlib's."""

    def __init__(self, stream: str, options: Mapping[str, Any], has_infos: bool) -> None:
        self.writer = Writer(stream, **options)
        self._options = options
        self._left_out = () if has_infos else ("infos", "reset_infos")
        self._begun: set[str | None] = set()
        self._no_wait_until = 0.0

    def write(self, columns: Mapping[str, Any], module_id: str | None, spaces: Callable[[], Spaces]) -> None:
        if module_id not in self._begun:
            observations, actions = spaces()
            self.writer.set_spaces(
                module_id,
                self._space("observation_space", observations, columns.get("obs")),
                self._space("action_space", actions, columns.get("actions")),
            )
        self.writer.write({name: columns[name] for name in columns if name not in self._left_out}, module_id)
        self._begun.add(module_id)

    def _space(self, option: str, candidates: Iterable[Any], column: Any) -> Any:
        """Choose the space that fits the column, if any does. RLlib's connectors and preprocessors reshape values."""
        if (given := self._options.get(option)) is not None:
            return given
        sample = (column[0], 0) if isinstance(column, list) else (column, 1)
        return next((space for space in candidates if space is not None and _holds(space, *sample)), None)

    def flush(self) -> None:
        """Make the steps safe before the algorithm gets them, because RLlib closes no hook and may kill a runner."""
        if self._options.get("on_full") != "drop":
            self.writer.flush()
        elif monotonic() >= self._no_wait_until:
            try:
                self.writer.flush(_BRIEF_WAIT_SECONDS)
            except UnavailableError:
                # The steps stay queued, and the writer warns once it has to drop any.
                self._no_wait_until = monotonic() + _NO_WAIT_SECONDS


def module_of(policy: str, policies: Iterable[str]) -> str | None:
    """The default policy alone makes a single-agent stream."""
    return None if {policy, *policies} == {DEFAULT_POLICY} else of_policy(policy)


def _holds(space: Any, value: Any, batch_dimensions: int) -> bool:
    """Compare structure and shape. Bounds are ignored, because policies and filters give values outside them."""
    match kind_of(space):
        case "dict":
            has_keys = isinstance(value, Mapping) and value.keys() == space.spaces.keys()
            return has_keys and all(_holds(space[key], value[key], batch_dimensions) for key in value)
        case "tuple":
            has_parts = isinstance(value, tuple) and len(value) == len(space)
            return has_parts and all(_holds(*pair, batch_dimensions) for pair in zip(space, value, strict=True))
        case "box" | "discrete" | "multi_discrete" | "multi_binary" | "simplex":
            return not isinstance(value, Mapping) and np.shape(value)[batch_dimensions:] == space.shape
        case "text":
            return np.asarray(value).dtype.kind in "OU"
    # RLlib leaves values of the other kinds as they are, or makes one array of numbers of them.
    return not isinstance(value, np.ndarray) or value.dtype.kind == "O"
