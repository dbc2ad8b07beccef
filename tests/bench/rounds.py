"""One timed round of one contender, and the medians of several."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import rolloutd
from rolloutd.cli.child import child_daemon
from tests.bench import rollouts
from tests.bench.producer import peak_bytes

REVERB_PYTHON = str(Path(__file__).parents[2] / ".tools/reverb/bin/python")
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONWARNINGS": "ignore"}


@contextlib.contextmanager
def scratch():
    """A folder on the project's disk, which starts with no earlier round's bytes on their way to it."""
    with tempfile.TemporaryDirectory(prefix=".rolloutd-bench-", dir=".") as root:
        os.sync()
        yield os.path.abspath(root)


@contextlib.contextmanager
def daemon_in(root, *flags):
    with child_daemon(root, "--output", f"{root}/output", "--metrics", "127.0.0.1:0", *flags) as daemon:
        yield daemon


def cpu_seconds(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


def medians(rounds):
    return {name: statistics.median(figures[name] for figures in rounds) for name in rounds[0]}


def time_producers(job, python=sys.executable, server=None, start=None, end=None):
    """From when all producers have their data and their imports until they, and then `end`, are done."""
    hold, release = os.pipe()
    job = {"calls": None, "seconds": 1e9, "copies": 1, "streams": 1, "warm_calls": 0, "hold": hold} | job
    with contextlib.ExitStack() as stack:
        producers = []
        for seed in range(2):
            rollouts.load(job["data"], seed)
            command = [python, "-m", "tests.bench.producer", json.dumps(job | {"seed": seed})]
            producer = subprocess.Popen(command, pass_fds=[hold], env=os.environ | QUIET, **PIPES)
            producers.append(stack.enter_context(producer))
        stack.callback(os.close, hold)
        stack.callback(os.close, release)

        def hear():
            return [json.loads(producer.stdout.readline()) for producer in producers for _ in range(job["copies"])]

        hear()
        if end:
            end()
        if start:
            start()
        cpu, began = server and cpu_seconds(server), time.perf_counter()
        for producer in producers:
            producer.stdin.close()
        reports = hear()
        if end:
            end()
        seconds, samples = time.perf_counter() - began, sum(report["samples"] for report in reports)
        figures = {
            "samples": samples,
            "rate": samples / seconds,
            "producer_us": sum(report["cpu"] for report in reports) / samples * 1e6,
            "producer_mb": max(report["peak"] for report in reports) / 1e6,
        }
        if server:
            figures |= {"server_us": (cpu_seconds(server) - cpu) / samples * 1e6, "server_mb": peak_bytes(server) / 1e6}
    return figures


def _with_size(figures, folder):
    size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    return figures | {"bytes": size / figures["samples"]}


def of_file_writer(job):
    with scratch() as root:
        return _with_size(time_producers(job | {"target": root}), root)


@contextlib.contextmanager
def reverb_server(capacity=1 << 30):
    """Gives its address and its process id."""
    command = [REVERB_PYTHON, "-m", "tests.bench.reverb_server", str(capacity)]
    with subprocess.Popen(command, env=os.environ | QUIET, stderr=subprocess.DEVNULL, **PIPES) as server:
        os.sync()
        yield f"127.0.0.1:{int(server.stdout.readline())}", server.pid


def of_reverb(job):
    with reverb_server() as (target, pid):
        return time_producers(job | {"target": target}, REVERB_PYTHON, pid)


def of_rolloutd(job, *flags):
    with scratch() as root:
        with daemon_in(root, *flags) as daemon:
            job = job | {"contender": "rolloutd", "target": daemon.address}
            figures = time_producers(job, server=daemon.pid, end=daemon.publish)
        found = sum(_check(folder, job["data"]) for folder in Path(root, "output/bench").iterdir())
        if found != figures["samples"]:
            raise AssertionError(f"{figures['samples']} samples were written, and the files hold {found}")
        return _with_size(figures, f"{root}/output/bench")


def _check(folder, data):
    """Hold every row against what its producer sent. Returns their number."""
    dataset, sent = rolloutd.Dataset(folder), [rollouts.load(data, seed) for seed in range(2)]
    steps, seen = rollouts.DATA[data].steps, dict.fromkeys(dataset.runs, 0)
    for batch in dataset.batches(max(1, steps // 8)):
        runs = batch["run_id"]
        for rows in np.split(np.arange(len(runs)), np.flatnonzero(runs[1:] != runs[:-1]) + 1):
            run = int(runs[rows[0]])
            own = (seen[run] + np.arange(len(rows))) % steps
            for name, column in sent[dataset.runs[run].metadata["seed"]].items():
                if not np.array_equal(batch[name][rows[0] : rows[-1] + 1], column[own]):
                    raise AssertionError(f"{name} of run {run} differs after row {seen[run]}")
            seen[run] += len(rows)
    return sum(seen.values())
