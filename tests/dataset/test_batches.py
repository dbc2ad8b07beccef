import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
import pytest

import rolloutd
from rolloutd.columns import trees
from rolloutd.formats.parquet import ParquetReader
from tests.support.samples import assert_numbered, assert_same, numbered


def indexes(batches):
    return [batch["index"].tolist() for batch in batches]


def flat(batches):
    return [index for batch in indexes(batches) for index in batch]


@pytest.fixture
def reads(monkeypatch):
    """The columns of each row group that is read."""
    calls, read = [], ParquetReader.read
    monkeypatch.setattr(
        ParquetReader,
        "read",
        lambda self, group, columns, rows: calls.append(columns) or read(self, group, columns, rows),
    )
    return calls


@pytest.mark.parametrize("size", [1, 7, 10, 33, 1000])
def test_batches_give_every_row_in_order_and_writable(hundred, size):
    batches = rolloutd.Dataset(hundred).batches(size)
    got = list(batches)
    assert [len(batch["index"]) for batch in got] == [min(size, 100 - start) for start in range(0, 100, size)]
    assert len(batches) == len(got)
    assert_numbered(trees.concat(got), {0: 100})
    assert all(leaf.flags.writeable for batch in got for leaf in trees.leaves(batch))
    assert len(list(rolloutd.Dataset(hundred).batches(size, drop_last=True))) == 100 // size


