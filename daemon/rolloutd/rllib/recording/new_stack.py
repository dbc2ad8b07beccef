"""What a runner of RLlib's new API stack has sampled, as rows."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rolloutd.columns.module_ids import DEFAULT_POLICY, of_policy
from rolloutd.rllib.formats.sample_batches import is_rllibs
from rolloutd.rllib.recording import alterations, new_chunks
from rolloutd.rllib.recording.new_log import EpisodeSteps, RunnerLog, Step
from rolloutd.rllib.recording.recorder import Recorder
from rolloutd.rllib.recording.spaces import Spaces, has_box, have_same_shape

# These connectors rearrange an episode's observations, and lose nothing of them.
_LOSSLESS_CONNECTORS = ("FlattenObservations", "PrevActionsPrevRewards")
# These callbacks get an episode before the hook does.
_EARLIER_CALLBACKS = ("on_episode_start", "on_episode_step", "on_episode_end", "on_sample_end")


class AgentRows(NamedTuple):
    columns: dict[str, Any]
    module_id: str | None
    spaces: Callable[[], Spaces]


class EpisodeOutput:
    """One runner's part of a `RecordingCallback`. It does not keep the runner alive."""

    def __init__(self, recorder: Recorder, runner: Any, callbacks_before: list[Any]) -> None:
        self._recorder = recorder
        # For each policy: whether connectors reshape its observations, and the columns that callbacks add.
        self._is_reshaped: dict[str, bool] = {}
        self._added_outputs: dict[str, set[str]] = {}
        # For each episode that has no log: whether each agent that has joined it has ended.
        self._have_ended: dict[Any, dict[Any, bool]] = {}
        # For each episode that goes on: the agents that the runner has carried over into its next chunk.
        self._carried_over: dict[Any, set[Any]] = {}
        self._note_actions(runner)
        if RunnerLog.of(runner) is None:
            self._note_unseen(runner, callbacks_before)

    def _note_actions(self, runner: Any) -> None:
        config = runner.config
        has_defaults = config.add_default_connectors_to_module_to_env_pipeline
        if has_defaults and config.normalize_actions:
            return
        if has_defaults and config.clip_actions:
            if has_box(runner.env.single_action_space):
                self._recorder.note(alterations.CLIPPED_ACTIONS)
        elif getattr(config, "_module_to_env_connector", None) is not None:
            self._recorder.note(alterations.ACTION_CONNECTOR)

    def _note_unseen(self, runner: Any, callbacks_before: list[Any]) -> None:
        config = runner.config
        if connectors := _own_connectors(runner):
            is_lossless = all(is_rllibs(connector, *_LOSSLESS_CONNECTORS) for connector in connectors)
            setting = "env_to_module_connector"
            self._recorder.note(alterations.Alteration(setting) if is_lossless else alterations.unseen(setting))
        classes = [type(callbacks) for callbacks in getattr(runner, "_callbacks", ())]
        has_methods = any(not _is_rays(getattr(cls, name)) for cls in classes for name in _EARLIER_CALLBACKS)
        has_functions = any(getattr(config, f"callbacks_{name}") for name in _EARLIER_CALLBACKS[:-1])
        if has_methods or has_functions or callbacks_before:
            self._recorder.note(alterations.unseen("callbacks"))

    def write(self, runner: Any, episodes: Any) -> None:
        log = RunnerLog.of(runner)
        steps = log.take(runner, episodes) if log else {}
        with self._recorder.sample(runner.config.evaluation_duration_unit == "timesteps") as is_wanted:
            # All rows are made first, so that the run's metadata has the alterations that they show.
            rows = [
                agent_rows
                for episode in (episodes if is_wanted else ())
                for agent_rows in (
                    self._from_log(runner, episode, steps[episode.id_])
                    if episode.id_ in steps
                    else self._from_chunks(runner, episode)
                )
            ]
            self._remember(getattr(runner, "_ongoing_episodes", episodes))
            for agent_rows in rows:
                self._recorder.write(*agent_rows)

    def _remember(self, ongoing: Any) -> None:
        self._carried_over = {episode.id_: set(getattr(episode, "env_t_to_agent_t", ())) for episode in ongoing}
        self._have_ended = {key: agents for key, agents in self._have_ended.items() if key in self._carried_over}

    def _from_log(self, runner: Any, episode: Any, agents: EpisodeSteps) -> Iterator[AgentRows]:
        stack = _stacked if runner.config.episodes_to_numpy else list
        for agent, (policy, steps) in agents.items():
            chunk = _chunks(episode).get(agent)
            chunk = chunk if chunk is not None and len(chunk) else None
            columns, outputs = _columns_of(steps, stack), _outputs_of(steps, stack)
            if policy not in self._is_reshaped:
                for_module = steps[0].obs_for_module if chunk is None else chunk.get_observations(0)
                self._is_reshaped[policy] = for_module is not None and not have_same_shape(steps[0].obs, for_module)
            is_reshaped = self._is_reshaped[policy]
            if is_reshaped:
                self._note_reshaped(runner)

            if chunk is None:
                # RLlib has dropped this step, so no callback has seen it.
                if self._added_outputs.get(policy) or (is_reshaped and steps[0].obs_for_module is None):
                    self._recorder.note(alterations.LOST_MOVE)
                    continue
                if is_reshaped:
                    columns["obs"] = columns["new_obs"] = [steps[0].obs_for_module]
            elif (added := chunk.extra_model_outputs.keys() - outputs.keys()) or is_reshaped:
                self._added_outputs[policy] = added
                if len(chunk) != len(steps):
                    self._recorder.note(alterations.EDITED_EPISODES)
                    yield self._from_chunk(runner, episode, agent, chunk)
                    continue
                outputs |= {
                    key: chunk.get_extra_model_outputs(key) for key in chunk.extra_model_outputs if key in added
                }
                if is_reshaped:
                    columns["obs"] = chunk.get_observations(slice(0, len(steps)))
                    columns["new_obs"] = chunk.get_observations(slice(1, len(steps) + 1))
            turns = {
                "env_t": np.array([step.env_t for step in steps], np.int64),
                "new_obs_missing": np.array([step.new_obs_missing for step in steps]),
            }
            spaces = partial(_spaces, runner, episode, agent, policy, is_reshaped)
            yield _agent_rows(episode, agent, policy, columns, outputs, turns, spaces)

    def _note_reshaped(self, runner: Any) -> None:
        connectors = _own_connectors(runner)
        is_lossless = all(is_rllibs(connector, *_LOSSLESS_CONNECTORS) for connector in connectors)
        setting = "env_to_module_connector" if connectors else "callbacks"
        self._recorder.note(alterations.reshaped_observations(setting, is_lossless and bool(connectors)))

    def _from_chunks(self, runner: Any, episode: Any) -> Iterator[AgentRows]:
        chunks = _chunks(episode)
        for agent, chunk in chunks.items():
            if len(chunk):
                yield self._from_chunk(runner, episode, agent, chunk)
        if None not in chunks:
            have_ended = self._have_ended.setdefault(episode.id_, {})
            for agent in episode.env_t_to_agent_t:
                have_ended[agent] = have_ended.get(agent, False) or (agent in chunks and chunks[agent].is_done)
            if episode.is_done and not all(self._have_ended.pop(episode.id_).values()):
                self._recorder.note(alterations.LOST_MOVE)

    def _from_chunk(self, runner: Any, episode: Any, agent: Any, chunk: Any) -> AgentRows:
        policy = DEFAULT_POLICY if agent is None else chunk.module_id or episode.module_for(agent)
        outputs = {key: chunk.get_extra_model_outputs(key) for key in chunk.extra_model_outputs}
        is_carried_over = agent in self._carried_over.get(episode.id_, ())
        turns = {} if agent is None else new_chunks.turns_of(episode, agent, is_carried_over)
        spaces = partial(_spaces, runner, episode, agent, policy, True)
        return _agent_rows(episode, agent, policy, new_chunks.columns_of(chunk), outputs, turns, spaces)


