"""The episode chunks of RLlib's new API stack, as rows."""

import hashlib
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from rolloutd.columns.module_ids import DEFAULT_POLICY
from rolloutd.rllib.recorder import Recorder, Spaces, module_of


def write_episodes(recorder: Recorder, runner: Any, episodes: Iterable[Any]) -> None:
    for episode in episodes:
        if hasattr(episode, "agent_episodes"):
            _write_agents(recorder, runner, episode)
        elif len(episode):
            recorder.write(_steps(episode, episode.id_), None, partial(_spaces, runner, episode, DEFAULT_POLICY))
    recorder.flush()


def _write_agents(recorder: Recorder, runner: Any, episode: Any) -> None:
    for agent, chunk in episode.agent_episodes.items():
        if not (rows := len(chunk)):
            continue
        policy = chunk.module_id or episode.module_for(agent)
        env_t, is_made_up = _env_steps(episode, agent, rows)
        columns = _steps(chunk, episode.id_) | {
            "agent_id": [str(agent)] * rows,
            "module_id": [policy] * rows,
            "env_t": env_t,
            "new_obs_missing": _on_last(is_made_up, rows),
        }
        recorder.write(columns, module_of(policy, runner.config.policies), partial(_spaces, runner, chunk, policy))


def _steps(chunk: Any, episode_id: Any) -> dict[str, Any]:
    """A chunk has one more observation and info than it has steps."""
    rows, infos = len(chunk), [info or {} for info in chunk.get_infos()]
    columns = {
        "obs": chunk.get_observations(slice(0, rows)),
        "actions": chunk.get_actions(),
        # Environments return 0 for "no reward" and 0.5 later on.
        "rewards": np.asarray(chunk.get_rewards(), np.float64),
        "new_obs": chunk.get_observations(slice(1, rows + 1)),
        "terminateds": _on_last(chunk.is_terminated, rows),
        "truncateds": _on_last(chunk.is_truncated, rows),
        "eps_id": np.full(rows, _numeric_id(episode_id)),
        "t": np.arange(chunk.t_started, chunk.t_started + rows),
        "infos": infos[1:],
        "reset_infos": [{} if chunk.t_started else infos[0]] + [{}] * (rows - 1),
    }
    return columns | {
        key: chunk.get_extra_model_outputs(key) for key in chunk.extra_model_outputs if key not in columns
    }


def _on_last(flag: Any, rows: int) -> Any:
    flags = np.zeros(rows, bool)
    flags[-1] = flag
    return flags


def _numeric_id(episode_id: Any) -> int:
    """Hash RLlib's random text id to 63 bits, so that all chunks of an episode get one `eps_id` without any state."""
    return int.from_bytes(hashlib.blake2b(str(episode_id).encode(), digest_size=8).digest()) >> 1


def _env_steps(episode: Any, agent: Any, rows: int) -> tuple[Any, bool]:
    """The shared step of each of an agent's actions, and whether RLlib made up its last observation.

    RLlib's timeline of an agent has an entry for each shared step, which is a tag if the agent saw nothing then.
    It begins some steps before the chunk or, for an agent that joined during the chunk, with the episode. An agent that
    ends with no observation is given its last one again, in an entry too many.
    """
    timeline = episode.env_t_to_agent_t[agent]
    seen = np.flatnonzero([entry != episode.SKIP_ENV_TS_TAG for entry in timeline.data])
    origin = 0 if seen[0] > timeline.lookback else episode.env_t_started - timeline.lookback
    return origin + seen[-rows - 1 : -1], origin + len(timeline.data) > episode.env_t + 1


def _spaces(runner: Any, chunk: Any, policy: str) -> Spaces:
    """Some connectors change the observations in the episode, and others only those that the module gets."""
    observations, actions = runner.get_spaces().get(policy, (None, None))
    return (observations, chunk.observation_space), (chunk.action_space, actions)
