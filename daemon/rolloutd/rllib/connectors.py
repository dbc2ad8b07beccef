"""The connectors that `train_from` adds, for integer observations and squashed policies. This module imports Ray."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from ray.rllib.connectors.connector_v2 import ConnectorV2

from rolloutd.rllib.formats.action_scales import to_unit_range


class CastObservations(ConnectorV2):  # type: ignore[misc]
    """Gives a module float32 observations with the values that they had."""

    def __init__(self, *arguments: Any, as_learner_connector: bool = False, **options: Any) -> None:
        super().__init__(*arguments, as_learner_connector=as_learner_connector, **options)
        self._is_for_learner = as_learner_connector

    def recompute_output_observation_space(self, input_observation_space: Any, input_action_space: Any) -> Box:
        return Box(_cast(input_observation_space.low), _cast(input_observation_space.high))

    def __call__(self, *, batch: dict[str, Any], episodes: Any, **_: Any) -> dict[str, Any]:
        for episode in self.single_agent_episode_iterator(episodes, agents_that_stepped_only=not self._is_for_learner):
            if self._is_for_learner:
                # The cast is made in the episode, from which later connectors take `new_obs` too.
                buffer = episode.observations
                buffer.data = _cast(buffer.data) if episode.is_numpy else list(map(_cast, buffer.data))
            else:
                self.add_batch_item(batch, "obs", _cast(episode.get_observations(-1)), episode)
        return batch


def _cast(values: Any) -> Any:
    return np.asarray(values, np.float32)


def cast_for_learner(observation_space: Any, action_space: Any) -> CastObservations:
    return CastObservations(observation_space, action_space, as_learner_connector=True)


def cast_for_runner(env: Any = None, spaces: Any = None, device: Any = None) -> CastObservations:
    return CastObservations()


class UnitActions(ConnectorV2):  # type: ignore[misc]
    """Gives a learner actions in [-1, 1]. `box` has their bounds if they are in the environment's units.

    An action outside its bounds is clipped, as it is on its way to an environment.
    """

    def __init__(self, *arguments: Any, box: Box | None = None, **options: Any) -> None:
        super().__init__(*arguments, box=box, **options)
        self._box = box

    def __call__(self, *, batch: dict[str, Any], episodes: Any, **_: Any) -> dict[str, Any]:
        for episode in self.single_agent_episode_iterator(episodes, agents_that_stepped_only=False):
            buffer = episode.actions
            actions = np.asarray(buffer.data)
            if self._box is not None:
                actions = to_unit_range(self._box, actions.reshape(len(actions), *self._box.shape))
            actions = _cast(np.clip(actions, -1, 1))
            buffer.data = actions if episode.is_numpy else list(actions)
        return batch


class SquashLikeliestActions(ConnectorV2):  # type: ignore[misc]
    """With `explore=False`, RLlib takes the mean of a squashed Gaussian without its tanh, and so overshoots."""

    def __call__(self, *, batch: dict[str, Any], explore: bool | None = None, **_: Any) -> dict[str, Any]:
        if not explore and "action_dist_inputs" in batch:
            # The inputs are the means, followed by the logarithms of the deviations.
            batch["actions"] = {
                episode: [np.tanh(np.split(inputs, 2, axis=-1)[0]) for inputs in steps]
                for episode, steps in batch["action_dist_inputs"].items()
            }
        return batch


def unit_actions(box: Box | None) -> Callable[..., UnitActions]:
    return partial(UnitActions, box=box)


def squash_for_runner(env: Any = None, spaces: Any = None) -> SquashLikeliestActions:
    return SquashLikeliestActions()


@dataclass(frozen=True)
class Prepended:
    """Builds a connector of ours, followed by those that the config had."""

    ours: Callable[..., ConnectorV2]
    theirs: Callable[..., Any] | None

    def __call__(self, *arguments: Any) -> list[ConnectorV2]:
        theirs = [] if self.theirs is None else self.theirs(*arguments)
        return [self.ours(*arguments), *(theirs if isinstance(theirs, list | tuple) else [theirs])]
