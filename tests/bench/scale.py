"""The daemon with many producers, many streams, much data, and nothing to do."""

import os
import time

import numpy as np

import rolloutd
from tests.bench import rounds
from tests.bench.rollouts import DATA

# Of all producers together.
_CALLS = {"cartpole": 102_400, "cheetah": 40_960, "atari": 1_536}
# Of each producer, in the smaller run of `memory`.
_MEMORY_CALLS = {"cartpole": 12_000, "cheetah": 2_000, "atari": 200}
_CROWDS = {"2 producers": (2, 1), "256 producers": (256, 1), "100 streams": (100, 100)}
_FLUSHES = 1000
_IDLE_SECONDS = 20


def _crowd(name, producers, streams):
    job = {"data": name, "calls": _CALLS[name] // producers, "copies": producers // 2, "streams": streams}
    return rounds.of_rolloutd(job | {"warm_calls": 2})


def crowds(count):
    for name in _CALLS:
        turns = [{title: _crowd(name, *crowd) for title, crowd in _CROWDS.items()} for _ in range(count)]
        figures = {title: rounds.medians([turn[title] for turn in turns]) for title in _CROWDS}
        for title, f in figures.items():
            share = f["rate"] / figures["2 producers"]["rate"]
            print(f"{DATA[name].title}, {title}: {f['rate']:,.0f} samples/s ({share:.0%}), {f['server_mb']:,.0f} MB")


def memory(count):
    """One round each, since a peak is no median."""
    one_file = ("--max-num-samples-per-file=1e9", "--max-file-size=1GiB")
    for name, calls in _MEMORY_CALLS.items():
        runs = [(calls, ()), (10 * calls, ()), (10 * calls, one_file)]
        small, large, whole = (rounds.of_rolloutd({"data": name, "calls": n}, *flags) for n, flags in runs)
        print(
            f"{DATA[name].title}: daemon's peak {small['server_mb']:,.0f} MB for {small['samples']:,} samples, "
            f"{large['server_mb']:,.0f} MB for ten times that, {whole['server_mb']:,.0f} MB with files of up to 1 GiB"
        )


def _flushes():
    sample, ours, bare = {"obs": np.zeros(4, np.float32), "rewards": 1.0}, [], []
    with (
        rounds.scratch() as root,
        rounds.daemon_in(root) as daemon,
        rolloutd.Writer("bench", daemon.address) as writer,
        open(f"{root}/bare", "wb", buffering=0) as file,
    ):
        for _ in range(_FLUSHES):
            writer.append(sample)
            began = time.perf_counter()
            writer.flush()
            between = time.perf_counter()
            file.write(bytes(256))
            os.fdatasync(file.fileno())
            ours.append(between - began)
            bare.append(time.perf_counter() - between)
    times = np.percentile([ours, bare], [50, 99], axis=1).ravel() * 1e3
    return dict(zip(("p50", "bare_p50", "p99", "bare_p99"), times, strict=True))


def idle(count):
    f = rounds.medians([_flushes() for _ in range(count)])
    print(
        f"flush on an idle daemon: p50 {f['p50']:.2f} ms, p99 {f['p99']:.2f} ms; "
        f"an append with a bare fdatasync: p50 {f['bare_p50']:.2f} ms, p99 {f['bare_p99']:.2f} ms"
    )
    with rounds.scratch() as root, rounds.daemon_in(root) as daemon, rolloutd.Writer("bench", daemon.address) as writer:
        writer.append({"x": 1})
        writer.publish()
        before = rounds.cpu_seconds(daemon.pid)
        time.sleep(_IDLE_SECONDS)
        used = rounds.cpu_seconds(daemon.pid) - before
    print(f"an idle daemon with a writer connected: {used * 1000:.0f} ms of CPU in {_IDLE_SECONDS} s")
