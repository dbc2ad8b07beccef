"""The daemon's real pipeline on a simulated disk, crashed step by step and held against a model.

The model is what the producers know: which batches they have sent, and which of those were acknowledged. After
any crash they send the rest again, and then the output must hold every batch once, in order. One producer changes
the columns of a table meanwhile, and the other knows nothing of that. Some batches come as compressed pages.
"""

import contextlib
import copy
import itertools
import json
import random
import threading
import zlib
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest import mock

import anyio
import numpy as np

from rolloutd.columns import paged
from rolloutd.columns.batch import Batch, flat
from rolloutd.columns.decode import decode
from rolloutd.columns.layout import Array, Field, Struct
from rolloutd.config import Config, Output, SpoolSettings
from rolloutd.formats.parquet import ParquetReader
from rolloutd.output.destination import Destination
from rolloutd.protocol.frames import to_wire
from rolloutd.protocol.messages import Data
from rolloutd.server.commit.committer import Submission
from rolloutd.server.commit.payloads import IncomingBatch
from rolloutd.server.intake.budget import Claim
from rolloutd.server.shared import DaemonContext
from rolloutd.server.streams import open_streams
from rolloutd.spool.folder import Spool
from tests.support import raw_client as raw
from tests.support.simulated_disk import Platter, RecordingDisk

STREAM = "env/v0"
# The columns of three generations of writers. Each later one adds a column and widens a number, and lacks `a`.
GENERATIONS = (
    {"x": "int32", "a": "uint8"},
    {"x": "int64", "b": "float32"},
    {"x": "int64", "b": "float64", "c": "int8"},
)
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


def generation_of(producer, sequence):
    return int(producer == 2 and sequence >= 3)


def samples(rows, generation):
    """Each row as a writer of this generation gives it. Its `x` tells it from all others."""
    divisor = 7 if generation == 2 else 4  # float32 holds these quarters, and would round the sevenths
    # The other values are noise, so that lz4 leaves a batch most of its size.
    noise = {x: zlib.crc32(str(x).encode()) for x in rows}
    values = ({"x": x, "a": n % 256, "b": (n >> 8) / divisor, "c": n % 255 - 128} for x, n in noise.items())
    return [{name: row[name] for name in GENERATIONS[generation]} for row in values]


@dataclass
class World:
    """A disk, and what those outside the daemon have seen of it. `cuts` has the layout that each URL was cut with."""

    platter: Platter
    sent: dict = field(default_factory=dict)
    acknowledged: dict = field(default_factory=dict)
    visible: frozenset = frozenset()
    cuts: dict = field(default_factory=dict)
    story: tuple = ()

    def apply(self, event):
        match event:
            case ("sent", producer, sequence):
                self.sent[producer] = max(sequence, self.sent.get(producer, 0))
            case ("acknowledged", producer, sequence):
                self.acknowledged[producer] = max(sequence, self.acknowledged.get(producer, 0))
            case ("visible", rows):
                self.visible = rows
            case ("cut", url, layout):
                self.cuts[url] = layout
            case _:
                self.platter.apply(event)

    def after(self, platter, what):
        return World(
            platter, dict(self.sent), dict(self.acknowledged), self.visible, dict(self.cuts), (*self.story, what)
        )


def read_output(root, stream=STREAM):
    """Each table's files, as (row ranges, samples), in order. Every file that can be seen must be whole."""
    tables = {}
    for path in Path(root).glob(f"output-*/{stream}/*/*"):
        with open(path, "rb") as source:
            reader = ParquetReader(source, str(path))
            names = list(reader.metadata.layout.nodes())
            found = [row for group in range(len(reader.group_rows)) for row in _rows(reader.read(group, names))]
        ranges = [(span.start, span.stop) for span in reader.metadata.ranges]
        tables.setdefault(reader.metadata.table, []).append((ranges, found))
    return {table: sorted(files, key=lambda file: file[0]) for table, files in tables.items()}


def _rows(batch):
    columns = decode(batch)
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [{name: value for name, value in zip(columns, row, strict=True) if value is not None} for row in rows]


@contextlib.contextmanager
def same_files(world, disk, before_publishing=lambda: None):
    """A file that is made again for a cut must have the layout that it first had, since either one may stay."""
    cuts, changed = dict(world.cuts), []
    publish = Destination.publish

    def noting(choose):
        def choose_and_note(destination, file):
            if url := choose(destination, file):
                cuts[url] = file.metadata.layout_hash
                disk.note("cut", url, cuts[url])
            return url

        return choose_and_note

    def comparing(destination, file, root, url, *arguments):
        if cuts[url] != file.metadata.layout_hash:
            changed.append(url)
        before_publishing()
        return publish(destination, file, root, url, *arguments)

    choices = {name: noting(getattr(Destination, name)) for name in ("choose", "known_url")}
    with mock.patch.multiple(Destination, publish=comparing, **choices):
        yield
    assert not changed, f"{changed} were made again with another layout"


def run_to_the_end(serve, *arguments):
    """A daemon leaves its calls to an output behind when it stops. They must not write to the next life's disk."""
    earlier = set(threading.enumerate())
    anyio.run(serve, *arguments)
    for thread in set(threading.enumerate()) - earlier:
        if thread.name == "rolloutd-detached":
            thread.join()


def rows_in(output):
    return frozenset(row["x"] for files in output.values() for _, rows in files for row in rows)