def _chunks(episode: Any) -> dict[Any, Any]:
    return getattr(episode, "agent_episodes", {None: episode})


def _columns_of(steps: list[Step], stack: Callable[[list[Any]], Any]) -> dict[str, Any]:
    # Environments return 0 for "no reward" and 0.5 later on.
    rewards = [step.rewards[0] if len(step.rewards) == 1 else sum(map(float, step.rewards)) for step in steps]
    return {
        "obs": stack([step.obs for step in steps]),
        "actions": stack([step.action for step in steps]),
        "rewards": np.asarray(rewards, np.float64),
        "new_obs": stack([step.new_obs for step in steps]),
        "terminateds": np.array([step.terminated for step in steps]),
        "truncateds": np.array([step.truncated for step in steps]),
        "t": np.array([step.t for step in steps], np.int64),
        "infos": [step.info for step in steps],
        "reset_infos": [step.reset_info for step in steps],
    }


def _outputs_of(steps: list[Step], stack: Callable[[list[Any]], Any]) -> dict[str, Any]:
    return {key: stack([step.model_outputs[key] for step in steps]) for key in steps[0].model_outputs}


def _stacked(values: list[Any]) -> Any:
    """A column with the structure and dtypes that RLlib's own episodes would give it."""
    from ray.rllib.utils.spaces.space_utils import batch

    return batch(values)


def _agent_rows(
    episode: Any,
    agent: Any,
    policy: str,
    steps: dict[str, Any],
    outputs: dict[str, Any],
    turns: dict[str, Any],
    spaces: Callable[[], Spaces],
) -> AgentRows:
    rows, items = len(steps["t"]), list(steps.items())
    # A stream's columns keep the order of its first batch, which has `eps_id` just before `t`.
    items.insert(list(steps).index("t"), ("eps_id", np.full(rows, _numeric_id(episode.id_))))
    columns = dict(items)
    columns |= {key: values for key, values in outputs.items() if key not in columns}
    if agent is None:
        return AgentRows(columns, None, spaces)
    columns |= {"agent_id": [str(agent)] * rows, "module_id": [policy] * rows} | turns
    return AgentRows(columns, of_policy(policy), spaces)


def _numeric_id(episode_id: Any) -> int:
    """Hash RLlib's random text id to 63 bits, so that all chunks of an episode get one `eps_id` without any state."""
    return int.from_bytes(hashlib.blake2b(str(episode_id).encode(), digest_size=8).digest()) >> 1


def _spaces(runner: Any, episode: Any, agent: Any, policy: str, is_after_connectors: bool) -> Spaces:
    """Some connectors change the observations in the episode, and others only those that the module gets."""
    observations, actions = runner.get_spaces().get(policy, (None, None))
    own_observations, own_actions = (
        space if agent is None else space.get(agent) for space in (episode.observation_space, episode.action_space)
    )
    candidates = (observations, own_observations) if is_after_connectors else (own_observations, observations)
    return candidates, (own_actions, actions)


def _own_connectors(runner: Any) -> list[Any]:
    """The env-to-module connectors, without those by which RLlib builds a module's batch."""
    connectors = getattr(getattr(runner, "_env_to_module", None), "connectors", ())
    return [
        connector
        for connector in connectors
        if not type(connector).__module__.startswith("ray.rllib.connectors.common.")
        or is_rllibs(connector, *_LOSSLESS_CONNECTORS)
    ]


def _is_rays(function: Any) -> bool:
    return bool(function.__module__.startswith("ray."))
