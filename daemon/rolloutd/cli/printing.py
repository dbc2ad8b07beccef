"""How the verbs print: results, tables, warnings and progress."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import click

from rolloutd.cli.logs import printable
from rolloutd.progress import Stages, no_progress


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def warn(message: object) -> None:
    # The progress bar replaces `sys.stderr` while it shows, and prints these lines above itself.
    print(f"Warning: {printable(str(message))}", file=sys.stderr)


def print_lines(lines: Iterable[str]) -> None:
    click.echo("\n".join(printable(line).rstrip() for line in lines))


def print_json(value: object) -> None:
    """Strict, and all ASCII, so that it cannot steer a terminal either."""
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """A table. `sides` has `<` or `>` for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(f"{c:{side}{width}}" for c, side, width in zip(row, sides, widths, strict=True)) for row in cells]


@contextmanager
def progress() -> Iterator[Stages]:
    """One bar on a terminal, which each stage takes over and which is gone at the end. Any thread may advance it."""
    # Rich's own test for a terminal gives way to variables such as FORCE_COLOR, which CI sets for its logs.
    if not sys.stderr.isatty():
        yield no_progress
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Finding files", total=None)

        def start(title: str, total: float) -> Callable[[float], None]:
            bar.reset(task, description=title, total=total)
            return partial(bar.advance, task)

        yield start
