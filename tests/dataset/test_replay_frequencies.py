"""How often each sample is drawn, uniformly and by priority."""

import numpy as np
import pytest

import rolloutd
from rolloutd.dataset.replay.sum_tree import SumTree

DRAWS = 60_000
LENGTHS = (1, 2, 7, 15)
ROWS = sum(LENGTHS)


def write(daemon, stream, start=0):
    with daemon.writer(stream) as writer:
        for length in LENGTHS:
            with writer.episode() as episode:
                episode.write({"index": start + np.arange(length)})
            start += length
    return daemon.dataset(stream)


@pytest.fixture(scope="module")
def dataset(daemon):
    return write(daemon, "ten/replay-frequencies")


def assert_frequencies(drawn, masses):
    """Within five standard deviations, which for no mass is never."""
    expected = len(drawn) * np.asarray(masses) / np.sum(masses)
    assert (np.abs(np.bincount(drawn, minlength=len(expected)) - expected) <= 5 * np.sqrt(expected)).all()


def test_uniform_draws_are_even_and_counted(dataset):
    replay = rolloutd.Replay(dataset)
    batch = replay.sample(DRAWS, n_step=3)
    assert_frequencies(batch["index"], np.ones(ROWS))
    assert set(batch.weights) == {1}
    assert replay.ids.tolist() == list(range(ROWS))
    assert replay.times_drawn.tolist() == np.bincount(batch.ids).tolist()


def test_windows_are_even_over_all_windows_and_not_over_episodes(dataset):
    replay = rolloutd.Replay(dataset)
    batch = replay.windows(DRAWS, 4)
    assert_frequencies(batch["index"][:, 0], [t + 4 <= length for length in LENGTHS for t in range(length)])
    assert batch.ids.shape == batch.discounts.shape == batch.draws.shape == (DRAWS, 4)
    assert replay.times_drawn.tolist() == np.bincount(batch["index"].ravel()).tolist()


def test_a_seed_repeats_its_batches(dataset):
    first, again, other = (rolloutd.Replay(dataset, seed=seed).sample(50).ids.tolist() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(("alpha", "beta"), [(0, 1), (0.6, 0.4), (1, 1)])
def test_prioritized_draws_and_weights_follow_the_priorities(dataset, alpha, beta):
    replay, errors = rolloutd.Replay(dataset, alpha=alpha), np.random.default_rng(0).normal(size=ROWS)
    replay.update_priorities(replay.ids, 100)
    replay.update_priorities(np.r_[3, replay.ids], np.r_[50, errors])
    batch, chances = replay.sample(DRAWS, beta=beta), np.abs(errors) ** alpha / (np.abs(errors) ** alpha).sum()
    assert_frequencies(batch["index"], chances)
    weights = (ROWS * chances) ** -beta
    np.testing.assert_allclose(batch.weights, (weights / weights.max())[batch["index"]])


def test_new_rows_get_the_highest_priority_and_nothing_of_the_rows_that_they_evict(daemon, stream):
    replay = rolloutd.Replay(write(daemon, stream), capacity=30, alpha=1)
    old = replay.ids
    replay.update_priorities(old, np.where(old == 0, 4, 2))
    replay.sample(100)
    write(daemon, stream, start=ROWS)
    replay.refresh()
    replay.update_priorities(old, np.where(old < 20, 1000, 1))
    assert replay.ids.tolist() == list(range(20, 50))
    assert not replay.times_drawn[5:].any()
    batch = replay.sample(DRAWS)
    assert_frequencies(batch["index"], [0] * 20 + [1] * 5 + [4] * ROWS)
    assert batch.ids.tolist() == batch["index"].tolist()


def test_a_priority_of_zero_leaves_a_sample_drawable(dataset):
    replay = rolloutd.Replay(dataset, capacity=1, alpha=100)
    replay.update_priorities(replay.ids, 0)
    assert replay.sample(2).weights.tolist() == [1, 1]


def test_the_tree_never_finds_a_slot_with_no_mass():
    assert SumTree(np.array([0, 0.1, 0, 0.2, 0.3, 0])).find(np.array([0, 0.25, 1.0])).tolist() == [1, 3, 4]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: rolloutd.Replay("rollouts"), "takes a dataset"),
        (lambda data: rolloutd.Replay(data, capacity=0), "capacity is a whole number"),
        (lambda data: rolloutd.Replay(data, alpha=-1), "alpha is a number"),
        (lambda data: rolloutd.Replay(data, columns=["indx"]), "no column 'indx'; it has .*'index'"),
        (lambda data: rolloutd.Replay(data).sample(2.5), "num_samples is a whole number"),
        (lambda data: rolloutd.Replay(data).sample(1, gamma=np.nan), "gamma is a number, from 0 to 1"),
        (lambda data: rolloutd.Replay(data).sample(1, together="yes"), "together is"),
        (lambda data: rolloutd.Replay(data).update_priorities([0], [1]), "with an alpha"),
        (lambda data: rolloutd.Replay(data, alpha=1).update_priorities([0], [np.nan]), "NaN"),
        (lambda data: rolloutd.Replay(data, alpha=1).update_priorities([0, 1], [1]), "1 priorities for 2 ids"),
        (lambda data: rolloutd.Replay(data, alpha=1).update_priorities([ROWS], [1]), "give a batch's `ids`"),
    ],
)
def test_a_wrong_argument_is_named(dataset, call, message):
    with pytest.raises(rolloutd.UsageError, match=message):
        call(dataset)
