"""The shuffle that `local_shuffle_buffer_size` asks for.

A resumed iterator must find the order that it left. Ray's own shuffle is unseeded by default, and its order also
depends on where blocks end, which differs between clusters.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from rolloutd.dataset import arguments
from rolloutd.dataset.batches import Plan
from rolloutd.dataset.on_ray.options import Options

BUFFER_SIZE = "local_shuffle_buffer_size"
SEED = "local_shuffle_seed"


@dataclass(frozen=True)
class LocalShuffle:
    batches: int
    seed: int

    def mix(self, batches: Iterator[Any], epoch: int) -> Iterator[Any]:
        rng = np.random.default_rng([self.seed, epoch, self.batches])
        held = list(islice(batches, self.batches))
        for batch in batches:
            position = rng.integers(len(held))
            yield held[position]
            held[position] = batch
        yield from (held[position] for position in rng.permutation(len(held)))


def take_local_shuffle(options: Options, plan: Plan) -> tuple[Options, LocalShuffle | None]:
    """The options that are left for Ray, and the shuffle that the others ask for."""
    rest = dict(options.iterate)
    samples, seed = rest.pop(BUFFER_SIZE, None), rest.pop(SEED, None)
    if not samples:
        return replace(options, iterate=rest), None
    batches = -(-arguments.whole(BUFFER_SIZE, samples, least=1) // plan.batch_size)
    seed = plan.seed if seed is None else arguments.whole(SEED, seed, least=0)
    return replace(options, iterate=rest), LocalShuffle(batches, seed)
