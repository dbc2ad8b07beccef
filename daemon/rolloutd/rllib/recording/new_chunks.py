"""The episode chunks of RLlib's new API stack, as rows. This serves a hook that sees steps only when a sample ends."""

from typing import Any

import numpy as np


def columns_of(chunk: Any) -> dict[str, Any]:
    """A chunk has one more observation and info than it has steps."""
    rows, infos = len(chunk), [info or {} for info in chunk.get_infos()]
    return {
        "obs": chunk.get_observations(slice(0, rows)),
        "actions": chunk.get_actions(),
        # Environments return 0 for "no reward" and 0.5 later on.
        "rewards": np.asarray(chunk.get_rewards(), np.float64),
        "new_obs": chunk.get_observations(slice(1, rows + 1)),
        "terminateds": _on_last(chunk.is_terminated, rows),
        "truncateds": _on_last(chunk.is_truncated, rows),
        "t": np.arange(chunk.t_started, chunk.t_started + rows),
        "infos": infos[1:],
        "reset_infos": [{} if chunk.t_started else infos[0]] + [{}] * (rows - 1),
    }


def _on_last(flag: Any, rows: int) -> Any:
    flags = np.zeros(rows, bool)
    flags[-1] = flag
    return flags


def turns_of(episode: Any, agent: Any, is_carried_over: bool) -> dict[str, Any]:
    """The shared step of each of an agent's actions, and whether RLlib made up its last observation.

    RLlib's timeline of an agent has an entry for each shared step, which is a tag if the agent saw nothing then.
    For an agent that is carried over from the last chunk, it begins a look-back before this one, even if that is before
    the episode. For any other it begins with the episode. An agent that ends with no observation is given its last one
    again, in an entry too many.
    """
    rows, timeline = len(episode.agent_episodes[agent]), episode.env_t_to_agent_t[agent]
    seen = np.flatnonzero([entry != episode.SKIP_ENV_TS_TAG for entry in timeline.data])
    origin = episode.env_t_started - timeline.lookback if is_carried_over else 0
    is_made_up = origin + len(timeline.data) > episode.env_t + 1
    return {"env_t": origin + seen[-rows - 1 : -1], "new_obs_missing": _on_last(is_made_up, rows)}
