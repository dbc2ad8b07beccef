"""`TorchDataset`: a dataset's batches for PyTorch, split over ranks and over a `DataLoader`'s workers."""

import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rolloutd.dataset import arguments, passes
from rolloutd.dataset.batches import SHUFFLE_BYTES, Batches, Plan
from rolloutd.dataset.dataset import Dataset
from rolloutd.dataset.table import Names
from rolloutd.dataset.transforms import build_transform
from rolloutd.errors import UsageError
from rolloutd.names import shorten

try:
    import torch
    from torch.utils.data import IterableDataset, get_worker_info
except ImportError as error:
    raise UsageError(f"TorchDataset needs PyTorch ({error}); run `pip install 'rolloutd[torch]'`") from error

# Ranks that were started from one process share its memory, so each has its own place for the epoch.
_RANKS_A_MACHINE = 256


class TorchDataset(IterableDataset):  # type: ignore[misc]
    """One pass over a dataset, in batches. Give it to `DataLoader(..., batch_size=None)`, or iterate over it.

    Ranks get disjoint rows and the same number of batches; the fewer than `world_size` rows that would make
    them unequal are left out. `Dataset.batches` explains the arguments that it shares.

    Args:
        seed: It must be the same on every rank.
        transform: Gets NumPy arrays, and those that it returns become tensors. A class is built once a worker.
        rank, world_size: Left out, they are those of `torch.distributed`, or else 0 and 1.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        *,
        columns: Names = None,
        drop_last: bool = False,
        transform: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle_bytes: int = SHUFFLE_BYTES,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise UsageError(f"TorchDataset takes a rolloutd.Dataset(path); got {shorten(dataset)}")
        if seed is None:
            raise UsageError("ranks must agree on the order of the rows, so give a seed, the same on each")
        self._plan = dataset.batches(
            batch_size, shuffle, seed, columns=columns, drop_last=drop_last, shuffle_bytes=shuffle_bytes
        ).plan
        self._given_rank = _checked_rank(rank, world_size)
        self._senders_rank = (0, 1)
        self._transform = transform
        self._built: tuple[int, Callable[[Any], Any]] | None = None
        # The tensor is shared, because persistent workers keep the copy of this object that they began with.
        self._epochs = torch.zeros(_RANKS_A_MACHINE, dtype=torch.int64, device="cpu").share_memory_()

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker is in no process group, so it is told the rank of the process that started it."""
        return {**vars(self), "_senders_rank": self._rank(), "_built": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._epochs.share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffle of the passes that begin from now on. Call it on every rank, before each pass."""
        epoch = arguments.whole("epoch", epoch, least=0)
        rank, world_size = self._rank()
        self._epochs[slice(None) if world_size == 1 else rank % _RANKS_A_MACHINE] = epoch

    def __len__(self) -> int:
        """This rank's batches in a pass, whatever the number of workers."""
        return replace(self._plan, shards=self._rank()[1]).batches_a_pass()

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = Batches(self._share())
        if self._transform is not None:
            if self._built is None or self._built[0] != os.getpid():
                self._built = os.getpid(), build_transform(self._transform)
            batches = map(self._built[1], batches)
        return map(_tensors, batches)

    def _rank(self) -> tuple[int, int]:
        """The rank is looked up at each use, since a dataset is often made before the process group."""
        if self._given_rank is not None:
            return self._given_rank
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return self._senders_rank

    def _share(self) -> Plan:
        """This worker's rows. Workers divide a rank's rows at whole batches, so only its last can be short."""
        rank, world_size = self._rank()
        info = get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        plan, epoch = self._plan, int(self._epochs[rank % _RANKS_A_MACHINE])
        start, stop = (len(self) * edge // workers * plan.batch_size for edge in (worker, worker + 1))
        chunks = {}
        for name, order in plan.orders(epoch).items():
            rows = len(plan.tables[name]) // world_size
            end = rows if worker == workers - 1 else min(stop, rows)
            chunks[name] = passes.between(order, rank * rows + start, rank * rows + end)
        return plan.piece(chunks, epoch, rank, worker)


def _checked_rank(rank: Any, world_size: Any) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if not (arguments.is_whole(rank) and arguments.is_whole(world_size) and 0 <= rank < world_size):
        raise UsageError(
            "give both rank and world_size, with 0 <= rank < world_size, or neither; "
            f"got {shorten(rank)} and {shorten(world_size)}"
        )
    return int(rank), int(world_size)


def _tensors(value: Any) -> Any:
    """Arrays of objects stay as they are: a `DataLoader` passes those on, and would take lists apart."""
    if isinstance(value, dict):
        converted = copy.copy(value)
        converted.update((key, _tensors(inner)) for key, inner in value.items())
        return converted
    if type(value) in (tuple, list):
        return type(value)(map(_tensors, value))
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
        return value
    if value.dtype.char in "gG":  # PyTorch has no long double
        return value.astype(object)
    return torch.from_numpy(np.require(value, requirements=("C", "A", "W")))
