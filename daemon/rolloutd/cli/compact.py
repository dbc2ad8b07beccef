"""`rolloutd compact`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from rolloutd.cli.printing import counted, print_json, print_lines, progress
from rolloutd.cli.reading import json_flag
from rolloutd.cli.upkeep import files_changed, stream_and_settings
from rolloutd.config import Output

if TYPE_CHECKING:
    from rolloutd.upkeep.inventory import Inventory


@click.command("compact")
@stream_and_settings("max_num_samples_per_file", "max_file_size", "compression")
@json_flag
def command(inventory: "Inventory", output: Output, as_json: bool) -> None:
    """Join a stream's small files, of labels too. No row, run, label or space changes.

    PATH is a stream's folder or URL. Daemons may go on writing, and datasets may stay open. After an interruption,
    run it again.
    """
    from rolloutd.upkeep.compaction import compact

    with progress() as stages:
        outcome = compact(inventory, output, stages)
    if as_json:
        print_json(asdict(outcome))
    elif outcome.removed_files:
        print_lines([files_changed(outcome)])
    else:
        print_lines([f"Nothing to join among {counted(len(inventory.files), 'file')}."])
