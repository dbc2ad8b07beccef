"""What the publisher needs of a place that takes files. One contract test runs over every kind."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from rolloutd.table.storage import Storage


class StagedFileError(Exception):
    """The staged file is gone, or its sync has failed and would prove nothing if it passed now. Encode it again."""


class Store(Storage, Protocol):
    """A store takes whole paths or URLs. Every method blocks, and raises `OSError` or `StoreError` on failure.

    An error's text is one line with no secret in it. A missing bucket is a failure, and is never created.
    """

    def put(self, staged: str, url: str, progress: Callable[[int], None]) -> None:
        """Make a local file visible at `url`, whole and durably, or not at all.

        Raises `FileExistsError`, and changes nothing, if something is there already. `progress` is told
        how many bytes have gone so far.
        """

    def remove(self, folder: str, files: Sequence[str]) -> None:
        """Delete these files of a folder, durably. One that is gone already is no error."""

    def make_durable(self, url: str) -> None:
        """Make durable a file that an earlier `put`, which did not return, has left at `url`."""

    def lock(self, folder: str) -> AbstractContextManager[None]:
        """Keep other daemons from publishing into the folder, where the store has a way to."""
