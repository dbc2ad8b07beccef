"""What small files cost a reader, and what compaction costs and gives back."""

import statistics
import subprocess
import sys
import time

import rolloutd
from tests.bench import rollouts, rounds

FILES, ROWS_A_FILE = 20_000, 50
_TURNS_A_ROUND = 15

_COMPACT = """
import atexit, os, rolloutd.cli
from tests.bench.producer import peak_bytes
atexit.register(lambda: print(peak_bytes(os.getpid())))
rolloutd.cli.main()
"""


def _record(root, stream, rows, *flags):
    """A daemon writes CartPole's rollout over and over."""
    columns = rollouts.load("cartpole", 0)
    with rounds.daemon_in(root, *flags) as daemon, rolloutd.Writer(stream, daemon.address, timeout=600) as writer:
        for start in range(0, rows, 1000):
            first = start % len(columns["rewards"])
            writer.write({name: values[first : first + 1000] for name, values in columns.items()})
        writer.publish()
    return f"{root}/output/{stream}"


def _timed(call):
    began = time.perf_counter()
    result = call()
    return result, time.perf_counter() - began


def _reading(folder):
    dataset, opening = _timed(lambda: rolloutd.Dataset(folder))
    rows, counting = _timed(lambda: len(dataset))
    follower = dataset.follow(last=0, timeout=0)
    new, polling = _timed(lambda: list(follower))
    scanned, scanning = _timed(lambda: sum(len(batch["rewards"]) for batch in dataset.batches(1024)))
    assert (rows, scanned, new) == (FILES * ROWS_A_FILE, rows, [])
    return {"open": opening, "len": counting, "poll": polling, "scan": scanning}


def _compact(folder):
    """The command's seconds, with its start, and its peak memory."""
    command = [sys.executable, "-c", _COMPACT, "compact", folder]
    result, seconds = _timed(lambda: subprocess.run(command, capture_output=True, text=True, check=True))
    return seconds, int(result.stdout.split()[-1])


def main(count):
    """The small files are read and compacted once, and the other two streams are read in turns."""
    with rounds.scratch() as root:
        small = ["--max-num-samples-per-file", str(ROWS_A_FILE)]
        folders = {n: _record(root, f"small-{n}", n * ROWS_A_FILE, *small) for n in (FILES // 10, FILES)}
        large = _record(root, "large", FILES * ROWS_A_FILE)
        before = _reading(folders[FILES])
        for files, folder in folders.items():
            seconds, peak = _compact(folder)
            print(f"compacting {files:,} files: {seconds:.1f} s, peak {peak / 1e6:.0f} MB", flush=True)
        turns = [(_reading(folders[FILES]), _reading(large)) for _ in range(count * _TURNS_A_ROUND)]
    for name, seconds in before.items():
        after, model = (statistics.median(turn[side][name] for turn in turns) * 1e3 for side in (0, 1))
        figures = f"{seconds * 1e3:,.1f} ms in small files, {after:.2f} compacted and {model:.2f} written large"
        print(f"{name}: {figures}, a ratio of {after / model:.2f}", flush=True)
