"""The daemon's real pipeline on a simulated disk, crashed step by step and held against a model.

The model is what the producers know: which batches they have sent, and which of those were acknowledged. After
any crash they send the rest again, and then the output must hold every batch once, in order.
"""

import contextlib
import copy
import itertools
import random
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import anyio
import numpy as np

from rolloutd.columns.layout import Array, Field, Struct
from rolloutd.config import Config, Output, SpoolSettings
from rolloutd.formats.parquet import ParquetReader
from rolloutd.protocol.messages import Data
from rolloutd.server.commit.committer import Submission
from rolloutd.server.commit.payloads import IncomingBatch
from rolloutd.server.intake.budget import Claim
from rolloutd.server.shared import DaemonContext
from rolloutd.server.streams import open_streams
from rolloutd.spool.folder import Spool
from tests.support.simulated_disk import Platter, RecordingDisk

STREAM = "env/v0"
LAYOUT = Struct((Field("x", Array("int64")),))
RUN = b'{"id":1,"started_at":0,"host":"","user":"","pid":0,"metadata":{}}'
PRODUCERS = (1, 2)
BATCHES = 4

OUTCOMES = {
    "nothing unsynced survives": lambda kind: False,
    "everything survives": lambda kind: True,
    "names and lengths survive, data does not": lambda kind: kind != "sector",
    "only deletions survive": lambda kind: kind == "unlink",
    "only lengths survive": lambda kind: kind == "length",
    "only data survives": lambda kind: kind == "sector",
}


def table_of(producer, sequence):
    return "rare" if (producer, sequence) == (2, 2) else "main"


def rows_of(producer, sequence):
    return [1000 * producer + 10 * sequence + row for row in range(4 - producer)]


@dataclass
class World:
    """A disk, and what those outside the daemon have seen of it."""

    platter: Platter
    sent: dict = field(default_factory=dict)
    acknowledged: dict = field(default_factory=dict)
    visible: frozenset = frozenset()
    story: tuple = ()

    def apply(self, event):
        match event:
            case ("sent", producer, sequence):
                self.sent[producer] = max(sequence, self.sent.get(producer, 0))
            case ("acknowledged", producer, sequence):
                self.acknowledged[producer] = max(sequence, self.acknowledged.get(producer, 0))
            case ("visible", rows):
                self.visible = rows
            case _:
                self.platter.apply(event)

    def after(self, platter, what):
        return World(platter, dict(self.sent), dict(self.acknowledged), self.visible, (*self.story, what))


def read_output(root, stream=STREAM):
    """Each table's files, as (row ranges, values), in order. Every file that can be seen must be whole."""
    tables = {}
    for path in Path(root).glob(f"output-*/{stream}/*/*"):
        with open(path, "rb") as source:
            reader = ParquetReader(source, str(path))
            groups = [reader.read(group, ["x"]).buffers[0].view(np.int64) for group in range(len(reader.group_rows))]
        ranges = [(span.start, span.stop) for span in reader.metadata.ranges]
        tables.setdefault(reader.metadata.table, []).append((ranges, np.concatenate(groups).tolist()))
    return {table: sorted(files) for table, files in tables.items()}


def rows_in(output):
    return frozenset(x for files in output.values() for _, values in files for x in values)


def live(root, world, batches=0, **faults):
    """One life of the daemon, to a clean end, with `batches` or more from each producer. Returns its events."""
    world.platter.mount(root)
    disk = RecordingDisk(root, world.platter, **faults)
    # Each life rotates differently and publishes elsewhere, so a cut that is forgotten doubles its rows.
    life = len(world.story)
    output = Output(path=f"{root}/output-{life}", max_num_samples_per_file=7 - 2 * life, compression="none")
    config = Config(spool=SpoolSettings(path=f"{root}/spool", max_size=64 << 10), output=output)
    totals = {producer: max(batches, world.sent.get(producer, 0)) for producer in PRODUCERS}
    try:
        assert world.visible <= rows_in(read_output(root)), "published rows have vanished"
        anyio.run(_serve, root, config, disk, world, totals)
        _check(read_output(root), totals)
    except Exception as error:
        raise AssertionError(f"after {' and then '.join(world.story) or 'no crash'}: {error!r}") from error
    return disk.events


async def _serve(root, config, disk, world, totals):
    with contextlib.closing(Spool(config.spool.path, disk)) as spool:
        async with open_streams(DaemonContext(config, spool, disk)) as streams:
            stream = await streams.open(STREAM)
            for producer, sequence in world.acknowledged.items():
                assert stream.log.state.producers[producer].sequence >= sequence, "a position has gone back"
            stored, claim = {}, partial(streams.claim_folder, stream)
            for producer in PRODUCERS:
                stored[producer] = await stream.join(
                    producer, world.acknowledged.get(producer, 0), world.sent.get(producer, 0)
                )
                disk.note("acknowledged", producer, stored[producer])
            for sequence in range(1, BATCHES + 1):
                async with anyio.create_task_group() as tasks:
                    for producer in PRODUCERS:
                        if stored[producer] < sequence <= totals[producer]:
                            await stream.declarer.declare(table_of(producer, sequence), LAYOUT, {}, claim)
                            batch = table_of(producer, sequence), rows_of(producer, sequence)
                            tasks.start_soon(send, stream, disk, producer, sequence, *batch)
                if sequence == 3 and not world.story:
                    await streams.publish(None)
                    disk.note("visible", rows_in(read_output(root)))
            await streams.drain()
            disk.note("visible", rows_in(read_output(root)))
        assert not stream.metrics.spool_damage.value, "a torn tail was taken for damage"


