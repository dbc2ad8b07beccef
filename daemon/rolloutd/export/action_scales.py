"""Which scales stored actions are on, and how an export carries that on."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rolloutd.columns import trees
from rolloutd.columns.layout import RUN_ID, Array, Struct, walk
from rolloutd.columns.steps import NEW_OBS_MISSING, IdSet
from rolloutd.dataset.files import DataFile
from rolloutd.dataset.passes import Columns
from rolloutd.dataset.table import Table
from rolloutd.export.spaces import fits
from rolloutd.formats.footers import open_parquet
from rolloutd.formats.registry import PARQUET
from rolloutd.rllib.formats import export_notes
from rolloutd.rllib.formats.action_scales import ACTIONS_NORMALIZED, ActionScale, scales_differ, to_environment
from rolloutd.table.location import Place

_EXPORTED = re.compile(r"part-\d+\.(parquet|json)")


def scales_of_files(files: Iterable[DataFile]) -> set[ActionScale]:
    files = list(files)
    foreign = scales_of_places(file.place for file in files if file.share is not None)
    return foreign | set(_scales_by_run(files).values())


def scales_of_places(places: Iterable[Place]) -> set[ActionScale]:
    """For the files of exports and of RLlib's writers, which have no runs."""
    places = list(places)
    # The files of one export have one note.
    exports = {place.parent: place for place in places if _EXPORTED.fullmatch(place.name)}
    scales = {scale for place in exports.values() for scale in _note_of(place).scales}
    return scales | {ActionScale.RLLIB for place in places if not _EXPORTED.fullmatch(place.name)}


def _note_of(place: Place) -> export_notes.ExportNote:
    if place.name.endswith(PARQUET.suffix):
        with place.reaching(), place.open() as source:
            return export_notes.note_in(open_parquet(source).metadata.metadata)
    beside = place.parent.child(export_notes.FILE_NAME)
    with beside.reaching() as fs:
        return export_notes.parse(fs.cat_file(beside.path)) if fs.exists(beside.path) else export_notes.ExportNote()


def _scales_by_run(files: Iterable[DataFile]) -> dict[int, ActionScale]:
    own = (file.metadata for file in files if file.share is None)
    return {run.id: _scale_of_run(run.metadata, file.layout) for file in own for run in file.runs}


def _scale_of_run(metadata: Mapping[str, Any], layout: Struct) -> ActionScale:
    if isinstance(stated := metadata.get(ACTIONS_NORMALIZED), bool):
        return ActionScale.of(stated)
    if "imported" in metadata:
        return ActionScale.RLLIB
    # In version 1 only the hooks stated the scale. An environment's recorder is known by a column that it always wrote.
    return ActionScale.ENVIRONMENT if NEW_OBS_MISSING in layout.nodes() else ActionScale.UNSTATED


class ExportedActions:
    """A table's actions in an export, which has no runs by which to tell one scale from the other.

    Where runs of both scales are mixed, the normalized actions are therefore converted to the environment's units.

    Attributes:
        scales: Those that are left after that.
        converted_runs: The runs whose actions `convert` changes.
    """

    def __init__(self, table: Table) -> None:
        files = list(dict.fromkeys(chunk.file for chunk in table.chunks))
        self.scales = scales_of_files(files)
        self.converted_runs = IdSet(())
        self._table = table
        is_mixed = {ActionScale.NORMALIZED, ActionScale.ENVIRONMENT} <= self.scales
        if is_mixed and all(file.share is None for file in files) and self._is_convertible():
            runs = _scales_by_run(files)
            self.converted_runs = IdSet(run for run, scale in runs.items() if scale is ActionScale.NORMALIZED)
            self.scales.remove(ActionScale.NORMALIZED)
            self._space = table.space("action")

    def _is_convertible(self) -> bool:
        node, space = self._table.layout.nodes().get("actions"), self._table.space("action")
        is_plain = node is not None and all(isinstance(inner, Array | Struct) for inner in walk(node))
        return node is not None and is_plain and scales_differ(space) and fits(space, node)

    @property
    def matters(self) -> bool:
        """Whether there are actions that may read differently on the two scales."""
        return self._table.has("actions") and ((space := self._table.space("action")) is None or scales_differ(space))

    def convert(self, columns: Columns) -> Columns:
        """`columns` must have `run_id` if there are `converted_runs`."""
        if not self.converted_runs or "actions" not in columns:
            return columns
        chosen = self.converted_runs.matches(columns[RUN_ID])

        def merged(stored: Any, converted: Any) -> Any:
            return np.where(chosen.reshape(-1, *[1] * (stored.ndim - 1)), converted, stored)

        actions = columns["actions"]
        return columns | {"actions": trees.map(merged, actions, to_environment(self._space, actions))}
