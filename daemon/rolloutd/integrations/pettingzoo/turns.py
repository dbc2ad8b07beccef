"""The recorder for a `pettingzoo.AECEnv`, whose agents act in turns."""

from typing import Any

from pettingzoo import AECEnv
from pettingzoo.utils.wrappers import BaseWrapper

from rolloutd.integrations.pettingzoo.recorder import AgentRecorder
from rolloutd.integrations.pettingzoo.tracker import Feedback, MoveTracker
from rolloutd.integrations.recording import snapshot


class RecordedAECEnv(AgentRecorder, BaseWrapper[Any, Any, Any]):  # type: ignore[misc]
    """A row runs from an agent's turn to its next, and is queued by that next turn's step, a reset or a close.

    Rewards that come before an agent's first action are added to its first row, so that its rows add up to
    its return. They are summed from `env.rewards`: what `last` reports is out of date between an agent's turns.

    Observing may draw random numbers or be costly. So the recorder keeps what the caller observed in a turn,
    and itself observes only where the caller did not.
    """

    def __init__(self, env: AECEnv[Any, Any, Any], tracker: MoveTracker) -> None:
        super().__init__(env)
        self._tracker = tracker
        # What the caller has observed since the last step, by agent.
        self._seen: dict[Any, Any] = {}

    def add(self, **columns: Any) -> None:
        """Extra columns for the row of the agent that steps next."""
        self._tracker.recording.add(columns)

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
                # Removed without a last turn, and an environment need not be able to observe for it any more.
                tracker.complete_move(other, self._feedback(other, observe=False))
        tracker.write()

    def close(self) -> None:
        try:
            try:
                self._end_episode()
            finally:
                self.writer.close()
        finally:
            self.env.close()

    def _feedback(self, agent: Any, *, observe: bool) -> Feedback:
        env = self.env
        if observe and agent not in self._seen:
            self.observe(agent)
        return self._tracker.feedback(agent, self._seen.get(agent), env.terminations, env.truncations, env.infos)

    def _end_episode(self) -> None:
        """Open moves are settled by what the environment shows now, end flags and all."""
        tracker = self._tracker
        try:
            for agent in tracker.waiting():
                tracker.complete_move(agent, self._feedback(agent, observe=True))
        finally:
            tracker.end()
            tracker.write()
