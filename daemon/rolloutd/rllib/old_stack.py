"""The batches of RLlib's old API stack, as rows."""

import weakref
from collections import deque
from functools import partial
from typing import Any

import numpy as np

from rolloutd.columns import trees
from rolloutd.rllib.formats import sample_batches
from rolloutd.rllib.recorder import Recorder, Spaces, module_of

_MULTI_AGENT_ENVS = ("MultiAgentEnv", "ExternalMultiAgentEnv")
# This stands in `t` for a row that RLlib has repeated.
_REPEAT = -1


class BatchOutput:
    """What RLlib calls an `OutputWriter`. Each rollout worker has one; without a `recorder`, it writes nothing."""

    def __init__(self, recorder: Recorder | None, worker: Any) -> None:
        self._recorder = recorder
        self._worker = worker
        self._agents = _AgentSteps(worker.callbacks) if recorder and _is_multi_agent(worker) else None

    def write(self, sample_batch: Any) -> None:
        if (recorder := self._recorder) is None:
            return
        policies = list(self._worker.policy_map.keys())
        for policy, columns in sample_batches.by_policy(sample_batch).items():
            if self._agents:
                columns = self._agents.repair(columns, policy)
            if "eps_id" in columns:
                # RLlib draws these from the config's seed, so two runs with one seed would share them.
                columns["eps_id"] = np.asarray(columns["eps_id"], np.int64) ^ recorder.writer.run_id
            recorder.write(columns, module_of(policy, policies), partial(self._spaces, policy))
        recorder.flush()

    def _spaces(self, policy_id: str) -> Spaces:
        if (policy := self._worker.policy_map.get(policy_id)) is None:
            return (), ()
        original = getattr(policy.observation_space, "original_space", None)
        return (original, policy.observation_space), (policy.action_space,)


def _is_multi_agent(worker: Any) -> bool:
    return worker.config.is_multi_agent or sample_batches.is_rllibs(worker.env, *_MULTI_AGENT_ENVS)


class _AgentSteps:
    """Repairs multi-agent batches, which have only a number for each agent and the environment's step as `t`.

    They also repeat the last rows of an agent that has left, in each batch until its episode ends. The callback for
    each postprocessed trajectory is told the agent and its episode, so this listens to that beside the user's own.
    """

    def __init__(self, callbacks: Any) -> None:
        # For each agent of an episode: how many steps it has made, and the environment's step at its last.
        self._progress: weakref.WeakKeyDictionary[Any, dict[Any, tuple[int, int]]] = weakref.WeakKeyDictionary()
        # By episode and agent's number: the name and step of each row that is sampled and not yet written.
        self._waiting: dict[tuple[int, int], deque[tuple[str, int]]] = {}
        self._users_callback = callbacks.on_postprocess_trajectory
        callbacks.on_postprocess_trajectory = self._note

    def _note(self, **arguments: Any) -> None:
        self._users_callback(**arguments)
        episode, agent = arguments["episode"], arguments["agent_id"]
        progress = self._progress.setdefault(episode, {})
        waiting = self._waiting.setdefault((episode.episode_id, episode.agent_index(agent)), deque())
        for env_t in arguments["postprocessed_batch"]["t"].tolist():
            steps, latest = progress.get(agent, (0, env_t - 1))
            waiting.append((str(agent), steps if env_t > latest else _REPEAT))
            if env_t > latest:
                progress[agent] = steps + 1, env_t

    def repair(self, columns: dict[str, Any], policy: str) -> dict[str, Any]:
        keys = zip(*(np.asarray(columns[name]).tolist() for name in ("eps_id", "agent_index", "t")), strict=True)
        rows = [self._take(*key) for key in keys]
        columns = columns | {
            "t": np.array([step for _, step in rows], np.int64),
            "agent_id": [agent for agent, _ in rows],
            "module_id": [policy] * len(rows),
            "env_t": np.asarray(columns["t"], np.int64),
        }
        new = np.flatnonzero(columns["t"] != _REPEAT)
        if len(new) == len(rows):
            return columns
        return dict(trees.map(lambda leaf: [leaf[i] for i in new] if isinstance(leaf, list) else leaf[new], columns))

    def _take(self, episode_id: int, index: int, env_t: int) -> tuple[str, int]:
        if not (waiting := self._waiting.get((episode_id, index))):
            return str(index), env_t  # from an input other than the sampler
        row = waiting.popleft()
        if not waiting:
            del self._waiting[episode_id, index]
        return row
