"""Producers in processes of their own, which write numbered rows until they are told to stop."""

import multiprocessing
import random

import numpy as np

import rolloutd
from tests.support.samples import numbered

_context = multiprocessing.get_context("spawn")


class Producers:
    """`acknowledged[source]` is how many rows that producer has seen a flush return for.

    The sources in `evolving` add the columns of the present `generation`, and the others know nothing of those.
    """

    def __init__(self, address, stream, count, shape=(4,), evolving=()):
        self.generation = _context.Value("q", 0, lock=False)
        self.acknowledged = _context.Array("q", count, lock=False)
        self._stop = _context.Value("b", 0, lock=False)
        arguments = (address, stream, shape, self.acknowledged, self._stop)
        self._processes = [
            _context.Process(
                target=_produce, args=(source, *arguments, self.generation if source in evolving else None)
            )
            for source in range(count)
        ]

    def __enter__(self):
        for process in self._processes:
            process.start()
        return self

    def __exit__(self, *exception):
        for process in self._processes:
            process.kill()
            process.join()

    def have_advanced_from(self, before):
        assert all(process.is_alive() for process in self._processes), "a producer has failed"
        return all(now > then for now, then in zip(self.acknowledged, before, strict=True))

    def finish(self):
        """How many rows each one has written."""
        self._stop.value = 1
        for process in self._processes:
            process.join(120)
            assert process.exitcode == 0
        return dict(enumerate(self.acknowledged))


def added_columns(generation, index):
    """Each generation after the first has a column of its own, and every second one needs a wider `level`."""
    if not generation:
        return {}
    level = [np.uint8(255), np.int16(-1), np.float32(0.5), np.float64(0.1)][min(generation // 2, 3)]
    constants = {"generation": generation, "level": level}
    return {name: np.full(len(index), value) for name, value in constants.items()} | {f"added_{generation}": index}


def _produce(source, address, stream, shape, acknowledged, stop, generation):
    rng, written = random.Random(source), 0
    with rolloutd.Writer(stream, address, timeout=120, linger=0, evolve=generation is not None) as writer:
        while not stop.value:
            # Several batches are in flight at most moments.
            for _ in range(rng.randint(1, 8)):
                rows = rng.randint(1, 30)
                batch = numbered(written, written + rows, source, shape)
                writer.write(batch if generation is None else batch | added_columns(generation.value, batch["index"]))
                written += rows
            writer.flush()
            acknowledged[source] = written
