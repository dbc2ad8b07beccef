"""`record`, which chooses the recorder for an environment's kind."""

from collections.abc import Collection
from typing import Any

import gymnasium

from rolloutd.errors import UsageError
from rolloutd.integrations.batched import RecordedBatchedEnv
from rolloutd.integrations.simulators import is_batched
from rolloutd.integrations.single import RecordedEnv
from rolloutd.integrations.vector import RecordedVectorEnv
from rolloutd.integrations.wrapping import derives_from


def record(env: Any, stream: str, *, infos: bool | Collection[Any] = True, **options: Any) -> Any:
    """Wrap an environment so that each of its steps is written to `stream`.

    The result behaves as `env` does, and also has `add(**columns)`, for extra columns of the next step,
    and `writer`. Closing it closes both the writer and `env`.

    Args:
        infos: True for all of each info, False for none, or the keys to keep.
        options: Those of `Writer`. The spaces come from `env`, and its id and spec join `metadata`.
            `info_columns` names keys of the info that get typed columns of their own, whatever `infos` is.
            With `on_error="warn"`, recording raises nothing into the loop, and what it loses is counted and told.
            For a `VectorEnv` or a batched `Env` also `autoreset_mode`, which is needed where it declares none, and
            `reset_option`, the key in `reset`'s options that selects environments, where it is an unusual one.
            For PettingZoo also `module_of`, a mapping or a function from agent to module id.
    """
    if isinstance(env, gymnasium.Env):
        return (RecordedBatchedEnv if is_batched(env) else RecordedEnv)(env, stream, infos, options)
    if isinstance(env, gymnasium.vector.VectorEnv):
        return RecordedVectorEnv(env, stream, infos, options)
    if derives_from(env, "stable_baselines3", "VecEnv"):
        from rolloutd.integrations.sb3 import RecordedVecEnv

        return RecordedVecEnv(env, stream, infos, options)
    if derives_from(env, "pettingzoo", "ParallelEnv"):
        from rolloutd.integrations.pettingzoo.parallel import RecordedParallelEnv

        return RecordedParallelEnv(env, stream, infos, options)
    if derives_from(env, "pettingzoo", "AECEnv"):
        from rolloutd.integrations.pettingzoo.turns import RecordedAECEnv

        return RecordedAECEnv(env, stream, infos, options)
    raise UsageError(
        f"cannot record a {type(env).__name__}: give a gymnasium Env or VectorEnv, a PettingZoo environment "
        "or a Stable-Baselines3 VecEnv, or write with rolloutd.Writer"
    )
