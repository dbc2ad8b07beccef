"""`follow(live=...)`: the published rows, and then each row as soon as it is synced."""

import os
import pickle
import shutil
import signal
import threading

import numpy as np
import pytest

import rolloutd
from rolloutd.columns import trees
from tests.support.daemons import wait_for
from tests.support.samples import IMAGE, assert_numbered, assert_same, numbered

pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.DatasetWarning")


def follow(daemon, stream, cursor=None, **options):
    dataset = rolloutd.Dataset(daemon.output / stream, allow_empty=True)
    return dataset.follow(cursor, **{"live": daemon.address, "timeout": 0} | options)


def send(writer, *batches):
    for batch in batches:
        writer.write(batch)
        writer.flush()


def indexes(follower):
    return [index for batch in follower for index in batch["index"].tolist()]


@pytest.mark.parametrize("kind", ["", "ten/", "sparse/", "json/"])
@pytest.mark.parametrize("shape", [(1,), (128,), IMAGE], ids=str)
def test_live_rows_are_those_that_the_files_get(daemon, stream, kind, shape):
    stream, given = kind + stream, []
    with daemon.writer(stream) as writer, follow(daemon, stream) as follower:
        assert list(follower) == []
        for start, stop in [(0, 1), (1, 25), (25, 70)]:
            send(writer, numbered(start, stop, shape=shape) | {"note": ["é" * n for n in range(start, stop)]})
            given += follower
            assert sum(len(batch["index"]) for batch in given) == stop
        writer.publish()
        assert list(follower) == []
    assert_same(trees.concat(given), daemon.dataset(stream).read())
    assert all(leaf.flags.writeable for leaf in trees.leaves(given[-1]))


def test_a_waiting_follower_wakes_for_a_row_that_is_in_no_file(daemon, stream):
    with daemon.writer(stream) as writer, follow(daemon, stream, timeout=None, poll=3600) as follower:
        threading.Thread(target=send, args=(writer, numbered(0, 3))).start()
        assert next(follower)["index"].tolist() == [0, 1, 2]
    assert daemon.files(stream) == []


def test_a_cursor_works_with_live_and_without(daemon, stream):
    with daemon.writer(stream := f"ten/{stream}") as writer:
        send(writer, numbered(0, 25))
        assert indexes(live := follow(daemon, stream)) == list(range(25))
        send(writer, numbered(25, 33))
        writer.publish()
        assert indexes(plain := follow(daemon, stream, live.cursor, live=False)) == list(range(25, 33))
        send(writer, numbered(33, 36))
        assert indexes(follow(daemon, stream, plain.cursor)) == [33, 34, 35]
        assert indexes(pickle.loads(pickle.dumps(live))) == indexes(live) == list(range(25, 36))


@pytest.mark.parametrize(("last", "first"), [(0, 36), (3, 30), (1000, 0)])
def test_last_counts_the_rows_that_are_not_published(daemon, stream, last, first):
    with daemon.writer(stream) as writer:
        send(writer, numbered(0, 30))
        writer.publish()
        send(writer, numbered(30, 36))
        follower = follow(daemon, stream, last=last)
        send(writer, numbered(36, 38))
    assert indexes(follower) == list(range(first, 38))


