"""What some paths hold: data files by table, and the labels beside them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from rolloutd import names
from rolloutd.columns.layout import Layout
from rolloutd.dataset import finding, foreign
from rolloutd.dataset.files import DataFile, grouped, in_order, probe, warn
from rolloutd.dataset.labels import Labels
from rolloutd.dataset.records import Records, dropped_from
from rolloutd.dataset.table import Table
from rolloutd.errors import ColumnError, DatasetError, Error
from rolloutd.rllib.formats.episode_ids import EpisodeIds
from rolloutd.table import agreement, listing
from rolloutd.table.location import Place, UnreadableError

# Two looks find every row while one maintainer works. Each further maintainer in that time costs one more.
_MAX_LOOKS = 8
_NO_RECORDS = Records()


@dataclass(frozen=True)
class Catalog:
    """Version 1 pickled this class, so a new field needs a default value that is not made by a factory."""

    sources: Sequence[Place]
    files: Sequence[DataFile] = ()
    labels: Labels = field(default_factory=Labels)
    label_folders: Sequence[Place] = ()
    # These are all of RLlib's files. Those with no rows are not among `files`.
    foreign_places: frozenset[Place] = frozenset()
    # The user has been warned of these files, which a daemon has set aside.
    left_out: frozenset[Place] = frozenset()
    # Whether all files merge by the rules of `evolve`.
    union: bool = False
    # Each table's layout. It only grows, also when a file has gone.
    layouts: Mapping[str, Layout] | None = None
    # The episodes of RLlib's files, from which those of later files are kept apart.
    episode_ids: EpisodeIds | None = None
    # Whether no other catalog that is in use shares `labels`, so that they can be extended without a copy.
    owns_labels: bool = False
    records: Records = _NO_RECORDS

    def __setstate__(self, state: dict[str, Any]) -> None:
        labels = state["labels"]
        vars(self).update(state, labels=labels if isinstance(labels, Labels) else Labels(labels))

    def refreshed(self, allow_empty: bool = True) -> "Catalog":
        """With the files that have appeared since, after the known ones. Of ours, only footers are read.

        A listing that is made while upkeep swaps files may have neither the old ones nor the new, but the next one has.
        """
        gone: list[Place] = []
        start = self if self.files else replace(self, records=self.records.refreshed(self._source_labels(), False))
        before, catalog = start, start._with_new_files(allow_empty, gone)
        for _ in range(_MAX_LOOKS):
            if catalog.records.by_folder == before.records.by_folder and not (
                before is start and catalog.records.is_locked
            ):
                break
            before, catalog = catalog, catalog._with_new_files(allow_empty, gone)
        if before is start:
            for place in gone:
                warn(f"{place} has gone since it was listed, and is left out")
        elif not catalog.foreign_places:
            catalog = replace(catalog, files=[*self.files, *in_order(catalog.files[len(self.files) :])])
        if not (catalog.files or allow_empty or catalog.records.dropped.count()):
            raise DatasetError(f"{self.sources[0]} holds no data files with samples in them")
        return catalog

    def _source_labels(self) -> list[Place]:
        """The folders of labels that the paths alone tell of."""
        return [listing.labels_folder(source.target()) for source in self.sources if listing.may_be_folder(source)]

    def _with_new_files(self, allow_empty: bool, gone: list[Place]) -> "Catalog":
        known = {file.place: True for file in self.files} | dict.fromkeys(self.foreign_places, False)
        found = finding.find(self.sources, known, gone)
        # A stream that upkeep has emptied is no mistake in a path.
        if not allow_empty and (unknown := next((source for source in found.empty if not dropped_from(source)), None)):
            raise unknown.why_empty()
        new, episode_ids = found.own, self.episode_ids
        if found.foreign:
            episode_ids = episode_ids.fork() if episode_ids else EpisodeIds()
            new = new + foreign.load(found.foreign, [*self.files, *found.own], episode_ids)
        # Once a stream has begun to evolve, the files that were left out may fit.
        looks_again = not _evolving(new) <= _evolving(self.files if new else ())
        aside = [place for place in found.set_aside if looks_again or place not in self.left_out]
        files, layouts = self.files, self.layouts
        if new or aside:
            new = _admit(self.files, new, probe(aside, gone, tolerate=Error), self.union)
            files, layouts = [*files, *new], self._layouts_with(new)
        if unmatched := [place for place in found.unmatched if place not in self.left_out]:
            _warn_of_left_out(unmatched, "the pattern does not match there")
        # A link to a stream's folder or file seldom has a link to the labels beside it.
        listed = [*(file.place for file in found.own), *gone]
        parents = dict.fromkeys(place.parent for own in listed for place in (own, own.target()))
        folders = list(dict.fromkeys([*self.label_folders, *map(listing.labels_folder, parents)]))
        label_files = [folder.child(name) for folder in folders for name in folder.listing().data_files]
        return replace(
            self,
            files=files,
            labels=self.labels.extended(label_files, self.owns_labels, gone),
            # A record is written before any file goes, so it is read after all listings.
            records=self.records.refreshed(dict.fromkeys([*folders, *self.records.by_folder])),
            label_folders=folders,
            foreign_places=self.foreign_places.union(found.foreign),
            left_out=self.left_out.union(aside, unmatched).difference(file.place for file in files[len(self.files) :]),
            layouts=layouts,
            episode_ids=episode_ids,
        )

    def with_own_labels(self) -> "Catalog":
        """It reads the labels beside each source, since those may be published before any row is."""
        if self.owns_labels:
            return self
        folders = [*self.label_folders, *self._source_labels()]
        return replace(self, labels=self.labels.copy(), label_folders=folders, owns_labels=True)

    def expecting(self, live: DataFile) -> "Catalog":
        """With a file of no rows that stands for the layout of these live rows, which may be in no file yet."""
        stub = DataFile(live.place, structs.replace(live.metadata, ranges=[]), [])
        layouts = self._layouts_with(_admit(self.files, [stub], {}, self.union))
        return replace(self, files=[*self.files, stub], layouts=layouts)

    def _layouts_with(self, new: Sequence[DataFile]) -> dict[str, Layout]:
        layouts = dict(self._table_layouts())
        for name, files in grouped(new, lambda file: file.metadata.table).items():
            own = [file.metadata.layout for file in files]
            try:
                layouts[name] = agreement.union_of([layouts.get(name, own[0]), *own])
            except ColumnError as error:
                raise DatasetError(
                    f"the columns of {_some([file.place for file in files])} disagree with those of the files "
                    f"that came before: {error}; open the dataset again"
                ) from error
        return layouts

    def _table_layouts(self) -> Mapping[str, Layout]:
        # A catalog that version 1 pickled has no `layouts`, and all of a table's files have the same.
        return self.layouts or {file.metadata.table: file.metadata.layout for file in reversed(self.files)}

    def layout(self, table: str) -> Layout:
        return self._table_layouts()[table]

    @property
    def dropped(self) -> frozenset[Any]:
        """The episodes of which a writer has dropped steps."""
        return self.labels.dropped

    @property
    def may_change(self) -> bool:
        """Whether the files show, or the caller has said, that later files may have other columns."""
        return self.union or bool(_evolving(self.files))

    def without(self, gone: DataFile) -> "Catalog":
        """If the file comes back, `refreshed` finds it again."""
        return replace(self, files=[file for file in self.files if file is not gone], layouts=self._table_layouts())

    def pruned(self) -> "Catalog":
        """Without the files that have gone, but for the first of each kind, which tells how the table began."""
        own = [file for file in self.files if file.metadata.ranges and file.share is None]
        listed = {folder: set(folder.listing().files) for folder in {file.place.parent for file in own}}
        firsts = {(file.table_id, file.metadata.layout, file.metadata.evolves): file for file in reversed(own)}
        gone = {file for file in own if file.place.name not in listed[file.place.parent]} - set(firsts.values())
        return replace(self, files=[file for file in self.files if file not in gone], layouts=self._table_layouts())

    def tables(self, module: str | None = None) -> dict[str, Table]:
        """Every table, or only that of `module`."""
        by_name = grouped(self.files, lambda file: file.metadata.table)
        layouts = self._table_layouts()
        return {
            name: Table.of([file.read_as(layouts[name]) for file in by_name[name]], self.records.dropped)
            for name in sorted(by_name)
            if module in (None, name)
        }


def _evolving(files: Sequence[DataFile]) -> set[tuple[str, str]]:
    return {(file.metadata.table, file.metadata.stream) for file in files if file.metadata.evolves}


def _admit(
    known: Sequence[DataFile], new: list[DataFile], aside: Mapping[Place, DataFile | Error], union: bool
) -> list[DataFile]:
    """The new files, and the set-aside ones that agree with them."""
    tables = grouped([*known, *new], lambda file: file.metadata.table)
    if len(tables) > 1 and not all(map(names.is_module, tables)):
        one, other = (tables[name][0].place for name in sorted(tables)[:2])
        raise DatasetError(f"{one} and {other} are tables of different kinds; open them as two datasets")
    evolving = _evolving([*known, *new, *(file for file in aside.values() if isinstance(file, DataFile))])
    merged = {name: agreement.MergedLayout((s for table, s in evolving if table == name), union) for name in tables}
    for name, files in tables.items():
        for file in files:
            if conflict := merged[name].add(file.metadata.stream, file.metadata.layout, file.place):
                raise _disagreement(file.place, *conflict, files)
    if agreeing := _agreeing(aside, merged):
        new = in_order(new + agreeing)
    for name, files in tables.items():
        if between := merged[name].conflict_of_streams():
            raise _disagreement(*between, files)
    # Spaces can be added during a table's life, so files are compared with the first that has the most.
    models = {name: max(files, key=lambda file: len(file.metadata.spaces)) for name, files in tables.items()}
    mixed: dict[str, list[Place]] = {}
    for file in new:
        model = models[file.metadata.table]
        if file.share is None and (detail := agreement.space_conflict(file.metadata.spaces, model.metadata.spaces)):
            mixed.setdefault(f"{model.place}: {detail}", []).append(file.place)
    for detail, places in mixed.items():
        warn(f"the spaces of {_some(places)} disagree with those of {detail}; the rows of both are read")
    return new


def _disagreement(one: Place, other: Place, detail: str, files: Sequence[DataFile]) -> DatasetError:
    advice = "open them as two datasets"
    with suppress(ColumnError):
        agreement.union_of(file.metadata.layout for file in files)
        advice += ", or as one with union=True (--union in a command)"
    return DatasetError(f"the columns of {one} disagree with those of {other}: {detail}; {advice}")


def _agreeing(aside: Mapping[Place, DataFile | Error], merged: Mapping[str, agreement.MergedLayout]) -> list[DataFile]:
    """Those of the set-aside files that fit their table. The user is warned of the others."""
    agreeing = []
    left_out: dict[str, list[Place]] = {}
    for place, file in aside.items():
        if isinstance(file, UnreadableError):
            raise file  # The store may answer next time, and a file that is left out stays so.
        if not isinstance(file, DataFile):
            left_out.setdefault(str(file), []).append(place)
        elif file.metadata.table not in merged:
            left_out.setdefault("the stream's own folder has no file of that table", []).append(place)
        elif conflict := merged[file.metadata.table].add(file.metadata.stream, file.metadata.layout, place):
            left_out.setdefault(f"compared with {conflict[0]}, {conflict[1]}", []).append(place)
        else:
            agreeing.append(file)
    for reason, places in left_out.items():
        _warn_of_left_out(places, reason)
    return agreeing


def _warn_of_left_out(places: list[Place], reason: str) -> None:
    warn(f"the dataset leaves out {_some(places)}, which a daemon set aside: {reason}; open that folder by itself")


def _some(places: list[Place]) -> str:
    return ", ".join(map(str, places[:3])) + (f" and {len(places) - 3} more files" if len(places) > 3 else "")