def live(root, world, batches=0, **faults):
    """One life of the daemon, to a clean end, with `batches` or more from each producer. Returns its events."""
    world.platter.mount(root)
    disk = RecordingDisk(root, world.platter, **faults)
    # Each life rotates differently and publishes elsewhere, so a cut that is forgotten doubles its rows.
    life = len(world.story)
    codec = "none" if life % 2 else "auto"
    output = Output(path=f"{root}/output-{life}", max_num_samples_per_file=7 - 2 * life, compression=codec)
    config = Config(spool=SpoolSettings(path=f"{root}/spool", max_size=64 << 10), output=output)
    totals = {producer: max(batches, world.sent.get(producer, 0)) for producer in PRODUCERS}
    # In the first life, the table changes between the cut of its first file and that file's publication.
    may_publish = threading.Event()
    if world.story:
        may_publish.set()
    try:
        assert world.visible <= rows_in(read_output(root)), "published rows have vanished"
        with same_files(world, disk, partial(may_publish.wait, 60)), mock.patch.object(paged, "MIN_PAGE_BYTES", 1):
            run_to_the_end(_serve, root, config, disk, world, totals, may_publish)
        _check(read_output(root), totals)
    except Exception as error:
        raise AssertionError(f"after {' and then '.join(world.story) or 'no crash'}: {error!r}") from error
    return disk.events


def _version_of(spool):
    return json.loads(Path(spool.path, "spool.json").read_bytes())["version"]


async def _serve(root, config, disk, world, totals, may_publish):
    with contextlib.closing(Spool(config.spool.path, disk)) as spool:
        version = _version_of(spool)
        async with open_streams(DaemonContext(config, spool, disk)) as streams:
            stream = await streams.open(STREAM)
            is_new = stream.log.state.needs_version_2 or stream.log.has_pages
            assert version == 2 or not is_new, "the first release would misread this spool"
            for producer, sequence in world.acknowledged.items():
                assert stream.log.state.producers[producer].sequence >= sequence, "a position has gone back"
            stored, writers = {}, Writers(streams, stream, disk)
            for producer in PRODUCERS:
                stored[producer] = await stream.join(
                    producer, world.acknowledged.get(producer, 0), world.sent.get(producer, 0)
                )
                disk.note("acknowledged", producer, stored[producer])
            for sequence in range(1, BATCHES + 1):
                async with anyio.create_task_group() as tasks:
                    for producer in PRODUCERS:
                        if stored[producer] < sequence <= totals[producer]:
                            writer = table_of(producer, sequence), generation_of(producer, sequence)
                            await writers.declare(*writer)
                            rows, is_paged = rows_of(producer, sequence), sequence % 2 == 0
                            tasks.start_soon(writers.send, *writer, producer, sequence, rows, is_paged)
                while sequence == 2 and not world.story and not stream.log.state.tables["main"].cut:  # noqa: ASYNC110
                    await anyio.sleep(0.001)
                if sequence == 3 and not world.story:
                    may_publish.set()
                    await streams.publish(None)
                    disk.note("visible", rows_in(read_output(root)))
            await streams.drain()
            disk.note("visible", rows_in(read_output(root)))
        assert not stream.metrics.spool_damage.value, "a torn tail was taken for damage"


class Writers:
    """A stream's writers in one life of the daemon. Each generation keeps the layout that it was first given."""

    def __init__(self, streams, stream, disk):
        self._stream, self._disk, self._claim = stream, disk, partial(streams.claim_folder, stream)
        self._agreed = {}

    async def declare(self, table, generation):
        if (table, generation) not in self._agreed:
            self._agreed[table, generation] = await self._stream.declarer.declare(
                table, _layout(generation), {}, self._claim, evolve=generation > 0, resumes=True
            )

    async def send(self, table, generation, producer, sequence, rows, is_paged=False):
        rows, layout = samples(rows, generation), self._agreed[table, generation]
        own = [flat(np.array([row[name] for row in rows], dtype)) for name, dtype in GENERATIONS[generation].items()]
        buffers = Batch(_layout(generation), len(rows), own).conform(layout).buffers
        message = Data(table, sequence, len(rows), 1, list(map(len, buffers)))
        if is_paged:
            buffers[0] = paged.join([paged.CompressedPage(paged.compress(buffers[0]), len(buffers[0]))])
            (buffers, message.pages), message.codec = to_wire(buffers), "zstd"
        body = flat(raw.body(buffers))
        packed, outcomes = self._stream.log.state.tables[table].pack(layout), []
        self._disk.note("sent", producer, sequence)
        # A batch that is turned back has no outcome, and is sent again.
        while not outcomes:
            arrival, answered = IncomingBatch(producer, RUN, message, layout, body, packed), anyio.Event()

            def answer(arrival, answered=answered):
                outcomes.append(arrival)
                answered.set()

            self._stream.committer.submit(Submission(arrival, Claim(0), answer, answered.set))
            await answered.wait()
        assert arrival.refusal is None
        self._disk.note("acknowledged", producer, sequence)


def _layout(generation):
    """`x` is a cell, so that a file takes its pages."""
    return Struct(tuple(Field(name, Array(dtype, cell=name == "x")) for name, dtype in GENERATIONS[generation].items()))


def _check(output, totals):
    for table in ("main", "rare"):
        files = output.get(table, [])
        found = [row for _, rows in files for row in rows]
        numbers = [row for ranges, _ in files for span in ranges for row in range(*span)]
        assert numbers == list(range(len(found))), f"the rows of {table} are numbered {numbers}"
        for producer, total in totals.items():
            sequences = [sequence for sequence in range(1, total + 1) if table_of(producer, sequence) == table]
            batches = [samples(rows_of(producer, number), generation_of(producer, number)) for number in sequences]
            own = [row for row in found if row["x"] // 1000 == producer]
            assert own == [row for batch in batches for row in batch], f"{table} holds {found}"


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
