"""`record`: the one way in for every kind of environment."""

from collections.abc import Collection
from typing import Any

import gymnasium

from rolloutd.errors import UsageError
from rolloutd.integrations.single import RecordedEnv


def record(env: Any, stream: str, *, infos: bool | Collection[Any] = True, **options: Any) -> Any:
    """Wrap an environment so that each of its steps is written to `stream`.

    The result behaves as `env` does, and also has `add(**columns)`, for extra columns of the next step,
    and `writer`. Closing it closes both the writer and `env`.

    Args:
        infos: True for all of each info, False for none, or the keys to keep.
        options: Those of `Writer`. The spaces come from `env`, and its id and spec join `metadata`.
            For PettingZoo also `module_of`, a mapping or a function from agent to module id.
    """
    if isinstance(env, gymnasium.Env):
        return RecordedEnv(env, stream, infos, options)
    if _derives_from(env, "pettingzoo", "ParallelEnv", "AECEnv"):
        from rolloutd.integrations.pettingzoo import record_agents

        return record_agents(env, stream, infos, options)
    raise UsageError(f"cannot record a {type(env).__name__}: give a gymnasium Env, or write with rolloutd.Writer")


def _derives_from(env: Any, package: str, *names: str) -> bool:
    """`isinstance` for a package that may not be installed."""
    return any(base.__module__.startswith(package) and base.__name__ in names for base in type(env).__mro__)
