import os
import uuid

import numpy as np
import pytest
import ray
import ray.data

import rolloutd
from rolloutd.dataset.modules import ModuleBatch
from tests.support.samples import assert_same


def indices(batches):
    return [index for batch in batches for index in batch["index"].tolist()]


def stamped(batch):
    resources = ray.get_runtime_context().get_assigned_resources()
    return {"index": batch["index"], "pid": os.getpid(), "call": uuid.uuid4(), "resources": resources}


@ray.remote(num_cpus=0)
def consume(shard):
    return list(shard)


@pytest.mark.parametrize("folder", ["hundred", "varied", "agents"])
def test_batches_are_the_same_as_without_ray(request, folder):
    dataset = rolloutd.Dataset(request.getfixturevalue(folder))
    batches = dataset.sample(6, True, shuffle=False, ray={"read": {"override_num_blocks": 3}})
    expected = list(dataset.sample(6, True, shuffle=False))
    assert len(batches) == len(expected)
    assert_same(list(batches), expected)


def test_each_call_gives_a_full_writable_batch_and_the_data_starts_over(hundred):
    dataset = rolloutd.Dataset(hundred)
    batches = [dataset.sample(30, shuffle=False, ray=True) for _ in range(7)]
    assert indices(batches) == [n % 100 for n in range(210)]
    assert all(batch["obs"].flags.writeable for batch in batches)


def test_a_batch_may_be_larger_than_the_data(hundred):
    assert set(rolloutd.Dataset(hundred).sample(250, ray=True)["index"].tolist()) == set(range(100))