@pytest.mark.parametrize("memory", [1, 5000, 1 << 20])
def test_a_shuffle_mixes_files_keeps_rows_whole_and_repeats_for_a_seed(hundred, memory):
    def shuffled(seed):
        return list(rolloutd.Dataset(hundred).batches(20, shuffle=True, seed=seed, shuffle_bytes=memory))

    order, columns = flat(shuffled(0)), trees.concat(shuffled(0))
    assert sorted(order) == list(range(100))
    assert_same(
        {name: columns[name] for name in ("obs", "new_obs", "index", "source")}, trees.take(numbered(0, 100), order)
    )
    assert order != flat(shuffled(1))
    assert flat(shuffled(None)) != flat(shuffled(None))
    assert len({index // 10 for index in order[:20]}) >= (2 if memory == 1 else 3)


def test_batches_read_only_the_columns_asked_for_and_only_a_little_ahead(daemon, stream, reads):
    with daemon.writer(f"ten/{stream}") as writer:
        writer.write(numbered(0, 300))
    batches = daemon.dataset(f"ten/{stream}").batches(10, columns=["index"])
    assert list(next(batches)) == ["index"]
    assert 1 <= len(reads) < 12
    assert all(columns == ["index"] for columns in reads)


def test_sample_gives_full_batches_and_starts_over(hundred):
    dataset = rolloutd.Dataset(hundred)
    drawn = flat(dataset.sample(30, seed=0) for _ in range(10))
    assert [sorted(drawn[start : start + 100]) for start in (0, 100, 200)] == [list(range(100))] * 3
    assert drawn[:100] != drawn[100:200]
    assert np.bincount(dataset.sample(250, shuffle=False)["index"]).tolist() == [3] * 50 + [2] * 50


def test_an_iterator_makes_its_passes_and_resumes_when_pickled(hundred):
    dataset = rolloutd.Dataset(hundred)
    iterator = dataset.sample(30, return_iterator=True, seed=0, epochs=2)
    first = next(iterator)["index"].tolist()
    rest = indexes(pickle.loads(pickle.dumps(iterator)))
    assert rest == indexes(iterator)
    assert [len(batch) for batch in [first, *rest]] == [30] * len(iterator) == [30] * 6
    endless = dataset.sample(30, return_iterator=True, epochs=None)
    assert len([next(endless) for _ in range(20)]) == 20


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("materialize", [False, "raw"])
def test_shards_are_disjoint_and_of_equal_length(hundred, shuffle, materialize):
    shards = rolloutd.Dataset(hundred).sample(11, num_shards=3, shuffle=shuffle, materialize=materialize)
    for epoch in (shards, [shard.epoch(1) for shard in shards]):
        got = [flat(shard) for shard in epoch]
        assert list(map(len, got)) == [33] * 3
        assert len(set().union(*got)) == 99


class Stamp:
    built = 0

    def __init__(self):
        Stamp.built += 1

    def __call__(self, batch):
        return batch["index"].tolist(), os.getpid(), Stamp.built


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_shards_go_to_other_processes_which_each_build_the_transform_once(hundred, method):
    Stamp.built = 0
    shards = rolloutd.Dataset(hundred).sample(10, num_shards=2, transform="tests.dataset.test_batches:Stamp")
    results = []
    for shard in shards:
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            results += pool.submit(list, shard).result()
    assert sorted(index for rows, _, _ in results for index in rows) == list(range(100))
    assert len({pid for _, pid, _ in results} - {os.getpid()}) == 2
    assert {built for _, _, built in results} == {1}


def test_a_lambda_in_a_loop_goes_on_with_one_pass_and_sees_its_variables(hundred):
    dataset = rolloutd.Dataset(hundred)
    got = [dataset.sample(10, shuffle=False, transform=lambda b, n=n: b["index"][0] + n) for n in range(3)]
    assert got == [0, 11, 22]


def test_a_wrong_transform_or_size_is_explained(hundred):
    dataset = rolloutd.Dataset(hundred)
    for call, message in [
        (lambda: dataset.sample(1, transform="no.such.module"), "cannot find the transform"),
        (lambda: dataset.sample(1, transform=3), "transform is a function"),
        (lambda: list(dataset), "loop over batches"),
        (lambda: dataset.sample(0), "num_samples is a whole number"),
        (lambda: dataset.sample(60, num_shards=2), "100 samples, too few for 2 x 60"),
        (lambda: dataset.filter(index=-1).sample(1), "0 samples"),
    ]:
        with pytest.raises(rolloutd.Error, match=message):
            call()


def test_materialized_rows_are_read_once_and_no_batch_can_spoil_them(hundred, reads):
    dataset, drawn = rolloutd.Dataset(hundred), []
    for _ in range(6):
        batch = dataset.sample(50, materialize="raw")
        drawn += batch["index"].tolist()
        batch["index"][:] = -1
    assert np.bincount(drawn).tolist() == [3] * 100
    assert len(reads) == 10


def test_materialized_batches_are_transformed_once(hundred):
    dataset, calls = rolloutd.Dataset(hundred), []

    def double(batch):
        calls.append(1)
        return {"index": batch["index"] * 2}

    drawn = flat(dataset.sample(25, transform=double, materialize="transformed") for _ in range(12))
    assert sorted(drawn) == sorted([*range(0, 200, 2)] * 3)
    assert len(calls) == 4


def test_a_failed_read_is_not_the_end(hundred, monkeypatch):
    batches = rolloutd.Dataset(hundred).batches(10)
    with monkeypatch.context() as patch:
        patch.setattr(ParquetReader, "read", lambda *_: os.read(-1, 1))
        with pytest.raises(rolloutd.DatasetError, match=r"cannot read .*Bad file descriptor"):
            next(batches)
    assert flat(batches) == list(range(100))


def test_multi_agent_batches_come_by_module_with_their_environment_steps(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write({"eps_id": [1] * 6, "env_t": [0, 0, 1, 1, 2, 2]}, module_id="pair")
        writer.write({"eps_id": [1, 2], "env_t": [2, 0]}, module_id="solo")
    dataset = daemon.dataset(stream)
    counts = [(list(batch), batch.agent_steps, batch.env_steps) for batch in dataset.batches(4)]
    assert counts == [(["pair", "solo"], 6, 4), (["pair"], 2, 1)]
    assert {module: len(columns["env_t"]) for module, columns in dataset.sample(5).items()} == {"pair": 5, "solo": 5}
    assert dataset["solo"].sample(2, shuffle=False)["eps_id"].tolist() == [1, 2]


def test_no_batch_can_spoil_the_infos_of_materialized_rows(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.append({"infos": {"lives": [3]}})
    dataset = daemon.dataset(stream)
    for _ in range(2):
        assert dataset.sample(1, materialize="raw")["infos"][0]["lives"].pop() == 3


def test_kept_batches_go_with_the_values_that_a_transform_has_bound(hundred):
    def shift(batch, by):
        return batch["index"][0] + by

    def draw(transform):
        return dataset.sample(50, shuffle=False, transform=transform, materialize="transformed")

    dataset = rolloutd.Dataset(hundred)
    assert [draw(lambda b, n=n: b["index"][0] + n) for n in (1, 1, 2, 1)] == [1, 51, 2, 1]
    assert [draw(partial(shift, by=n)) for n in (1, 1, 2, 1)] == [1, 51, 2, 1]
    assert [draw(lambda b: shift(b, 0)) for _ in range(3)] == [0, 50, 0]


class Counted:
    calls = 0
    fails_at = None

    def __call__(self, batch):
        Counted.calls += 1
        if Counted.calls == Counted.fails_at:
            raise KeyboardInterrupt
        return batch


@pytest.mark.slow
@pytest.mark.parametrize("materialize", [False, "raw", "transformed"])
@pytest.mark.parametrize("epochs", [3, None])
def test_a_resumed_iterator_transforms_no_batch_again(hundred, monkeypatch, epochs, materialize):
    def make():
        return rolloutd.Dataset(hundred).sample(
            30, True, seed=0, epochs=epochs, materialize=materialize, transform=Counted
        )

    expected = indexes(islice(make(), 9))
    monkeypatch.setattr(Counted, "calls", 0)
    monkeypatch.setattr(Counted, "fails_at", 3)
    batches = make()
    given = indexes(islice(batches, 2))
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    Counted.fails_at = None
    copy = pickle.loads(pickle.dumps(batches))
    assert indexes([next(batches), next(copy)]) == [expected[2]] * 2
    assert Counted.calls == 5
    assert given + expected[2:3] + indexes(islice(copy, 6)) == expected
    for position in range(3, 9):
        copy, Counted.calls = pickle.loads(pickle.dumps(batches)), 0
        assert indexes([next(copy)]) == [expected[position]]
        # A copy does not have the kept batches, of which a pass has up to four.
        assert Counted.calls <= (4 if materialize == "transformed" else 1)
        next(batches)


@pytest.mark.parametrize("epochs", [2, None])
def test_modules_of_unequal_length_resume_in_step(daemon, stream, epochs):
    with daemon.writer(stream) as writer:
        writer.write({"index": np.arange(11)}, module_id="long")
        writer.write({"index": np.arange(4)}, module_id="short")
    batches = daemon.dataset(stream).sample(3, True, epochs=epochs)
    for _ in range(6):
        copy = pickle.loads(pickle.dumps(batches))
        assert_same(dict(next(copy)), dict(next(batches)))
