"""The batches of RLlib's old API stack, as rows."""

import os
from functools import partial
from typing import Any

import numpy as np

from rolloutd.columns import trees
from rolloutd.columns.module_ids import DEFAULT_POLICY, of_policy
from rolloutd.columns.spaces import kind_of
from rolloutd.errors import ColumnError, RefusedError
from rolloutd.rllib.formats import sample_batches
from rolloutd.rllib.recording import alterations
from rolloutd.rllib.recording.old_log import LoggedStep, WorkerLog
from rolloutd.rllib.recording.ray_internals import caller
from rolloutd.rllib.recording.recorder import Recorder
from rolloutd.rllib.recording.reports import relay_reports
from rolloutd.rllib.recording.spaces import Spaces, has_box

_MULTI_AGENT_ENVS = ("MultiAgentEnv", "ExternalMultiAgentEnv")
_KEY_COLUMNS = ("eps_id", "agent_index", "t")
# This ends the name of the stream for added policies that do not fit a single-agent stream.
_ADDED_POLICIES = "-added"


class BatchOutput:
    """What RLlib calls an `OutputWriter`. Each rollout worker has one; without a `recorder`, it writes nothing."""

    def __init__(self, recorder: Recorder | None, worker: Any) -> None:
        self._recorder, self._worker = recorder, worker
        if recorder is None:
            return
        self._is_multi_agent = worker.config.is_multi_agent or sample_batches.is_rllibs(worker.env, *_MULTI_AGENT_ENVS)
        self._log = WorkerLog(worker, recorder.note) if worker.async_env is not None else None
        # RLlib draws episode ids from the config's seed, so two runs with one seed would share them.
        self._id_mask = int.from_bytes(os.urandom(8)) >> 1
        # For each stream that has rows: whether it is a single-agent stream.
        self._is_single: dict[str | None, bool] = {}
        self._noted_policies: set[str] = set()
        self._policies_apart: set[str] = set()
        recorder.attach(worker, will_be_fetched=True)
        if worker.config.input_ != "sampler":
            recorder.note(alterations.OTHER_INPUT)
        if _has_atari_wrappers(worker.env):
            recorder.note(alterations.ATARI_WRAPPERS)
        # The old stack has no callback functions, but its algorithm always builds a worker in the driver.
        if algorithm := caller("Algorithm", "setup"):
            relay_reports(algorithm)
            recorder.options.hold_output()

    def write(self, sample_batch: Any) -> None:
        if (recorder := self._recorder) is None:
            return
        with recorder.sample(self._worker.config.batch_mode == "truncate_episodes") as is_wanted:
            # The log is emptied also of steps that are not wanted.
            policies = sample_batches.by_policy(sample_batch)
            policies = {policy: self._true_columns(recorder, policy, columns) for policy, columns in policies.items()}
            for policy, columns in policies.items() if is_wanted else ():
                self._write(recorder, policy, columns)

    def _true_columns(self, recorder: Recorder, policy_id: str, columns: dict[str, Any]) -> dict[str, Any]:
        policy = self._worker.policy_map.get(policy_id)
        if policy is not None and policy_id not in self._noted_policies:
            self._noted_policies.add(policy_id)
            _note_settings(recorder, policy)
        if not all(name in columns for name in _KEY_COLUMNS):
            recorder.note(alterations.ADDED_ROWS)
        else:
            keys = list(zip(*(np.asarray(columns[name]).tolist() for name in _KEY_COLUMNS), strict=True))
            found = [self._step_of(recorder, *key) for key in keys]
            steps = [step for step in found if step is not None]
            if len(steps) < len(found):
                rows = [row for row, step in enumerate(found) if step is not None]
                columns = trees.map(
                    lambda leaf: [leaf[i] for i in rows] if isinstance(leaf, list) else leaf[rows], columns
                )
            columns = _restored(columns, steps, policy)
            if self._is_multi_agent:
                columns |= {
                    "t": np.array([step.t for step in steps], np.int64),
                    "agent_id": [step.agent for step in steps],
                    "module_id": [policy_id] * len(steps),
                    "env_t": np.asarray(columns["t"], np.int64),
                }
        if "eps_id" in columns:
            columns["eps_id"] = np.asarray(columns["eps_id"], np.int64) ^ self._id_mask
        return columns

    def _step_of(self, recorder: Recorder, episode_id: int, agent_index: int, env_t: int) -> LoggedStep | None:
        """None stands for a row that RLlib has repeated. A row that began as no step keeps its own values."""
        try:
            if self._log:
                return self._log.take(episode_id, agent_index, env_t)
        except KeyError:
            if self._worker.config.input_ == "sampler":
                recorder.note(alterations.ADDED_ROWS)
        return LoggedStep(str(agent_index), env_t, {})

    def _write(self, recorder: Recorder, policy: str, columns: dict[str, Any]) -> None:
        """The default policy alone makes a single-agent stream, which stays one when policies are added."""
        spaces, stream = partial(self._spaces, policy), recorder.stream
        if stream not in self._is_single:
            policies = set(self._worker.policy_map.keys())
            self._is_single[stream] = policies == {DEFAULT_POLICY}
            if policies > {DEFAULT_POLICY}:
                # A worker that is restarted or restored begins with the policies that were added before.
                try:
                    return recorder.run().write_or_raise(columns, of_policy(policy), spaces)
                except (ColumnError, RefusedError) as error:
                    self._is_single[stream] = "holds single-agent data" in str(error)
        if not self._is_single[stream]:
            return recorder.write(columns, of_policy(policy), spaces)
        if policy == DEFAULT_POLICY:
            return recorder.write(columns, None, spaces)
        return self._write_added(recorder, policy, columns)

    def _write_added(self, recorder: Recorder, policy: str, columns: dict[str, Any]) -> None:
        spaces = partial(self._spaces, policy)
        problem = f"add_policy has added {policy!r} beside {DEFAULT_POLICY!r}, and a single-agent stream has no modules"
        advice = "To give each policy a module, name at least two in config.multi_agent, and record to a new stream"
        if self._is_multi_agent and policy not in self._policies_apart and self._is_like_default(policy):
            try:
                recorder.run().write_or_raise(columns, None, spaces)
            except ColumnError:
                self._policies_apart.add(policy)
            else:
                recorder.warn_once(f"{problem}, so only the column module_id tells their rows apart. {advice}")
                return
        run = recorder.run(_ADDED_POLICIES)
        run.write(columns, of_policy(policy), spaces)
        recorder.warn_once(f"{problem}, so its rows go to the stream {run.writer.stream!r}. {advice}")

    def _is_like_default(self, policy_id: str) -> bool:
        policies = self._worker.policy_map
        added, default = policies.get(policy_id), policies.get(DEFAULT_POLICY)
        return type(added) is type(default) and self._spaces(policy_id) == self._spaces(DEFAULT_POLICY)

    def _spaces(self, policy_id: str) -> Spaces:
        if (policy := self._worker.policy_map.get(policy_id)) is None:
            return (), ()
        original = getattr(policy.observation_space, "original_space", None)
        return (original, policy.observation_space), (policy.action_space,)


