"""Producers in processes of their own, which write numbered rows until they are told to stop."""

import multiprocessing
import random

import rolloutd
from tests.support.samples import numbered

_context = multiprocessing.get_context("spawn")


class Producers:
    """`acknowledged[source]` is how many rows that producer has seen a flush return for."""

    def __init__(self, address, stream, count, shape=(4,)):
        self.acknowledged = _context.Array("q", count, lock=False)
        self._stop = _context.Value("b", 0, lock=False)
        arguments = (address, stream, shape, self.acknowledged, self._stop)
        self._processes = [_context.Process(target=_produce, args=(source, *arguments)) for source in range(count)]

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


def _produce(source, address, stream, shape, acknowledged, stop):
    rng, written = random.Random(source), 0
    with rolloutd.Writer(stream, address, timeout=120, linger=0) as writer:
        while not stop.value:
            # Several batches are in flight at most moments.
            for _ in range(rng.randint(1, 8)):
                rows = rng.randint(1, 30)
                writer.write(numbered(written, written + rows, source, shape))
                written += rows
            writer.flush()
            acknowledged[source] = written
