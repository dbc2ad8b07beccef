import shutil
import threading

import pytest

import rolloutd
from rolloutd.columns import trees
from tests.support.daemons import patched
from tests.support.samples import assert_numbered, numbered


def flat(batches):
    return [index for batch in batches for index in batch["index"].tolist()]


@pytest.mark.slow
def test_a_learner_follows_two_hosts_from_before_their_first_file(make_daemon, tmp_path):
    settings = {"path": str(tmp_path / "shared"), "max_num_samples_per_file": 7}
    hosts = [make_daemon(output=settings).start(wait=False) for _ in range(2)]
    dataset = rolloutd.Dataset(tmp_path / "shared/s", allow_empty=True)
    assert len(dataset) == 0

    def produce(source):
        with hosts[source].writer("s") as writer:
            for start in range(0, 50, 10):
                writer.write(numbered(start, start + 10, source))
                writer.publish()

    threads = [threading.Thread(target=produce, args=[source]) for source in range(2)]
    for thread in threads:
        thread.start()
    follower, got = dataset.follow(poll=0.01), []
    while len(flat(got)) < 100:
        got.append(next(follower))
    for thread in threads:
        thread.join()
    assert_numbered(trees.concat(got), {0: 50, 1: 50})
    assert not list(dataset.follow(follower.cursor, timeout=0))
    assert len(follower.cursor) < 200


@pytest.mark.parametrize("taken", [0, 1, 4, 10])
def test_a_cursor_resumes_after_the_last_batch_given(hundred, taken):
    follower = rolloutd.Dataset(hundred).follow(timeout=0)
    before = [next(follower) for _ in range(taken)]
    assert flat(before) + flat(rolloutd.Dataset(hundred).follow(follower.cursor, timeout=0)) == list(range(100))


def test_a_file_that_appears_late_is_found_and_a_second_copy_is_not_given(hundred, tmp_path):
    first, second, third, *_ = sorted(hundred.iterdir())
    shutil.copy(third, tmp_path)
    follower = rolloutd.Dataset(tmp_path).follow(timeout=0)
    assert flat(follower) == list(range(20, 30))
    shutil.copy(first, tmp_path)
    shutil.copy(third, tmp_path / "again.parquet")
    assert flat(follower) == list(range(10))
    (tmp_path / first.name).unlink()
    shutil.copy(second, tmp_path)
    assert flat(follower) == list(range(10, 20))


def test_last_begins_with_the_newest_rows(hundred):
    assert flat(rolloutd.Dataset(hundred).follow(last=15, timeout=0)) == list(range(80, 100))
    follower = rolloutd.Dataset(hundred).follow(last=0, timeout=0)
    assert not list(follower)
    assert not list(rolloutd.Dataset(hundred).follow(follower.cursor, timeout=0))