def _restored(columns: dict[str, Any], steps: list[LoggedStep], policy: Any) -> dict[str, Any]:
    """The columns with the steps' true values, in the types that RLlib gives a batch."""
    rows = [row for row, step in enumerate(steps) if step.values]
    if not rows:
        return columns
    columns = dict(columns)
    for name in steps[rows[0]].values.keys() & columns.keys():
        true_column = _as_column(name, [steps[row].values[name] for row in rows], policy)
        if len(rows) < len(steps):
            true_column = trees.map(partial(_with_rows, rows), columns[name], true_column)
        columns[name] = true_column
    return columns


def _with_rows(rows: list[int], column: Any, values: Any) -> Any:
    column = np.array(column, values.dtype)
    column[rows] = values
    return column


def _as_column(name: str, values: list[Any], policy: Any) -> Any:
    from ray.rllib.utils.spaces.space_utils import flatten_to_single_ndarray

    if name == "infos":
        return np.fromiter(values, object)
    if name == "actions" and not policy.config.get("_disable_action_flattening"):
        values = list(map(flatten_to_single_ndarray, values))
    # RLlib rounds each float64 to float32, but a float64 space makes a column that holds the true values.
    space = {"obs": policy.observation_space, "new_obs": policy.observation_space}.get(name)
    is_wide = space is not None and space.dtype == np.float64

    def stack(*leaves: Any) -> Any:
        array = np.array(leaves)
        return array.astype(np.float32) if array.dtype == np.float64 and not is_wide else array

    return np.asarray(values, np.float32) if name == "rewards" else trees.map(stack, *values)


def _note_settings(recorder: Recorder, policy: Any) -> None:
    config, original = policy.config, getattr(policy.observation_space, "original_space", None)
    if original is not None and original.shape != policy.observation_space.shape:
        # Preprocessors flatten all other spaces, but shrink a `Box` that looks like an Atari screen.
        recorder.note(alterations.reshaped_observations("preprocessor_pref", is_lossless=kind_of(original) != "box"))
    if kind_of(policy.action_space) in ("dict", "tuple") and not config.get("_disable_action_flattening"):
        recorder.note(alterations.FLATTENED_ACTIONS)
    if config.get("clip_actions") and not config.get("normalize_actions") and has_box(policy.action_space):
        recorder.note(alterations.CLIPPED_ACTIONS)


def _has_atari_wrappers(env: Any) -> bool:
    while env is not None and not sample_batches.is_rllibs(env, "WarpFrame"):
        env = getattr(env, "__dict__", {}).get("env")
    return env is not None
