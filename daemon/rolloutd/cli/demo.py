"""`rolloutd demo`."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import time

import click

from rolloutd.config import format_size
from rolloutd.errors import Error

_STREAM = "demo/cartpole"
_PROCESSES = 2


@click.command("demo")
@click.option("--output", default="rollouts", show_default=True, metavar="PATH", help="A folder for the files.")
@click.option("--steps", default=60_000, show_default=True, type=click.IntRange(1), help="Steps for each process.")
def command(output: str, steps: int) -> None:
    """Record CartPole from two processes through a real daemon."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    from rolloutd.cli.child import child_daemon

    flags = ("--output", output, "--max-num-samples-per-file", "50000", "--metrics", "127.0.0.1:0")
    with child_daemon(None, *flags) as daemon:
        click.echo(f"A daemon is listening on {daemon.address}, with metrics at {daemon.status().metrics}.")
        click.echo(f"{_PROCESSES} processes play CartPole, each with rolloutd.record(env, {_STREAM!r}).\n")
        context = multiprocessing.get_context("spawn")
        players = [
            context.Process(target=_play, args=(daemon.address, seed, steps), daemon=True) for seed in range(_PROCESSES)
        ]
        began = time.monotonic()
        for player in players:
            player.start()
        with Progress("{task.description}", BarColumn(), MofNCompleteColumn()) as progress:
            bars = [progress.add_task(name, total=_PROCESSES * steps) for name in ("acknowledged", "published")]
            while True:
                running = [player.sentinel for player in players if player.is_alive()]
                if not running:
                    daemon.publish()
                streams = daemon.status().streams
                progress.update(bars[0], completed=sum(stream.samples for stream in streams))
                progress.update(bars[1], completed=sum(stream.published_samples for stream in streams))
                if not running:
                    break
                multiprocessing.connection.wait(running, timeout=0.1)
        if any(player.exitcode for player in players):
            raise Error("a rollout process failed; its error is above")
    (stream,) = streams
    click.echo(
        f"\nWrote {stream.published_samples:,} samples in {time.monotonic() - began:.1f} s: "
        f"{stream.published_files} files, {format_size(stream.published_bytes)}."
    )
    _show(os.path.join(output, _STREAM))


def _play(address: str, seed: int, steps: int) -> None:
    import gymnasium

    import rolloutd

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the demo, which then ends us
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
    import numpy as np

    import rolloutd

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
