"""`train_from`: points an RLlib config at recorded data."""

from collections.abc import Mapping
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import gymnasium

from rolloutd.dataset.dataset import Dataset
from rolloutd.errors import DatasetWarning, UsageError
from rolloutd.names import shorten
from rolloutd.rllib import action_settings, algorithms, inputs, releases
from rolloutd.rllib.algorithms import has_own_preprocessing
from rolloutd.rllib.hooks import is_new_stack
from rolloutd.rllib.inputs import Input
from rolloutd.rllib.read_settings import for_new_stack, for_old_stack, format_for
from rolloutd.table.location import Paths

_Config = TypeVar("_Config")

# This holds each setting that `train_from` has changed, before and after. It stays outside the config and checkpoints.
_changes: WeakKeyDictionary[Any, dict[str, tuple[Any, Any]]] = WeakKeyDictionary()


def train_from(
    config: _Config,
    source: Dataset | Paths,
    *,
    storage_options: Mapping[str, Any] | None = None,
    actions_normalized: bool | None = None,
) -> _Config:
    """Have an offline algorithm's `AlgorithmConfig` train from `source`, and return it. Call this last.

    Where RLlib cannot read the data as it is stored, the `DatasetError` gives the export that mends it.

    Args:
        source: A `Dataset`, the paths of one, or what `rolloutd export` wrote.
        storage_options: For fsspec, where the paths are URLs.
        actions_normalized: For data that does not state it, whether a Box's actions are a policy's own, with [-1, 1]
            for the bounds, or are in the environment's units.
    """
    if not isinstance(actions_normalized, bool | None):
        raise UsageError(f"actions_normalized is True, False or None; got {shorten(actions_normalized)}")
    releases.warn_if_untested(DatasetWarning)
    algorithms.check(config)
    found = inputs.find(source, storage_options, format_for(config))
    _undo(config)
    before = dict(vars(config))
    _point(config, found, actions_normalized)
    _changes[config] = {name: (old, new) for name, old in before.items() if (new := vars(config)[name]) is not old}
    return config


def _undo(config: Any) -> None:
    """Take back what an earlier call set from other data, which would otherwise look like the user's own choice."""
    for name, (old, new) in _changes.pop(config, {}).items():
        if getattr(config, name) is new:
            setattr(config, name, old)
    # A copy of the config, or one from a checkpoint, has no record of changes, and must not convert its actions twice.
    if is_new_stack(config):
        from rolloutd.rllib.connectors import Prepended

        if isinstance(connector := releases.learner_connector(config), Prepended):
            config.learners(learner_connector=connector.theirs)
        if isinstance(connector := releases.module_to_env_connector(config), Prepended):
            config.env_runners(module_to_env_connector=connector.theirs)


def _point(config: Any, found: Input, actions_normalized: bool | None) -> None:
    is_new = is_new_stack(config)
    observation_space, action_space = _spaces(config, found)
    traits = algorithms.module_traits(config, observation_space, action_space)
    offline = for_new_stack(config, found, traits.is_recurrent) if is_new else for_old_stack(found, traits.is_recurrent)
    _check_spaces(config, found, observation_space, action_space)
    algorithms.check_recurrence(config, traits)
    is_normalized = action_settings.find_scale(config, found, action_space, actions_normalized, format_for(config))
    # Nothing has been set up to here, so a config that is refused can be used again.
    config.environment(observation_space=observation_space, action_space=action_space).offline_data(**offline)
    if is_new:
        _cast_integers(config, observation_space)
    action_settings.apply(config, action_space, is_normalized, traits)


def _spaces(config: Any, found: Input) -> tuple[Any, Any]:
    """The config's own, else the data's, else those of the config's environment, else None."""
    spaces = [config.observation_space, config.action_space]
    if found.dataset is not None:
        spaces = _filled(spaces, found.dataset)
    elif found.has_episodes and any(space is None for space in spaces):
        first = found.places[0]
        spaces = _filled(spaces, Dataset(first.path, filesystem=first.filesystem.get()))
    if any(space is None for space in spaces) and isinstance(config.env, str) and config.env in gymnasium.registry:
        with gymnasium.make(config.env, **config.env_config) as env:
            spaces = _filled(spaces, env)
    return spaces[0], spaces[1]


def _filled(spaces: list[Any], other: Any) -> list[Any]:
    theirs = other.observation_space, other.action_space
    return [their if own is None else own for own, their in zip(spaces, theirs, strict=True)]


def _check_spaces(config: Any, found: Input, space: Any, action_space: Any) -> None:
    if space is None or action_space is None:
        raise UsageError(
            f"RLlib needs both spaces, and {found.roots[0]} does not have them; "
            "first call config.environment(observation_space=..., action_space=...)"
        )
    if not isinstance(space, gymnasium.spaces.Box) and not has_own_preprocessing(config):
        problem = (
            f"RLlib flattens no recorded observations, and its default models take no {type(space).__name__}. "
            "Give the config the flat Box once they are flat"
        )
        raise found.refusal(problem, "--format", format_for(config), "--flatten")


def _cast_integers(config: Any, space: Any) -> None:
    if not has_own_preprocessing(config) and space.dtype.kind != "f":
        from rolloutd.rllib import connectors

        config.learners(learner_connector=connectors.cast_for_learner)
        if releases.env_to_module_connector(config) is None:
            config.env_runners(env_to_module_connector=connectors.cast_for_runner)
