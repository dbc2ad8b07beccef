"""The ids of the episodes that an import adds, which must not merge with those that the stream has."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rolloutd.columns.decode import objects, select
from rolloutd.columns.layout import Layout
from rolloutd.columns.module_ids import DEFAULT_POLICY
from rolloutd.dataset.files import DataFile
from rolloutd.dataset.table import Table
from rolloutd.rllib.formats.episode_ids import EpisodeIds, Renumbering, SourceFile, renumbering
from rolloutd.rllib.formats.episode_parts import FileEpisodes, key_names
from rolloutd.rllib.formats.survey import Index
from rolloutd.rllib.importing.history import Version


class StreamEpisodes:
    """An episode that is stored in part goes on under its stored id, whichever release gave it that.

    `sources` has the name of each log's source, and `layouts` are those that the new rows get.
    """

    def __init__(self, files: Iterable[DataFile], sources: Mapping[str, str], layouts: Iterable[Layout]) -> None:
        self.ids = EpisodeIds()
        self._layouts = list(layouts)
        # By policy and log, the first row and the ids of each range of rows that is stored or planned.
        self._stored: dict[tuple[str, str], list[tuple[int, Renumbering]]] = {}
        for file in files:
            if keys := key_names(file.layout):
                self._remember(file, Table.of([file]).read(keys), sources)

    def _remember(self, file: DataFile, columns: dict[str, Any], sources: Mapping[str, str]) -> None:
        policy, done = file.metadata.table or DEFAULT_POLICY, 0
        for span in file.metadata.ranges:
            own = select(columns, slice(done, done := done + span.stop - span.start))
            found = FileEpisodes.of_record({policy: own}, {policy: span.start})
            for part in found.parts:
                self.ids.remember(part.id, part, _source(sources.get(span.log, ""), span.log))
            if span.log in sources:
                self._note(policy, span.log, span.start, found, [part.id for part in found.parts])

    def _note(self, policy: str, log: str, start: int, episodes: FileEpisodes, ids: list[Any]) -> None:
        rows = Renumbering(episodes.numbers(policy), objects(ids, len(ids)))
        self._stored.setdefault((policy, log), []).append((start, rows))

    def admit(self, version: Version, index: Index) -> dict[str, Renumbering | None]:
        """By policy, the ids of a source's rows where they are not its own."""
        settled: dict[int, Any] = {}
        for policy in index.raw:
            numbers = index.episodes.numbers(policy)
            for start, rows in self._stored.get((policy, version.log), ()):
                places, firsts = np.unique(numbers[start : start + len(rows.numbers)], return_index=True)
                settled.update(zip(places.tolist(), rows.ids[rows.numbers[firsts]], strict=True))
        ids = self.ids.assign(index.episodes, _source(version.source, version.log), self._layouts, settled)
        for policy in index.raw:
            self._note(policy, version.log, 0, index.episodes, ids)
        return {policy: renumbering(index.episodes, ids, policy) for policy in index.raw}


def _source(name: str, log: str) -> SourceFile:
    return SourceFile.named(name, int(log, 16))
