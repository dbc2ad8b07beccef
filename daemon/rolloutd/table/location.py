"""Where a reader's files are: the paths and filesystems that a caller gives."""

import glob
import importlib
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import fsspec
import pyarrow as pa
import pyarrow.fs
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem

from rolloutd import names
from rolloutd.errors import DatasetError, Error, UsageError
from rolloutd.formats.footers import MAGIC
from rolloutd.formats.metadata import ForeignFileError
from rolloutd.formats.registry import SUFFIXES, FileReader
from rolloutd.table.storage import CLOUDS, Listing, list_local, open_reader

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Sequence[PathLike]

# RLlib has its own name for one of fsspec's protocols.
_PROTOCOLS = {"abs": "az"}
_GCS = ("gs", "gcs")
_GCS_GENERATION = re.compile(r"(#|[?&]generation=)\d+$")


class UnreadableError(DatasetError):
    """The filesystem has failed, which says nothing about the data."""


class MissingFileError(UnreadableError):
    """A file has gone since it was listed."""


class DroppedRowsError(MissingFileError):
    """Rows have been removed on purpose since their file was listed."""


class Filesystem:
    """The readers' `Storage`: an fsspec filesystem that also works after a fork, which the asynchronous ones do not."""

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

    def list(self, folder: str) -> Listing:
        listing, fs = Listing([], []), self.get()
        fs.invalidate_cache()
        with suppress(FileNotFoundError, NotADirectoryError):
            if self.is_local:
                return list_local(folder)
            for entry in fs.ls(folder, detail=True):
                # Some stores list a folder among its own entries.
                if (path := entry["name"].rstrip("/")) != folder:
                    is_folder = entry["type"] == "directory" or (entry.get("islink") and fs.isdir(path))
                    (listing.folders if is_folder else listing.files).append(posixpath.basename(path))
        return listing

    def open(self, url: str) -> Any:
        if self.is_local:
            return pa.OSFile(url)
        return self.get().open(url, "rb", **({"cache_type": "none"} if self._fs.async_impl else {}))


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
    def parent(self) -> "Place":
        return Place(self.filesystem, posixpath.dirname(self.path))

    def child(self, name: str) -> "Place":
        return Place(self.filesystem, posixpath.join(self.path, name))

    def at(self, path: str) -> "Place":
        return Place(self.filesystem, path.rstrip("/"))

    @contextmanager
    def reaching(self) -> Iterator[Any]:
        """Give fsspec's filesystem, and turn its driver's errors into ours."""
        try:
            yield self.filesystem.get()
        except Exception as error:
            # A format's reader may have reported the loss of an object as damage.
            is_missing = isinstance(error, FileNotFoundError) or isinstance(error.__cause__, FileNotFoundError)
            if is_missing and not (self.filesystem.is_local and os.path.lexists(self.path)):
                raise MissingFileError(
                    f"cannot read {self}: it has gone since it was listed; open the path again"
                ) from error
            if isinstance(error, Error | MemoryError):
                raise
            raise UnreadableError(f"cannot read {self}: {str(error) or type(error).__name__}") from error

    def open(self) -> Any:
        with self.reaching():
            return self.filesystem.open(self.path)

    @contextmanager
    def reader(self) -> Iterator[FileReader]:
        with self.open() as source, self.reaching():
            # A name that the caller gives may end in anything.
            if not self.name.endswith(SUFFIXES) and source.read(len(MAGIC)) != MAGIC:
                raise ForeignFileError(f"{self} was not written by rolloutd; move it out of the dataset's folder")
            yield open_reader(source, str(self))

    def listing(self) -> Listing:
        with self.reaching():
            return self.filesystem.list(self.path)

    def expand(self) -> tuple[list["Place"], list["Place"]]:
        """The files and the folders that a pattern matches. Any other path is itself, as a file or else as a folder."""
        with self.reaching() as fs:
            fs.invalidate_cache()
            if fs.isfile(self.path):
                return [self], []
            if not glob.has_magic(self.path) or fs.exists(self.path):
                return [], [self]
            is_folder = {self.at(match): fs.isdir(match) for match in sorted(fs.glob(self.path))}
        return [match for match in is_folder if not is_folder[match]], list(filter(is_folder.get, is_folder))

    def target(self) -> "Place":
        """Where this really is, if it or a folder above it is a symbolic link."""
        return self.at(_slashed(os.path.realpath(self.path))) if self.filesystem.is_local else self

    def why_empty(self) -> DatasetError:
        when = "A stream's files appear when they are full or old, or on `writer.publish()` or `rolloutd publish`"
        if streams := sorted(name for name in self.listing().folders if not name.startswith(".") and "@" not in name):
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
            # fsspec's URL parser is avoided, since it gives a meaning to "::" in a folder's name.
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
    """This class speaks only HTTP. gcsfs's default one starts gRPC, after which forked processes crash."""
    return importlib.import_module("gcsfs.core").GCSFileSystem(**options)


@contextmanager
def _driver(protocol: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        advice = f"run `pip install {CLOUDS[protocol].package}`" if protocol in CLOUDS else str(error)
        raise DatasetError(f"reading {protocol}:// needs a driver: {advice}") from error
    except (TypeError, ValueError) as error:
        raise DatasetError(f"cannot open {names.shorten(protocol)} paths: {error}") from error
