"""The steps of a worker on RLlib's old API stack, taken before connectors, postprocessing and callbacks change them."""

import weakref
from collections import deque
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from rolloutd.rllib.formats.sample_batches import is_rllibs
from rolloutd.rllib.recording import alterations
from rolloutd.rllib.recording.alterations import Alteration
from rolloutd.rllib.recording.ray_internals import wrap
from rolloutd.rllib.recording.spaces import have_same_shape

_PREPROCESSOR = "ObsPreprocessorConnector"
# These connectors leave observations as the preprocessor has made them.
_PLAIN_CONNECTORS = (_PREPROCESSOR, "ClipRewardAgentConnector", "StateBufferConnector", "ViewRequirementAgentConnector")


class LoggedStep(NamedTuple):
    agent: str
    t: int
    # The true values, under the names of a batch's columns.
    values: dict[str, Any]


class EnvResult(NamedTuple):
    """What one environment has returned last, by agent."""

    observations: Mapping[Any, Any]
    rewards: Mapping[Any, Any]
    infos: Mapping[Any, Any]


@dataclass
class AgentTrail:
    obs: Any
    info: dict[Any, Any]
    t: int = 0
    # The steps that are not yet postprocessed, by the environment's step, which a batch has as `t`.
    steps: dict[int, LoggedStep] = field(default_factory=dict)
    first_env_t: int = 0
    last_env_t: int = -1


class WorkerLog:
    """Finds the step that each row of a batch began as. A row names only its episode, agent's number and `t`."""

    def __init__(self, worker: Any, note: Callable[[Alteration], None]) -> None:
        self._note = note
        self._results: dict[Any, EnvResult] = {}
        self._trails: weakref.WeakKeyDictionary[Any, dict[Any, AgentTrail]] = weakref.WeakKeyDictionary()
        # The rows that are postprocessed and not yet written. None stands for a row that RLlib has repeated.
        self._waiting: dict[tuple[int, int, int], deque[LoggedStep | None]] = {}
        wrap(worker.async_env, "poll", self._poll)
        wrap(worker.async_env, "try_reset", self._try_reset)
        wrap(worker.callbacks, "on_episode_created", self._on_episode_created)
        wrap(worker.callbacks, "on_episode_end", self._on_episode_end)
        wrap(worker.callbacks, "on_postprocess_trajectory", self._on_postprocess_trajectory)

    def _poll(self, poll: Callable[[], Any]) -> Any:
        observations, rewards, _, _, infos, _ = result = poll()
        for env in observations:
            self._results[env] = EnvResult(observations[env], rewards.get(env, {}), infos.get(env, {}))
        return result

    def _try_reset(self, try_reset: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        observations, infos = result = try_reset(*arguments, **keywords)
        # An environment that resets in the background gives its observation at a later poll.
        for env in observations if isinstance(observations, Mapping) else ():
            self._results[env] = EnvResult(observations[env], {}, (infos or {}).get(env, {}))
        return result

    def _on_episode_created(self, callback: Callable[..., None], **arguments: Any) -> None:
        episode = arguments["episode"]
        self._trails[episode] = {}
        wrap(episode, "add_init_obs", partial(self._add_first, episode))
        wrap(episode, "add_action_reward_done_next_obs", partial(self._add_step, episode))
        callback(**arguments)

    def _on_episode_end(self, callback: Callable[..., None], **arguments: Any) -> None:
        """The wrappers refer to their episode, and would keep its buffers until a full garbage collection."""
        callback(**arguments)
        if (episode := arguments["episode"]) in self._trails:
            del self._trails[episode], episode.add_init_obs, episode.add_action_reward_done_next_obs

    def _add_first(self, episode: Any, add: Callable[..., None], **arguments: Any) -> None:
        agent = arguments["agent_id"]
        obs, info = self._observed(episode, agent, arguments["init_obs"])
        self._trails[episode][agent] = AgentTrail(obs, info, first_env_t=episode.length + 1)
        add(**arguments)

    def _add_step(self, episode: Any, add: Callable[..., None], agent: Any, values: Mapping[str, Any]) -> None:
        trail, result = self._trails[episode][agent], self._results[episode.env_id]
        if agent in result.observations:
            obs, info = self._observed(episode, agent, values["new_obs"])
        else:
            # RLlib draws a random observation here.
            obs, info = trail.obs, {}
            self._note(alterations.MADE_UP_OBSERVATION)
        if not info.get("training_enabled", True):
            self._note(alterations.TRAINING_DISABLED)
        true_values = {
            "obs": trail.obs,
            "actions": deepcopy(values["actions"]),
            "rewards": result.rewards.get(agent, 0.0),
            "new_obs": obs,
            "terminateds": values["terminateds"],
            "truncateds": values["truncateds"],
            "infos": trail.info,
        }
        trail.steps[values["t"]] = LoggedStep(str(agent), trail.t, true_values)
        trail.obs, trail.info, trail.t, trail.last_env_t = obs, info, trail.t + 1, values["t"]
        add(agent, values)

    def _observed(self, episode: Any, agent: Any, for_policy: Any) -> tuple[Any, dict[Any, Any]]:
        """A copy of the agent's observation after the preprocessor and before any filter, and of its info."""
        result = self._results[episode.env_id]
        connectors = episode.policy_map[episode.policy_for(agent)].agent_connectors.connectors
        obs = for_policy
        if not all(type(connector).__name__ in _PLAIN_CONNECTORS for connector in connectors):
            obs = _preprocessed(result.observations[agent], connectors)
            if not have_same_shape(obs, for_policy):
                obs = for_policy
                self._note(alterations.reshaped_observations("agent_connectors", is_lossless=False))
        return deepcopy(obs), dict(result.infos.get(agent) or {})

    def _on_postprocess_trajectory(self, callback: Callable[..., None], **arguments: Any) -> None:
        """Until its episode ends, each batch repeats the last rows of an agent that has left."""
        callback(**arguments)
        episode, agent = arguments.get("episode"), arguments["agent_id"]
        if episode is None or (trail := self._trails.get(episode, {}).get(agent)) is None:
            return
        for env_t in map(int, dict.get(arguments["postprocessed_batch"], "t", ())):
            if trail.first_env_t <= env_t <= trail.last_env_t:
                key = episode.episode_id, episode.agent_index(agent), env_t
                self._waiting.setdefault(key, deque()).append(trail.steps.pop(env_t, None))
        if trail.steps:
            trail.steps.clear()
            self._note(alterations.REMOVED_ROWS)

    def take(self, episode_id: int, agent_index: int, env_t: int) -> LoggedStep | None:
        """A row's step, or None if the row is a repeat. Raises `KeyError` for a row that began as no step."""
        waiting = self._waiting[episode_id, agent_index, env_t]
        if len(waiting) == 1:
            del self._waiting[episode_id, agent_index, env_t]
        return waiting.popleft()


def _preprocessed(obs: Any, connectors: list[Any]) -> Any:
    from ray.rllib.utils.typing import AgentConnectorDataType

    for connector in connectors:
        if is_rllibs(connector, _PREPROCESSOR):
            obs = connector.transform(AgentConnectorDataType(None, None, {"new_obs": obs})).data["new_obs"]
    return obs
