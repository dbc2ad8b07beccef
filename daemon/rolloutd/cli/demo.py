"""`rolloutd demo`."""

import functools
import os
import time

import click
import numpy as np

import rolloutd
from rolloutd.cli.child import ChildDaemon, child_daemon, unwind_on_signals
from rolloutd.cli.printing import counted
from rolloutd.cli.workers import Workers, start_workers
from rolloutd.errors import ColumnError
from rolloutd.units import format_size

_STREAM = "demo/cartpole"
_PROCESSES = 2


@click.command("demo")
@click.option("--output", default="rollouts", show_default=True, metavar="PATH", help="A folder for the files.")
@click.option("--steps", default=60_000, show_default=True, type=click.IntRange(1), help="Steps for each process.")
def command(output: str, steps: int) -> None:
    """Record CartPole from two processes through a real daemon."""
    unwind_on_signals()
    folder = os.path.join(output, _STREAM)
    flags = ("--output", output, "--max-num-samples-per-file", "50000", "--metrics", "127.0.0.1:0")
    with child_daemon(None, *flags) as daemon:
        click.echo(f"A daemon is listening on {daemon.address}, with metrics at {daemon.status().metrics}.")
        click.echo(f"{_PROCESSES} processes play CartPole, each with rolloutd.record(env, {_STREAM!r}).\n")
        began = time.monotonic()
        jobs = [functools.partial(_play, daemon.address, seed, steps) for seed in range(_PROCESSES)]
        try:
            with start_workers(jobs) as players:
                _watch(daemon, players, _PROCESSES * steps)
        except ColumnError as error:
            raise ColumnError(
                f"{folder} holds other data than the demo's; move it away, or give another --output.\n"
                f"In detail: {error}"
            ) from error
        (stream,) = daemon.status().streams
    click.echo(
        f"\nWrote {stream.published_samples:,} samples in {time.monotonic() - began:.1f} s: "
        f"{counted(stream.published_files, 'file')}, {format_size(stream.published_bytes)}."
    )
    _show(folder)


def _watch(daemon: ChildDaemon, players: Workers, total: int) -> None:
    """Show the daemon's counts until the players have ended and all is published."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    with Progress("{task.description}", BarColumn(), MofNCompleteColumn()) as progress:
        acknowledged, published = (progress.add_task(name, total=total) for name in ("acknowledged", "published"))
        is_over = False
        while not is_over:
            if is_over := players.wait(0.1):
                daemon.publish()
            streams = daemon.status().streams
            progress.update(acknowledged, completed=sum(stream.samples for stream in streams))
            progress.update(published, completed=sum(stream.published_samples for stream in streams))


def _play(address: str, seed: int, steps: int) -> None:
    import gymnasium

    env = rolloutd.record(gymnasium.make("CartPole-v1"), _STREAM, address=address, metadata={"seed": seed}, linger=0.1)
    obs, _ = env.reset(seed=seed)
    env.action_space.seed(seed)
    for step in range(steps):
        # Push the cart the way that the pole is falling, and now and then at random.
        action = env.action_space.sample() if step % 3 == 0 else int(obs[2] + obs[3] > 0)
        obs, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            obs, _ = env.reset()
    env.close()


def _show(folder: str) -> None:
    dataset = rolloutd.Dataset(folder)
    rows = dataset.read(["eps_id", "rewards"])
    episodes = len(np.unique(rows["eps_id"]))
    click.echo(
        f"{folder} now holds {len(dataset):,} samples from {len(dataset.runs)} runs: {episodes:,} episodes, "
        f"with a mean return of {rows['rewards'].sum() / episodes:.0f}.\n"
        f"Columns: {', '.join(dataset.columns)}\n\n"
        "Read it in Python:\n\n"
        "    import rolloutd\n"
        f"    columns = rolloutd.Dataset({folder!r}).read()\n\n"
        "or with anything that reads Parquet, such as DuckDB:\n\n"
        f"    SELECT eps_id, sum(rewards) FROM '{folder}/*.parquet' GROUP BY eps_id;"
    )
