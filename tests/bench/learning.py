"""Feeding a learner, beside Reverb: the delay of a row, a replay's rates, and what subscribers cost the writers."""

import contextlib
import json
import os
import subprocess
import sys

from tests.bench import rollouts, rounds
from tests.bench.rollouts import DATA

SECONDS = 3
_CAPACITY = {"cheetah": 1_000_000, "atari": 50_000}
_STAMPS = 600


@contextlib.contextmanager
def _processes(jobs, python=sys.executable):
    """Gives a function that starts their work, and one that waits for the first one's figures."""
    with contextlib.ExitStack() as stack:
        processes = []
        for job in jobs:
            command = [python, "-m", "tests.bench.learner", json.dumps(job)]
            errors = subprocess.DEVNULL if python == rounds.REVERB_PYTHON else None
            processes.append(subprocess.Popen(command, env=os.environ | rounds.QUIET, stderr=errors, **rounds.PIPES))
            stack.enter_context(processes[-1])
            stack.callback(processes[-1].kill)
        for process in processes:
            json.loads(process.stdout.readline())

        def start():
            for process in processes:
                process.stdin.close()

        yield start, lambda: json.loads(processes[0].stdout.readline())


@contextlib.contextmanager
def _rolloutd():
    with rounds.scratch() as root, rounds.daemon_in(root) as daemon:
        yield {"target": daemon.address, "folder": f"{root}/output/bench/0"}, daemon


def _delay_of_rolloutd():
    with _rolloutd() as (job, _):
        jobs = [job | {"role": role, "count": _STAMPS} for role in ("rolloutd_delays", "rolloutd_stamps")]
        with _processes(jobs) as (start, figures):
            start()
            return figures()


def _delay_of_reverb():
    with rounds.reverb_server() as (target, _):
        jobs = [{"target": target, "role": role, "count": _STAMPS} for role in ("reverb_delays", "reverb_stamps")]
        with _processes(jobs, rounds.REVERB_PYTHON) as (start, figures):
            start()
            return figures()


def _replay_of_rolloutd(data):
    with _rolloutd() as (job, _):
        job |= {"data": data, "seconds": SECONDS, "role": "rolloutd_replay", "capacity": _CAPACITY[data]}
        with _processes([job]) as (start, figures):
            written = rounds.time_producers(job | {"contender": "rolloutd", "seconds": SECONDS + 0.5}, start=start)
            return figures() | {"written": written["rate"]}


def _replay_of_reverb(data, item_rows):
    example = {name: (values.dtype.name, values.shape[1:]) for name, values in rollouts.calls(data, 0)[0].items()}
    with rounds.reverb_server(_CAPACITY[data] // item_rows) as (target, _):
        job = {"target": target, "data": data, "seconds": SECONDS, "item_rows": item_rows, "example": example}
        with _processes([job | {"role": "reverb_replay"}], rounds.REVERB_PYTHON) as (start, figures):
            job |= {"contender": "reverb_steps" if item_rows == 1 else "reverb", "seconds": SECONDS + 0.5}
            written = rounds.time_producers(job, rounds.REVERB_PYTHON, start=start)
            return figures() | {"written": written["rate"]}


def _with_subscribers(data, count):
    with _rolloutd() as (job, daemon), _processes([job | {"role": "rolloutd_subscriber"}] * count) as (start, _):
        job |= {"data": data, "seconds": SECONDS, "contender": "rolloutd"}
        return rounds.time_producers(job, server=daemon.pid, start=start, end=daemon.publish)


def _in_turns(count, measures):
    turns = [{name: measure() for name, measure in measures.items()} for _ in range(count)]
    return {name: rounds.medians([turn[name] for turn in turns]) for name in measures}


def main(count):
    for name, f in _in_turns(count, {"rolloutd": _delay_of_rolloutd, "Reverb": _delay_of_reverb}).items():
        print(f"from flush to the learner, {name}: p50 {f['p50']:.2f} ms, p99 {f['p99']:.2f} ms", flush=True)
    for data in _CAPACITY:
        replays = {
            "rolloutd": lambda data=data: _replay_of_rolloutd(data),
            "Reverb, an item a row": lambda data=data: _replay_of_reverb(data, 1),
            "Reverb, an item a batch": lambda data=data: _replay_of_reverb(data, DATA[data].batch_rows),
        }
        for name, f in _in_turns(count, replays).items():
            rates = f"{f['written']:,.0f} written, {f['inserts']:,.0f} inserted and {f['draws']:,.0f} drawn a second"
            print(f"replay, {DATA[data].title}, {name}: {rates}", flush=True)
        costs = _in_turns(count, {n: lambda data=data, n=n: _with_subscribers(data, n) for n in (0, 1, 8)})
        for number, f in costs.items():
            share = f"{f['rate'] / costs[0]['rate']:.0%} of the rate with none"
            print(f"{number} subscribers, {DATA[data].title}: {share}, {f['server_us']:.2f} daemon µs", flush=True)
