"""`rolloutd drop`."""

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import click

from rolloutd import names
from rolloutd.cli import options
from rolloutd.cli.printing import aligned, counted, print_json, print_lines, progress, warn
from rolloutd.cli.reading import json_flag
from rolloutd.cli.upkeep import files_changed, stream_and_settings
from rolloutd.config import Output
from rolloutd.config.rules import parse_age
from rolloutd.errors import UsageError
from rolloutd.units import format_size

if TYPE_CHECKING:
    from rolloutd.columns.steps import IdSet
    from rolloutd.upkeep.dropping import Selection
    from rolloutd.upkeep.inventory import Inventory

_age = options.parsed(lambda text: None if text is None else parse_age(text))


@click.command("drop")
@click.option(
    "--run", "runs", multiple=True, type=int, metavar="ID", help="A run, as inspect lists it; may be repeated."
)
@click.option("--older-than", metavar="AGE", callback=_age, help="Rows written longer ago than this, such as 30d.")
@click.option("--discarded", is_flag=True, help="The episodes that are labelled discard=True.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@stream_and_settings("compression")
@json_flag
def command(
    inventory: "Inventory",
    output: Output,
    runs: Sequence[int],
    older_than: float | None,
    discarded: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Remove rows from a stream for good. It shows what would go, and asks.

    PATH is a stream's folder or URL. Only rows that are published by now can go. After an interruption, run it again.
    """
    from rolloutd.upkeep import dropping

    if bool(runs) + (older_than is not None) + discarded != 1:
        raise click.UsageError("say what to drop with one of --run, --older-than and --discarded")
    conditions, what = list(map(dropping.of_run, runs)), {}
    if older_than is not None:
        moment = datetime.fromtimestamp(seconds := time.time() - older_than, UTC)
        conditions = [dropping.written_before(int(seconds * 1e9))]
        what[conditions[0].reason] = f"written before {moment:%Y-%m-%d %H:%M:%S} UTC"
    elif discarded:
        conditions = [dropping.of_episodes(_discarded(inventory, output))]
    with ExitStack() as bars:
        stages = [bars.enter_context(progress())]

        def confirm(chosen: "Selection") -> bool:
            bars.close()
            _check_runs(inventory, runs)
            if chosen.plan.files:
                click.echo("\n".join(_preview(chosen, what)), err=as_json)
                if not (yes or _ask()):
                    return False
            stages[0] = bars.enter_context(progress())
            return True

        outcome = dropping.drop(inventory, conditions, output, confirm, lambda *stage: stages[0](*stage))
    if outcome is None:
        raise click.ClickException("nothing was dropped; answer y, or give --yes")
    if inventory.unreadable:
        warn(f"rows that should go may remain in {counted(len(inventory.unreadable), 'file')} that cannot be read")
    if as_json:
        print_json(asdict(outcome))
    elif outcome.removed_files:
        print_lines([f"Dropped {counted(outcome.dropped_rows, 'row')}. {files_changed(outcome)}"])
    else:
        print_lines(["Nothing to drop."])


def _discarded(inventory: "Inventory", output: Output) -> "IdSet":
    from rolloutd.dataset.catalog import Catalog
    from rolloutd.table.location import resolve

    folders = inventory.folders
    return Catalog(resolve(folders.url, None if folders.is_local else output.storage_options)).refreshed().labels.hidden


def _check_runs(inventory: "Inventory", runs: Sequence[int]) -> None:
    from rolloutd.upkeep.dropping import of_run

    known = {run for file in inventory.files if not file.is_labels for run in file.runs}
    for run in runs:
        if run not in known and of_run(run).reason not in inventory.folders.record().removals:
            raise UsageError(
                f"{inventory.folders.shown} has no published row of run {run}; "
                f"its runs are {names.shorten(sorted(known), 300)}"
            )


def _preview(chosen: "Selection", what: dict[str, str]) -> list[str]:
    plan, table = chosen.plan, [("ROWS", "TO DROP")]
    table += [(f"{rows.count():,}", what.get(reason, reason)) for reason, rows in chosen.rows.items()]
    whole = f"{counted(len(plan.removals), 'file')} ({format_size(sum(file.size for file in plan.removals))})"
    return [
        *map(str.rstrip, aligned(table, "><")),
        f"This removes {whole}, and rewrites {counted(len(plan.rewrites), 'file')}.",
    ]


def _ask() -> bool:
    try:
        return click.confirm("Drop them for good?", err=True)
    except click.Abort:  # There is no input, as in a script.
        print(file=sys.stderr)
        return False
