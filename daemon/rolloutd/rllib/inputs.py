"""The files that RLlib is to train from, as its own readers will see them."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from rolloutd.dataset.dataset import Dataset
from rolloutd.dataset.files import DataFile
from rolloutd.dataset.table import Table
from rolloutd.errors import DatasetError, UsageError
from rolloutd.formats.footers import open_parquet
from rolloutd.formats.metadata import ForeignFileError
from rolloutd.formats.registry import PARQUET, SUFFIXES
from rolloutd.names import shorten
from rolloutd.rllib.formats.action_scales import are_normalized
from rolloutd.rllib.formats.export_notes import ExportNote, note_in
from rolloutd.table import listing
from rolloutd.table.location import Paths, Place, resolve

_EXPORTED = re.compile(r"part-\d+\.parquet")
# RLlib's recorder writes two folders deep. A file's folder may be a home folder, which is not to be searched through.
_MAX_DEPTH = 3


@dataclass(frozen=True)
class Input:
    """`dataset` is there for files that describe themselves, which those of an export or of RLlib's writers do not."""

    places: Sequence[Place]
    dataset: Dataset | None

    @property
    def files(self) -> Sequence[DataFile]:
        tables = self.dataset.tables.values() if self.dataset else ()
        return list(dict.fromkeys(chunk.file for table in tables for chunk in table.chunks))

    @cached_property
    def changed(self) -> list[str]:
        """The columns that the files store in several ways, or that some rows of an evolved stream may lack."""
        if self.dataset is None:
            return []
        table = Table(self.files, ())
        return list(dict.fromkeys([*table.changes(), *(self.optional if table.has_evolved else ())]))

    @cached_property
    def optional(self) -> list[str]:
        """The columns that some rows of the dataset may lack. Those that none of `files` has are not among them."""
        stored = {name for file in self.files for name in file.metadata.layout.nodes()}
        table = Table(self.files, ())
        return [name for name in table.names() if name in stored and table.is_optional(name)] if self.files else []

    @property
    def is_export(self) -> bool:
        return all(_EXPORTED.fullmatch(place.name) for place in self.places)

    @property
    def is_local(self) -> bool:
        return all(place.filesystem.is_local for place in self.places)

    def are_all(self, suffix: str) -> bool:
        return all(place.name.endswith(suffix) for place in self.places)

    @cached_property
    def schema(self) -> pa.Schema:
        """The schema of the first file, which must be Parquet."""
        with self.places[0].reaching(), self.places[0].open() as source:
            return open_parquet(source).schema_arrow

    @cached_property
    def actions_normalized(self) -> bool | None:
        """None where the files do not tell, or disagree."""
        if self.dataset is not None or not self.are_all(PARQUET.suffix):
            return are_normalized(run.metadata for file in self.files for run in file.metadata.runs)
        # The files of one export have one note.
        by_folder = {place.parent: place for place in self.places}
        scales = {_note(place).actions_normalized for place in by_folder.values()}
        return scales.pop() if len(scales) == 1 else None

    @property
    def has_episodes(self) -> bool:
        """Whether these are RLlib's episode files."""
        return self.are_all(PARQUET.suffix) and self.schema.names == ["item"]

    @cached_property
    def roots(self) -> list[Place]:
        """The files, with a folder in place of all that it holds. Ray is slow with long lists of files."""
        by_folder: dict[Place, list[Place]] = {}
        for place in self.places:
            by_folder.setdefault(place.parent, []).append(place)
        whole = {folder for folder, places in by_folder.items() if set(_under(folder)) == set(places)}
        return [root for folder, places in by_folder.items() for root in ([folder] if folder in whole else places)]

    def refusal(self, problem: str, *options: str, having: Sequence[str] = ()) -> DatasetError:
        """`options` are those of the export that mends it, whose rows must have the columns in `having`."""
        shown = [str(place) for place in self.roots]
        paths = shlex.join(shown) if len(shown) <= 3 else "PATH..."
        if self.dataset is not None:
            having = [*self.dataset.required_columns, *having]
            options += ("--having", ",".join(having)) if having else ()
            options += ("--union",) if self.changed and len({file.metadata.stream for file in self.files}) > 1 else ()
        command = f"rolloutd export {paths} {shlex.join(options)} --output FOLDER"
        return DatasetError(f"{problem}; run `{command}` and train from FOLDER")


def find(source: Dataset | Paths, storage_options: Mapping[str, Any] | None, kind: str) -> Input:
    """`kind` is the format to ask for, where only an export leaves out the rows that `source` does."""
    if isinstance(source, Dataset):
        if storage_options:
            raise UsageError("storage_options is for a path; a Dataset has its own")
        return _chosen(source, kind)
    roots = resolve(source, storage_options)
    places = [place for root in roots for place in _under(root) or listing.find(root)]
    if not places or _is_ours(places[0]):
        return _chosen(Dataset(source, storage_options), kind)
    folders = sorted({place.parent.path for place in places if _EXPORTED.fullmatch(place.name)})
    if len(folders) > len(roots):
        raise UsageError(f"RLlib trains offline from one module's data; give one of {shorten(folders, 400)}")
    return Input(places, None)


def _chosen(dataset: Dataset, kind: str) -> Input:
    if dataset.modules:
        raise UsageError(
            f"RLlib trains offline from one module's data, and the dataset has {dataset.modules}; "
            f"give dataset[{dataset.modules[0]!r}] or another"
        )
    if not len(dataset):
        raise DatasetError("the dataset has no samples to train from; check its filters and its discard labels")
    (table,) = dataset.tables.values()
    files = list(dict.fromkeys(chunk.file for chunk in table.chunks))
    found = Input([file.place for file in files], dataset if _is_ours(files[0].place) else None)
    if len(table) < sum(file.metadata.rows for file in files):
        raise found.refusal(
            "RLlib would read every row of the files, and the dataset leaves some out. An export leaves out repeated "
            "rows and discarded episodes, so label with discard=True any that a filter hides",
            "--format",
            kind,
        )
    return found


def _under(root: Place) -> list[Place]:
    """What Ray would read, in subfolders too."""
    with root.reaching() as fs:
        fs.invalidate_cache()
        found = map(root.at, fs.find(root.path, maxdepth=_MAX_DEPTH)) if fs.isdir(root.path) else ()
        return sorted((p for p in found if p.name.endswith(SUFFIXES) and not p.name.startswith((".", "_"))), key=str)


def _note(place: Place) -> ExportNote:
    with place.reaching(), place.open() as source:
        return note_in(open_parquet(source).metadata.metadata)


def _is_ours(place: Place) -> bool:
    try:
        with place.reader():
            return True
    except ForeignFileError:
        return False
