"""A full scan beside pyarrow's own read of the same files, and its memory at ten times the data.

Run as `python -m tests.bench.scan`. Each figure is the median of three rounds, each scan in a process of its own.
"""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import pyarrow.parquet as pq

import rolloutd
from rolloutd.cli.child import child_daemon
from rolloutd.cli.workloads import WORKLOADS, through_daemon

# For each load: the writer's batches in the larger dataset, the rows of a file, and the rows of a reader's batch.
LOADS = {"vector": (50_000, 100_000, 1024), "image": (500, 3_200, 64)}
ROUNDS = 3


def whole_with_pyarrow(folder, _):
    return pq.read_table(folder).num_rows


def batches_with_pyarrow(folder, size):
    files = rolloutd.Dataset(folder).files
    return sum(batch.num_rows for file in files for batch in pq.ParquetFile(file).iter_batches(size))


def whole(folder, _):
    return len(rolloutd.Dataset(folder).read()["rewards"])


def batches(folder, size):
    return sum(len(batch["rewards"]) for batch in rolloutd.Dataset(folder).batches(size))


def shuffled_batches(folder, size):
    dataset = rolloutd.Dataset(folder)
    return sum(len(batch["rewards"]) for batch in dataset.batches(size, shuffle=True, shuffle_bytes=64 << 20))


def measure(scan, folder, size):
    """Samples a second and peak megabytes, of a second scan, so that imports and the page cache do not count."""
    scan(folder, size)
    began = time.perf_counter()
    rate = scan(folder, size) / (time.perf_counter() - began)
    with open("/proc/self/status") as status:
        return rate, next(int(line.split()[1]) for line in status if line.startswith("VmHWM:")) * 1024 / 1e6


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def report(root, size):
    scans = (whole_with_pyarrow, whole, batches_with_pyarrow, batches, shuffled_batches)
    # In turns, since the machine's speed drifts.
    rounds = [{scan: in_new_process(scan, f"{root}/large", size) for scan in scans} for _ in range(ROUNDS)]
    rates = {scan: statistics.median(figures[scan][0] for figures in rounds) for scan in scans}
    for scan, rate in rates.items():
        line = (
            f"  {scan.__name__:<21}{rate:>12,.0f} samples/s  {rate / rates[whole_with_pyarrow]:.2f} x read_table  "
            f"{rate / rates[batches_with_pyarrow]:.2f} x iter_batches  {rounds[-1][scan][1]:>5,.0f} MB"
        )
        if scan in (batches, shuffled_batches):
            line += f" ({in_new_process(scan, f'{root}/small', size)[1]:,.0f} MB at a tenth of the data)"
        print(line)


def main():
    for name, (count, file_rows, size) in LOADS.items():
        with tempfile.TemporaryDirectory(prefix=".rolloutd-bench-", dir=".") as root:
            flags = ("--output", root, "--metrics", "off", "--max-num-samples-per-file", str(file_rows))
            with child_daemon(root, *flags) as daemon:
                for stream, batches_written in (("small", count // 10), ("large", count)):
                    through_daemon(WORKLOADS[name].make(0, batches_written), daemon.address, stream)
                daemon.publish()
            print(f"{name}: {len(rolloutd.Dataset(f'{root}/large')):,} samples")
            report(root, size)


if __name__ == "__main__":
    main()
