"""What some paths hold: data files by table, and the labels beside them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rolloutd import names
from rolloutd.dataset import finding, foreign
from rolloutd.dataset.files import DataFile, grouped, in_order, probe, warn
from rolloutd.dataset.labels import LabelHistory, Labels
from rolloutd.dataset.table import Table
from rolloutd.errors import DatasetError, Error
from rolloutd.table import agreement, listing
from rolloutd.table.location import Place, UnreadableError


@dataclass(frozen=True)
class Catalog:
    """Version 1 pickled this class, so a new field needs a default value that is not made by a factory."""

    sources: Sequence[Place]
    files: Sequence[DataFile] = ()
    labels: Labels = field(default_factory=dict)
    label_history: LabelHistory = field(default=LabelHistory())
    label_folders: Sequence[Place] = ()
    # These are all of RLlib's files. Those with no rows are not among `files`.
    foreign_places: frozenset[Place] = frozenset()
    # The user has been warned of these files, which a daemon has set aside.
    left_out: frozenset[Place] = frozenset()

    def refreshed(self, allow_empty: bool = True) -> "Catalog":
        """With the files that have appeared since, after the known ones. Of ours, only footers are read."""
        known = {file.place: True for file in self.files} | dict.fromkeys(self.foreign_places, False)
        found = finding.find(self.sources, known)
        if found.empty and not allow_empty:
            raise found.empty[0].why_empty()
        new = found.own + (foreign.load(found.foreign, [*self.files, *found.own]) if found.foreign else [])
        if not self.files and not new and not allow_empty:
            raise DatasetError(f"{self.sources[0]} holds no data files with samples in them")
        aside = [place for place in found.set_aside if place not in self.left_out]
        files = [*self.files, *_admit(self.files, new, aside)] if new or aside else self.files
        if unmatched := [place for place in found.unmatched if place not in self.left_out]:
            _warn_of_left_out(unmatched, "the pattern does not match there")
        # A link to a stream's folder or file seldom has a link to the labels beside it.
        parents = dict.fromkeys(place.parent for file in found.own for place in (file.place, file.place.target()))
        folders = list(dict.fromkeys([*self.label_folders, *map(listing.labels_folder, parents)]))
        label_files = [folder.child(name) for folder in folders for name in folder.listing().data_files]
        labels, history = self.label_history.extended(self.labels, label_files)
        left_out = self.left_out.union(aside, unmatched).difference(file.place for file in files[len(self.files) :])
        return Catalog(
            self.sources, files, labels, history, folders, self.foreign_places.union(found.foreign), left_out
        )

    def without(self, gone: DataFile) -> "Catalog":
        """If the file comes back, `refreshed` finds it again."""
        return replace(self, files=[file for file in self.files if file is not gone])

    def tables(self, module: str | None = None) -> dict[str, Table]:
        """Every table, or only that of `module`."""
        by_name = grouped(self.files, lambda file: file.metadata.table)
        return {name: Table.of(by_name[name]) for name in sorted(by_name) if module in (None, name)}


def _admit(known: Sequence[DataFile], new: list[DataFile], aside: list[Place]) -> list[DataFile]:
    """The new files and the set-aside ones that agree with them, each with the column order of its table."""
    tables = grouped([*known, *new], lambda file: file.metadata.table)
    if len(tables) > 1 and not all(map(names.is_module, tables)):
        one, other = (tables[name][0].place for name in sorted(tables)[:2])
        raise DatasetError(f"{one} and {other} are tables of different kinds; open them as two datasets")
    # Spaces can be added during a table's life, so files are compared with the first that has the most.
    models = {name: max(files, key=lambda file: len(file.metadata.spaces)) for name, files in tables.items()}
    if agreeing := _agreeing(aside, models):
        new = in_order(new + agreeing)
    mixed: dict[str, list[Place]] = {}
    for file in new:
        model = models[file.metadata.table]
        if detail := agreement.column_conflict(file.metadata.layout, model.metadata.layout):
            raise DatasetError(
                f"the columns of {file.place} disagree with those of {model.place}: {detail}; open them as two datasets"
            )
        if file.share is None and (detail := agreement.space_conflict(file.metadata.spaces, model.metadata.spaces)):
            mixed.setdefault(f"{model.place}: {detail}", []).append(file.place)
    for detail, places in mixed.items():
        warn(f"the spaces of {_some(places)} disagree with those of {detail}; the rows of both are read")
    return [file.reordered(tables[file.metadata.table][0].metadata.layout) for file in new]


def _agreeing(aside: list[Place], models: dict[str, DataFile]) -> list[DataFile]:
    """Those of the set-aside files that differ from their table only in order. The user is warned of the others."""
    agreeing = []
    left_out: dict[str, list[Place]] = {}
    for place, file in probe(aside, tolerate=Error).items():
        if isinstance(file, UnreadableError):
            raise file  # The store may answer next time, and a file that is left out stays so.
        if not isinstance(file, DataFile):
            left_out.setdefault(str(file), []).append(place)
        elif (model := models.get(file.metadata.table)) is None:
            left_out.setdefault("the stream's own folder has no file of that table", []).append(place)
        elif detail := agreement.column_conflict(file.metadata.layout, model.metadata.layout):
            left_out.setdefault(f"compared with {model.place}, {detail}", []).append(place)
        else:
            agreeing.append(file)
    for reason, places in left_out.items():
        _warn_of_left_out(places, reason)
    return agreeing


def _warn_of_left_out(places: list[Place], reason: str) -> None:
    warn(f"the dataset leaves out {_some(places)}, which a daemon set aside: {reason}; open that folder by itself")


def _some(places: list[Place]) -> str:
    return ", ".join(map(str, places[:3])) + (f" and {len(places) - 3} more files" if len(places) > 3 else "")
