"""Where an export goes. Its files are made out of sight, and appear only whole."""

import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import TypeVar

from rolloutd.config import Output, redact_url
from rolloutd.errors import StoreError, UsageError
from rolloutd.names import shorten
from rolloutd.output.store import StagedFileError
from rolloutd.output.stores.portable import PortableStore
from rolloutd.output.stores.remote import RemoteStore
from rolloutd.table.listing import stream_folder
from rolloutd.table.location import Place

_T = TypeVar("_T")

_STAGING = ".rolloutd-export-"


class ExportTarget:
    """A folder gets all its files at the end, so a failure leaves none.

    An object store gets each when it is finished, so the local disk need hold only one.
    """

    def __init__(self, output: Output) -> None:
        self.path = output.path
        self.shown = redact_url(output.path)
        self.files = 0
        self.max_file_size = output.max_file_size
        self._is_local = "://" not in output.path
        options, owner = output.storage_options, secrets.token_hex(8)
        self._store = PortableStore() if self._is_local else RemoteStore(self.path, options, output.timeout, owner)
        self._staging = Path()
        self._waiting: list[str] = []

    def check_outside(self, sources: Sequence[Place], own: Place) -> None:
        """`own` is the output, spelt as the sources are."""
        for source in sources:
            if _lies_in(own, source):
                raise UsageError(
                    f"{self.shown} lies inside {redact_url(str(source))}, where the export would be read as more "
                    "data; choose an --output outside it"
                )

    def check_empty(self) -> None:
        with self._writing():
            listing = self._store.list(self.path)
        if there := sorted(listing.files + listing.folders):
            raise UsageError(
                f"{self.shown} is not empty: it holds {shorten(there)}. An export replaces nothing, "
                "so choose a new --output, or empty this one"
            )

    @contextmanager
    def open(self) -> Iterator[None]:
        with self._writing():
            # Files are staged on the output's own filesystem, from where they can be linked into place.
            nearest = next(p for p in Path(self.path, "_").parents if p.exists()) if self._is_local else None
            with tempfile.TemporaryDirectory(prefix=_STAGING, dir=nearest) as staging:
                self._staging = Path(staging)
                yield
                self._publish()

    def parts(
        self, folder: str, suffix: str, items: Iterable[_T], size: Callable[[_T], int]
    ) -> Iterator[tuple[Path, Iterator[_T]]]:
        """Where to write each of a run of numbered files, and the items that fill it. No file is empty."""
        remaining = iter(items)
        for number, first in enumerate(remaining):
            name = f"{folder}/part-{number:06d}{suffix}".lstrip("/")
            yield self.stage(name), up_to(self.max_file_size, chain([first], remaining), size)
            self.finish(name)

    def stage(self, name: str) -> Path:
        """Where to write the file that is to be `name` in the output."""
        path = self._staging / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def finish(self, name: str) -> None:
        self._waiting.append(name)
        if not self._is_local:
            self._publish()

    def _publish(self) -> None:
        for name in self._waiting:
            self._store.put(str(self._staging / name), f"{self.path}/{name}", lambda done: None)
            (self._staging / name).unlink(missing_ok=True)
            self.files += 1
        self._waiting.clear()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, StagedFileError) as error:
            raise StoreError(
                f"cannot export to {self.shown}: {error}; mend that, or choose another --output"
            ) from error


def up_to(limit: int, items: Iterator[_T], size: Callable[[_T], int]) -> Iterator[_T]:
    """The next items, the last of them being the one that reaches `limit`."""
    for item in items:
        yield item
        limit -= size(item)
        if limit <= 0:
            return


def _lies_in(output: Place, source: Place) -> bool:
    if output.filesystem.get().protocol != source.filesystem.get().protocol:
        return False
    path, pattern = PurePosixPath(output.target().path), stream_folder(source.target()).path
    return any(str(folder) == pattern or fnmatchcase(str(folder), pattern) for folder in (path, *path.parents))
