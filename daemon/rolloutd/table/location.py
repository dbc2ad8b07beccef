"""From the paths that a caller gives to the data files that they stand for."""

import glob
import importlib
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import fsspec
import pyarrow as pa
import pyarrow.fs
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem

from rolloutd import names
from rolloutd.errors import DatasetError, Error, UsageError
from rolloutd.formats import json_lines, parquet
from rolloutd.formats.footers import MAGIC
from rolloutd.formats.metadata import ForeignFileError
from rolloutd.formats.readers import SUFFIXES, Reader, open_reader

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Sequence[PathLike]

# RLlib's names for filesystems, where fsspec has others.
_PROTOCOLS = {"abs": "az"}
_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_GCS = ("gs", "gcs")
_GCS_GENERATION = re.compile(r"(#|[?&]generation=)\d+$")


class Filesystem:
    """An fsspec filesystem that also works after a fork, which the asynchronous ones do not."""

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        self._pid = os.getpid()
        self.is_local = isinstance(fs, LocalFileSystem)

    def __reduce__(self) -> tuple[Any, ...]:
        return Filesystem, (self._fs,)

    def get(self) -> Any:
        if self._pid != os.getpid() and self._fs.async_impl:
            fs = self._fs
            self._fs = type(fs)(*fs.storage_args, **fs.storage_options, skip_instance_cache=True)
            self._pid = os.getpid()
        return self._fs


_LOCAL = Filesystem(LocalFileSystem())


@dataclass(frozen=True)
class Place:
    """A file, a folder or a pattern on some filesystem."""

    filesystem: Filesystem
    path: str

    def __str__(self) -> str:
        fs = self.filesystem.get()
        is_plain = self.filesystem.is_local or isinstance(fs, ArrowFSWrapper)
        return self.path if is_plain else str(fs.unstrip_protocol(self.path))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_data(self) -> bool:
        """Whether a file of this name in a stream's folder is one of the stream's."""
        is_parquet = self.name.endswith(parquet.SUFFIX) and not self.name.startswith(".")
        return is_parquet or bool(json_lines.OWN_NAME.fullmatch(self.name))

    def at(self, path: str) -> "Place":
        return Place(self.filesystem, path.rstrip("/"))

    @contextmanager
    def reaching(self) -> Iterator[Any]:
        """The filesystem. Each driver has errors of its own, and here they all become ours."""
        try:
            yield self.filesystem.get()
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise DatasetError(f"cannot read {self}: {str(error) or type(error).__name__}") from error

    def open(self) -> Any:
        with self.reaching() as fs:
            if self.filesystem.is_local:
                return pa.OSFile(self.path)
            return fs.open(self.path, "rb", **({"cache_type": "none"} if fs.async_impl else {}))

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        with self.open() as source, self.reaching():
            # A name that the caller gives may end in anything.
            if not self.name.endswith(SUFFIXES) and source.read(len(MAGIC)) != MAGIC:
                raise ForeignFileError(f"{self} was not written by rolloutd; move it out of the dataset's folder")
            yield open_reader(source, str(self))

    def entries(self, wanted: Callable[["Place"], bool] = lambda p: p.is_data) -> tuple[list["Place"], list["Place"]]:
        """The data files and the folders in a folder; none if it does not exist."""
        files: list[Place] = []
        folders: list[Place] = []
        with self.reaching() as fs:
            fs.invalidate_cache()
            try:
                listed = fs.ls(self.path, detail=True)
            except FileNotFoundError:
                return files, folders
            for entry in sorted(listed, key=lambda entry: str(entry["name"])):
                place = self.at(entry["name"])
                if entry["type"] == "directory" or (entry.get("islink") and fs.isdir(place.path)):
                    folders += [place] if place != self else []
                elif wanted(place):
                    files.append(place)
        return files, folders

    def target(self) -> "Place":
        """Where this really is, if it or a folder above it is a symbolic link."""
        return self.at(_slashed(os.path.realpath(self.path))) if self.filesystem.is_local else self

    def labels_folder(self) -> "Place":
        """Where the labels of this file's stream are: beside its folder, whatever that is called by now."""
        folder = posixpath.dirname(self.path)
        if posixpath.basename(folder).startswith(names.MODULE_PREFIX):
            folder = posixpath.dirname(folder)
        return self.at(names.own_folder(folder) + names.LABELS)

    def find(self) -> list["Place"]:
        """The data files that this stands for now."""
        with self.reaching() as fs:
            fs.invalidate_cache()
            if fs.isfile(self.path):
                return [self]
            if glob.has_magic(self.path) and not fs.exists(self.path):
                matches = [self.at(match) for match in sorted(fs.glob(self.path))]
                wanted = [m for m in matches if m.is_data or fs.isdir(m.path)]
                found = [file for match in wanted for file in match.find()]
                return [file for file in found if not posixpath.dirname(file.path).endswith(names.LABELS)]
        files, folders = self.entries()
        modules = [folder for folder in folders if folder.name.startswith(names.MODULE_PREFIX)]
        return files + [file for folder in modules for file in folder.entries()[0]]

    def why_empty(self) -> DatasetError:
        when = "A stream's files appear when they are full or old, or on `writer.publish()` or `rolloutd publish`"
        if streams := [f.name for f in self.entries()[1] if not f.name.startswith(".") and "@" not in f.name]:
            return DatasetError(f"{self} is not a stream's folder; open one in it: {names.shorten(streams, 300)}")
        with self.reaching() as fs:
            if fs.exists(self.path):
                return DatasetError(f"{self} holds no data files. {when}")
        return DatasetError(
            f"{self} {'matches no data file' if glob.has_magic(self.path) else 'does not exist'}. {when}"
        )


