"""The labels of a dataset's episodes, kept up to date as their files appear."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from rolloutd.columns.labels import DROPPED, LABELS_LAYOUT
from rolloutd.columns.layout import WRITTEN_AT
from rolloutd.columns.steps import EPISODE, as_ids
from rolloutd.dataset.files import DataFile, in_order, probe
from rolloutd.dataset.table import Table
from rolloutd.errors import DatasetError
from rolloutd.table.agreement import column_conflict
from rolloutd.table.location import MissingFileError, Place

Labels: TypeAlias = dict[int, dict[str, Any]]


@dataclass(frozen=True, eq=False)
class LabelHistory:
    """The files that have been read, and when each label that holds was written. No file is ever read again."""

    places: frozenset[Place] = frozenset()
    times: dict[int, dict[str, int]] = field(default_factory=dict)
    # These episodes have the label `DROPPED`, which is ours and so is not among the user's labels.
    dropped: frozenset[int] = frozenset()

    def extended(self, labels: Labels, listed: Sequence[Place]) -> tuple[Labels, "LabelHistory"]:
        """Add the new files among `listed`. `labels` stays unchanged, since a dataset and its followers share it."""
        probed = probe((place for place in listed if place not in self.places), tolerate=MissingFileError)
        files = in_order(file for file in probed.values() if isinstance(file, DataFile))
        if not files:
            return labels, self
        for file in files:
            if column_conflict(file.metadata.layout, LABELS_LAYOUT):
                raise DatasetError(f"{file.place} is in a folder of labels and holds none; move it away")
        try:
            rows = Table.of([file.read_as(LABELS_LAYOUT) for file in files]).read()
        except MissingFileError:
            return self.extended(labels, [file.place for file in files])  # `probe` now warns of it and leaves it out
        # The files of several daemons have no order among them, so the writers' clocks decide which label holds.
        order = np.argsort(rows[WRITTEN_AT], kind="stable")
        order = order[rows["name"][order] != DROPPED]
        ids, names, values, written = (rows[name][order] for name in (EPISODE, "name", "value", WRITTEN_AT))
        episodes = as_ids(ids).tolist()
        labels = labels | {episode: dict(labels.get(episode, {})) for episode in dict.fromkeys(episodes)}
        times = self.times | {episode: dict(self.times.get(episode, {})) for episode in set(episodes)}
        for episode, name, value, time in zip(episodes, names, values, written.tolist(), strict=True):
            if time >= times[episode].get(name, time):
                labels[episode][name], times[episode][name] = value, time
        places = self.places.union(file.place for file in files)
        return labels, LabelHistory(places, times, self.dropped | dropped_episodes(rows))


def dropped_episodes(rows: Mapping[str, Any]) -> frozenset[int]:
    """The episodes to which these rows of labels give `DROPPED`."""
    return frozenset(as_ids(rows[EPISODE][rows["name"] == DROPPED]).tolist())
