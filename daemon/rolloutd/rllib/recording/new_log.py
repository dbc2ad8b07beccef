"""The steps of a runner on RLlib's new API stack, taken before any connector or callback can change them."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from rolloutd.columns.module_ids import DEFAULT_POLICY
from rolloutd.rllib.recording.ray_internals import wrap


@dataclass(slots=True)
class Step:
    """An agent's action, and all that follows until it observes again or ends."""

    t: int
    env_t: int
    obs: Any
    action: Any
    model_outputs: Mapping[str, Any]
    reset_info: dict[Any, Any]
    rewards: list[Any] = field(default_factory=list)
    new_obs: Any = None
    info: dict[Any, Any] = field(default_factory=dict)
    terminated: bool = False
    truncated: bool = False
    new_obs_missing: bool = False
    # With `new_obs_missing`, this is `obs` after the connectors, since RLlib may leave the step out of its episode.
    obs_for_module: Any = None


@dataclass(slots=True)
class AgentLog:
    policy: str
    obs: Any
    reset_info: dict[Any, Any]
    t: int = 0
    open_step: Step | None = None
    steps: list[Step] = field(default_factory=list)

    def act(self, env_t: int, action: Any, model_outputs: Mapping[str, Any] | None) -> Step:
        reset_info = {} if self.t else self.reset_info
        self.open_step = Step(self.t, env_t, self.obs, deepcopy(action), dict(model_outputs or {}), reset_info)
        return self.open_step

    def finish(self, step: Step, obs: Any, info: Any, terminated: Any, truncated: Any) -> None:
        step.new_obs = self.obs = deepcopy(obs)
        step.info, step.terminated, step.truncated = dict(info or {}), bool(terminated), bool(truncated)
        self.steps.append(step)
        self.t, self.open_step = self.t + 1, None


# Each agent's policy and steps. The one agent of a single-agent episode is None.
EpisodeSteps = dict[Any, tuple[str, list[Step]]]


class RunnerLog:
    """Listens to the call by which a runner adds the environment's result to an episode. All its hooks share it."""

    def __init__(self) -> None:
        self._episodes: dict[Any, dict[Any, AgentLog]] = {}
        self._taken: tuple[Any, dict[Any, EpisodeSteps]] | None = None

    @staticmethod
    def of(runner: Any) -> "RunnerLog | None":
        """None unless the runner has been watched from its first step."""
        return vars(runner).get("_rolloutd_log") if hasattr(runner, "_ongoing_episodes") else None

    @classmethod
    def watch(cls, runner: Any) -> None:
        """Call this for each environment that the runner makes."""
        log = vars(runner).setdefault("_rolloutd_log", cls())

        def listen_after(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            result = method(*arguments, **keywords)
            log._taken = None
            episodes = getattr(runner, "_ongoing_episodes", [])
            for index, episode in enumerate(episodes):
                if episode is not None and not isinstance(episode, StandIn):
                    episodes[index] = StandIn(log, episodes, index)
            return result

        wrap(runner.env, "reset", listen_after)
        wrap(runner.env, "step", listen_after)

    def added(self, episode: Any, *arguments: Any, **keywords: Any) -> None:
        """Log the arguments of the episode's `add_env_reset` or `add_env_step`, which has just returned."""
        add: Callable[..., None]
        if hasattr(episode, "agent_episodes"):
            add = self._step_agents if episode.env_t else self._reset_agents
        else:
            add = self._step if episode.t else self._reset
        add(episode, *arguments, **keywords)

    def _reset(self, episode: Any, observation: Any, infos: Any = None) -> None:
        self._episodes[episode.id_] = {None: AgentLog(DEFAULT_POLICY, deepcopy(observation), dict(infos or {}))}

    def _step(self, episode: Any, observation: Any, action: Any, reward: Any, infos: Any = None, **rest: Any) -> None:
        if agents := self._episodes.get(episode.id_):
            step = agents[None].act(agents[None].t, action, rest.get("extra_model_outputs"))
            step.rewards.append(reward)
            agents[None].finish(step, observation, infos, rest.get("terminated"), rest.get("truncated"))

    def _reset_agents(self, episode: Any, observations: Any, infos: Any = None) -> None:
        self._episodes[episode.id_] = {}
        self._join(episode, observations, infos or {})

    def _join(self, episode: Any, observations: Any, infos: Any) -> None:
        agents = self._episodes[episode.id_]
        for agent, obs in observations.items():
            if agent not in agents and agent in episode.agent_episodes:
                policy = episode.agent_episodes[agent].module_id or episode.module_for(agent)
                agents[agent] = AgentLog(policy, deepcopy(obs), dict(infos.get(agent) or {}))

    def _step_agents(
        self, episode: Any, observations: Any, actions: Any, rewards: Any, infos: Any = None, **rest: Any
    ) -> None:
        if episode.id_ not in self._episodes:
            return
        infos, outputs = infos or {}, rest.get("extra_model_outputs") or {}
        ends = rest.get("terminateds") or {}, rest.get("truncateds") or {}
        for agent, log in self._episodes[episode.id_].items():
            if agent in actions:
                log.act(episode.env_t - 1, actions[agent], outputs.get(agent))
            if (step := log.open_step) is None:
                continue
            if rewards.get(agent) is not None:
                step.rewards.append(rewards[agent])
            terminated, truncated = (flags.get(agent) or flags.get("__all__") for flags in ends)
            if agent in observations:
                log.finish(step, observations[agent], infos.get(agent), terminated, truncated)
            elif terminated or truncated or episode.is_done:
                step.new_obs_missing = True
                if (chunk := episode.agent_episodes.get(agent)) is not None:
                    step.obs_for_module = chunk.get_observations(-1)
                log.finish(step, log.obs, infos.get(agent), terminated or not truncated, truncated)
        self._join(episode, observations, infos)

    def take(self, runner: Any, samples: Any) -> dict[Any, EpisodeSteps]:
        """By episode, the steps since the last sample. Each of the runner's hooks gets the same for one `samples`."""
        if self._taken is None or self._taken[0] is not samples:
            taken: dict[Any, EpisodeSteps] = {}
            for episode_id, agents in self._episodes.items():
                taken[episode_id] = {agent: (log.policy, log.steps) for agent, log in agents.items() if log.steps}
                for log in agents.values():
                    log.steps = []
            ongoing = {episode.id_ for episode in runner._ongoing_episodes if episode is not None}
            self._episodes = {key: agents for key, agents in self._episodes.items() if key in ongoing}
            self._taken = samples, taken
        return self._taken[1]


class StandIn:
    """Takes an episode's place in the runner's list for one call. An episode has slots, so it cannot be wrapped."""

    def __init__(self, log: RunnerLog, episodes: list[Any], index: int) -> None:
        self._log, self._episodes, self._index, self._episode = log, episodes, index, episodes[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._episode, name)

    def add_env_reset(self, *arguments: Any, **keywords: Any) -> None:
        self._pass_on(self._episode.add_env_reset, *arguments, **keywords)

    def add_env_step(self, *arguments: Any, **keywords: Any) -> None:
        self._pass_on(self._episode.add_env_step, *arguments, **keywords)

    def _pass_on(self, add: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        self._episodes[self._index] = self._episode
        add(*arguments, **keywords)
        self._log.added(self._episode, *arguments, **keywords)
