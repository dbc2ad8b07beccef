"""A rollout process of the benchmark, in any of its environments.

It takes a job as JSON, and forks into `copies`. Each makes `warm_calls` to a stream of no account, says that it is
ready, waits for standard input to close, writes for `seconds` or until it has made `calls`, and prints its figures.
"""

import gc
import itertools
import json
import os
import sys
import time

from tests.bench import contenders, rollouts

# Calls between two looks at the clock.
_STRIDE = {"steps": 500, "atari": 1, "seaquest": 1}


def peak_bytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM:"))


def _say(**figures):
    os.write(1, json.dumps(figures).encode() + b"\n")


def _produce(job, calls):
    opened, stride = getattr(contenders, job["contender"])(job), _STRIDE.get(job["data"], 10)
    remaining = itertools.islice(itertools.cycle(calls), job["calls"])
    if job["warm_calls"]:
        with getattr(contenders, job["contender"])(job | {"stream": "warm"})() as write:
            for call in calls[: job["warm_calls"]]:
                write(call)
    _say()
    sys.stdin.read()
    count, cpu, deadline = 0, time.process_time(), time.monotonic() + job["seconds"]
    with opened() as write:
        while time.monotonic() < deadline and (some := list(itertools.islice(remaining, stride))):
            for call in some:
                write(call)
            count += len(some)
    _say(
        samples=count * (rollouts.DATA[job["data"]].batch_rows or 1),
        cpu=time.process_time() - cpu,
        peak=peak_bytes(os.getpid()),
    )
    # Ending a process takes time that is no contender's.
    os.read(job["hold"], 1)


def main():
    job = json.loads(sys.argv[1])
    calls = rollouts.calls(job["data"], job["seed"])
    job["example"] = calls[0]
    if job["copies"] > 1:
        getattr(contenders, job["contender"])(job)
    gc.freeze()
    copy = next((copy for copy in range(1, job["copies"]) if not os.fork()), 0)
    _produce(job | {"stream": f"bench/{(2 * copy + job['seed']) % job['streams']}"}, calls)
    for _ in range(job["copies"] - 1) if not copy else ():
        os.wait()


if __name__ == "__main__":
    main()
