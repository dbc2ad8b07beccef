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

    # The agents whose entry in `_obs` is in no row yet.
    _unstored: frozenset[Any] = frozenset()

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # This can differ from `env.agents`, in which some environments keep an agent that has ended.
        self._live: list[Any] = []
        self._listed: set[Any] = set()
        # The observation that each agent has been given and has not acted on yet.
        self._obs: _ByAgent = {}

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._attempt(self._end_episode)
        result = self.env.reset(seed=seed, options=options)
        self._attempt(self._after_reset, result)
        return result

    def _after_reset(self, result: tuple[_ByAgent, _ByAgent]) -> None:
        self._tracker.begin()
        self._live, self._listed, self._obs, self._unstored = [], set(), {}, frozenset()
        observations, infos = result
        self._complete_moves(observations, {}, {}, infos, {})
        self._tracker.admit(self._live)

    def step(self, actions: _ByAgent) -> Any:
        tracker = self._tracker
        taken = None if tracker.is_abandoned else self._attempt(self._before_step, actions)
        if taken is None:
            moves = self._attempt(lambda: sum(actions.get(agent) is not None for agent in self.env.agents))
        result = self.env.step(actions)
        if taken is None:
            tracker.skip(moves or 0)
        else:
            self._attempt(self._after_step, taken, result)
        return result

    def _before_step(self, actions: _ByAgent) -> _ByAgent:
        self._tracker.admit(self._live)
        # Environments clip actions in place.
        return {agent: snapshot(actions[agent]) for agent in self._live if actions.get(agent) is not None}

    def _after_step(self, taken: _ByAgent, result: tuple[_ByAgent, ...]) -> None:
        tracker = self._tracker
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
        observations, rewards, terminations, truncations, infos = result
        tracker.add_rewards(rewards)
        self._complete_moves(observations, terminations, truncations, infos, taken)
        tracker.write()

    def _is_by_agent(self, value: Any) -> bool:
        return isinstance(value, Mapping) and (not value or any(key in self._tracker.roster for key in value))

    def _complete_moves(
        self, observations: _ByAgent, terminations: _ByAgent, truncations: _ByAgent, infos: _ByAgent, taken: _ByAgent
    ) -> None:
        """Complete the step's moves, and work out who is live now."""
        tracker, listed, live = self._tracker, set(self.env.agents), []
        # An agent that ended comes back only after leaving `env.agents`, or if its end flags are now both false.
        arrivals = [
            agent
            for agent in self.env.agents
            if agent not in self._listed or not (terminations.get(agent, True) or truncations.get(agent, False))
        ]
        present, unstored = dict.fromkeys([*self._live, *arrivals]), set(self._unstored.difference(taken))
        tracker.note_others(present, observations, infos)
        for agent in present:
            feedback = tracker.feedback(agent, snapshot(observations.get(agent)), terminations, truncations, infos)
            tracker.note_first_info(agent, feedback.info)
            tracker.complete_move(agent, feedback)
            is_gone = feedback.is_end or agent not in listed
            if agent in unstored and not feedback.is_end and (is_gone or feedback.obs is not None):
                tracker.note_unused_obs(agent)
            if is_gone:
                unstored.discard(agent)
                self._obs.pop(agent, None)
                tracker.finish_agent(agent)
                continue
            live.append(agent)
            if feedback.obs is not None:
                self._obs[agent] = feedback.obs
                if agent not in taken:
                    unstored.add(agent)
        self._live, self._listed, self._unstored = live, listed, frozenset(unstored)
