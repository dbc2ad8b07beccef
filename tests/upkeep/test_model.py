"""Random writes, labels, upkeep and crashes, with readers open throughout, held against a plain list of rows."""

import contextlib
import os
import random
import re
import warnings

import numpy as np
import pytest

import rolloutd
from rolloutd.columns.steps import IdSet
from rolloutd.dataset.inspect.coverage import cover
from rolloutd.dataset.inspect.verification import verify
from rolloutd.table.location import DroppedRowsError, resolve
from rolloutd.upkeep.dropping import of_episodes, of_run, written_before
from tests.support import upkeep
from tests.support.samples import assert_same, numbered


def rows_in(batches):
    """Each row as its source and index, once its other values have been checked."""
    found = []
    for batch in batches:
        for row, (source, index) in enumerate(zip(batch["source"].tolist(), batch["index"].tolist(), strict=True)):
            expected = numbered(index, index + 1, source)
            assert_same({name: batch[name][row : row + 1] for name in expected}, expected)
            found.append((source, index))
    return found


def episode_of(row):
    return 1000 * row[0] + row[1] // 4


class Model:
    """Two daemons share the stream. `rows` are those that are published and not dropped."""

    def __init__(self, daemons, rng):
        self.daemons, self.rng, self.folder = daemons, rng, daemons[0].output / "s"
        self.rows, self.dropped, self.labels, self.runs, self.times = [], set(), {}, {}, {}
        self.follower, self.cursor = self.dataset().follow(timeout=0), None
        self.given, self.told, self.snapshots = {"follower": [], "cursor": []}, {"follower": 0, "cursor": 0}, []

    def dataset(self):
        return rolloutd.Dataset(self.folder, allow_empty=True, include_discarded=True)

    def write(self):
        """Two runs take turns, so that files have rows of both."""
        daemon, sources = self.rng.choice(self.daemons), (len(self.runs), len(self.runs) + 1)
        with daemon.writer("s") as one, daemon.writer("s") as other:
            for start in range(0, self.rng.randint(1, 12), 3):
                for source, writer in zip(sources, (one, other), strict=True):
                    rows = [(source, index) for index in range(start, start + 3)]
                    writer.write(numbered(start, start + 3, source) | {"eps_id": np.array(list(map(episode_of, rows)))})
                    writer.flush()
                    self.rows += rows
                    self.runs[source] = writer.run_id
        if self.rng.random() < 0.15:
            daemon.kill()
            daemon.start()
        daemon.publish("s")

    def label(self):
        with self.rng.choice(self.daemons).writer("s") as writer:
            for row in self.rng.sample(self.rows, min(3, len(self.rows))):
                self.labels[episode_of(row)] = {"discard": self.rng.random() < 0.7}
                writer.label(episode_of(row), **self.labels[episode_of(row)])
            writer.publish()

    def attempt(self, work, going=()):
        """A maintainer that is killed has dropped all of its rows or none."""
        is_done, disk = False, upkeep.DyingDisk(self.rng.choice([1000, self.rng.randrange(16)]))
        with contextlib.suppress(upkeep.Killed):
            work(disk)
            is_done = True
        upkeep.let_the_lock_lapse(self.folder)
        if going and (is_done or len(self.dataset()) != len(self.rows)):
            self.rows, self.dropped = [row for row in self.rows if row not in going], self.dropped | set(going)

    def compact(self):
        self.attempt(lambda disk: upkeep.compact(self.folder, self.rng.choice([12, 30, 1000]), disk))

    def drop(self):
        source, moment = self.rng.choice(list(self.runs)), self.rng.choice(sorted(self.times.values())[:20] or [0])
        discarded = {episode for episode, labels in self.labels.items() if labels["discard"]}
        condition, goes = self.rng.choice(
            [
                (of_run(self.runs[source]), lambda row: row[0] == source),
                (written_before(moment), lambda row: self.times[row] < moment),
                (of_episodes(IdSet(discarded)), lambda row: episode_of(row) in discarded),
            ]
        )
        self.attempt(lambda disk: upkeep.drop(self.folder, condition, disk=disk), set(filter(goes, self.rows)))

    def retain(self):
        """Whole files go by the time of their cut, so the model takes their rows from the files themselves."""
        upkeep.compact(self.folder, 1)
        files = [file for table in self.dataset().tables.values() for file in table.files]
        if len(files) > 1:
            oldest = min(files, key=lambda file: file.metadata.cut_at).place.path
            size = sum(os.path.getsize(file.place.path) for file in files) - 1
            going = set(rows_in(rolloutd.Dataset(oldest, include_discarded=True).batches(1000)))
            self.attempt(lambda disk: upkeep.retain(self.folder, "s", disk, max_size=size), going)

    def follow(self, batches=2):
        for name, reader in (
            ("follower", self.follower),
            ("cursor", self.dataset().follow(self.cursor or EMPTY, timeout=0)),
        ):
            with warnings.catch_warnings(record=True, action="always") as told:
                self.given[name] += rows_in(batch for _, batch in zip(range(batches), reader, strict=False))
            for warning in (warning for warning in told if warning.category is rolloutd.DatasetWarning):
                self.told[name] += int(re.match(r"(\d+) rows of .* were dropped", str(warning.message))[1])
        self.cursor = reader.cursor

    def check(self):
        dataset = self.dataset()
        batches = list(dataset.batches(1000)) if len(dataset) else []
        found = rows_in(batches)
        assert sorted(found, key=lambda row: row[0]) == sorted(self.rows)
        times = dict(zip(found, (time for batch in batches for time in batch["written_at"].tolist()), strict=True))
        assert all(self.times.get(row, time) == time for row, time in times.items())
        self.times = times
        assert not self.rows or dict(dataset.labels) == self.labels
        self.snapshots += [(dataset, found)] if found else []
        for snapshot, rows in self.rng.sample(self.snapshots, min(2, len(self.snapshots))):
            try:
                assert rows_in(snapshot.batches(1000)) == rows
            except DroppedRowsError:
                assert not self.dropped.isdisjoint(rows)

    def finish(self):
        self.write()
        upkeep.compact(self.folder, 30)
        self.check()
        self.follow(10_000)
        for name, given in self.given.items():
            assert sorted(given, key=lambda row: row[0]) == sorted(set(given))
            assert set(given) >= set(self.rows)
            assert self.told[name] == len(self.dropped - set(given))
        assert not [f for folder in verify(cover(resolve(self.folder)), lambda _: None) for f in folder.findings]
        assert sum(file.metadata.rows for file in self.dataset().tables[""].files) == len(self.rows)


EMPTY = '{"version":1,"rows":{}}'


@pytest.mark.slow
@pytest.mark.filterwarnings("error::rolloutd.errors.DatasetWarning")
@pytest.mark.parametrize("seed", range(40 if os.environ.get("ROLLOUTD_SOAK") else 4))
def test_a_stream_agrees_with_a_plain_list_of_rows(make_daemon, seed):
    output = {"max_num_samples_per_file": 5, "new_obs": "sparse" if seed % 2 else "full"}
    first = make_daemon(output=output).start()
    model = Model([first, make_daemon(output=output | {"path": str(first.output)}).start()], rng := random.Random(seed))
    actions = [model.write] * 3 + [model.compact, model.drop, model.follow] * 2 + [model.label, model.retain]
    for action in [model.write, *rng.choices(actions, k=50)]:
        action()
        model.check()
    model.finish()
