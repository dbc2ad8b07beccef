"""The recorders for PettingZoo's parallel and turn-based APIs."""

from collections.abc import Collection, Mapping
from typing import Any

from pettingzoo import ParallelEnv

from rolloutd.integrations.pettingzoo.parallel import RecordedParallelEnv
from rolloutd.integrations.pettingzoo.tracker import MoveTracker
from rolloutd.integrations.pettingzoo.turns import RecordedAECEnv


def record_agents(
    env: Any, stream: str, infos: bool | Collection[Any], options: Mapping[str, Any]
) -> RecordedParallelEnv | RecordedAECEnv:
    """Wrap a `ParallelEnv` or an `AECEnv`.

    `options` are those of `Writer`, and `module_of`: a mapping or a function from an agent to its module id.
    """
    tracker = MoveTracker(env, stream, infos, options)
    return RecordedParallelEnv(env, tracker) if isinstance(env, ParallelEnv) else RecordedAECEnv(env, tracker)
