"""The daemon's side of a change of layout: what it answers, what a change costs, and what it refuses."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from rolloutd.columns import sparse
from rolloutd.columns.batch import Batch, flat
from rolloutd.columns.layout import Array, Field, Struct
from rolloutd.server.commit import payloads
from rolloutd.server.commit.entries import Stored
from tests.support.daemons import wait_for
from tests.support.raw_client import JSON, RawClient, array, optional, ragged, record


def declare(client, columns, evolve=True):
    return client.ask("declare", table="", layout=record(columns), evolve=evolve)


def columns_of(agreed):
    return [field["key"] for field in agreed["layout"]["fields"]]


def take_turns(old, new, steps):
    for step in steps:
        old.append({"step": step, "x": np.float32(0.5)}), old.flush()
        new.append({"step": step, "x": 0.1, "value": step}), new.flush()


def assert_turns(rows, steps):
    expected = [row for step in range(steps) for row in [(step, 0.1, step), (step, 0.5, None)]]
    found = zip(*(rows[name].tolist() for name in ("step", "x", "value")), strict=True)
    assert sorted(found, key=lambda row: row[:2]) == expected


def shapes(daemon):
    """Each file's rows, and whether it has the added column."""
    return [(pq.read_metadata(path).num_rows, "value" in pq.read_schema(path).names) for path in daemon.files("s")]


@pytest.mark.slow
def test_a_restart_adds_only_its_own_cut_for_two_generations(make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("s") as old, daemon.writer("s", evolve=True) as new:
        take_turns(old, new, range(10))
        daemon.kill()
        daemon.start()
        take_turns(old, new, range(10, 20))
    assert_turns(daemon.dataset("s").read(), 20)
    assert shapes(daemon) == [(20, True), (20, True)]


@pytest.mark.slow
def test_generations_on_two_daemons_share_a_folder_and_cut_nothing_for_each_other(make_daemon):
    one = make_daemon().start()
    other = make_daemon(output={"path": str(one.output)}).start()
    with one.writer("s") as old, other.writer("s", evolve=True) as new:
        for start in (0, 10):
            take_turns(old, new, range(start, start + 10))
            old.publish(), new.publish()
        # A daemon that starts again remembers nothing of the folder.
        one.kill()
        one.start()
        take_turns(old, new, range(20, 30))
        new.publish(), old.publish()
    assert_turns(one.dataset("s").read(), 30)
    assert sorted(shapes(one)) == [(10, False)] * 3 + [(10, True)] * 3
    assert "ERROR" not in one.log + other.log


def test_a_renamed_file_still_keeps_its_columns_types(daemon, stream):
    with daemon.writer(f"{stream}-elsewhere", evolve=True) as writer:
        writer.append({"a": 1, "value": 0.5}), writer.publish()
    with daemon.writer(stream, evolve=True) as writer:
        writer.append({"a": 2}), writer.publish()
        shutil.copy(*daemon.files(f"{stream}-elsewhere"), daemon.output / stream / "renamed.parquet")
        writer.append({"a": 3, "value": 1}), writer.publish()
    schemas = [pq.read_schema(path) for path in daemon.files(stream)]
    assert [str(schema.field("value").type) for schema in schemas[1:]] == ["double", "double"]


def test_a_change_waits_for_a_spool_whose_version_cannot_be_written(make_daemon):
    daemon = make_daemon().start()
    obstacle = daemon.spool / "spool.json.tmp"
    with RawClient(daemon.address).join("s", {"a": array()}), daemon.writer("s", evolve=True, on_full="drop") as writer:
        obstacle.mkdir()
        writer.append({"a": np.uint8(1), "added": 2})
        wait_for(lambda: "spool.json" in (daemon.stream("s")["error"] or ""), "the failed write")
        assert not any(b"added" in path.read_bytes() for path in (daemon.spool / "streams/s").glob("*.seg"))
        obstacle.rmdir()
    assert json.loads((daemon.spool / "spool.json").read_bytes())["version"] == 2
    assert daemon.dataset("s").read()["added"].tolist() == [2]


@pytest.mark.parametrize(("acknowledged", "expected"), [(0, ["a", "b"]), (1, ["a"])])
def test_a_writer_that_resumes_keeps_the_first_layout(daemon, stream, acknowledged, expected):
    with RawClient(daemon.address).join(stream, {"a": array()}) as new, RawClient(daemon.address) as old:
        declare(new, {"a": array("int64"), "b": array()})
        old.hello(stream, acknowledged=acknowledged, sent=acknowledged)
        assert columns_of(declare(old, {"a": array()}, evolve=False)) == expected


@pytest.mark.parametrize(("infos", "expected"), [(JSON, ["a"]), (optional(array()), ["a"]), (array(), ["a", "infos"])])
def test_only_infos_that_may_be_none_are_left_out_for_a_writer(daemon, stream, infos, expected):
    columns = {"a": array(), "infos": infos}
    with RawClient(daemon.address).join(stream, columns) as client:
        declare(client, columns)
        assert columns_of(declare(client, {"a": array()}, evolve=False)) == expected


@pytest.mark.parametrize("node", [array("no dtype"), array("object"), array("uint8", -1), optional(optional(array()))])
def test_a_malformed_proposal_for_an_evolved_table_is_refused(daemon, stream, node):
    with RawClient(daemon.address).join(stream, {"a": array()}) as client:
        agreed = declare(client, {"a": array()})
        assert declare(client, {"a": node})["reason"] == "columns"
        assert declare(client, {"a": array()}) == agreed


def test_a_table_keeps_its_columns_under_a_lower_limit_and_gains_no_more(make_daemon):
    daemon, columns = make_daemon().start(), dict.fromkeys("abc", array())
    with RawClient(daemon.address).join("s", columns) as client:
        daemon.reload(limits={"max_columns": 2})
        assert columns_of(declare(client, columns)) == ["a", "b", "c"]
        assert declare(client, {"d": array()})["reason"] == "limit"


def test_no_series_of_widenings_takes_a_list_past_a_page(make_daemon):
    daemon = make_daemon(limits={"max_frame_size": "256MiB"}).start()
    for stream, first in [("first", {"list": ragged(array())}), ("added", {"a": array()})]:
        with RawClient(daemon.address).join(stream, first) as client:
            for dtype in ("uint8", "uint16", "uint32"):
                assert declare(client, {"list": ragged(array(dtype))})["type"] == "agreed"
            assert "column 'list' cannot be widened" in declare(client, {"list": ragged(array("uint64"))})["message"]


@pytest.mark.parametrize("stays_sparse", [False, True])
def test_the_size_of_a_widened_sparse_batch_is_estimated_closely(stays_sparse):
    own, wider = (
        Struct(tuple(Field(key, Array(t, (1000,))) for key in ("obs", "new_obs"))) for t in ("uint8", "int64")
    )
    obs = np.repeat(np.arange(51, dtype=np.uint8), 1000).reshape(51, 1000)
    batch = sparse.elide(Batch(own, 50, [flat(obs[:-1]), flat(obs[1:])]))
    message = Stored("", 0, 50, 1, 1, 1, b"", True, list(map(len, batch.buffers)), "none")
    widened = sparse.conform(batch, own, wider)
    size = (widened if stays_sparse else sparse.restore(widened, wider)).nbytes
    estimate = payloads.encoded_size(message, own, stays_sparse) + payloads.added_size(
        message, own, wider, stays_sparse
    )
    assert size <= estimate < 1.1 * size
