"""What `rolloutd bench --codecs` measures: each codec alone, on one core, with no daemon or disk."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutd.cli.workloads import Workload
from rolloutd.errors import Error
from rolloutd.rllib.formats.packed import pack, unpack

# A codec gets this much at a time, as it does with a Parquet page.
_PIECE_SIZE = 1 << 20
# Each codec gets this much in a round, so that even the fastest outlasts the clock's noise.
_TOTAL_SIZE = 64 << 20

Encode = Callable[[NDArray[Any]], Any]
# A decoder takes what was encoded, and its size in bytes before encoding.
Decode = Callable[[Any, int], Any]


def measure(workload: Workload, rounds: int, scale: float) -> Iterator[dict[str, Any]]:
    """Speeds are in MB of raw observations a second."""
    pieces = _pieces(workload, _TOTAL_SIZE * scale)
    codecs: dict[str, tuple[Encode, Decode]] = {
        "lz4": _arrow(pa.Codec("lz4_raw")),
        "zstd": _arrow(pa.Codec("zstd", compression_level=1)),
        "packed": (pack, lambda text, size: unpack(text)),
    }
    for name, (encode, decode) in codecs.items():
        measured = [_round(name, encode, decode, pieces) for _ in range(rounds)]
        medians = {key: statistics.median(figures[key] for figures in measured) for key in measured[0]}
        yield {"data": workload.name, "codec": name, **medians}


def table(workload: Workload, results: list[dict[str, Any]]) -> str:
    rows = [
        f"  {row['codec']:<8}{row['compress_mb_per_second']:>15,.0f}{row['decompress_mb_per_second']:>17,.0f}"
        f"{row['ratio']:>9,.2f}"
        for row in results
    ]
    return "\n".join([f"{workload.name:<10}{'compress MB/s':>15}{'decompress MB/s':>17}{'ratio':>9}", *rows])


def _pieces(workload: Workload, total: float) -> list[NDArray[Any]]:
    obs = workload.observe(np.random.default_rng(0), workload.batch_rows * workload.distinct_batches)
    rows = min(len(obs), _PIECE_SIZE // obs[0].nbytes)
    starts = range(0, len(obs) - rows + 1, rows)
    count = max(1, round(total / obs[:rows].nbytes))
    return [obs[starts[index % len(starts)] :][:rows] for index in range(count)]


def _arrow(codec: pa.Codec) -> tuple[Encode, Decode]:
    return lambda piece: codec.compress(piece.data), codec.decompress


def _round(name: str, encode: Encode, decode: Decode, pieces: list[NDArray[Any]]) -> dict[str, float]:
    encoding = decoding = 0.0
    raw = stored = 0
    for piece in pieces:
        began = time.perf_counter()
        encoded = encode(piece)
        between = time.perf_counter()
        decoded = decode(encoded, piece.nbytes)
        decoding += time.perf_counter() - between
        encoding += between - began
        if bytes(decoded) != piece.tobytes():
            raise Error(f"the codec {name} did not give back what it was given")
        raw += piece.nbytes
        stored += len(encoded)
    return {
        "compress_mb_per_second": raw / encoding / 1e6,
        "decompress_mb_per_second": raw / decoding / 1e6,
        "ratio": raw / stored,
    }
