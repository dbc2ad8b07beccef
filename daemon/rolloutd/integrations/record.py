"""`record`, which chooses the recorder for an environment's kind."""

from collections.abc import Collection
from typing import Any

import gymnasium

from rolloutd.errors import UsageError
from rolloutd.integrations.single import RecordedEnv
from rolloutd.integrations.vector import RecordedVectorEnv


def record(env: Any, stream: str, *, infos: bool | Collection[Any] = True, **options: Any) -> Any:
    """Wrap an environment so that each of its steps is written to `stream`.

    The result behaves as `env` does, and also has `add(**columns)`, for extra columns of the next step,
    and `writer`. Closing it closes both the writer and `env`.

    Args:
        infos: True for all of each info, False for none, or the keys to keep.
        options: Those of `Writer`. The spaces come from `env`, and its id and spec join `metadata`.
            For a `VectorEnv` also `autoreset_mode`, which is needed where it declares none.
            For PettingZoo also `module_of`, a mapping or a function from agent to module id.
    """
    if isinstance(env, gymnasium.Env):
        return RecordedEnv(env, stream, infos, options)
    if isinstance(env, gymnasium.vector.VectorEnv):
        autoreset_mode = options.pop("autoreset_mode", None)
        return RecordedVectorEnv(env, stream, infos, options, autoreset_mode)
    if _derives_from(env, "stable_baselines3", "VecEnv"):
        from rolloutd.integrations.sb3 import RecordedVecEnv

        return RecordedVecEnv(env, stream, infos, options)
    if _derives_from(env, "pettingzoo", "ParallelEnv"):
        from rolloutd.integrations.pettingzoo.parallel import RecordedParallelEnv

        return RecordedParallelEnv(env, stream, infos, options)
    if _derives_from(env, "pettingzoo", "AECEnv"):
        from rolloutd.integrations.pettingzoo.turns import RecordedAECEnv

        return RecordedAECEnv(env, stream, infos, options)
    raise UsageError(
        f"cannot record a {type(env).__name__}: give a gymnasium Env or VectorEnv, a PettingZoo environment "
        "or a Stable-Baselines3 VecEnv, or write with rolloutd.Writer"
    )


def _derives_from(env: Any, package: str, name: str) -> bool:
    """`isinstance` for a package that may not be installed."""
    return any(base.__module__.startswith(package) and base.__name__ == name for base in type(env).__mro__)
