"""The little that is asked of a filesystem to find and open a table's files, and the answers that rest on it.

Two kinds of object provide it. Readers have `location.Filesystem`, which takes any filesystem of fsspec or pyarrow and
survives forks and pickling. Whatever publishes has an `output.store.Store`, which adds a limit on every wait and never
takes a missing bucket for an empty folder. Neither can keep the other's promises, so they share this module instead.
"""

import os
import posixpath
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple, Protocol

from rolloutd.errors import DatasetError
from rolloutd.formats.metadata import ForeignFileError
from rolloutd.formats.registry import FORMATS, PARQUET, FileReader, format_of
from rolloutd.table.names import FileName, is_data_file, is_module_folder

# On an object store each footer is a round trip, so this many are read at a time.
FOOTER_THREADS = 16


class Cloud(NamedTuple):
    """`name` is that of rolloutd's extra and of the module in output/stores/. `package` is fsspec's driver."""

    name: str
    package: str


# The keys are the protocols of URLs.
CLOUDS = {
    **dict.fromkeys(("s3", "s3a"), Cloud("s3", "s3fs")),
    **dict.fromkeys(("gs", "gcs"), Cloud("gcs", "gcsfs")),
    **dict.fromkeys(("az", "abfs", "abfss"), Cloud("azure", "adlfs")),
}


class Listing(NamedTuple):
    """The names in a folder."""

    files: list[str]
    folders: list[str]

    @property
    def data_files(self) -> list[str]:
        return sorted(filter(is_data_file, self.files))

    @property
    def module_folders(self) -> list[str]:
        return sorted(filter(is_module_folder, self.folders))

    @property
    def is_stream(self) -> bool:
        return bool(self.module_folders or self.data_files)


class Storage(Protocol):
    def list(self, folder: str) -> Listing:
        """The listing is empty if the folder does not exist."""

    def open(self, url: str) -> AbstractContextManager[Any]:
        """A seekable binary file. Raises `FileNotFoundError` if there is none."""


def list_local(folder: str) -> Listing:
    listing = Listing([], [])
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            (listing.folders if entry.is_dir() else listing.files).append(entry.name)
    return listing


def data_files(storage: Storage, folder: str) -> list[str]:
    """The paths of the data files in a stream's or a table's folder, those of its modules included."""
    listing = storage.list(folder)
    paths = [posixpath.join(folder, name) for name in listing.data_files]
    for module in (posixpath.join(folder, name) for name in listing.module_folders):
        paths += [f"{module}/{name}" for name in storage.list(module).data_files]
    return paths


def open_reader(source: Any, url: str) -> FileReader:
    """Raises `ForeignFileError` for a file that something else wrote. An unknown suffix stands for Parquet."""
    try:
        return (format_of(url) or PARQUET).reader(source, url)
    except ForeignFileError as error:
        name = FileName.parse(posixpath.basename(url))
        if name is None or not FORMATS[name.format].needs_own_name:
            raise
        raise DatasetError(
            f"{url} is damaged: it has lost its footer, so it was cut short or edited; "
            "under another name it reads as RLlib's"
        ) from error
