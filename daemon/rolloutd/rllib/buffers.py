"""Buffers that keep episodes whole, for MARWIL's returns and for recurrent modules. This module imports Ray."""

from typing import Any

from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer


class WholeEpisodes(EpisodeReplayBuffer):  # type: ignore[misc]
    """Draws whole episodes, all equally likely and so all steps too. RLlib's own buffer draws single steps."""

    def sample(self, num_items: int | None = None, **options: Any) -> Any:
        if options.get("batch_length_T"):
            # A recurrent module has asked for sequences of its own length.
            return super().sample(num_items, **options)
        drawn: list[Any] = []
        steps = 0
        while steps < (num_items or self.batch_size_B):
            episode = self.episodes[self.rng.integers(len(self.episodes))]
            # It is copied, since connectors change what they are given. They tell episodes apart by id.
            copy = episode.slice(slice(0, len(episode)), len_lookback_buffer=options.get("lookback", 0))
            copy.id_ = f"{episode.id_}#{len(drawn)}"
            if not options.get("include_extra_model_outputs"):
                # RLlib's own buffer drops them too. The learner would make tensors of them, even of text.
                copy.extra_model_outputs.clear()
            drawn.append(copy)
            steps += max(len(episode), 1)
        return drawn


class EachEpisodeOnce(EpisodeReplayBuffer):  # type: ignore[misc]
    """Hands on the episodes that were last read, whole. RLlib's connectors cut them into sequences of `max_seq_len`.

    RLlib's own buffer draws sequences at random. Most then begin after their episode has, with a blank state, and BC
    keeps that one draw for all its passes, so it never sees some of the steps.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._waiting: list[Any] = []

    def add(self, episodes: Any) -> None:
        # RLlib gives a set, whose order would differ from run to run.
        self._waiting += sorted(episodes, key=lambda episode: episode.id_)

    def sample(self, num_items: int | None = None, **options: Any) -> Any:
        episodes, self._waiting = self._waiting, []
        return [episode.to_numpy() for episode in episodes]
