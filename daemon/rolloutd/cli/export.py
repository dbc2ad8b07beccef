"""`rolloutd export`."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from rolloutd.cli.options import parsed
from rolloutd.cli.printing import counted, print_lines, progress
from rolloutd.cli.reading import paths_and_credentials, union_flag
from rolloutd.config import Output
from rolloutd.config.rules import output_path
from rolloutd.errors import DatasetError, UsageError
from rolloutd.names import shorten
from rolloutd.units import parse_size

if TYPE_CHECKING:
    from rolloutd.dataset.dataset import Dataset
    from rolloutd.export.target import ExportTarget

# Each format's module has a `write(job, target)`.
_FORMATS = {
    "json": "rolloutd.rllib.exporting.to_json",
    "episodes": "rolloutd.rllib.exporting.to_episodes",
    "parquet": "rolloutd.rllib.exporting.to_parquet",
    "minari": "rolloutd.export.to_minari",
}


def _names(text: str) -> list[str]:
    return [] if text == "none" else [name.strip() for name in text.split(",") if name.strip()]


@click.command("export")
@paths_and_credentials
@click.option("--format", "kind", type=click.Choice(list(_FORMATS)), required=True)
@click.option(
    "--output", "-o", metavar="PATH", required=True, callback=parsed(output_path), help="A new folder or URL."
)
@click.option("--module", metavar="ID", help="Only this module of multi-agent data, as single-agent data.")
@click.option("--columns", metavar="A,B", type=_names, help="Only these, and those that a format needs.")
@click.option("--having", metavar="A,B", type=_names, help="Only the rows that have these columns.")
@union_flag
@click.option("--flatten", is_flag=True, help="Make each observation one float32 vector.")
@click.option(
    "--incomplete",
    type=click.Choice(["keep", "skip"]),
    help="For episodes that are unfinished or have holes.  [default: keep for json and parquet, else skip]",
)
@click.option(
    "--compress-columns",
    metavar="A,B",
    type=_names,
    help="The columns to pack in json, or none.  [default: obs,new_obs]",
)
@click.option(
    "--max-file-size",
    metavar="SIZE",
    default="256MiB",
    show_default=True,
    callback=parsed(parse_size),
    help="Begin a new file after this much data, before Parquet's compression.",
)
def command(
    paths: Sequence[str],
    storage_options: dict[str, Any],
    kind: str,
    output: str,
    module: str | None,
    columns: list[str] | None,
    having: list[str] | None,
    union: bool,
    flatten: bool,
    incomplete: str | None,
    compress_columns: list[str] | None,
    max_file_size: int,
) -> None:
    """Write a dataset in a trainer's format.

    PATH is a stream's folder, a file, a glob or a URL. Discarded episodes are left out.

    \b
    json      RLlib's JSON lines, with the modules of multi-agent data joined again
    episodes  RLlib's episode files, each episode whole, as MARWIL needs them
    parquet   A step a row, with full new_obs and with tensors for byte cells
    minari    A Minari dataset
    """
    from rolloutd.export.job import Job

    if compress_columns is not None and kind != "json":
        raise click.UsageError("--compress-columns is for --format json")
    write = import_module(_FORMATS[kind]).write
    target = _target(paths, Output(path=output, max_file_size=max_file_size), storage_options)
    with _exiting_on_sigterm(), progress() as stages, target.open():
        keep = None if incomplete is None else incomplete == "keep"
        dataset = _dataset(paths, storage_options, module, having or [], union)
        job = Job(dataset, stages, columns, flatten, keep, compress_columns)
        write(job, target)
        if not job.rows:
            raise DatasetError(" ".join(["no samples are left to export.", *job.notes]))
    summary = f"Exported {counted(job.rows, 'sample')} to {target.shown}, in {counted(target.files, 'file')}."
    print_lines([summary, *job.notes])


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """SIGTERM raises `SystemExit`, so that the unfinished files are deleted on the way out."""
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _target(paths: Sequence[str], output: Output, options: dict[str, Any]) -> "ExportTarget":
    """The options are the output's too, unless they are for a source in another kind of store."""
    from rolloutd.export.target import ExportTarget
    from rolloutd.table.location import resolve

    if "://" in output.path:
        from rolloutd.output.stores.drivers import kind

        if all(kind(path) in (kind(output.path), "file") for path in paths if "://" in path):
            output = replace(output, storage_options=options)
    (own,) = resolve(output.path, output.storage_options)
    target = ExportTarget(output)
    target.check(resolve(paths, options), own)
    return target


def _dataset(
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