def test_filters_labels_and_columns_apply_as_on_files(daemon, stream):
    def chosen():
        dataset = rolloutd.Dataset(daemon.output / stream, allow_empty=True)
        return dataset.filter(metadata={"seed": 1}, label={"good": True}, index=lambda index: index % 2 == 0)

    with daemon.writer(stream, metadata={"seed": 1}) as one, daemon.writer(stream, metadata={"seed": 2}) as other:
        send(one, numbered(0, 9) | {"eps_id": np.arange(9) // 3})
        send(other, numbered(0, 3) | {"eps_id": [0] * 3})
        one.label([0, 1, 2], good=[True, False, True], discard=[False, False, True])
        one.flush()
    (batch,) = chosen().follow(live=daemon.address, timeout=0, columns=["new_obs", "index"])
    assert batch["index"].tolist() == [0, 2]
    daemon.publish(stream)
    assert_same(batch, chosen().read(["new_obs", "index"]))


def test_a_discard_that_is_not_published_hides_rows_that_are(daemon, stream):
    with daemon.writer(stream) as writer:
        send(writer, numbered(0, 4) | {"eps_id": [1, 1, 2, 2]})
        writer.publish()
        writer.label(1, discard=True)
        writer.flush()
    assert indexes(follow(daemon, stream)) == [2, 3]


def test_modules_come_by_name_and_one_can_be_followed_alone(daemon, stream):
    whole, prey = follow(daemon, stream), follow(daemon, f"{stream}/module=prey")
    with daemon.writer(stream) as writer:
        writer.write(numbered(0, 2), "predator")
        writer.write({"index": [7]}, "prey")
    assert [(name, rows["index"].tolist()) for batch in whole for name, rows in batch.items()] == [
        ("predator", [0, 1]),
        ("prey", [7]),
    ]
    assert indexes(prey) == [7]


def test_columns_change_as_on_files(daemon, stream):
    follower = follow(daemon, stream)
    having = rolloutd.Dataset(daemon.output / stream, allow_empty=True).having("value")
    with daemon.writer(stream) as old, daemon.writer(stream, evolve=True) as new:
        send(old, {"index": np.int32([0])})
        assert indexes(follower) == [0]
        send(new, {"index": [1 << 40], "value": [0.5]})
        send(old, {"index": np.int32([2])})
    columns = trees.concat(list(follower))
    assert (columns["index"].tolist(), columns["value"].tolist()) == ([1 << 40, 2], [0.5, None])
    (batch,) = having.follow(live=daemon.address, timeout=0)
    assert_same(batch["value"], np.array([0.5]))


@pytest.mark.slow
def test_several_daemons_feed_one_follower_through_their_restarts(make_daemon):
    one = make_daemon(output={"max_num_samples_per_file": 7}).start()
    other = make_daemon(output={"path": str(one.output)}).start()
    follower, given = follow(one, "s", live=[one.address, other.address]), []
    with one.writer("s") as first, other.writer("s") as second:
        for start, stop in [(0, signal.SIGKILL), (10, signal.SIGTERM), (20, None)]:
            send(first, numbered(start, start + 5, 1))
            send(second, numbered(start, start + 10, 2))
            given += follower
            send(first, numbered(start + 5, start + 10, 1))
            if stop:
                one.stop(stop)
                one.start()
        given += follower
    assert_numbered(trees.concat(given), {1: 30, 2: 30})


@pytest.mark.slow
def test_without_a_daemon_it_warns_and_follows_files_until_there_is_one(make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("s") as writer:
        writer.write(numbered(0, 2))
    daemon.stop()
    with pytest.warns(rolloutd.DatasetWarning, match="no daemon answers at .*only as their files are published"):
        assert indexes(follower := follow(daemon, "s")) == [0, 1]
    with daemon.start().writer("s") as writer:
        writer.write(numbered(2, 4))
    assert indexes(follower) == [2, 3]


@pytest.mark.slow
def test_a_daemon_that_hangs_is_told_of(make_daemon, monkeypatch):
    monkeypatch.setattr("rolloutd.client.feed_link.PATIENCE_SECONDS", 0.2)
    daemon = make_daemon().start()
    follower = follow(daemon, "s")
    daemon.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: " T " in open(f"/proc/{daemon.process.pid}/stat").read())  # noqa: SIM115
    with pytest.warns(rolloutd.DatasetWarning, match="does not answer"):
        assert list(follower) == []
    daemon.process.send_signal(signal.SIGCONT)
    with daemon.writer("s") as writer:
        writer.write(numbered(0, 2))
    monkeypatch.undo()
    assert indexes(follower) == [0, 1]


@pytest.mark.slow
def test_true_finds_the_private_daemon_of_the_folder(tmp_path):
    with rolloutd.Writer("a/b", output=tmp_path) as writer:
        send(writer, numbered(0, 2))
        assert indexes(rolloutd.Dataset(tmp_path / "a/b", allow_empty=True).follow(live=True, timeout=0)) == [0, 1]


def test_true_finds_the_daemon_of_the_environment(daemon, stream, monkeypatch):
    monkeypatch.setenv("ROLLOUTD_ADDRESS", daemon.address)
    with rolloutd.Writer(stream) as writer:
        writer.write(numbered(0, 2))
    assert indexes(follow(daemon, stream, live=True)) == [0, 1]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_subscribes_by_itself(daemon, stream):
    follower = follow(daemon, stream)
    with daemon.writer(stream) as writer:
        writer.write(numbered(0, 2))
    if not (child := os.fork()):
        os._exit(indexes(follower) != [0, 1])
    assert os.waitpid(child, 0)[1] == 0
    assert indexes(follower) == [0, 1]


def test_another_folder_than_the_daemons_is_refused(daemon, stream, tmp_path):
    def elsewhere(name):
        return rolloutd.Dataset(tmp_path / name, allow_empty=True).follow(live=daemon.address, timeout=0)

    with pytest.raises(rolloutd.UsageError, match=f"publishes no stream to .*its output is {daemon.output}"):
        elsewhere("unknown")
    with daemon.writer(stream) as writer:
        send(writer, numbered(0, 2))
        with pytest.warns(rolloutd.DatasetWarning, match="taken to be this dataset under another path"):
            assert indexes(elsewhere(stream)) == [0, 1]
        writer.publish()
        with pytest.raises(rolloutd.UsageError, match="is not in this dataset"):
            elsewhere(stream)
        shutil.copytree(daemon.output / stream, tmp_path / "mounted")
        send(writer, numbered(2, 4))
    assert indexes(elsewhere("mounted")) == [0, 1, 2, 3]


@pytest.mark.parametrize("live", [1, "", [], [True], "http://host"], ids=repr)
def test_wrong_addresses_are_refused(hundred, live):
    with pytest.raises(rolloutd.UsageError, match="address"):
        rolloutd.Dataset(hundred).follow(live=live)


def test_files_and_patterns_cannot_be_followed_live(daemon, hundred):
    for path in (next(hundred.iterdir()), hundred / "*"):
        with pytest.raises(rolloutd.UsageError, match="only a stream's or a module's folder"):
            rolloutd.Dataset(path).follow(live=daemon.address)
