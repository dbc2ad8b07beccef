import json
import os
import subprocess
import sys
import uuid
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import rolloutd
from rolloutd import TorchDataset
from tests.support.evolved import IS_NEW, expected, publish_evolved
from tests.support.samples import assert_same, numbered

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

RANK = """
import json, os, sys
import rolloutd, torch
from torch.utils.data import DataLoader

if __name__ == "__main__":
    folder, meeting, rank, start = sys.argv[1:]
    batches = rolloutd.TorchDataset(rolloutd.Dataset(folder), 8, shuffle=True)
    torch.distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=int(rank), world_size=2)
    loader = DataLoader(batches, batch_size=None, num_workers=1, multiprocessing_context=start, persistent_workers=True)
    passes = []
    for epoch in range(2):
        batches.set_epoch(epoch)
        passes.append([])
        for batch in loader:
            torch.distributed.all_reduce(torch.ones(1))
            passes[-1] += batch["index"].tolist()
    print(json.dumps({"length": len(loader), "passes": passes}))
    torch.distributed.destroy_process_group()
"""


class Stamping:
    def __init__(self):
        self.instance = uuid.uuid4().hex

    def __call__(self, batch):
        return {"index": batch["index"][::-1], "pid": os.getpid(), "instance": self.instance}


@pytest.fixture(scope="module")
def folder(daemon):
    with daemon.writer("sparse/torch") as writer:
        writer.write(numbered(0, 103))
        writer.publish()
    return daemon.output / "sparse/torch"


@pytest.fixture
def dataset(folder):
    return rolloutd.Dataset(folder)


def indices(batches):
    return [index for batch in batches for index in batch["index"].tolist()]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("workers", "size"), [(0, 8), (2, 8), (3, 8), (3, 60)])