def test_a_seed_repeats_the_shuffle_and_each_pass_has_its_own(hundred):
    dataset = rolloutd.Dataset(hundred)
    both = indices(dataset.sample(10, True, seed=1, epochs=2, ray=True))
    assert sorted(both[:100]) == sorted(both[100:]) == list(range(100))
    assert both[:100] != both[100:]
    assert len({index // 10 for index in both[:10]}) > 2
    assert indices(dataset.sample(10, True, seed=1, ray=True)) == both[:100]


def test_an_iterator_that_is_sent_to_a_task_goes_on_from_the_same_batch(hundred):
    batches = rolloutd.Dataset(hundred).sample(10, True, ray=True)
    assert sorted(indices([next(batches), *ray.get(consume.remote(batches))])) == list(range(100))


def test_a_resumed_iterator_transforms_only_the_batches_that_are_left(hundred, tmp_path):
    def transform(batch):
        if (tmp_path / "resumed").exists():
            assert batch["index"][0] >= 70
        return batch

    options = {"read": {"override_num_blocks": 2}}
    batches = rolloutd.Dataset(hundred).sample(10, True, shuffle=False, transform=transform, ray=options)
    given = [next(batches) for _ in range(7)]
    copy = ray.cloudpickle.loads(ray.cloudpickle.dumps(batches))
    assert len(list(batches)) == 3
    (tmp_path / "resumed").touch()
    assert list(indices([*given, *copy])) == list(range(100))


def test_shards_are_equal_and_disjoint_in_every_pass(hundred):
    hints = [ray.get_runtime_context().get_node_id()] * 2
    shards = rolloutd.Dataset(hundred).sample(7, True, 2, seed=0, epochs=2, ray={"locality_hints": hints})
    one, other = ray.get([consume.remote(shard) for shard in shards])
    assert len(one) == len(other) == len(shards[0]) == 14
    first, second = indices(one[:7] + other[:7]), indices(one[7:] + other[7:])
    assert len(first) == len(set(first)) == len(set(second)) == 98
    assert first != second


def test_actors_draw_without_end_from_materialized_multi_agent_shards(agents):
    @ray.remote(num_cpus=0)
    class Learner:
        def __init__(self, shard):
            self.shard = shard

        def draw(self, count):
            return [next(self.shard) for _ in range(count)]

    shards = rolloutd.Dataset(agents).sample(5, True, 2, epochs=None, materialize=True, ray=True)
    learners = [Learner.remote(shard) for shard in shards]
    for _ in range(2):
        one, other = ray.get([learner.draw.remote(4) for learner in learners])
        assert all(type(batch) is ModuleBatch and batch.agent_steps == 10 for batch in one + other)
        assert sorted(indices(batch["predator"] for batch in one + other)) == list(range(40))


@pytest.mark.parametrize("transform", [stamped, "tests.ray.test_sample_on_ray.stamped"])
def test_a_function_runs_on_the_workers_with_the_callers_options(hundred, transform):
    options = {"map": {"resources": {"mapper": 1}}, "iterate": {"prefetch_batches": 2}}
    batches = list(rolloutd.Dataset(hundred).sample(10, True, transform=transform, ray=options))
    assert sorted(indices(batches)) == list(range(100))
    assert all(batch["pid"] != os.getpid() and batch["resources"]["mapper"] == 1 for batch in batches)


def test_a_class_is_built_once_a_worker(hundred):
    class Counting:
        def __init__(self, start):
            self.calls = start

        def __call__(self, batch, step):
            self.calls += step
            return self.calls

    arguments = {"fn_constructor_kwargs": {"start": 100}, "fn_args": [2]}
    options = {"read": {"override_num_blocks": 5}, "map": {"compute": ray.data.ActorPoolStrategy(size=1), **arguments}}
    counts = rolloutd.Dataset(hundred).sample(10, True, transform=Counting, ray=options)
    assert sorted(counts) == list(range(102, 122, 2))


@pytest.mark.parametrize("seed", [{}, {"local_shuffle_seed": 0}], ids=["unseeded", "seeded"])
def test_a_local_shuffle_that_is_pickled_halfway_gives_each_row_once_a_pass(hundred, seed):
    options = {"iterate": {"local_shuffle_buffer_size": 50, **seed}}
    batches = rolloutd.Dataset(hundred).sample(5, True, shuffle=False, epochs=2, ray=options)
    given = [next(batches) for _ in range(9)]
    got = indices([*given, *ray.cloudpickle.loads(ray.cloudpickle.dumps(batches))])
    assert got == indices([*given, *batches])
    first, second = got[:100], got[100:]
    assert second != first != sorted(first) == sorted(second) == list(range(100))


@pytest.mark.parametrize(("materialize", "calls"), [("raw", 20), ("transformed", 10)])
def test_materialized_data_needs_its_files_no_more(hundred, tmp_path, materialize, calls):
    (tmp_path / "link").symlink_to(hundred)
    dataset = rolloutd.Dataset(tmp_path / "link")
    running = dataset.sample(10, True, epochs=2, transform=stamped, materialize=materialize, ray=True)
    (tmp_path / "link").unlink()
    batches = list(running)
    assert sorted(indices(batches[:10])) == sorted(indices(batches[10:])) == list(range(100))
    assert indices(batches[:10]) != indices(batches[10:])
    assert len({batch["call"] for batch in batches}) == calls
    assert len({tuple(np.sort(batch["index"])) for batch in batches}) == calls


def test_an_error_does_not_pass_for_the_end_of_the_data(hundred, tmp_path):
    (tmp_path / "link").symlink_to(hundred)
    batches = rolloutd.Dataset(tmp_path / "link").sample(10, True, ray=True)
    (tmp_path / "link").unlink()
    with pytest.raises(rolloutd.DatasetError, match="cannot read"):
        next(batches)
    (tmp_path / "link").symlink_to(hundred)
    assert sorted(indices(batches)) == list(range(100))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ray": "yes"}, "ray is True, or a dict"),
        ({"ray": {"maps": {}}}, "any of the keys"),
        ({"ray": {"map": 2}}, "dict of keyword arguments"),
        ({"ray": {"iterate": {"batch_size": 2}}}, "sets batch_size itself"),
        ({"ray": {"iterate": {"prefetch": 2}}}, "no option 'prefetch'"),
        ({"ray": {"locality_hints": ["a"]}}, "list of 2 node ids"),
        ({"ray": True, "transform": "no.such.function"}, "cannot find the transform"),
        ({"ray": True, "transform": 3}, "transform is a function"),
    ],
)
def test_mistakes_are_named_before_anything_runs(hundred, arguments, message):
    with pytest.raises(rolloutd.UsageError, match=message):
        rolloutd.Dataset(hundred).sample(10, True, 2, **arguments)


def test_a_shard_whose_transform_failed_says_so_and_does_not_hang(hundred):
    class Failing:
        def __call__(self, batch):
            raise KeyError("no such feature")

    @ray.remote(num_cpus=0)
    def try_twice(shard):
        with pytest.raises(Exception, match="no such feature"):
            next(shard)
        with pytest.raises(rolloutd.UsageError, match="new shards"):
            next(shard)

    ray.get(
        [
            try_twice.remote(shard)
            for shard in rolloutd.Dataset(hundred).sample(10, True, 2, transform=Failing, ray=True)
        ]
    )
