"""`rolloutd video`."""

import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import click

from rolloutd.cli.exporting import comma_list, exiting_on_sigterm, open_dataset, open_target
from rolloutd.cli.printing import counted, print_lines, progress
from rolloutd.cli.reading import paths_and_credentials, union_flag
from rolloutd.config import Output
from rolloutd.errors import UsageError

_MAX_ID_LENGTH = 60


@click.command("video")
@paths_and_credentials
@click.option("--episode", metavar="ID", help="The episode with this eps_id.")
@click.option("--best", is_flag=True, help="The whole episode with the highest return.")
@click.option("--latest", is_flag=True, help="The whole episode that ended last.  [default]")
@click.option("--output", "-o", metavar="FILE", help="A local file.  [default: episode-ID.mp4]")
@click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")
@click.option("--fps", type=click.FloatRange(0.1, 1000), default=30, show_default=True, help="Steps a second.")
@click.option("--columns", metavar="A,B", type=comma_list, help="Only these images, such as obs.top, in this order.")
@click.option("--whole-stacks", is_flag=True, help="Show all frames of a stack, and not only the newest.")
@click.option("--module", metavar="ID", help="For multi-agent data.  [default: the first with images]")
@click.option("--agent", metavar="ID", help="For multi-agent data.  [default: the episode's first]")
@click.option("--having", metavar="A,B", type=comma_list, help="Only the rows that have these columns.")
@union_flag
def command(
    paths: Sequence[str],
    storage_options: dict[str, Any],
    episode: str | None,
    best: bool,
    latest: bool,
    output: str | None,
    overwrite: bool,
    fps: float,
    columns: list[str] | None,
    whole_stacks: bool,
    module: str | None,
    agent: str | None,
    having: list[str] | None,
    union: bool,
) -> None:
    """Write an episode as an MP4, with its cameras side by side.

    PATH is a stream's folder, a file, a glob or a URL. Each frame shows a step's images, its number, its reward and
    the return so far.
    """
    from rolloutd.export.video import choosing
    from rolloutd.export.video.rendering import Renderer

    if (episode is not None) + best + latest > 1:
        raise click.UsageError("give only one of --episode, --best and --latest")
    if output is not None and ("://" in output or not output.lower().endswith(".mp4")):
        raise click.UsageError("--output is a local file whose name ends in .mp4")
    notes: list[str] = []
    with exiting_on_sigterm(), progress() as stages:
        dataset = choosing.one_module(open_dataset(paths, storage_options, module, having or [], union), notes)
        cameras = choosing.cameras(next(iter(dataset.tables.values())), columns)
        footage = choosing.footage(dataset, episode, best, agent, notes)
        file = Path(output or _default_name(footage.episode)).expanduser()
        if file.exists() and not overwrite:
            raise UsageError(f"{file} exists; choose another --output, or replace it with --overwrite")
        target = open_target(paths, Output(path=str(file.absolute().parent)), storage_options, is_new=False)
        with target.open():
            renderer = Renderer(dataset, footage, cameras, whole_stacks, notes)
            rate = Fraction(fps).limit_denominator(1001)
            renderer.write(target.stage(file.name), rate, stages("Encoding", len(footage.rows)))
            if overwrite:
                file.unlink(missing_ok=True)
            target.finish(file.name)
    shown = "all rows" if footage.episode is None else f"episode {footage.episode}"
    total = "" if footage.rewards is None else f", with a return of {footage.rewards.sum():g}"
    length = f"{counted(len(footage.rows), 'step')} at {fps:g} fps{total}"
    print_lines([f"Wrote {shown} to {file}: {length}. It shows {', '.join(cameras)}.", *notes])


def _default_name(episode: str | None) -> str:
    """An id can be any text, so only its plain characters go into a file's name."""
    return "rows.mp4" if episode is None else f"episode-{re.sub(r'[^A-Za-z0-9_-]', '_', episode)[:_MAX_ID_LENGTH]}.mp4"
