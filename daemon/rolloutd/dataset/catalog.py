"""What some paths hold: data files by table, and the labels beside them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from rolloutd import names
from rolloutd.columns.labels import LABELS_LAYOUT
from rolloutd.columns.layout import WRITTEN_AT
from rolloutd.dataset import finding, foreign
from rolloutd.dataset.files import DataFile, Seen, load
from rolloutd.dataset.table import EPISODE, Table, check_agreement
from rolloutd.errors import DatasetError
from rolloutd.table.location import Place

Labels: TypeAlias = dict[int, dict[str, Any]]


@dataclass(frozen=True)
class Catalog:
    sources: Sequence[Place]
    files: Sequence[DataFile] = ()
    label_files: Sequence[DataFile] = ()
    labels: Labels = field(default_factory=dict)
    label_folders: Sequence[Place] = ()
    # Those with no rows too, which are not among `files`.
    foreign_places: frozenset[Place] = frozenset()

    def refreshed(self, allow_empty: bool = True) -> "Catalog":
        """With the files that have appeared since, after the known ones. Of ours, only footers are read."""
        known = {file.place: True for file in self.files} | dict.fromkeys(self.foreign_places, False)
        found = finding.find(self.sources, known)
        if found.empty and not allow_empty:
            raise found.empty[0].why_empty()
        files = [*self.files, *found.own]
        files += foreign.load(found.foreign, files) if found.foreign else []
        if not files and not allow_empty:
            raise DatasetError(f"{self.sources[0]} holds no data files with samples in them")
        _check(files)
        # A link to a stream's folder or file seldom has a link to the labels beside it.
        new = [place for file in found.own for place in (file.place, file.place.target())]
        folders = list(dict.fromkeys([*self.label_folders, *map(Place.labels_folder, new)]))
        label_files = _extended(self.label_files, [place for folder in folders for place in folder.entries()[0]])
        labels = self.labels if len(label_files) == len(self.label_files) else _read_labels(label_files)
        return Catalog(self.sources, files, label_files, labels, folders, self.foreign_places.union(found.foreign))

    def tables(self) -> dict[str, Table]:
        """Every row, and each only once, though copies of a file or of a spool have published it twice."""
        by_name: dict[str, list[DataFile]] = {}
        for file in self.files:
            by_name.setdefault(file.metadata.table, []).append(file)
        return {name: _whole(by_name[name]) for name in sorted(by_name)}


def _whole(files: Sequence[DataFile]) -> Table:
    seen = Seen()
    return Table(files, ()).only([seen.add(chunk) for file in files for chunk in file.chunks()])


def _extended(known: Sequence[DataFile], places: list[Place]) -> list[DataFile]:
    have = {file.place for file in known}
    return [*known, *load(place for place in places if place not in have)]


def _check(files: Sequence[DataFile]) -> None:
    firsts: dict[str, DataFile] = {}
    for file in files:
        check_agreement(file, firsts.setdefault(file.metadata.table, file))
    if len(firsts) > 1 and not all(map(names.is_module, firsts)):
        one, other = (firsts[name].place for name in sorted(firsts)[:2])
        raise DatasetError(f"{one} and {other} are tables of different kinds; open them as two datasets")


def _read_labels(files: Sequence[DataFile]) -> Labels:
    """Each labelled episode's latest value for each name."""
    for file in files:
        if file.metadata.layout != LABELS_LAYOUT:
            raise DatasetError(f"{file.place} is in a folder of labels and holds none; move it away")
    rows = _whole(files).read()
    labels: Labels = {}
    # By the writers' clocks, since the files of several daemons have no order among them.
    for row in np.argsort(rows[WRITTEN_AT], kind="stable"):
        labels.setdefault(int(rows[EPISODE][row]), {})[rows["name"][row]] = rows["value"][row]
    return labels
