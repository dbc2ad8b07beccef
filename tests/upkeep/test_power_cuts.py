"""Upkeep on a disk that keeps only its promises, with the power cut after every step."""

from pathlib import Path

import pytest

import rolloutd
from rolloutd.upkeep.dropping import of_run
from tests.support import upkeep
from tests.support.power_cuts import World, kills, power_cuts, steps
from tests.support.samples import numbered
from tests.support.simulated_disk import Platter, RecordingDisk

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::rolloutd.errors.DatasetWarning")]


def on_a_platter(folder):
    platter = Platter()

    def add(path, parent, name):
        platter.apply(("new", node := len(platter.durable), {} if path.is_dir() else path.read_bytes()))
        platter.apply(("change", parent, ("entries", {name: node})))
        platter.apply(("sync", parent, "set-up"))
        for inner in path.iterdir() if path.is_dir() else ():
            add(inner, node, inner.name)

    add(folder, 0, "s")
    return platter


def rows_of(folder):
    columns = rolloutd.Dataset(folder).read(["source", "index"])
    return list(zip(columns["source"].tolist(), columns["index"].tolist(), strict=True))


@pytest.fixture
def case(request, daemon, stream, tmp_path):
    """The world before, a function that runs a maintainer in a world, and the rows before and after it."""
    with daemon.writer(f"ten/{stream}") as good, daemon.writer(f"ten/{stream}") as bad:
        for writer, rows in (bad, numbered(0, 15, 1)), (good, numbered(0, 15)):
            writer.write(rows)
            writer.flush()
        good.publish()
    before, folder = rows_of(source := daemon.output / "ten" / stream), tmp_path / "disk/s"
    work, after = {
        "compact": (lambda disk: upkeep.compact(folder, disk=disk), before),
        "drop": (lambda disk: upkeep.drop(folder, of_run(bad.run_id), disk=disk), before[15:]),
        "retain": (lambda disk: upkeep.retain(folder, f"ten/{stream}", disk, max_size=1), before[20:]),
    }[request.param]

    def run(world):
        world.platter.mount(folder.parent)
        assert rows_of(folder) in (before, after), world.story
        upkeep.let_the_lock_lapse(folder)
        work(disk := RecordingDisk(folder.parent, world.platter))
        if disk.events and not world.story:
            # What a maintainer has finished stays finished.
            *_, (_, ended) = steps(world, disk.events)
            ended.platter.after_power_cut(lambda kind: False).mount(folder.parent)
        assert rows_of(folder) == after, world.story
        assert sum(file.metadata.rows for file in rolloutd.Dataset(folder).tables[""].files) == len(after), world.story
        return disk.events

    return on_a_platter(Path(source)), run


@pytest.mark.parametrize("case", ["compact", "drop", "retain"], indirect=True)
def test_a_power_cut_at_any_step_loses_no_row_and_the_next_run_finishes(case):
    platter, run = case
    world = World(platter)
    cuts = list(power_cuts(world, run(world), 1))
    assert len(cuts) > 20
    for cut in cuts:
        run(cut)


@pytest.mark.parametrize("case", ["compact", "drop"], indirect=True)
def test_a_run_after_a_kill_trusts_nothing_that_is_not_synced(case):
    platter, run = case
    world = World(platter)
    events = run(world)
    # These kills come just after a record or a new file has got its name.
    at_stake = [
        killed
        for killed in kills(world, events)
        if any(_has_new_name(changes) for changes in killed.platter.pending.values())
    ]
    assert len(at_stake) >= 2
    for killed in at_stake:
        for cut in power_cuts(killed, run(killed), 0):
            run(cut)


def _has_new_name(changes):
    return any(
        name.endswith((".record", ".parquet")) and node
        for kind, *rest in changes
        if kind == "entries"
        for name, node in rest[0].items()
    )


@pytest.mark.parametrize("case", ["compact"], indirect=True)
def test_each_sync_of_the_store_is_needed(case):
    platter, run = case
    syncs = (event[2] for event in run(World(platter)) if event[0] == "sync")
    sites = {site for site in syncs if site[0].endswith("stores.local")}
    assert len(sites) == 3
    for platter.ignored_sync in sites:
        with pytest.raises((AssertionError, rolloutd.DatasetError)):
            list(map(run, power_cuts(World(platter), run(World(platter)), 0)))