def _slashed(path: str) -> str:
    """fsspec lists paths with forward slashes, also on Windows."""
    return path.replace(os.sep, "/")


def resolve(paths: Paths, storage_options: Mapping[str, Any] | None = None, filesystem: Any = None) -> list[Place]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    if (
        not isinstance(listed, Sequence)
        or not listed
        or not all(isinstance(p, str | os.PathLike) and p for p in listed)
    ):
        raise UsageError(f"a dataset is a path, a URL or a list of them; got {names.shorten(paths)}")
    options = dict(storage_options or {})
    given = None if filesystem is None else _wrap(filesystem, options)
    by_protocol: dict[str, Filesystem] = {}
    places = []
    for path in [os.fspath(path) for path in listed]:
        protocol, is_url, _ = path.partition("://")
        if given is None and (not is_url or protocol == "file"):
            # Not through fsspec's URL parser, to which "::" in a folder's name means something.
            places.append(Place(_LOCAL, _slashed(os.path.abspath(os.path.expanduser(path.removeprefix("file://"))))))
            continue
        if given is None and protocol not in by_protocol:
            with _driver(protocol):
                by_protocol[protocol] = Filesystem(_for_url(path, options))
        chosen = given or by_protocol[protocol]
        places.append(Place(chosen, fsspec.FSMap(path, chosen.get()).root.rstrip("/")))
    return places


def _wrap(filesystem: Any, options: dict[str, Any]) -> Filesystem:
    if isinstance(filesystem, str):
        protocol = _PROTOCOLS.get(filesystem, filesystem)
        with _driver(protocol):
            return Filesystem(_gcs(options) if protocol in _GCS else fsspec.filesystem(protocol, **options))
    if options:
        raise UsageError("storage_options is for making a filesystem; leave it out where you give one")
    if isinstance(filesystem, pyarrow.fs.FileSystem):
        return Filesystem(ArrowFSWrapper(filesystem, skip_instance_cache=True))
    if isinstance(filesystem, fsspec.AbstractFileSystem):
        return Filesystem(filesystem)
    raise UsageError(
        f'filesystem is one of fsspec or pyarrow, or "s3", "gcs" or "abs"; got {names.shorten(filesystem)}'
    )


def _for_url(url: str, options: dict[str, Any]) -> Any:
    if url.partition("://")[0] not in _GCS:
        return fsspec.url_to_fs(url, **options)[0]
    return _gcs({"version_aware": bool(_GCS_GENERATION.search(url))} | options)


def _gcs(options: dict[str, Any]) -> Any:
    """The class that speaks only HTTP. gcsfs's default one starts gRPC, after which forked processes crash."""
    return importlib.import_module("gcsfs.core").GCSFileSystem(**options)


@contextmanager
def _driver(protocol: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        advice = f"run `pip install {_DRIVERS[protocol]}`" if protocol in _DRIVERS else str(error)
        raise DatasetError(f"reading {protocol}:// needs a driver: {advice}") from error
    except (TypeError, ValueError) as error:
        raise DatasetError(f"cannot open {names.shorten(protocol)} paths: {error}") from error
