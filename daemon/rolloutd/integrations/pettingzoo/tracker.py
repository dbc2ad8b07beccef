"""Tracks the agents' moves in an episode, in the same way for both of PettingZoo's APIs.

A move begins when an agent acts, and is completed into a row when the environment's feedback is known. A recorder
first updates the tracker and then calls `write`, so a write that raises leaves a gap in `t` and no wrong row after it.
"""

import functools
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rolloutd.columns.declared import Column
from rolloutd.errors import ColumnError, LimitError, RecordingWarning, UsageError
from rolloutd.integrations.batches import blank
from rolloutd.integrations.pettingzoo.roster import Member, Roster
from rolloutd.integrations.recording import Recording, is_nonzero, snapshot, transition
from rolloutd.names import shorten

_TYPES = {"agent_id": Column(str), "module_id": Column(str), "env_t": Column(np.int64, ())}

_NO_NEW_OBS = "acted and got no observation back; such rows have new_obs_missing set and zeros for new_obs"
_NO_OBS = "acted without an observation; such a step has no row, and leaves a hole in t"
_LOST_REWARD = "got a reward with no action of its own to store it with; such rewards are not recorded"
_LOST_END = "ended in a step in which it had no action under way; the last row of such an agent has no end flag"
_NO_ROWS = "ended before its first action; such an agent has no row for what it was given"
_LOST_INFO = "got an info with no action of its own to store it with; such infos are not recorded"
_LOST_OBS = "got an observation that it did not act on, and that followed no action of its own; those are not recorded"
_NOT_LIVE = "is not a live agent, and got an observation or an info; those are not recorded"
_ABANDONED = "recording has failed earlier in an episode, so the rest of its steps are not recorded"


class Feedback(NamedTuple):
    """What the environment shows an agent, copied. `obs` is None where it shows none."""

    obs: Any
    terminated: Any
    truncated: Any
    info: Any
    typed_infos: Mapping[str, Any] = {}

    @property
    def is_end(self) -> bool:
        return bool(self.terminated or self.truncated)


@dataclass
class AgentState:
    """One agent in one episode."""

    member: Member | None = None
    t: int = 0
    first_info: Any = None
    # The columns that were known when the agent acted, and the run in which it did.
    move: dict[str, Any] | None = None
    run_id: int = 0
    # Rewards that are in no row yet. They are added up in `write`, where a bad one costs only its own row.
    rewards: list[Any] = field(default_factory=list)


