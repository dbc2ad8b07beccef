"""`Dataset.sample` on Ray: workers read and transform, and the caller gets finished batches."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import ray
import ray.data

from rolloutd.dataset.batches import Plan, ResumableBatches
from rolloutd.dataset.on_ray.local_shuffle import BUFFER_SIZE, SEED, LocalShuffle, take_local_shuffle
from rolloutd.dataset.on_ray.options import Options, parse
from rolloutd.dataset.on_ray.source import BatchesDatasource, batches_a_pass, pack, unpack
from rolloutd.dataset.transforms import build_transform, find_transform
from rolloutd.errors import DatasetWarning, UsageError


def shards(plan: Plan, given: Any) -> list["RayBatches"]:
    options = parse(given, plan.shards)
    options, shuffle = take_local_shuffle(options, plan)
    job = _Job(replace(plan, transform=find_transform(plan.transform)), options, shuffle=shuffle)
    if plan.materialize:
        job = job.materialized()
    if plan.shards == 1:
        return [RayBatches(job)]
    # A streaming split runs one and the same dataset for every pass, so the pass's number comes from outside.
    clock = ray.remote(num_cpus=0)(_Clock).remote()
    whole = job.dataset(lambda: int(ray.get(clock.get.remote())))
    splits = whole.streaming_split(plan.shards, equal=True, locality_hints=options.locality_hints)
    return [RayShard(job, split, clock) for split in splits]


class _Clock:
    def __init__(self) -> None:
        self._epoch = 0

    def set(self, epoch: int) -> None:
        self._epoch = epoch

    def get(self) -> int:
        return self._epoch


@dataclass(frozen=True)
class _Job:
    plan: Plan
    options: Options
    kept: Sequence[Any] = ()
    shuffle: LocalShuffle | None = None

    @property
    def is_shuffled_by_ray(self) -> bool:
        """Only a job that version 1 pickled leaves the local shuffle to Ray."""
        return bool(self.options.iterate.get(BUFFER_SIZE))

    def dataset(self, epoch: Callable[[], int], skip: int = 0) -> Any:
        source = BatchesDatasource(self.plan, epoch, self.options.read.get("override_num_blocks"), self.kept, skip)
        dataset = ray.data.read_datasource(source, **self.options.read)
        dataset.context.execution_options.preserve_order = True
        is_done = self.plan.transform is None or (self.kept and self.plan.materialize == "transformed")
        return dataset if is_done else _mapped(dataset, self.plan.transform, self.options.map)

    def materialized(self) -> "_Job":
        first = (
            self if self.plan.materialize == "transformed" else replace(self, plan=replace(self.plan, transform=None))
        )
        return replace(self, kept=first.dataset(lambda: 0).materialize().to_arrow_refs())

    def batches(self, rows: Any, epoch: int) -> Iterator[Any]:
        options = dict(self.options.iterate)
        if self.is_shuffled_by_ray:
            options[BUFFER_SIZE] = -(-options[BUFFER_SIZE] // self.plan.batch_size)
        tables = rows.iter_batches(batch_size=1, batch_format="pyarrow", **options)
        batches = itertools.chain.from_iterable(map(unpack, tables))
        return self.shuffle.mix(batches, epoch) if self.shuffle else batches


def _mapped(dataset: Any, transform: Any, options: Mapping[str, Any]) -> Any:
    """A class runs in Ray's actors, each of which builds it once; a function in tasks, unless actors are asked for."""

    class Transform:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._built = build_transform(transform(*args, **kwargs) if isinstance(transform, type) else transform)

        def __call__(self, table: pa.Table, *args: Any, **kwargs: Any) -> pa.Table:
            return pack(self._built(batch, *args, **kwargs) for batch in unpack(table))

    def apply(table: pa.Table, *args: Any, **kwargs: Any) -> pa.Table:
        return Transform()(table, *args, **kwargs)

    in_actors = isinstance(transform, type) or isinstance(options.get("compute"), ray.data.ActorPoolStrategy)
    # Whole blocks let Ray read and map in one task, but for a GPU it insists on a size.
    size = 1 if options.get("num_gpus") else None
    return dataset.map_batches(Transform if in_actors else apply, batch_size=size, batch_format="pyarrow", **options)


class RayBatches(ResumableBatches):
    """Each pass is a run of Ray Data. A copy that is sent to a task or an actor goes on from the same batch."""

    def __init__(self, job: _Job) -> None:
        self._job = job

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_running": None}

    def __len__(self) -> int:
        """The batches in all, those already given included."""
        return self._job.plan.count_epochs() * batches_a_pass(self._job.plan)

    def use_transform(self, transform: Any) -> None:
        """It takes effect from the next pass on, since the workers of this pass have their transform already."""
        self._job = replace(self._job, plan=replace(self._job.plan, transform=find_transform(transform)))

    def _rest(self) -> Iterator[Any]:
        for epoch, given in self._job.plan.resume(self._position, batches_a_pass(self._job.plan)):
            job = self._job
            if given and job.is_shuffled_by_ray and job.options.iterate.get(SEED) is None:
                warnings.warn(
                    f"an earlier release made this iterator with {BUFFER_SIZE} and no {SEED}, so the rest of this "
                    "pass repeats some rows and misses others; call sample() for an iterator that resumes exactly",
                    DatasetWarning,
                    stacklevel=3,
                )
            # Only a pass from the files that is not shuffled again can leave batches out before the transform.
            skip = 0 if job.kept or job.shuffle or job.is_shuffled_by_ray else given
            yield from itertools.islice(job.batches(self._pass(epoch, skip), epoch), given - skip, None)

    def _pass(self, epoch: int, skip: int) -> Any:
        return self._job.dataset(partial(int, epoch), skip)


class RayShard(RayBatches):
    """One of a streaming split. Ray begins a pass once every shard asks for it, so read them side by side."""

    def __init__(self, job: _Job, split: Any, clock: Any) -> None:
        super().__init__(job)
        self._split, self._clock = split, clock
        self._has_begun = False

    def _rest(self) -> Iterator[Any]:
        if self._has_begun:
            raise UsageError(
                "a shard on Ray cannot go on after an error, nor in another process once it has begun; "
                "call sample() for new shards"
            )
        self._has_begun = True
        return super()._rest()

    def _pass(self, epoch: int, skip: int) -> Any:
        ray.get(self._clock.set.remote(epoch))
        return self._split
