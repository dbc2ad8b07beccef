"""The recorder for a `gymnasium.Env` that is a batch of environments, as those of Isaac Lab and ManiSkill are."""

from typing import Any

import gymnasium
import numpy as np

from rolloutd.columns import trees
from rolloutd.integrations.vector import VectorRecorder


class RecordedBatchedEnv(VectorRecorder, gymnasium.Wrapper[Any, Any, Any, Any]):
    """It stays an `Env`, because the simulators' own wrappers for training libraries take nothing else."""

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The spec leaves out the recorder, which `gymnasium.make` could not build again."""
        return self.env.spec

    def __getattr__(self, name: str) -> Any:
        # The wrappers that `gymnasium.make` adds hide these.
        if name in ("num_envs", "single_observation_space", "single_action_space"):
            return self.env.get_wrapper_attr(name)
        return super().__getattr__(name)

    def _copy_actions(self, actions: Any) -> Any:
        """With one environment, ManiSkill's `action_space` has no batch dimension, and `step` takes either form."""
        copy, space = super()._copy_actions(actions), self.single_action_space
        if self.num_envs > 1:
            return copy
        shapes = {key: part.shape for key, part in space.items()} if isinstance(copy, dict) else space.shape
        return trees.map(lambda leaf, shape: [leaf] if np.shape(leaf) == shape else leaf, copy, shapes)
