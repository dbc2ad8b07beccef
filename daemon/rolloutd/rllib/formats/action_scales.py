"""RLlib's hooks record a policy's own actions, and an environment's recorder those that the environment got."""

from collections.abc import Iterable, Mapping
from typing import Any

# In a run's metadata: whether a Box's actions are the policy's own, which RLlib maps from [-1, 1] to the bounds.
ACTIONS_NORMALIZED = "actions_normalized"


def are_normalized(runs: Iterable[Mapping[str, Any]]) -> bool | None:
    """From the metadata of runs. None unless they all tell, and agree."""
    scales = [run.get(ACTIONS_NORMALIZED, False if "env_id" in run else None) for run in runs]
    return next((scale for scale in (True, False) if scales and all(one is scale for one in scales)), None)