def test_filters_discards_and_modules_hold_for_new_files(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write({"eps_id": [1], "index": [0]}, module_id="a")
        writer.publish()
        dataset = rolloutd.Dataset(daemon.output / stream)
        everything, odd = dataset.follow(timeout=0), dataset["a"].filter(index=lambda i: i % 2 == 1).follow(timeout=0)
        assert [list(batch) for batch in everything] == [["a"]]
        writer.write({"eps_id": [1, 1, 2], "index": [1, 2, 3]}, module_id="a")
        writer.write({"eps_id": [1], "index": [5]}, module_id="b")
        writer.label(2, discard=True)
        writer.publish()
    assert {module: c["index"].tolist() for batch in everything for module, c in batch.items()} == {
        "a": [1, 2],
        "b": [5],
    }
    assert flat(odd) == [1]
    assert odd.labels == {2: {"discard": True}}


@pytest.mark.parametrize("cursor", ["", "{}", "[]", '{"version":1,"rows":{"a":[2,1]}}', '{"version":2,"rows":{}}', 3])
def test_a_wrong_cursor_is_refused(hundred, cursor):
    with pytest.raises(rolloutd.UsageError, match="is no cursor"):
        rolloutd.Dataset(hundred).follow(cursor)


def test_wrong_arguments_are_refused_before_any_wait(hundred):
    dataset = rolloutd.Dataset(hundred)
    with pytest.raises(rolloutd.UsageError, match="no column 'nope'"):
        dataset.follow(columns=["nope"], last=0)
    with pytest.raises(rolloutd.UsageError, match="last is a whole number"):
        dataset.follow(last=-1)


def test_last_counts_the_rows_that_pass_the_filters(hundred):
    rare = rolloutd.Dataset(hundred).filter(index=lambda index: index % 25 == 0)
    assert flat(rare.follow(last=2, timeout=0)) == [50, 75]


@pytest.mark.slow
def test_the_newest_rows_are_those_cut_last_on_any_host(make_daemon, tmp_path):
    older, younger = (make_daemon(output={"path": str(tmp_path / "bucket")}).start() for _ in range(2))
    for index, host in enumerate([older, younger, younger, older]):
        with host.writer("s") as writer:
            writer.append({"index": index})
            writer.publish()
    dataset = rolloutd.Dataset(tmp_path / "bucket/s")
    assert flat(dataset.follow(timeout=0)) == [0, 1, 2, 3]
    assert set(rolloutd.Replay(dataset, capacity=2).sample(100)["index"].tolist()) == {2, 3}


def test_only_new_labels_are_read_and_an_older_one_that_comes_late_does_not_hold(daemon, stream, tmp_path):
    with daemon.writer(stream) as writer:
        writer.write({"eps_id": [1], "index": [0]})
        for labels in ({"score": 1, "note": "old"}, {"score": 2}, {"seen": True}):
            writer.label(1, **labels)
            writer.publish()
    oldest, middle, newest = daemon.files(f"{stream}@labels")
    for file in (oldest, newest):
        file.rename(tmp_path / file.name)
    follower = rolloutd.Dataset(daemon.output / stream).follow(timeout=0)
    middle.write_bytes(b"reading this again would fail")
    for file in (oldest, newest):
        (tmp_path / file.name).rename(file)
    assert flat(follower) == [0]
    assert follower.labels == {1: {"score": 2, "note": "old", "seen": True}}


@pytest.mark.slow
def test_rows_come_in_order_after_the_clock_has_stepped_back(make_daemon):
    daemon = make_daemon()
    for index, hours in enumerate((2, 1, 0)):
        shift = hours * 3600 * 10**9
        daemon.start(command=patched(f"import time; now = time.time_ns; time.time_ns = lambda: now() + {shift}"))
        with daemon.writer("s") as writer:
            writer.append({"index": index})
        assert daemon.stop() == 0
    dataset = rolloutd.Dataset(daemon.output / "s")
    assert flat(dataset.follow(timeout=0)) == flat([dataset.read()]) == [0, 1, 2]
    assert flat(dataset.follow(last=1, timeout=0)) == [2]


def test_rows_of_a_file_that_goes_unread_come_from_a_larger_file_that_has_them_too(make_daemon, tmp_path):
    small, large = (make_daemon(output={"max_num_samples_per_file": count}) for count in (10, 30))
    with large.start().writer("s") as writer:
        writer.write(numbered(0, 20))
    large.kill()
    shutil.copytree(large.spool, small.spool)
    assert (small.start().stop(), large.start().stop()) == (0, 0)
    (first, _), (whole,) = small.files("s"), large.files("s")
    (folder := tmp_path / "s").mkdir()
    shutil.copy(first, folder / "a.parquet")
    shutil.copy(whole, folder / "b.parquet")
    follower = rolloutd.Dataset(folder).follow(timeout=0, last=100)
    (folder / "a.parquet").unlink()
    with pytest.warns(rolloutd.DatasetWarning, match="a.parquet has gone"):
        assert flat(follower) == list(range(20))


@pytest.mark.filterwarnings("error::rolloutd.DatasetWarning")
def test_a_key_that_only_a_later_file_has_gets_no_warning(daemon, stream):
    follower = rolloutd.Dataset(daemon.output / stream, allow_empty=True).filter(metadata={"lr": 1}).follow(timeout=0)
    for start, metadata in ((0, {}), (5, {"lr": 1})):
        with daemon.writer(stream, metadata=metadata) as writer:
            writer.write(numbered(start, start + 5))
            writer.publish()
    assert flat(follower) == list(range(5, 10))