def test_workers_give_every_row_once_and_one_short_batch(dataset, workers, size, shuffle):
    loader = DataLoader(TorchDataset(dataset, size, shuffle), batch_size=None, num_workers=workers)
    batches = list(loader)
    assert sorted(indices(batches)) == list(range(103))
    assert sorted(len(batch["index"]) for batch in batches) == [103 % size] + [size] * (103 // size)
    assert len(loader) == len(batches)


@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_are_disjoint_and_of_one_length_whatever_their_workers(dataset, drop_last):
    shares = [TorchDataset(dataset, 8, True, rank=rank, world_size=3, drop_last=drop_last) for rank in range(3)]
    got = [list(DataLoader(share, batch_size=None, num_workers=rank)) for rank, share in enumerate(shares)]
    assert {*map(len, got), *map(len, shares)} == {4 if drop_last else 5}
    rows = [index for batches in got for index in indices(batches)]
    assert len(rows) == len(set(rows)) == (96 if drop_last else 102)


def test_the_rows_that_ranks_leave_out_change_with_the_epoch(dataset):
    shares = [TorchDataset(dataset.filter(index=[0, 1, 2]), 1, True, rank=rank, world_size=2) for rank in range(2)]
    seen = set()
    for epoch in range(8):
        for share in shares:
            share.set_epoch(epoch)
            seen.update(indices(share))
    assert seen == {0, 1, 2}


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_persistent_workers_follow_the_epoch_and_build_a_class_once_each(dataset, start):
    batches = TorchDataset(dataset, 8, shuffle=True, transform=Stamping)
    in_this_process = next(iter(batches))
    loader = DataLoader(batches, batch_size=None, num_workers=2, persistent_workers=True, multiprocessing_context=start)
    passes = []
    for epoch in (0, 1, 0):
        batches.set_epoch(epoch)
        passes.append(list(loader))
    first, second, again = map(indices, passes)
    assert first == again != second
    assert sorted(first) == sorted(second) == list(range(103))
    stamps = {(batch["pid"], batch["instance"]) for batches in [*passes, [in_this_process]] for batch in batches}
    assert len(stamps) == len(dict(stamps)) == len({instance for _, instance in stamps}) == 3


def test_the_seed_decides_the_order(dataset):
    one, same, other = (indices(TorchDataset(dataset, 8, True, seed)) for seed in (1, 1, 2))
    assert one == same != other
    assert indices(TorchDataset(dataset, 8)) == list(range(103))


def test_a_process_group_gives_the_ranks_even_to_spawned_workers(folder, tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(RANK)
    ranks = [
        subprocess.Popen(
            [sys.executable, script, folder, tmp_path / "meeting", str(rank), start],
            stdout=subprocess.PIPE,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank, start in enumerate(["fork", "spawn"])
    ]
    try:
        one, other = (json.loads(rank.communicate(timeout=150)[0].splitlines()[-1]) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert one["length"] == other["length"] == 7
    for ours, theirs in zip(one["passes"], other["passes"], strict=True):
        assert len(ours) == len(theirs) == 51
        assert len({*ours, *theirs}) == 102
    assert set(one["passes"][0]) != set(one["passes"][1])


@pytest.mark.parametrize("workers", [0, 1])
def test_numbers_become_tensors_and_other_columns_stay_as_they_are(daemon, stream, workers):
    with daemon.writer(stream) as writer:
        for n in range(4):
            obs = {"image": np.full((32, 32, 3), n, np.uint8), "pair": (np.float16(n), n > 1)}
            others = {"text": f"é{n}", "blob": b"\0" * n, "tokens": list(range(n + 1)), "infos": {"seen": (n, "a")}}
            writer.append({"obs": obs, "wide": np.longdouble(n), **others})
    dataset = daemon.dataset(stream)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        (batch,) = DataLoader(TorchDataset(dataset, 4), batch_size=None, num_workers=workers)
    expected = dataset.read()
    assert_same(batch["obs"]["image"].numpy(), expected["obs"]["image"])
    assert [part.dtype for part in batch["obs"]["pair"]] == [torch.float16, torch.bool]
    assert batch["wide"].tolist() == [0, 1, 2, 3]
    for name in others:
        assert_same(batch[name], expected[name], name)


def test_multi_agent_batches_come_by_module(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write(numbered(0, 30), module_id="predator")
        writer.write(numbered(0, 11), module_id="prey")
    loader = DataLoader(TorchDataset(daemon.dataset(stream), 4, True, columns="index"), batch_size=None, num_workers=3)
    batches = list(loader)
    assert len(batches) == len(loader) == 8
    assert sum(batch.agent_steps for batch in batches) == 41
    for module, rows in {"predator": 30, "prey": 11}.items():
        assert sorted(indices(batch[module] for batch in batches if module in batch)) == list(range(rows))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank": 1}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "rank < world_size"),
        ({"seed": None}, "give a seed"),
        ({"batch_size": 0}, "batch_size is a whole number"),
        ({"columns": "reward"}, "no column 'reward'"),
        ({"dataset": "rollouts/cartpole"}, r"takes a rolloutd\.Dataset"),
    ],
)
def test_mistakes_are_named_at_once(dataset, arguments, message):
    with pytest.raises(rolloutd.UsageError, match=message):
        TorchDataset(**{"dataset": dataset, "batch_size": 8, **arguments})


def test_a_stream_that_has_evolved_gives_tensors_and_objects(daemon, stream):
    dataset, truth = rolloutd.Dataset(publish_evolved(daemon, f"sparse/{stream}")), expected()
    batches = list(DataLoader(TorchDataset(dataset, 7, shuffle=True), batch_size=None, num_workers=2))
    assert sorted(indices(batches)) == truth["index"].tolist()
    for batch in batches:
        assert_same(batch["new_obs"].numpy(), truth["new_obs"][batch["index"].numpy()])
        assert_same(batch["value"], truth["value"][batch["index"].numpy()])
    (batch,) = TorchDataset(dataset.having("value"), 100)
    assert_same(batch["value"].numpy(), np.flatnonzero(IS_NEW) / 10)
