"""`make bench`: every figure of docs/performance.md on writing. `BENCH=--help` lists the parts."""

import argparse
import socket
import sys

from tests.bench import cameras, frame_libraries, importing, learning, recording, scale, upkeep, vectors, writing
from tests.bench.rollouts import DATA

parts = {
    "writing": None,
    "recording": recording.main,
    "vectors": vectors.main,
    "cameras": cameras.main,
    "libraries": frame_libraries.main,
    "learning": learning.main,
    "upkeep": upkeep.main,
    "importing": importing.main,
    "crowds": scale.crowds,
    "memory": scale.memory,
    "idle": scale.idle,
}
parser = argparse.ArgumentParser("make bench BENCH=")
parser.add_argument("--part", action="append", choices=parts, help="Only this part. All of these can be repeated.")
parser.add_argument("--data", action="append", choices=DATA, help="Of writing, only this data.")
parser.add_argument("--writer", action="append", choices=writing.CONTENDERS, help="Of writing, only this writer.")
parser.add_argument("--rounds", type=int, default=3, help="How many to take medians of.")
given = parser.parse_args()
parts["writing"] = lambda count: writing.main(count, given.data or DATA, given.writer or writing.CONTENDERS)

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.exit("Ray and Reverb need a network of their own; run this as `make bench`")
for name in given.part or parts:
    parts[name](given.rounds)
    print(flush=True)
