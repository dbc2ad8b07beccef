"""Progress on standard error, where that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rolloutd.dataset.inspect.statistics import Stages


@contextmanager
def progress() -> Iterator["Stages"]:
    """One bar, which each stage takes over and which is gone at the end. Any thread may advance it."""
    # Rich's own test for a terminal gives way to variables such as FORCE_COLOR, which CI sets for its logs.
    if not sys.stderr.isatty():
        yield lambda title, total: lambda amount: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Finding files", total=None)

        def start(title: str, total: float) -> Callable[[float], None]:
            bar.reset(task, description=title, total=total)
            return partial(bar.advance, task)

        yield start
