"""`rolloutd export`."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

import click

from rolloutd.cli.exporting import comma_list, exiting_on_sigterm, open_dataset, open_target
from rolloutd.cli.lerobot_flags import lerobot_flags
from rolloutd.cli.options import parsed
from rolloutd.cli.printing import counted, print_lines, progress
from rolloutd.cli.reading import paths_and_credentials, union_flag
from rolloutd.config import Output
from rolloutd.config.rules import output_path
from rolloutd.errors import DatasetError
from rolloutd.export.lerobot.options import LeRobotOptions
from rolloutd.units import parse_size

# Each format's module has a `write(job, target)`. LeRobot's also takes `options`.
_FORMATS = {
    "json": "rolloutd.rllib.exporting.to_json",
    "episodes": "rolloutd.rllib.exporting.to_episodes",
    "parquet": "rolloutd.rllib.exporting.to_parquet",
    "minari": "rolloutd.export.to_minari",
    "lerobot": "rolloutd.export.lerobot.writing",
}


@click.command("export")
@paths_and_credentials
@click.option("--format", "kind", type=click.Choice(list(_FORMATS)), required=True)
@click.option(
    "--output", "-o", metavar="PATH", required=True, callback=parsed(output_path), help="A new folder or URL."
)
@click.option("--module", metavar="ID", help="Only this module of multi-agent data, as single-agent data.")
@click.option(
    "--columns", metavar="A,B", type=comma_list, help="Only these, such as obs.state, and those that a format needs."
)
@click.option("--having", metavar="A,B", type=comma_list, help="Only the rows that have these columns.")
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
    type=comma_list,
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
@lerobot_flags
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
    lerobot: LeRobotOptions | None,
) -> None:
    """Write a dataset in a trainer's format.

    PATH is a stream's folder, a file, a glob or a URL. Discarded episodes are left out.

    \b
    json      RLlib's JSON lines, with the modules of multi-agent data joined again
    episodes  RLlib's episode files, each episode whole, as MARWIL needs them
    parquet   A step a row, with full new_obs and with tensors for byte cells
    minari    A Minari dataset
    lerobot   A LeRobot dataset of version 3, with cameras as video; needs --fps
    """
    from rolloutd.export.job import Job

    if compress_columns is not None and kind != "json":
        raise click.UsageError("--compress-columns is for --format json")
    if flatten and lerobot:
        raise click.UsageError("--flatten is not for --format lerobot; join columns with --map FEATURE=A,B")
    write = import_module(_FORMATS[kind]).write
    write = partial(write, options=lerobot) if lerobot else write
    target = open_target(paths, Output(path=output, max_file_size=max_file_size), storage_options)
    with exiting_on_sigterm(), progress() as stages, target.open():
        keep = None if incomplete is None else incomplete == "keep"
        dataset = open_dataset(paths, storage_options, module, having or [], union)
        job = Job(dataset, stages, columns, flatten, keep, compress_columns)
        write(job, target)
        if not job.rows:
            raise DatasetError(" ".join(["no samples are left to export.", *job.notes]))
    summary = f"Exported {counted(job.rows, 'sample')} to {target.shown}, in {counted(target.files, 'file')}."
    print_lines([summary, *job.notes])
