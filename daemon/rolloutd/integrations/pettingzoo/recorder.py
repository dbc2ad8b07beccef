"""What the recorders of both of PettingZoo's APIs show their callers."""

from typing import Any

from rolloutd.client.writer import Writer
from rolloutd.integrations.pettingzoo.tracker import MoveTracker


class AgentRecorder:
    env: Any
    _tracker: MoveTracker

    def __str__(self) -> str:
        return str(self.env)

    @property
    def writer(self) -> Writer:
        return self._tracker.writer

    @property
    def episode_id(self) -> int | None:
        """The `eps_id` of the episode that the last reset began, for `writer.label`."""
        return self._tracker.episode_id
