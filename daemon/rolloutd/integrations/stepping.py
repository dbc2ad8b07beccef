"""Turns one environment's resets and steps into rows.

A step whose values have exactly the types of their columns takes the fast path, and is queued as one row. Any other
goes to `Writer.append`, which converts it or says what is wrong. Both paths store the same bytes.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from rolloutd.client.outbox import Row
from rolloutd.client.rows import TransitionRows
from rolloutd.columns.numbers import EXACT_IN_FLOAT
from rolloutd.errors import UsageError
from rolloutd.integrations.recording import IMMUTABLE, Recording, is_nonzero, snapshot, transition

_FLOATS = frozenset({np.float64, np.float32})
_FLAGS = frozenset({bool, np.bool_})
_MIN_INT64, _MAX_INT64 = -(1 << 63), (1 << 63) - 1

_AFTER_END = "steps after an episode's end are not recorded; reset the environment"
_RESET_REWARD = "a step that only resets the environment gave a reward, which is in no row"


class Unreadable:
    """Stands in for a value that could not be copied, so that the writer refuses the rows that need it."""


class Stepper:
    """This is a class apart from the wrapper for speed, because the wrapper intercepts its attributes."""

    def __init__(self, recording: Recording, resets_itself: bool) -> None:
        self.episode_id: int | None = None
        self._recording = recording
        self._writer = recording.writer
        self._resets_itself = resets_itself
        # Whether an episode has begun and not ended.
        self._is_live = False
        self._run_id = 0
        self._t = 0
        # The last observation: as the bytes of `_form`, a dtype and a shape, or else as a copy.
        self._obs_bytes: bytes | None = None
        self._obs: Any = None
        self._form: tuple[Any, Any] = None, None
        self._reset_info: Any = None

    def suspend(self) -> None:
        """A reset that raises may have done half its work, so the old episode is over either way."""
        self.episode_id, self._is_live = None, False

    def begin(self, obs: Any, info: Any) -> None:
        recording, writer = self._recording, self._writer
        self._hold(obs)
        is_empty = not recording.has_infos or (type(info) is dict and not info)
        self._t, self._reset_info = 0, None if is_empty else (self._copy(recording.narrow(info)),)
        self.episode_id, self._run_id, self._is_live = writer.new_episode_id(), writer.run_id, True

    def after_reset(self, result: Any) -> None:
        try:
            obs, info = result
            self.begin(obs, info)
        except Exception as error:  # noqa: BLE001
            self._recording.errors.handle(error, "an episode is not recorded")

    def _copy(self, value: Any) -> Any:
        try:
            return snapshot(value)
        except Exception as error:  # noqa: BLE001
            self._recording.errors.handle(error, "a value could not be copied")
            return Unreadable()

    def _hold(self, obs: Any) -> None:
        if type(obs) is ndarray and obs.dtype is self._form[0] and obs.shape == self._form[1]:
            self._obs_bytes = obs.tobytes()
        else:
            self._obs_bytes, self._obs = None, self._copy(obs)

    def _held(self) -> Any:
        dtype, shape = self._form
        return self._obs if self._obs_bytes is None else np.frombuffer(self._obs_bytes, dtype).reshape(shape)

    def step(self, env: Any, action: Any) -> Any:
        # Environments clip actions in place.
        kind = type(action)
        taken = action if kind is int or kind in IMMUTABLE else self._copy(action)
        result = env.step(action)
        try:
            obs, reward, terminated, truncated, info = result
            rows = self._writer._transitions
            last = self._obs_bytes
            if not (
                rows is not None
                and last is not None
                and self._is_live
                and type(obs) is ndarray
                and obs.dtype is rows.obs_dtype
                and obs.shape == rows.obs_shape
                and (
                    type(reward) is float
                    or type(reward) in _FLOATS
                    or (type(reward) is int and abs(reward) <= EXACT_IN_FLOAT)
                )
                and (terminated is False or type(terminated) in _FLAGS)
                and (truncated is False or type(truncated) in _FLAGS)
                and (
                    (rows.has_int_actions and _MIN_INT64 <= taken <= _MAX_INT64)
                    if kind is int
                    else (kind is ndarray or kind is rows.action_dtype.type)
                    and taken.dtype is rows.action_dtype
                    and taken.shape == rows.action_shape
                )
                and not self._recording.extras
            ):
                self._append(taken, *result)
                return result
            # The state moves on first, so an error leaves a gap in `t` and no wrong row after it.
            t = self._t
            self._t = t + 1
            new = self._obs_bytes = obs.tobytes()
            if terminated or truncated:
                self._is_live = False
            if not rows.has_int_actions:
                taken = taken.tobytes()
            cost, pack = rows.cost, rows.pack
            has_infos = self._reset_info or ((type(info) is not dict or info) and self._recording.has_infos)
            row: Row
            if pack and not has_infos:
                row = pack(rows.key, last, taken, reward, new, terminated, truncated, self.episode_id, t)
            else:
                texts = self._encode_infos(rows, info) if has_infos else (b"", b"")
                row = rows.key, last, taken, reward, new, terminated, truncated, self.episode_id, t, *texts
                cost += len(texts[0]) + len(texts[1])
            if not rows.outbox.put_row(row, cost):
                self._writer._put_row(row, cost, cost + len(new))
        except Exception as error:  # noqa: BLE001
            self._lose(error)
        return result

    def _lose(self, error: Exception) -> None:
        self._recording.errors.handle(error, samples=1, episodes=[] if self.episode_id is None else [self.episode_id])

    def _encode_infos(self, rows: TransitionRows, info: Any) -> tuple[bytes, bytes]:
        reset_info, self._reset_info = self._reset_info, None
        first = rows.encode_info("reset_infos", reset_info[0]) if reset_info else b""
        return rows.encode_info("infos", self._recording.narrow(info)), first

    def _append(self, action: Any, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        recording, writer = self._recording, self._writer
        extras = recording.take_extras()
        if self.episode_id is None:
            raise UsageError("reset the recorded environment before its first step, so that it sees the first obs")
        if not self._is_live:
            if not self._resets_itself:
                recording.skip(_AFTER_END, 1)
                return
            self.begin(obs, info)
            if is_nonzero(reward):
                recording.warn_once(_RESET_REWARD)
            return
        if self._run_id != writer.run_id:
            # A forked or unpickled copy goes on from here as an episode of its own.
            self.episode_id, self._run_id = writer.new_episode_id(), writer.run_id
        sample = transition(self._held(), action, reward, obs, terminated, truncated, self.episode_id, self._t, False)
        reset_info = self._reset_info
        self._hold(obs)
        self._t, self._reset_info = self._t + 1, None
        if terminated is not False or truncated is not False:
            self._is_live = not _is_end(terminated, truncated)
        if recording.has_infos:
            sample["infos"], sample["reset_infos"] = recording.narrow(info), (reset_info or ({},))[0]
        sample.update(extras)
        if recording.info_columns:
            sample.update(recording.typed_infos(info))
            recording.check_typed_infos(sample)
        writer.append(sample)
        if not (extras or recording.info_columns) and (rows := writer._enable_transition_rows(recording.has_infos)):
            held, self._form = self._held(), (rows.obs_dtype, rows.obs_shape)
            self._hold(held)


def _is_end(*flags: Any) -> bool:
    if not _FLAGS.issuperset(map(type, flags)) and (size := max(np.size(snapshot(flag)) for flag in flags)) > 1:
        raise UsageError(
            f"this Env gives {size} end flags a step; to have it recorded as a batch of environments, "
            "give it num_envs, single_observation_space and single_action_space"
        )
    return any(map(is_nonzero, flags))
