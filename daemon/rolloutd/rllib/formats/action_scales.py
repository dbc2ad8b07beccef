"""RLlib's hooks record a policy's own actions, and an environment's recorder those that the environment got."""

from collections.abc import Iterable, Mapping
from typing import Any

# This metadata key says whether a Box's actions are the policy's own, which RLlib maps from [-1, 1] to the bounds.
ACTIONS_NORMALIZED = "actions_normalized"


def are_normalized(runs: Iterable[Mapping[str, Any]]) -> bool | None:
    """Whether actions are normalized, by the metadata of their runs. None unless all runs say so, or all deny it."""
    scales = [run.get(ACTIONS_NORMALIZED, False if "env_id" in run else None) for run in runs]
    return next((scale for scale in (True, False) if scales and all(one is scale for one in scales)), None)
