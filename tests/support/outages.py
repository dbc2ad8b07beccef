"""The simulation's second rule: once the faults have stopped, everything is published in a bounded number of steps.

A story is drawn from a seed. Outputs go down, other programs fill the spool's small disk, a sync fails, and the power
is cut or the daemon killed. Producers never let up, so they compete with the backlog for whatever room comes free.
Their batches are of three generations, so the tables evolve during the faults.
"""

import contextlib
import errno
import io
import os
import random
from pathlib import Path
from unittest import mock

import anyio

from rolloutd.config import Config, Output, SpoolSettings
from rolloutd.output.stores.local import LocalStore
from rolloutd.server.shared import DaemonContext
from rolloutd.server.streams import open_streams
from rolloutd.spool.folder import Spool
from tests.support.power_cuts import World, Writers, read_output, run_to_the_end, same_files, samples, steps
from tests.support.simulated_disk import Platter, RecordingDisk

# Each stream has one producer. The output of the first is never down.
STREAMS = {1: "healthy", 2: "sick", 3: "sicker", 4: "sickest"}
TABLES = ("a", "b")
BATCHES, ROWS = 30, 400
# A batch takes 3 steps to store, and a file about 30 to publish. This allows more than a file for each batch.
STEPS_A_BATCH = 60
# The disk's size and `spool.max_size`. The sick streams' batches do not fit in the smaller of the two.
SIZES = [(300_000, 1 << 30), (1 << 30, 300_000), (360_000, 300_000), (450_000, 1 << 30)]
# On a smaller disk, entries and footers alone can take the room that is kept for healthy streams.
ROOMY = 450_000


def rows_of(producer, sequence):
    return range(10**6 * producer + ROWS * sequence, 10**6 * producer + ROWS * (sequence + 1))


def generation_of(sequence):
    """Another generation joins every eight batches, and takes turns with the older ones."""
    return sequence // len(TABLES) % min(3, 1 + sequence // 8)


class SmallDisk(RecordingDisk):
    """The spool has a filesystem of `size` bytes, of which other programs take `taken`."""

    def __init__(self, root, platter, size, failing_sync):
        super().__init__(root, platter, failing_sync, other_filesystem=root / "spool")
        self.size, self.taken, self.most_used = size, 0, 0
        # By stream: "reads" if its output answers and takes no file, and "nothing" if it does not even answer.
        self.down = {}

    def _used(self):
        sizes = []
        for parent, _, names in os.walk(self._root / "spool"):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    sizes.append(os.path.getsize(os.path.join(parent, name)))
        self.most_used = max(self.most_used, sum(sizes))
        return sum(sizes)

    def free_and_total(self, path):
        with self._lock:
            return max(0, self.size - self.taken - self._used()), self.size

    def write_within_room(self, fd, offset, data, write):
        """As on a real disk, a write that does not fit leaves the part that does."""
        with self._lock:
            room = len(data)
            if Path(os.readlink(f"/proc/self/fd/{fd}")).is_relative_to(self._root / "spool"):
                room = self.free_and_total(None)[0] + max(0, os.fstat(fd).st_size - offset)
            write(data[:room])
            if room < len(data):
                self.note("no room")
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def write(self, fd, offset, parts):
        write = super().write
        self.write_within_room(fd, offset, b"".join(map(bytes, parts)), lambda data: write(fd, offset, [data]))

    def fail_if_down(self, path, *kinds):
        if any(f"/{stream}/" in f"{path}/" for stream, kind in list(self.down.items()) if kind in kinds):
            raise OSError(errno.EHOSTDOWN, os.strerror(errno.EHOSTDOWN))

    def link(self, source, target):
        self.fail_if_down(target, "reads", "nothing")
        super().link(source, target)


@contextlib.contextmanager
def _around(disk):
    """Staged files and reads of the output do not go through a `Disk`. Pauses are made a hundred times shorter."""

    class Staged(io.FileIO):
        def write(self, data):
            disk.write_within_room(self.fileno(), self.tell(), bytes(data), super().write)
            return len(bytes(data))

    def failing(read):
        return lambda store, path: disk.fail_if_down(path, "nothing") or read(store, path)

    with (
        mock.patch("rolloutd.output.file.open", lambda path, *_: Staged(path, "wb"), create=True),
        mock.patch.multiple(LocalStore, open=failing(LocalStore.open), list=failing(LocalStore.list)),
        mock.patch("rolloutd.server.waiting.random", uniform=lambda *bounds: random.uniform(*bounds) / 100),
        mock.patch("rolloutd.server.publish.encoder._ROOM_SECONDS", 0.01),
        mock.patch("rolloutd.server.publish.publisher._ENTRY_SECONDS", 0.01),
    ):
        yield


