"""Finding a dataset's files, and opening them."""

import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from rolloutd import names
from rolloutd.errors import DatasetError, UsageError
from rolloutd.formats.metadata import FileMetadata
from rolloutd.formats.parquet import SUFFIX, ParquetReader

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Sequence[PathLike]

# Footers are read many at a time, since on an object store each is a round trip.
_FOOTER_THREADS = 16


@dataclass(frozen=True)
class Place:
    """A file or folder on some filesystem."""

    fs: Any
    path: str

    def __str__(self) -> str:
        return self.path if isinstance(self.fs, LocalFileSystem) else str(self.fs.unstrip_protocol(self.path))

    @contextmanager
    def reader(self) -> Iterator[ParquetReader]:
        try:
            is_local = isinstance(self.fs, LocalFileSystem)
            with pa.OSFile(self.path) if is_local else self.fs.open(self.path, "rb", cache_type="none") as source:
                yield ParquetReader(source, str(self))
        except OSError as error:
            raise DatasetError(f"cannot read {self}: {error}") from error

    def entries(self) -> tuple[list["Place"], list["Place"]]:
        """The data files and the folders in a folder; none if it does not exist."""
        try:
            self.fs.invalidate_cache(self.path)
            listed = self.fs.ls(self.path, detail=True)
        except FileNotFoundError:
            return [], []
        except OSError as error:
            raise DatasetError(f"cannot list {self}: {error}") from error
        files, folders = [], []
        for entry in sorted(listed, key=lambda entry: str(entry["name"])):
            place = Place(self.fs, entry["name"].rstrip("/"))
            if entry["type"] == "directory" or (entry.get("islink") and self.fs.isdir(place.path)):
                folders += [place] if place.path != self.path else []
            elif place.name.endswith(SUFFIX) and not place.name.startswith("."):
                files.append(place)
        return files, folders

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    def labels_folder(self) -> "Place":
        """Where the labels of this file's stream are: beside its folder, whatever that is called by now."""
        folder = posixpath.dirname(self.path)
        if posixpath.basename(folder).startswith(names.MODULE_PREFIX):
            folder = posixpath.dirname(folder)
        return Place(self.fs, folder + names.LABELS)


@dataclass(frozen=True)
class DataFile:
    place: Place
    metadata: FileMetadata
    group_rows: list[int]


def resolve(paths: Paths, storage_options: Mapping[str, Any] | None) -> list[Place]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(listed, Sequence) or not listed or not all(isinstance(p, str | os.PathLike) for p in listed):
        raise UsageError(f"a dataset is a path, a URL or a list of them; got {names.shorten(paths)}")
    places = []
    for path in [os.fspath(path) for path in listed]:
        if "://" not in path:
            # Not through fsspec's URL parser, to which "::" in a folder's name means something.
            places.append(Place(LocalFileSystem(), os.path.abspath(os.path.expanduser(path))))
            continue
        try:
            fs, inner = fsspec.url_to_fs(path, **(storage_options or {}))
        except (ImportError, ValueError) as error:
            raise DatasetError(f"cannot open {path.partition('://')[0]}:// paths: {error}") from error
        places.append(Place(fs, inner.rstrip("/")))
    return places


def find(place: Place) -> list[Place]:
    """The data files that a path stands for."""
    if place.fs.isfile(place.path):
        return [place]
    files, folders = place.entries()
    for folder in folders:
        if folder.name.startswith(names.MODULE_PREFIX):
            files += folder.entries()[0]
    if files:
        return files
    if not folders and not place.fs.exists(place.path):
        raise DatasetError(f"{place} does not exist. {_WHEN}")
    if streams := [folder.name for folder in folders if not folder.name.startswith(".") and "@" not in folder.name]:
        raise DatasetError(f"{place} is not a stream's folder; open one in it: {names.shorten(streams, 300)}")
    raise DatasetError(f"{place} holds no data files. {_WHEN}")


_WHEN = "A stream's files appear when they are full or old enough, or on `writer.publish()` or `rolloutd publish`"


def load(places: Sequence[Place]) -> list[DataFile]:
    """The files with their footers, in the order in which their rows were acknowledged."""
    with ThreadPoolExecutor(_FOOTER_THREADS) as pool:
        files = list(pool.map(_load, dict.fromkeys(places)))
    return sorted(files, key=lambda file: [(span.log, span.start) for span in file.metadata.ranges[:1]])


def _load(place: Place) -> DataFile:
    with place.reader() as reader:
        return DataFile(place, reader.metadata, reader.group_rows)
