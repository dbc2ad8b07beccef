"""What RLlib's default models need in order to take integer observations. This module imports Ray."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box
from ray.rllib.connectors.connector_v2 import ConnectorV2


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