class Life:
    """One life of the daemon, from the disk that `world` has."""

    def __init__(self, root, world, sizes, failing_sync=(None, 0)):
        world.platter.mount(root)
        self.world = world
        self.disk = SmallDisk(root, world.platter, sizes[0], failing_sync)
        output = Output(path=f"{root}/output-0", compression="none")
        self.config = Config(spool=SpoolSettings(path=f"{root}/spool", max_size=sizes[1]), output=output)
        self.finished = set()

    def run(self, script):
        with _around(self.disk), same_files(self.world, self.disk):
            run_to_the_end(self._serve, script)

    async def _serve(self, script):
        config = self.config
        with contextlib.closing(Spool(config.spool.path, self.disk)) as spool:
            async with (
                open_streams(DaemonContext(config, spool, self.disk)) as self.streams,
                anyio.create_task_group() as tasks,
            ):
                for producer in STREAMS:
                    tasks.start_soon(self._produce, producer)
                await script(self)
                tasks.cancel_scope.cancel()

    async def _produce(self, producer):
        stream, world = await self.streams.open(STREAMS[producer]), self.world
        stored = await stream.join(producer, world.acknowledged.get(producer, 0), world.sent.get(producer, 0))
        writers = Writers(self.streams, stream, self.disk)
        for sequence in range(stored + 1, BATCHES + 1):
            writer = TABLES[sequence % len(TABLES)], generation_of(sequence)
            await writers.declare(*writer)
            await writers.send(*writer, producer, sequence, rows_of(producer, sequence))
        await self.streams.publish(stream.name)
        self.finished.add(producer)

    def is_held_up(self, producer):
        stream = self.streams.by_name.get(STREAMS[producer])
        return producer in self.finished or (stream and stream.trouble)

    def has_gone_as_far_as_it_must(self):
        """Whether the healthy stream is done or, on a disk that is too small to promise that, all are held up."""
        return 1 in self.finished or (self.disk.size < ROOMY and all(map(self.is_held_up, STREAMS)))

    async def until(self, condition, what):
        """The timeout only ends a story that has failed."""
        with anyio.move_on_after(60):
            while not condition():  # noqa: ASYNC110 (the conditions have no event of their own)
                await anyio.sleep(0.002)
        troubles = {name: stream.trouble for name, stream in self.streams.by_name.items()}
        assert condition(), f"stuck while waiting for {what}: {troubles}"


async def _suffer(life, rng):
    """Keep the faults up until every producer is done or held up by them."""
    disk = life.disk
    disk.down = {name: rng.choice(["reads", "nothing"]) for name in list(STREAMS.values())[1 : rng.randint(2, 4)]}
    if rng.random() < 0.5:
        step = rng.randrange(1500)
        await life.until(lambda: len(disk.events) >= step or life.has_gone_as_far_as_it_must(), "the first steps")
        disk.taken = int(disk.size * rng.choice([0.5, 0.8, 1]))
    elif disk.size >= ROOMY:
        await life.until(lambda: 1 in life.finished, "the healthy stream, while others are sick")
    await life.until(lambda: all(map(life.is_held_up, STREAMS)), "the faults to tell")


async def _heal(life):
    disk = life.disk
    disk.down, disk.taken = {}, 0
    bound = len(disk.events) + STEPS_A_BATCH * BATCHES * len(STREAMS)
    await life.until(lambda: life.finished == STREAMS.keys() or len(disk.events) > bound, "the spool to drain")
    assert life.finished == STREAMS.keys(), "the spool has not drained within the bound on steps"


def tell(root, seed):
    rng, world = random.Random(seed), World(Platter())
    sizes, lives = SIZES[seed % len(SIZES)], []
    for _ in range(rng.randrange(3)):
        failing_sync = rng.choice(["rolloutd.spool.log", "rolloutd.output.stores.local", None]), rng.randint(2, 60)
        lives.append(life := Life(root, world, sizes, failing_sync))
        life.run(lambda life: _suffer(life, rng))
        last = rng.choice([len(life.disk.events) - 1, rng.randrange(len(life.disk.events))])
        now = next(now for step, now in steps(world, life.disk.events) if step == last)
        platter = rng.choice([now.platter.after_kill(), now.platter.after_power_cut(lambda kind: rng.random() < 0.8)])
        world = now.after(platter, f"a crash at step {last}")

    async def script(life):
        if not world.story or rng.random() < 0.5:
            await _suffer(life, rng)
        await _heal(life)

    lives.append(life := Life(root, world, sizes))
    life.run(script)
    for producer, name in STREAMS.items():
        output = read_output(root, name)
        for number, table in enumerate(TABLES):
            sequences = [sequence for sequence in range(1, BATCHES + 1) if sequence % len(TABLES) == number]
            found = [row for _, rows in output[table] for row in rows]
            batches = [samples(rows_of(producer, sequence), generation_of(sequence)) for sequence in sequences]
            assert found == [row for batch in batches for row in batch], f"{name}, {table}"
    # A file whose cut is in the log may pass the limit by an eighth of it. Footers are large at this scale.
    assert max(life.disk.most_used for life in lives) < 1.25 * sizes[1]
