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
        self._attempt(self._see, agent, obs)
        return obs

    def last(self, observe: bool = True) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        result: tuple[Any, float, bool, bool, dict[str, Any]] = self.env.last(observe)
        if observe:
            self._attempt(self._see, self.env.agent_selection, result[0])
        return result

    def _see(self, agent: Any, obs: Any) -> None:
        self._seen[agent] = snapshot(obs)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._attempt(self._end_episode)
        self.env.reset(seed=seed, options=options)
        self._attempt(self._after_reset)

    def _after_reset(self) -> None:
        self._seen = {}
        self._tracker.begin()
        # What `last` would report to each agent, such as an ante.
        self._tracker.add_rewards(getattr(self.env, "_cumulative_rewards", {}))
        self._tracker.admit(self.env.agents)

    def step(self, action: Any) -> None:
        tracker = self._tracker
        turn = None if tracker.is_abandoned else self._attempt(self._before_step, action)
        self.env.step(action)
        self._seen = {}
        if turn:
            self._attempt(self._after_step, *turn)
        elif tracker.is_abandoned:
            tracker.skip(int(action is not None))

    def _before_step(self, action: Any) -> tuple[Any, Feedback, Any, bool] | None:
        """The agent, what it is shown, a copy of its action and whether it has ended. None if no agent is left."""
        env, tracker = self.env, self._tracker
        tracker.admit(())
        if not env.agents:
            return None
        agent = env.agent_selection
        tracker.admit([agent])
        tracker.note_others(env.terminations, {}, env.infos)
        is_dead = bool(env.terminations.get(agent) or env.truncations.get(agent))
        # Environments clip actions in place.
        taken = None if is_dead else snapshot(action)
        return agent, self._feedback(agent, observe=taken is not None or agent in tracker.waiting()), taken, is_dead

    def _after_step(self, agent: Any, turn: Feedback, taken: Any, is_dead: bool) -> None:
        env, tracker = self.env, self._tracker
        extras = tracker.recording.take_extras()
        if taken is None and not is_dead and turn.obs is not None and agent not in tracker.waiting():
            tracker.note_unused_obs(agent)
        tracker.note_first_info(agent, turn.info)
        tracker.complete_move(agent, turn)
        if is_dead:
            tracker.finish_agent(agent)
        else:
            if taken is not None:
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
            self._see(agent, env.observe(agent))
        return self._tracker.feedback(agent, self._seen.get(agent), env.terminations, env.truncations, env.infos)

    def _end_episode(self) -> None:
        """Complete the open moves with what the environment shows now, including its end flags."""
        tracker = self._tracker
        try:
            for agent in tracker.waiting():
                tracker.complete_move(agent, self._feedback(agent, observe=True))
        except Exception as error:  # noqa: BLE001
            lost, episode = len(tracker.waiting()), tracker.episode_id
            tracker.recording.errors.handle(error, samples=lost, episodes=[] if episode is None else [episode])
        finally:
            super()._end_episode()
