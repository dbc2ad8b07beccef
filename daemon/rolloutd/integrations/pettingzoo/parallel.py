"""The recorder for a `pettingzoo.ParallelEnv`."""

from collections.abc import Mapping
from typing import Any

from pettingzoo.utils.wrappers import BaseParallelWrapper

from rolloutd.integrations.pettingzoo.recorder import AgentRecorder
from rolloutd.integrations.recording import snapshot

_ByAgent = dict[Any, Any]


class RecordedParallelEnv(AgentRecorder, BaseParallelWrapper[Any, Any, Any]):  # type: ignore[misc]
    """A step makes a row for each live agent that is given an action, and queues them before it returns.

    A reward from a step in which an agent did not act, such as the one that it joined in, is added to its next row.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # This can differ from `env.agents`, in which some environments keep an agent that has ended.
        self._live: list[Any] = []
        self._listed: set[Any] = set()
        # The observation that each agent has been given and has not acted on yet.
        self._obs: _ByAgent = {}

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[_ByAgent, _ByAgent]:
        tracker = self._tracker
        self._end_episode()
        observations, infos = self.env.reset(seed=seed, options=options)
        tracker.begin()
        self._live, self._listed, self._obs = [], set(), {}
        self._complete_moves(observations, {}, {}, infos)
        tracker.admit(self._live)
        return observations, infos

    def step(self, actions: _ByAgent) -> tuple[_ByAgent, _ByAgent, _ByAgent, _ByAgent, _ByAgent]:
        tracker = self._tracker
        tracker.admit(self._live)
        # Environments clip actions in place.
        taken = {agent: snapshot(actions[agent]) for agent in self._live if actions.get(agent) is not None}
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        extras = tracker.recording.take_extras()
        by_agent = {name for name, value in extras.items() if self._is_by_agent(value)}
        for agent, action in taken.items():
            own = {
                name: value[agent] if name in by_agent else value
                for name, value in extras.items()
                if name not in by_agent or agent in value
            }
            tracker.begin_move(agent, self._obs.pop(agent, None), action, own)
        tracker.advance()
        tracker.add_rewards(rewards)
        self._complete_moves(observations, terminations, truncations, infos)
        tracker.write()
        return observations, rewards, terminations, truncations, infos

    def _is_by_agent(self, value: Any) -> bool:
        return isinstance(value, Mapping) and (not value or any(key in self._tracker.roster for key in value))

    def _complete_moves(
        self, observations: _ByAgent, terminations: _ByAgent, truncations: _ByAgent, infos: _ByAgent
    ) -> None:
        """Complete the step's moves, and work out who is live now."""
        tracker, listed, live = self._tracker, set(self.env.agents), []
        # An agent that ended comes back only after leaving `env.agents`, or if its end flags are now both false.
        arrivals = [
            agent
            for agent in self.env.agents
            if agent not in self._listed or not (terminations.get(agent, True) or truncations.get(agent, False))
        ]
        for agent in dict.fromkeys([*self._live, *arrivals]):
            feedback = tracker.feedback(agent, snapshot(observations.get(agent)), terminations, truncations, infos)
            tracker.note_first_info(agent, feedback.info)
            tracker.complete_move(agent, feedback)
            if feedback.is_end or agent not in listed:
                self._obs.pop(agent, None)
                tracker.finish_agent(agent)
                continue
            live.append(agent)
            if feedback.obs is not None:
                self._obs[agent] = feedback.obs
        self._live, self._listed = live, listed
