"""The labels of a dataset's episodes, kept up to date as their rows appear."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from rolloutd.columns.labels import DISCARD, DROPPED, LABELS_LAYOUT, from_stored
from rolloutd.columns.layout import WRITTEN_AT
from rolloutd.columns.steps import EPISODE, IdSet
from rolloutd.dataset.files import DataFile, in_order, probe
from rolloutd.dataset.table import Table
from rolloutd.errors import DatasetError
from rolloutd.table.agreement import column_conflict
from rolloutd.table.location import MissingFileError, Place
from rolloutd.table.rows import RowSet


class Labels(dict[Any, dict[str, Any]]):
    """For each labelled episode, the latest value of each name. An episode's dict is replaced, and never changed."""

    def __init__(self, known: Mapping[Any, dict[str, Any]] | None = None) -> None:
        super().__init__(known or {})
        # These episodes have the label `DROPPED`, which is ours and so is not among the user's labels.
        self.dropped: frozenset[Any] = frozenset()
        # If this is set, it gets each episode whose labels change.
        self.changed: set[Any] | None = None
        # No file and no row is ever read twice.
        self.places: frozenset[Place] = frozenset()
        self.rows = RowSet()
        self._times: dict[Any, dict[str, int]] = {}
        self._discarded = {episode for episode, given in self.items() if given.get(DISCARD)}

    def copy(self) -> "Labels":
        other = copy.copy(self)
        other.rows, other._times, other._discarded = self.rows.copy(), dict(self._times), set(self._discarded)
        return other

    @cached_property
    def hidden(self) -> IdSet:
        """The episodes that are discarded."""
        return IdSet(self._discarded)

    def extended(self, listed: Sequence[Place], in_place: bool, gone: list[Place]) -> "Labels":
        """With the new files among `listed`. A dataset and its followers may share labels, which then stay as is."""
        probed = probe((place for place in listed if place not in self.places), gone, tolerate=MissingFileError)
        if not (files := in_order(file for file in probed.values() if isinstance(file, DataFile))):
            return self
        labels = self if in_place else self.copy()
        try:
            labels.add(files)
        except MissingFileError:
            return self.extended([file.place for file in files], in_place, gone)  # `probe` now leaves it out
        labels.places |= {file.place for file in files}
        return labels

    def add(self, files: Sequence[DataFile]) -> None:
        """The files of several daemons have no order among them, so the writers' clocks decide which label holds."""
        for file in files:
            if column_conflict(file.metadata.layout, LABELS_LAYOUT):
                raise DatasetError(f"{file.place} is in a folder of labels and holds none; move it away")
        seen, files = self.rows.copy(), [file.read_as(LABELS_LAYOUT) for file in files]
        rows = Table(files, ()).only([chunk.add_to(seen) for file in files for chunk in file.chunks()]).read()
        dropped = set()
        for (episode, name), value, time in zip(_named(rows), rows["value"], rows[WRITTEN_AT].tolist(), strict=True):
            if name == DROPPED:
                dropped.add(episode)
            elif time >= (times := self._times.get(episode, {})).get(name, time):
                self[episode], self._times[episode] = self.get(episode, {}) | {name: value}, times | {name: time}
                self._note(episode, name, value)
        self.rows, self.dropped = seen, self.dropped | dropped if dropped else self.dropped

    def _note(self, episode: Any, name: str, value: Any) -> None:
        if self.changed is not None:
            self.changed.add(episode)
        if name == DISCARD:
            (self._discarded.add if value else self._discarded.discard)(episode)
            vars(self).pop("hidden", None)

    def discarded_among(self, episodes: Iterable[Any]) -> set[Any]:
        return self._discarded.intersection(episodes)


def _named(rows: Mapping[str, Any]) -> Iterator[tuple[int | str, str]]:
    return map(from_stored, rows[EPISODE].tolist(), rows["name"])


def dropped_episodes(rows: Mapping[str, Any]) -> frozenset[Any]:
    """The episodes to which these rows of labels give `DROPPED`."""
    return frozenset(episode for episode, name in _named(rows) if name == DROPPED)
