"""Real daemons that publish to real object stores, through faults."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import numpy as np
import pytest

import rolloutd
from tests.support.daemons import wait_for
from tests.support.samples import assert_numbered, numbered
from tests.support.stores import SECRET, WRONG_SECRET

ONLY_S3 = pytest.mark.parametrize("kind", ["s3"])
# What status says of each fault.
CAUSES = {"outage": r"(?i)connect|reset|closed", "hang": "no progress", "refusal": r"(?i)denied|forbidden"}


@pytest.fixture
def remote(make_daemon, server, proxy, root):
    """Makes daemons that publish through the proxy, 10 rows a file."""

    def make(**output):
        defaults = {"path": root, "storage_options": server.options(proxy.port), "max_num_samples_per_file": 10}
        return make_daemon(output=defaults | output, shutdown_timeout="0.5s")

    return make


@pytest.fixture
def read(server, root):
    return lambda stream="s": rolloutd.Dataset(f"{root}/{stream}", server.options()).read()


def record(daemon, start, stop, stream="s", source=0):
    with daemon.writer(stream) as writer:
        writer.write(numbered(start, stop, source))


def objects(server, root):
    return sorted(path.partition(f"{root.rpartition('/')[2]}/")[2] for path in server.fs.find(root))


def says(daemon, pattern):
    return wait_for(lambda: re.search(pattern, daemon.stream("s")["error"] or ""), f"status to say {pattern}")


def test_json_is_published_and_read_like_parquet(remote, server, root, read):
    daemon = remote(format="json").start()
    record(daemon, 0, 25)
    daemon.publish()
    assert [name.rpartition(".")[2] for name in objects(server, root)] == ["json"] * 3
    assert_numbered(read(), {0: 25})


def test_intake_goes_on_through_each_fault_and_the_backlog_drains(remote, proxy, read):
    daemon, rows = remote(timeout="2s").start(), 10
    record(daemon, 0, rows)
    daemon.publish()
    for fault, cause in CAUSES.items():
        errors = daemon.metric("rolloutd_publish_errors_total", stream="s")
        proxy.fault = fault
        record(daemon, rows, rows + 15)
        says(daemon, cause)
        record(daemon, rows + 15, rows := rows + 25)
        assert daemon.metric("rolloutd_publish_errors_total", stream="s") > errors
        assert daemon.metric("rolloutd_unpublished_samples", stream="s") == 25

        proxy.fault = None
        daemon.publish()
        assert daemon.stream("s")["error"] is None
    assert_numbered(read(), {0: rows})
    assert SECRET not in daemon.log


def test_sigterm_during_each_fault_ends_well_and_the_next_start_publishes_the_rest(remote, server, proxy, read):
    # No call times out, so it is the shutdown that has to give up.
    daemon, rows = remote(timeout="1h"), 0
    for fault in CAUSES:
        daemon.start().publish()

        def begin(head, fault=fault):
            proxy.fault = fault
            return fault

        has_begun = proxy.once(server.data_request, begin)
        record(daemon, rows, rows := rows + 25)
        wait_for(has_begun.is_set, "an upload")
        daemon.process.send_signal(signal.SIGTERM)
        assert daemon.process.wait(30) == 0
        proxy.fault = None
    assert daemon.log.count("25 rows stay in the spool") == len(CAUSES)
    daemon.start().publish()
    assert_numbered(read(), {0: rows})


@ONLY_S3
def test_rows_recorded_under_wrong_credentials_are_published_under_the_right_ones(remote, server, read):
    daemon = remote(storage_options=server.options(secret=WRONG_SECRET)).start()
    record(daemon, 0, 25)
    says(daemon, "SignatureDoesNotMatch")
    assert daemon.stop() == 0
    assert WRONG_SECRET not in daemon.log

    daemon.configure(output={"storage_options": server.options()})
    daemon.start().publish()
    assert_numbered(read(), {0: 25})


@ONLY_S3
def test_no_file_is_bound_to_a_bucket_that_does_not_exist(remote, server, root, read):
    daemon = remote(path="s3://misspelt/output").start()
    record(daemon, 0, 25)
    says(daemon, "NoSuchBucket")
    daemon.kill()

    daemon.configure(output={"path": root})
    daemon.start().publish()
    assert_numbered(read(), {0: 25})
    assert not server.fs.exists("misspelt")


def test_a_lost_answer_doubles_nothing_and_an_object_at_our_name_survives(remote, server, proxy, root, read):
    daemon = remote().start()
    was_lost = proxy.once(server.last_request, lambda head: "lost answer")
    record(daemon, 0, 10)
    daemon.publish()
    assert was_lost.is_set()
    assert_numbered(read(), {0: 10})

    (first,) = objects(server, root)
    theirs = f"{root}/{first.replace('-000000000000', '-000000000010')}"
    server.fs.pipe_file(theirs, b"theirs")
    record(daemon, 10, 20)
    daemon.publish()
    assert server.fs.cat_file(theirs) == b"theirs"
    server.fs.rm_file(theirs)
    assert_numbered(read(), {0: 20})


@ONLY_S3
def test_an_object_that_takes_our_name_during_the_upload_survives(remote, server, proxy, read):
    taken = []

    def take(head):
        taken.append(unquote(head.split()[1]).lstrip("/"))
        server.fs.pipe_file(taken[0], b"theirs")

    proxy.once(server.last_request, take)
    daemon = remote().start()
    record(daemon, 0, 10)
    daemon.publish()
    assert server.fs.cat_file(taken[0]) == b"theirs"
    server.fs.rm_file(taken[0])
    assert_numbered(read(), {0: 10})


def test_three_daemons_make_one_dataset_with_its_labels(remote, server, root):
    def run(source):
        with daemons[source].start().writer("team/s") as writer:
            writer.write(numbered(0, 25, source) | {"eps_id": np.full(25, source)})
            writer.label(source, success=source == 1)
            writer.publish()

    daemons = [remote() for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(run, range(3)))

    dataset = rolloutd.Dataset(f"{root}/team/s", storage_options=server.options())
    assert_numbered(dataset.read(), dict.fromkeys(range(3), 25))
    assert dataset.labels == {source: {"success": source == 1} for source in range(3)}
    assert {name.rpartition("/")[0] for name in objects(server, root)} == {"team/s", "team/s@labels"}


def test_another_layout_is_refused_or_if_the_store_was_unreachable_published_beside(remote, server, proxy, root, read):
    first, second = remote().start(wait=False), remote().start()
    for daemon, streams in ((first, ["s", "late"]), (second, ["warm"])):
        for stream in streams:
            record(daemon, 0, 10, stream)
        daemon.publish()

    with second.writer("s") as writer, pytest.raises(rolloutd.ColumnError, match="obs"):
        writer.write(numbered(0, 10, shape=(5,)))

    proxy.fault = "refusal"
    with second.writer("late") as writer:
        writer.write(numbered(0, 10, shape=(5,)))
    proxy.fault = None
    second.publish()

    (beside,) = {name.partition("/")[0] for name in objects(server, root)} - {"s", "late", "warm"}
    assert beside.startswith("late@")
    assert_numbered(read(beside), {0: 10}, shape=(5,))
    with pytest.warns(rolloutd.DatasetWarning, match=f"leaves out .*{beside}"):
        assert_numbered(read("late"), {0: 10})
    assert_numbered(read("s"), {0: 10})


@ONLY_S3
def test_the_output_changes_between_kills_and_each_sample_is_in_one_place(remote, server, proxy, root, read, tmp_path):
    local = {"path": str(tmp_path / "local")}
    daemon = remote(**local).start()
    record(daemon, 0, 15)
    wait_for(lambda: daemon.stream("s")["published_samples"] == 10)
    daemon.kill()

    daemon.configure(output={"path": root})
    daemon.start().publish()

    def arrive_unheard(head):
        proxy.fault = "hang"
        return "lost answer"

    # The kill comes when a file is in the bucket and the daemon does not know it.
    proxy.once(server.last_request, arrive_unheard)
    record(daemon, 15, 40)
    wait_for(lambda: proxy.hung, "the next request to hang")
    daemon.kill()
    proxy.fault = None

    daemon.configure(output=local)
    daemon.start().publish()
    assert read()["index"].tolist() == [*range(10, 25)]
    assert rolloutd.Dataset(tmp_path / "local/s").read()["index"].tolist() == [*range(10), *range(25, 40)]


@ONLY_S3
def test_a_hung_store_takes_no_threads_from_one_that_works(make_daemon, server, proxy, root, read):
    hung = {"storage_options": server.options(proxy.port), "timeout": "1h", "max_num_samples_per_file": 5}
    daemon = make_daemon(output={"path": root, "storage_options": server.options()}, streams={"hung-*": hung}).start()
    record(daemon, 0, 5, "warm")
    daemon.publish()
    proxy.fault = "hang"
    with ThreadPoolExecutor(9) as threads:
        list(threads.map(lambda number: record(daemon, 0, 5, f"hung-{number}"), range(9)))

    record(daemon, 0, 5)
    daemon.publish("s")
    assert_numbered(read(), {0: 5})
    assert "stream 's': cannot look" not in daemon.log
