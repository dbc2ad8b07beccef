"""A run of numbered files, each cut once it has enough data."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain, count
from pathlib import Path
from typing import Any, TypeVar

from rolloutd.export.target import ExportTarget

_T = TypeVar("_T")


def write_parts(
    target: ExportTarget,
    folder: str,
    suffix: str,
    items: Iterable[_T],
    size: Callable[[_T], int],
    open_writer: Callable[[Path], Any],
) -> None:
    """A writer has `write(item)` and `close()`. No file is empty."""
    remaining = iter(items)
    for number, first in zip(count(), remaining):
        name = f"{folder}/part-{number:06d}{suffix}".lstrip("/")
        with closing(open_writer(target.stage(name))) as writer:
            for item in up_to(target.max_file_size, chain([first], remaining), size):
                writer.write(item)
        target.finish(name)


def up_to(limit: int, items: Iterator[_T], size: Callable[[_T], int]) -> Iterator[_T]:
    """The next items, the last of them being the one that reaches `limit`."""
    for item in items:
        yield item
        limit -= size(item)
        if limit <= 0:
            return
