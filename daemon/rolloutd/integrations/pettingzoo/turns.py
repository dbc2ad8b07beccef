"""The recorder for a `pettingzoo.AECEnv`, whose agents act in turns."""

from typing import Any

from pettingzoo.utils.wrappers import BaseWrapper

from rolloutd.integrations.pettingzoo.recorder import AgentRecorder
from rolloutd.integrations.pettingzoo.tracker import Feedback
from rolloutd.integrations.recording import snapshot


class RecordedAECEnv(AgentRecorder, BaseWrapper[Any, Any, Any]):  # type: ignore[misc]
    """A row runs from an agent's turn to its next, and is queued by that next turn's step, a reset or a close.

    Rewards that come before an agent's first action are added to its first row, so that its rows add up to
    its return. They are summed from `env.rewards`: what `last` reports is out of date between an agent's turns.

    Observing may draw random numbers or be costly. So the recorder keeps what the caller observed in a turn,
    and itself observes only where the caller did not.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # What the caller has observed since the last step, by agent.
        self._seen: dict[Any, Any] = {}

    def agent_iter(self, max_iter: int = 2**63) -> Any:
        return self.env.agent_iter(max_iter)

    def observe(self, agent: Any) -> Any:
        obs = self.env.observe(agent)
        self._seen[agent] = snapshot(obs)
        return obs

    def last(self, observe: bool = True) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.last(observe)
        if observe:
            self._seen[self.env.agent_selection] = snapshot(obs)
        return obs, reward, terminated, truncated, info

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._end_episode()
        self.env.reset(seed=seed, options=options)
        self._seen = {}
        self._tracker.begin()
        # What `last` would report to each agent, such as an ante.
        self._tracker.add_rewards(getattr(self.env, "_cumulative_rewards", {}))
        self._tracker.admit(self.env.agents)

    def step(self, action: Any) -> None:
        env, tracker = self.env, self._tracker
        tracker.admit(())
        if not env.agents:
            env.step(action)
            return
        agent = env.agent_selection
        tracker.admit([agent])
        is_dead = env.terminations.get(agent) or env.truncations.get(agent)
        acts = action is not None and not is_dead
        turn = self._feedback(agent, observe=acts or agent in tracker.waiting())
        # Environments clip actions in place.
        taken = snapshot(action)
        env.step(action)
        self._seen = {}
        extras = tracker.recording.take_extras()
        tracker.note_first_info(agent, turn.info)
        tracker.complete_move(agent, turn)
        if is_dead:
            tracker.finish_agent(agent)
        else:
            if acts:
                tracker.begin_move(agent, turn.obs, taken, extras)
            tracker.advance()
        tracker.add_rewards(env.rewards)
        listed = set(env.agents)
        for other in tracker.waiting():
            if other not in listed:
                # This agent was removed without a last turn, so the environment may be unable to observe for it.
                tracker.complete_move(other, self._feedback(other, observe=False))
        tracker.write()

    def _feedback(self, agent: Any, *, observe: bool) -> Feedback:
        env = self.env
        if observe and agent not in self._seen:
            self.observe(agent)
        return self._tracker.feedback(agent, self._seen.get(agent), env.terminations, env.truncations, env.infos)

    def _end_episode(self) -> None:
        """Complete the open moves with what the environment shows now, including its end flags."""
        tracker = self._tracker
        try:
            for agent in tracker.waiting():
                tracker.complete_move(agent, self._feedback(agent, observe=True))
        finally:
            super()._end_episode()