async def send(stream, disk, producer, sequence, table, rows):
    body = np.array(rows).view(np.uint8)
    message = Data(table, sequence, len(body) // 8, 1, [len(body)])
    outcomes = []
    disk.note("sent", producer, sequence)
    # A batch that is turned back has no outcome, and is sent again.
    while not outcomes:
        arrival, answered = IncomingBatch(producer, RUN, message, LAYOUT, body), anyio.Event()

        def answer(arrival, answered=answered):
            outcomes.append(arrival)
            answered.set()

        stream.committer.submit(Submission(arrival, Claim(0), answer, answered.set))
        await answered.wait()
    assert arrival.refusal is None
    disk.note("acknowledged", producer, sequence)


def _check(output, totals):
    for table in ("main", "rare"):
        files = output.get(table, [])
        found = [x for _, values in files for x in values]
        numbers = [row for ranges, _ in files for span in ranges for row in range(*span)]
        assert numbers == list(range(len(found))), f"the rows of {table} are numbered {numbers}"
        for producer, total in totals.items():
            sequences = [sequence for sequence in range(1, total + 1) if table_of(producer, sequence) == table]
            expected = [x for sequence in sequences for x in rows_of(producer, sequence)]
            assert [x for x in found if x // 1000 == producer] == expected, f"{table} holds {found}"


def steps(world, events):
    """The world after each event of a life. It is one object, which changes."""
    world = copy.deepcopy(world)
    for step, event in enumerate(events):
        world.apply(event)
        yield step, world


def power_cuts(world, events, random_outcomes, start=0):
    """Each different world that a power cut at some step of a life can leave."""
    seen = set()
    for step, now in steps(world, events):
        if step < start:
            continue
        outcomes = dict(OUTCOMES)
        for number in range(random_outcomes):
            rng = random.Random(f"{step}/{number}")
            outcomes[f"random outcome {number}"] = lambda kind, rng=rng: rng.random() < 0.8
        for name, survives in outcomes.items():
            platter = now.platter.after_power_cut(survives)
            key = (_relevant(platter.tree()), tuple(now.acknowledged.items()), now.visible)
            if key not in seen:
                seen.add(key)
                yield now.after(platter, f"a power cut after {events[step][:2]}, step {step}, in which {name}")


def _relevant(tree):
    """Without the files that a start deletes or overwrites unread."""
    if isinstance(tree, bytes):
        return tree
    return tuple((name, _relevant(inner)) for name, inner in tree if not name.endswith(".tmp"))


def kills(world, events):
    """The worlds that SIGKILL leaves with something unsynced at stake: those just before each sync."""
    for step, now in steps(world, events[:-1]):
        if events[step + 1][0] == "sync":
            yield now.after(now.platter.after_kill(), f"a kill at step {step}, before {events[step + 1][::2]}")


# Each of the following runs one kind of story in `root`, and returns how many crashes it has checked.
# `stride` thins out the first crash of a story that has two. The second comes at every step.


def _recover_from_each(root, worlds, **faults):
    return sum(bool(live(root, world, **faults)) for world in worlds)


def cut_power(root, world, random_outcomes=1, **faults):
    return _recover_from_each(root, power_cuts(world, live(root, world, BATCHES, **faults), random_outcomes), **faults)


def cut_power_again_in_recovery(root, world, stride):
    first = itertools.islice(power_cuts(world, live(root, world, BATCHES), 1), stride // 2, None, stride)
    return sum(_recover_from_each(root, power_cuts(cut, live(root, cut), 1)) for cut in first)


def kill_and_cut_power_in_recovery(root, world, stride):
    first = itertools.islice(kills(world, live(root, world, BATCHES)), stride // 2, None, stride)
    return sum(_recover_from_each(root, power_cuts(killed, live(root, killed), 0)) for killed in first)


def fail_a_sync(root, world, module, stride):
    """Then cut the power at every later step: of the same life, and of the next if it is killed at once."""
    checked = 0
    # Not the first, which for the spool's opening refuses the start.
    for number in itertools.count(2, stride):
        events = live(root, world, BATCHES, failing_sync=(module, number))
        failure = next((step for step, event in enumerate(events) if event[0] == "failed sync"), None)
        if failure is None:
            break
        checked += _recover_from_each(root, power_cuts(world, events, 0, start=failure))
        now = next(now for step, now in steps(world, events) if step == failure)
        killed = now.after(now.platter.after_kill(), f"a kill when sync {number} of {module} had failed")
        checked += _recover_from_each(root, power_cuts(killed, live(root, killed), 0))
    return checked
