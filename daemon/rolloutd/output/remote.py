"""Publishing to an object store through fsspec."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import fsspec

from rolloutd.errors import ConfigError
from rolloutd.output.store import Listing


def check_driver(url: str) -> None:
    protocol = url.partition("://")[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"output.path needs an fsspec driver for {protocol}://: {error}") from error


class RemoteStore:
    def __init__(self, root: str, storage_options: dict[str, Any], timeout: float) -> None:
        options = {"use_listings_cache": False, "skip_instance_cache": True} | storage_options
        self._fs = fsspec.url_to_fs(root, **options)[0]

    def list(self, folder: str) -> Listing:
        listing = Listing([], [])
        try:
            entries = self._fs.ls(folder, detail=True)
        except FileNotFoundError:
            return listing
        for entry in entries:
            name = entry["name"].rstrip("/").rpartition("/")[2]
            (listing.folders if entry["type"] == "directory" else listing.files).append(name)
        return listing

    def open(self, url: str) -> AbstractContextManager[Any]:
        file: AbstractContextManager[Any] = self._fs.open(url, "rb")
        return file

    def put(self, staged: str, url: str, progress: Callable[[int], None]) -> None:
        self._fs.put_file(staged, url, mode="create")

    def settle(self, url: str) -> None:
        """An object that can be seen is durable."""

    def guard(self, folder: str) -> AbstractContextManager[None]:
        return nullcontext()
