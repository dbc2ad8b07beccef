"""What `export` and `video` share: their source, their output, and cleaning up after a signal."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from rolloutd.config import Output
from rolloutd.errors import DatasetError, UsageError
from rolloutd.names import shorten

if TYPE_CHECKING:
    from rolloutd.dataset.dataset import Dataset
    from rolloutd.export.target import ExportTarget


def comma_list(text: str) -> list[str]:
    return [] if text == "none" else [name.strip() for name in text.split(",") if name.strip()]


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """SIGTERM raises `SystemExit`, so that the unfinished files are deleted on the way out."""
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def open_target(paths: Sequence[str], output: Output, options: dict[str, Any], is_new: bool = True) -> "ExportTarget":
    """The options are the output's too, unless they are for a source in another kind of store."""
    from rolloutd.export.target import ExportTarget
    from rolloutd.table.location import resolve

    if "://" in output.path:
        from rolloutd.output.stores.drivers import kind

        if all(kind(path) in (kind(output.path), "file") for path in paths if "://" in path):
            output = replace(output, storage_options=options)
    (own,) = resolve(output.path, output.storage_options)
    target = ExportTarget(output)
    target.check_outside(resolve(paths, options), own)
    if is_new:
        target.check_empty()
    return target


def open_dataset(
    paths: Sequence[str], options: dict[str, Any], module: str | None, having: list[str], union: bool
) -> "Dataset":
    from rolloutd.dataset.dataset import Dataset

    dataset = Dataset(paths, options, union=union)
    if module is not None and module not in dataset.tables:
        known = f"its modules are {dataset.modules}" if dataset.modules else "leave --module out"
        raise UsageError(f"the dataset has no module {shorten(module)}; {known}")
    dataset = dataset[module] if module is not None and dataset.modules else dataset
    if not len(dataset):
        raise DatasetError("no samples are left to export, since every episode is labelled discard=True")
    if having and not len(dataset := dataset.having(*having)):
        raise DatasetError(f"no samples are left to export, since no row has all of the columns {shorten(having)}")
    return dataset
