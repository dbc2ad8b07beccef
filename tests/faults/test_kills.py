"""SIGKILL under load. `make soak` runs 200 rounds."""

import os
import random
import shutil
import signal
import time

import numpy as np
import pytest

import rolloutd
from tests.support.daemons import wait_for
from tests.support.producers import Producers, added_columns
from tests.support.samples import IMAGE, assert_numbered, assert_numbered_in_parts, numbered

ROUNDS = 200 if os.environ.get("ROLLOUTD_SOAK") else 5
# Large enough that writers leave out repeated new_obs.
SHAPE = (128,)


def wait_to_resume(producers, before):
    """Many kills in a row can fill the spool. Writers then wait for minutes, while thousands of tiny files go out."""
    wait_for(lambda: producers.have_advanced_from(before), "every producer to resume", timeout=max(60, 3 * ROUNDS))


def assert_generations(dataset, evolving):
    """Each row has the added columns of its own generation, with their values, and no others."""
    common = numbered(0, 1).keys() | {"run_id", "written_at"}
    names = [name for name in dataset.columns if name not in common]
    generations = set()
    for rows in dataset.batches(10_000, columns=["source", "index", *names]):
        assert all(value is None for value in rows["generation"][~np.isin(rows["source"], evolving)])
        for generation in set(rows["generation"].tolist()):
            own = rows["generation"] == generation
            expected = added_columns(generation, rows["index"][own])
            for name in names:
                assert rows[name][own].tolist() == (expected[name].tolist() if name in expected else [None] * own.sum())
            generations.add(generation)
    assert ROUNDS in generations


@pytest.mark.slow
@pytest.mark.timeout(60 * ROUNDS)
@pytest.mark.parametrize(
    ("evolving", "shape"),
    [((), SHAPE), ((1, 2), SHAPE), ((), IMAGE)],
    ids=["one layout", "a change before each kill", "compressed pages"],
)
def test_kills_at_random_moments_with_other_settings_each_time(make_daemon, evolving, shape):
    seed = random.randrange(1 << 32)
    print("seed", seed)
    rng, daemon = random.Random(seed), make_daemon(spool={"max_size": "32MiB"})
    outputs = [daemon.root / name for name in ("one", "two")]
    with Producers(daemon.address, "s", 3, shape, evolving) as producers:
        for number in range(ROUNDS):
            settings = {
                "path": str(rng.choice(outputs)),
                "max_num_samples_per_file": rng.choice([97, 500, 100_000]),
                "format": rng.choice(["parquet", "json"]),
                "compression": rng.choice(["auto", "zstd", "lz4" if shape == IMAGE else "none"]),
                "new_obs": rng.choice(["full", "sparse"]),
            }
            daemon.configure(output=settings)
            before = list(producers.acknowledged)
            daemon.start()
            # The first generation must have begun the table, or it would lack columns that are not optional.
            if not number or rng.random() < 0.8:  # otherwise it is still publishing what it has recovered
                wait_to_resume(producers, before)
            time.sleep(rng.uniform(0, 0.1))  # the random moment
            producers.generation.value += 1
            time.sleep(rng.uniform(0, 0.2) * rng.random() ** 2)  # often while the change is under way
            daemon.kill()
        daemon.start()
        for _ in range(2):  # the first advance may be of batches from before the last change
            before = list(producers.acknowledged)
            wait_to_resume(producers, before)
        counts = producers.finish()
    assert daemon.stop() == 0
    dataset = rolloutd.Dataset([output / "s" for output in outputs if any(output.glob("s/*"))], union=bool(evolving))
    assert_numbered_in_parts(dataset, counts, shape)
    if evolving:
        assert_generations(dataset, evolving)
    assert "ERROR" not in daemon.log
    print(f"{ROUNDS} kills, {len(dataset)} samples in {len(dataset.files)} files")


@pytest.mark.slow
@pytest.mark.parametrize("rotation", [10, 7])
def test_two_daemons_from_copies_of_one_spool_lose_nothing(make_daemon, rotation):
    original = make_daemon().start()
    with original.writer("s") as writer:
        writer.write(numbered(0, 25))
    original.kill()
    original.configure(output={"max_num_samples_per_file": 10})
    clone = make_daemon(output={"path": str(original.output), "max_num_samples_per_file": rotation})
    shutil.copytree(original.spool, clone.spool)
    for daemon in (original, clone):
        daemon.start(wait=False)
    for source, daemon in enumerate((original, clone), 1):
        with daemon.writer("s") as writer:
            writer.write(numbered(0, 15, source))
        assert daemon.stop(signal.SIGTERM) == 0
    columns = rolloutd.Dataset(original.output / "s").read()
    assert_numbered(columns, {0: 25, 1: 15, 2: 15})
    assert np.unique(columns["run_id"]).size == 3
