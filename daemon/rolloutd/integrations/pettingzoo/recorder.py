"""What the recorders of both of PettingZoo's APIs share."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from rolloutd.integrations.pettingzoo.tracker import MoveTracker
from rolloutd.integrations.recording import EnvRecorder

_T = TypeVar("_T")


class AgentRecorder(EnvRecorder):
    env: Any

    def __init__(self, env: Any, stream: str, infos: bool | Collection[Any], options: Mapping[str, Any]) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._tracker = MoveTracker(env, stream, infos, options)
        self._recording = self._tracker.recording

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 1's pickles have `_ledger` for `_tracker`, and no `_recording`."""
        vars(self).update({"_tracker" if name == "_ledger" else name: value for name, value in state.items()})
        self._recording = self._tracker.recording

    def __str__(self) -> str:
        return str(self.env)

    @property
    def episode_id(self) -> int | None:
        """The `eps_id` of the episode that the last reset began, for `writer.label`."""
        return self._tracker.episode_id

    def close(self, **options: Any) -> None:
        try:
            self._attempt(self._end_episode)
        finally:
            super().close(**options)

    def _end_episode(self) -> None:
        self._tracker.end()
        self._tracker.write()

    def _attempt(self, work: Callable[..., _T], *arguments: Any, moves: int = 0) -> _T | None:
        """Do a part of the recording. If it fails, the episode is lost from here on, with `moves` not yet begun."""
        try:
            return work(*arguments)
        except Exception as error:  # noqa: BLE001
            self._tracker.abandon(error, moves)
            return None
