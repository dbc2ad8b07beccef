"""`rolloutd bench`."""

import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.synchronize import Semaphore

import click
from click.core import ParameterSource

from rolloutd.cli.child import child_daemon, unwind_on_signals
from rolloutd.cli.printing import print_json
from rolloutd.cli.workers import CONTEXT, start_workers
from rolloutd.cli.workloads import WORKLOADS, Workload, through_daemon, through_pyarrow
from rolloutd.errors import Error

_KINDS = ("vector", "image")
_FOLDER = click.Path(exists=True, file_okay=False, writable=True)


@click.command("bench")
@click.option("--data", type=click.Choice([*_KINDS, "atari"]), multiple=True, help="[default: vector and image]")
@click.option("--producers", default=2, show_default=True, type=click.IntRange(1), help="Rollout processes.")
@click.option("--rounds", default=3, show_default=True, type=click.IntRange(1), help="Rounds to take medians of.")
@click.option("--scale", default=1.0, show_default=True, type=click.FloatRange(0, min_open=True), help="More data.")
@click.option("--new-obs", default="full", show_default=True, type=click.Choice(["full", "sparse"]))
@click.option("--folder", default=".", type=_FOLDER, help="On the disk to test.  [default: .]")
@click.option("--codecs", is_flag=True, help="Measure the codecs alone: speed both ways, and ratio.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def command(
    data: tuple[str, ...],
    producers: int,
    rounds: int,
    scale: float,
    new_obs: str,
    folder: str,
    codecs: bool,
    as_json: bool,
) -> None:
    """Measure a daemon of its own under synthetic load, beside plain pyarrow.

    The daemon is timed until its last file is published. pyarrow writes the same arrays from as many
    processes, as tensor columns with default settings, and syncs nothing. All files are deleted afterwards.
    `--data atari` plays Ms. Pac-Man for its frames, and needs ale-py.

    `--codecs` starts no daemon. It times Parquet's lz4 and zstd, and the packing of RLlib's JSON, on one core.
    """
    if "atari" in data and find_spec("ale_py") is None:
        raise Error("--data atari needs the emulator: run `pip install ale-py`")
    workloads = [WORKLOADS[kind] for kind in data or _KINDS]
    if codecs:
        _report_codecs(workloads, rounds, scale, as_json)
        return
    unwind_on_signals()
    results = []
    for workload in workloads:
        measured = [_round(workload, producers, scale, new_obs, folder) for _ in range(rounds)]
        result = {name: statistics.median(figures[name] for figures in measured) for name in measured[0]}
        results.append({"data": workload.name, "producers": producers, **result})
        if not as_json:
            ours, theirs = result["samples_per_second"], result["pyarrow_samples_per_second"]
            click.echo(
                f"{workload.name} ({workload.description}), {producers} producers, {result['samples']:,.0f} samples\n"
                f"  rolloutd  {ours:>12,.0f} samples/s  {ours / theirs:.2f} x pyarrow, "
                f"{result['bytes_per_sample']:,.1f} bytes a sample, daemon peak {result['daemon_peak_mb']:,.0f} MB\n"
                f"  pyarrow   {theirs:>12,.0f} samples/s"
            )
    if as_json:
        print_json(results)


def _report_codecs(workloads: list[Workload], rounds: int, scale: float, as_json: bool) -> None:
    from rolloutd.cli import codecs

    for name in ("producers", "new_obs", "folder"):
        if click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"--codecs starts no daemon, so leave out --{name.replace('_', '-')}")
    results = []
    for workload in workloads:
        rows = list(codecs.measure(workload, rounds, scale))
        results += rows
        if not as_json:
            click.echo(codecs.table(workload, rows))
    if as_json:
        print_json(results)


def _round(workload: Workload, producers: int, scale: float, new_obs: str, folder: str) -> dict[str, float]:
    from rolloutd.dataset.dataset import Dataset

    ours, theirs = (max(1, round(count * scale)) for count in (workload.batches, workload.baseline_batches))
    samples = producers * ours * workload.batch_rows
    with tempfile.TemporaryDirectory(prefix=".rolloutd-bench-", dir=folder) as root:
        output = os.path.join(root, "output")
        with child_daemon(root, "--output", output, "--new-obs", new_obs, "--metrics", "off") as daemon:
            write = functools.partial(through_daemon, address=daemon.address, stream="bench")
            seconds = _time(workload, producers, ours, write, "rolloutd.client.writer", daemon.publish)
            size, peak = daemon.status().streams[0].published_bytes, _peak_memory(daemon.pid)
        if (found := len(Dataset(os.path.join(output, "bench")))) != samples:
            raise Error(f"{samples} samples were written, and the files hold {found}")
        write = functools.partial(through_pyarrow, folder=root)
        baseline = _time(workload, producers, theirs, write, "pyarrow.parquet", lambda: None)
    return {
        "samples": samples,
        "samples_per_second": samples / seconds,
        "bytes_per_sample": size / samples,
        "daemon_peak_mb": peak / 1e6,
        "pyarrow_samples_per_second": producers * theirs * workload.batch_rows / baseline,
    }


def _time(
    workload: Workload,
    producers: int,
    batches: int,
    write: Callable[..., None],
    module: str,
    end: Callable[[], None],
) -> float:
    """Seconds from when all producers have their data and their imports until all have written and `end` is done."""
    arrived, go = CONTEXT.Semaphore(0), CONTEXT.Semaphore(0)
    jobs = [
        functools.partial(_produce, workload, seed, batches, write, module, arrived, go) for seed in range(producers)
    ]
    with start_workers(jobs) as workers:

        def wait_for_all() -> None:
            for _ in jobs:
                while not arrived.acquire(timeout=0.1):
                    workers.wait(0)

        wait_for_all()
        began = time.perf_counter()
        for _ in jobs:
            go.release()
        wait_for_all()
        end()
        return time.perf_counter() - began


def _produce(
    workload: Workload,
    seed: int,
    count: int,
    write: Callable[..., None],
    module: str,
    arrived: Semaphore,
    go: Semaphore,
) -> None:
    import_module(module)
    batches = workload.make(seed, count)
    arrived.release()
    go.acquire()
    write(batches)
    arrived.release()


def _peak_memory(pid: int) -> int:
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM:"))
