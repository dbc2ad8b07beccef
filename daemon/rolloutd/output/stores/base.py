"""What `RemoteStore` needs of a driver."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import fsspec

from rolloutd.formats.registry import PARQUET, format_of
from rolloutd.output.stores.upload import Upload


def content_type(url: str) -> str:
    return (format_of(url) or PARQUET).media_type


class ObjectExistsError(Exception):
    """There is an object at the URL of an upload."""


@dataclass(frozen=True)
class DriverSettings:
    """`owner` tells this daemon's unfinished uploads from those of others."""

    root: str
    options: Mapping[str, Any]
    timeout: float
    owner: str

    def arguments(self, **overrides: Any) -> dict[str, Any]:
        """The arguments for a new fsspec filesystem that caches nothing."""
        return {**self.options, **overrides, "use_listings_cache": False, "skip_instance_cache": True}

    def filesystem(self, **overrides: Any) -> Any:
        """It blocks, since some filesystems look for credentials at once."""
        return fsspec.url_to_fs(self.root, **self.arguments(**overrides))[0]


class Driver(Protocol):
    """Runs on one asyncio loop. A call may be cancelled at any point, and may raise anything."""

    def names(self, folder: str) -> AsyncIterator[str]:
        """The names in a folder, those of folders with a slash at the end. Raises if there is no such bucket."""

    async def size(self, url: str) -> int | None:
        """None if there is no such object, or no such bucket."""

    async def read(self, url: str, start: int, stop: int) -> bytes:
        """A range of an object, which is not empty."""

    async def create(self, url: str, upload: Upload) -> None:
        """Make the whole object visible, or nothing. Raises `ObjectExistsError` rather than replace one."""

    async def delete(self, url: str) -> None:
        """An object that is gone already is no error."""

    async def close(self) -> None:
        """Close its connections. No call is running, and none follows."""
