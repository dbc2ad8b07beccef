"""The CPU time of `rolloutd import` for records of one step, against that of decoding them with no checks.

python -m tests.bench.importing
"""

import base64
import json
import pickle
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import lz4.frame
import numpy as np

LINES = 20_000
PACKED = ("obs", "new_obs")


def write(path, count):
    """Pendulum's shapes in episodes of 200 steps, packed as RLlib does it."""
    states = np.random.default_rng(0).random((count + 1, 1, 3))
    packed = [base64.b64encode(lz4.frame.compress(pickle.dumps(state, 5))).decode() for state in states]
    with path.open("w") as file:
        for step, (torque, cost, _) in enumerate(states[:-1, 0].tolist()):
            record = {"type": "SampleBatch", "obs": packed[step], "new_obs": packed[step + 1], "actions": [[torque]]}
            record |= {"rewards": [-cost], "dones": [step % 200 == 199], "eps_id": [step // 200]}
            file.write(json.dumps(record) + "\n")
    return path


def import_seconds(path):
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-m", "rolloutd", "import", path, "--stream", "steps", "--output", output]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(command, check=True, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def decode_seconds(path):
    start = time.process_time()
    with path.open() as file:
        for record in map(json.loads, file):
            for name, value in record.items():
                is_packed = name in PACKED
                record[name] = (
                    pickle.loads(lz4.frame.decompress(base64.b64decode(value))) if is_packed else np.array(value)
                )
    return time.process_time() - start


def main(rounds):
    with tempfile.TemporaryDirectory() as folder:
        many, one = write(Path(folder, "many.json"), LINES), write(Path(folder, "one.json"), 1)
        # The import of one line stands for the start of the process.
        times = [(import_seconds(many) - import_seconds(one), decode_seconds(many)) for _ in range(rounds)]
    imported, decoded = (statistics.median(each) / LINES * 1e6 for each in zip(*times, strict=True))
    print(f"import {imported:.0f} µs a line, plain decode {decoded:.0f} µs: {imported / decoded:.1f} times")


if __name__ == "__main__":
    main(3)