class MoveTracker:
    # Whether recording has failed in this episode, and only counts the moves that are left.
    is_abandoned = False

    def __init__(self, env: Any, stream: str, infos: bool | Collection[Any], options: Mapping[str, Any]) -> None:
        self.roster = Roster(env, options)
        name = getattr(env, "metadata", {}).get("name") or type(env.unwrapped).__name__
        for_writer = {key: value for key, value in options.items() if key != "module_of"}
        for_writer["columns"] = {**_TYPES, **(options.get("columns") or {})}
        self.recording = Recording(stream, str(name), infos, for_writer)
        self.writer = self.recording.writer
        self.episode_id: int | None = None
        self._is_under_way = False
        self._run_id = 0
        self._env_t = 0
        self._agents: dict[Any, AgentState] = {}
        self._unchecked = self.roster.possible_agents
        self._rows: list[tuple[Member, dict[str, Any]]] = []
        self._warnings: list[str] = []
        self._warned: set[str] = set()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 1's pickles have `_accounts` for `_agents`."""
        vars(self).update({"_agents" if name == "_accounts" else name: value for name, value in state.items()})

    def begin(self) -> None:
        self.episode_id, self._run_id = self.writer.new_episode_id(), self.writer.run_id
        self._is_under_way, self.is_abandoned, self._env_t = True, False, 0

    def end(self) -> None:
        """End the episode. The caller must complete any open moves first."""
        for agent in self._agents:
            self.finish_agent(agent)
        self._is_under_way, self._agents = False, {}

    def abandon(self, error: Exception, moves: int) -> None:
        """Raise `error`, or else give up the episode. Its open moves are lost, and so are `moves` more."""
        lost = moves + len(self.waiting()) + len(self._rows)
        self.recording.errors.handle(error, "an episode is recorded no further", lost, self._open_episodes())
        self.is_abandoned, self._agents, self._rows = True, {}, []

    def skip(self, moves: int) -> None:
        """Count the moves of a step in an abandoned episode."""
        self.recording.take_extras()
        if moves:
            self.recording.skip(_ABANDONED, moves, self._open_episodes())

    def _open_episodes(self) -> list[int]:
        return [self.episode_id] if self._is_under_way and self.episode_id is not None else []

    def admit(self, agents: Iterable[Any]) -> None:
        """Raise, before the environment steps, what would keep these agents from being recorded."""
        if not self._is_under_way:
            raise UsageError("reset the recorded environment before its first step, so that it sees the first obs")
        # The possible agents are checked here, because some environments have no spaces before their first reset.
        for agent in self._unchecked:
            self._member(agent)
        self._unchecked = []
        for agent in agents:
            if (state := self._state_of(agent)).member is None:
                state.member = self._member(agent)
        if self._run_id != self.writer.run_id:
            # A forked or unpickled copy goes on from here as an episode of its own.
            self.episode_id, self._run_id = self.writer.new_episode_id(), self.writer.run_id

    def _member(self, agent: Any) -> Member | None:
        """Under `on_error="warn"`, an agent that cannot be admitted loses its rows, and the others keep theirs."""
        try:
            return self.roster.admit(agent, self.writer)
        except Exception as error:  # noqa: BLE001
            self.recording.errors.handle(error, "an agent is not recorded")
            return None

    def note_others(self, agents: Collection[Any], observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> None:
        """Tell of what the environment gives under any key but those of `agents`."""
        for key in observations.keys() - agents:
            if observations[key] is not None:
                self._warn(key, _NOT_LIVE)
        for key in infos.keys() - agents if self.recording.has_infos else ():
            if not _is_empty(self.recording.narrow(infos[key])):
                self._warn(key, _NOT_LIVE)

    def note_unused_obs(self, agent: Any) -> None:
        self._warn(agent, _LOST_OBS)

    def feedback(self, agent: Any, obs: Any, terminations: Any, truncations: Any, infos: Any) -> Feedback:
        """`obs` is the agent's own, and a copy already. The rest are the environment's dicts by agent."""
        info = snapshot(self.recording.narrow(infos.get(agent, {}))) if self.recording.has_infos else None
        flags = snapshot(terminations.get(agent, False)), snapshot(truncations.get(agent, False))
        typed = self.recording.typed_infos(infos.get(agent)) if self.recording.info_columns else {}
        return Feedback(obs, *flags, info, typed)

    def waiting(self) -> list[Any]:
        """The agents that have an open move of this run's."""
        run_id = self.writer.run_id
        return [agent for agent, state in self._agents.items() if state.move and state.run_id == run_id]

    def note_first_info(self, agent: Any, info: Any) -> None:
        """The first info that an agent is given goes into its first row."""
        if (state := self._state_of(agent)).first_info is None:
            state.first_info = info

    def add_rewards(self, rewards: Mapping[Any, Any]) -> None:
        """Each reward goes to the agent's open move or, where it has none, to its next."""
        for agent, reward in rewards.items():
            state = self._state_of(agent)
            if state.move or is_nonzero(reward):
                state.rewards.append(snapshot(reward))

    def begin_move(self, agent: Any, obs: Any, action: Any, extras: Mapping[str, Any]) -> None:
        """`agent` has been admitted, and all values are copies."""
        state = self._agents[agent]
        state.move = {"obs": obs, "actions": action, "t": state.t, "env_t": self._env_t, "extras": extras}
        state.t, state.run_id = state.t + 1, self._run_id

    def advance(self) -> None:
        self._env_t += 1

    def complete_move(self, agent: Any, feedback: Feedback) -> None:
        state = self._state_of(agent)
        if state.move is None:
            if feedback.is_end:
                self._warn(agent, _LOST_END if state.t else _NO_ROWS)
            elif feedback.info is not state.first_info and not _is_empty(feedback.info):
                self._warn(agent, _LOST_INFO)
            return
        move, rewards, state.move, state.rewards = state.move, state.rewards, None, []
        if state.run_id != self.writer.run_id:
            return  # made before this copy was forked or pickled, and so the original's to write
        if state.member is None or move["obs"] is None:
            what = _NO_OBS if state.member else "could not be admitted, and has no rows"
            self._warn(agent, what)
            self.recording.errors.count(1, self._open_episodes(), f"an agent {what}")
            return
        if is_missing := feedback.obs is None:
            self._warn(agent, _NO_NEW_OBS)
        obs, member = move["obs"], state.member
        new_obs = blank(obs, self.roster.observation_space(member)) if is_missing else feedback.obs
        flags = feedback.terminated, feedback.truncated
        row = transition(obs, move["actions"], rewards, new_obs, *flags, self.episode_id, move["t"], is_missing)
        row.update(agent_id=member.agent_id, module_id=member.module_id, env_t=move["env_t"])
        if self.recording.has_infos:
            row["infos"], row["reset_infos"] = feedback.info, {} if move["t"] else state.first_info
        self._rows.append((member, {**row, **move["extras"], **feedback.typed_infos}))

    def finish_agent(self, agent: Any) -> None:
        """The agent acts no more, so no row is to come for the rewards that it still has."""
        state = self._state_of(agent)
        if state.rewards and not state.move and self._run_id == self.writer.run_id:
            self._warn(agent, _LOST_REWARD)
        state.rewards = []

    def write(self) -> None:
        """Queue the completed rows. If one is refused, the others are still queued before the error is raised."""
        rows, self._rows = self._rows, []
        refusals: list[Exception] = []
        for member, row in rows:
            try:
                self.recording.check_typed_infos(row)
                self.writer.append(row | {"rewards": _total(row["rewards"])}, member.module_id, lane=member.lane)
            except Exception as error:  # noqa: BLE001
                error.add_note(f"while writing the row of agent {shorten(member.agent_id)} with t={row['t']}")
                if isinstance(error, ColumnError | LimitError) and not self.recording.errors.warns:
                    refusals.append(error)
                else:
                    self.recording.errors.handle(error, samples=1, episodes=[row["eps_id"]])
        if refusals:
            for other in refusals[1:]:
                refusals[0].add_note(f"also: {other}, {other.__notes__[-1]}")
            raise refusals[0]
        while self._warnings:
            warnings.warn(self._warnings.pop(0), RecordingWarning, stacklevel=3)

    def _state_of(self, agent: Any) -> AgentState:
        if agent not in self._agents:
            self._agents[agent] = AgentState()
        return self._agents[agent]

    def _warn(self, agent: Any, what: str) -> None:
        """The warning is issued in `write`, because the user may have set warnings to raise."""
        if what not in self._warned:
            self._warned.add(what)
            self._warnings.append(f"agent {shorten(agent)} of stream {self.writer.stream!r} {what}")


def _is_empty(info: Any) -> bool:
    return info is None or (isinstance(info, Mapping) and not info)


def _total(rewards: list[Any]) -> Any:
    if not rewards:
        return 0.0
    try:
        return functools.reduce(functools.partial(np.add, dtype=np.float64), rewards)
    except (TypeError, ValueError) as error:
        raise ColumnError(f"column 'rewards': cannot add up {shorten(rewards)}") from error
