"""Processes of an online job, to be killed at any moment: python -m tests.support.learners ROLE ADDRESS FOLDER FILE.

Each keeps a journal, in which one line has what it has taken and its cursor after that, as a checkpoint would.
"""

import itertools
import json
import random
import sys
import warnings
from pathlib import Path

import numpy as np

import rolloutd
from tests.support.samples import numbered

GROUP = 4


def read_journal(path):
    """A kill may have torn the last line."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _keep(path, open_reader, describe):
    entries = read_journal(path)
    with path.open("ab", buffering=0) as journal:
        journal.truncate(path.read_bytes().rfind(b"\n") + 1)
        reader = open_reader(entries[-1]["cursor"] if entries else None)
        for taken in reader:
            journal.write(json.dumps({"taken": describe(taken), "cursor": reader.cursor}).encode() + b"\n")


def produce(address, dataset, path):
    """Each start is a new source. Its journal has the rows that were acknowledged."""
    source, written = random.randrange(1, 1 << 20), 0
    with rolloutd.Writer("s", address, timeout=120, linger=0) as writer, path.open("a", buffering=1) as journal:
        for count in itertools.cycle([3, 1, 6, 9]):
            rows = numbered(written, written := written + count, source)
            ids = source << 32 | rows["index"]
            writer.write(rows | {"eps_id": ids, "group": ids // GROUP})
            writer.flush()
            journal.write(json.dumps({"taken": [source, written]}) + "\n")


def follow(address, dataset, path):
    _keep(path, lambda cursor: dataset.follow(cursor, live=address, poll=0.1), lambda rows: rows["eps_id"].tolist())


def reward(address, dataset, path):
    def label(rows):
        writer.label(rows["eps_id"], reward=rows["index"] / 2)
        writer.flush()
        return len(rows["index"])

    with rolloutd.Writer("s", address, timeout=120) as writer:
        _keep(path, lambda cursor: dataset.follow(cursor, live=address), label)


def group(address, dataset, path):
    def describe(rows):
        assert np.array_equal(rows["reward"], rows["index"] / 2)
        return rows["eps_id"].tolist()

    _keep(path, lambda cursor: dataset.groups("group", GROUP, ["reward"], cursor, live=address), describe)


if __name__ == "__main__":
    role, address, folder, file = sys.argv[1:]
    warnings.filterwarnings("ignore", ".*only as their files are published")
    globals()[role](address, rolloutd.Dataset(folder, allow_empty=True), Path(file))
