"""Writers that change a stream's columns, beside writers that do not. The files are read one by one, with pyarrow."""

import signal
import warnings

import anyio
import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box

import rolloutd
from rolloutd import Column, ColumnError, LimitError, RecordingWarning
from tests.support.daemons import wait_for


def files(daemon, stream):
    """Each file's rows, as lists by column."""
    daemon.publish(stream)
    return [pq.read_table(path).drop_columns(["run_id", "written_at"]).to_pydict() for path in daemon.files(stream)]


def test_two_generations_of_writers_cost_one_cut(make_daemon, stream):
    daemon = make_daemon().start()
    with daemon.writer(stream) as old, daemon.writer(stream, evolve=True) as new:
        # The first row fills a row group, so the file that is open at the change has rows.
        old.append({"x": np.float32(0.5), "pad": bytes(5 << 20)})
        wait_for(lambda: any((daemon.spool / "staging").iterdir()), "the first row group")
        for step in range(20):
            old.append({"x": np.float32(step), "pad": b""}), old.flush()
            new.append({"x": 0.1, "value": step}), new.flush()
    first, second = files(daemon, stream)
    assert (list(first), first["x"][0]) == (["x", "pad"], 0.5)
    assert first["x"][1:] + second["x"] == [x for step in range(20) for x in (step, 0.1)]
    assert [value for value in second["value"] if value is not None] == list(range(20))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"a": 1}, {"a": 2, "b": "new"}, {"a": [1, 2], "b": [None, "new"]}),
        ({"a": 1, "b": b"x"}, {"a": 2}, {"a": [1, 2], "b": [b"x", None]}),
        ({"a": 1, "b": 1.5}, {"a": 2, "b": None}, {"a": [1, 2], "b": [1.5, None]}),
        ({"a": 1}, {"a": 2, "infos": {"k": 1}}, {"a": [1, 2], "infos": ["null", '{"k":1}']}),
        ({"a": 1, "infos": {"k": 1}}, {"a": 2}, {"a": [1, 2], "infos": ['{"k":1}', "null"]}),
        ({"a": np.uint8(255)}, {"a": np.int8(-1)}, {"a": [255, -1]}),
        ({"a": np.int32(2**31 - 1)}, {"a": 0.1}, {"a": [2**31 - 1, 0.1]}),
        ({"a": np.float32(0.5)}, {"a": 2**24 + 1}, {"a": [0.5, 2**24 + 1]}),
        ({"a": {"k": np.float32([1])}}, {"a": {"k": [0.1]}}, {"a": [{"k": [1]}, {"k": [0.1]}]}),
        ({"a": [np.float32(1)]}, {"a": [0.1, 0.2]}, {"a": [[1], [0.1, 0.2]]}),
        ({"rewards": 1.0}, {"rewards": np.array([0.1])}, {"rewards": [1, 0.1]}),
    ],
)
@pytest.mark.parametrize("how", ["one writer", "two writers", "dropping", "async"])
def test_each_change_keeps_every_value_and_is_named_without_evolve(daemon, stream, first, second, expected, how):
    with daemon.writer(stream) as strict:
        strict.append(first)
        with pytest.raises(ColumnError, match="evolve=True"):
            strict.append(second)

    async def append_in_a_task():
        async with rolloutd.AsyncWriter(stream, daemon.address, evolve=True) as writer:
            await writer.append(first)
            await writer.write({name: [value] for name, value in second.items()})

    if how == "async":
        anyio.run(append_in_a_task)
    else:
        with daemon.writer(stream, evolve=True, on_full="drop" if how == "dropping" else "block") as writer:
            for sample in [first, second] if how == "one writer" else [second]:
                writer.append(sample)
    (file,) = files(daemon, stream)
    assert {name: [values[0], values[-1]] for name, values in file.items()} == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.zeros(3), np.zeros(4)),
        (np.zeros(()), np.zeros(1)),
        (1, 0.5),
        (1, 2**63),
        (True, 2),
        (1.5, "text"),
        ({"k": 1}, {"k": 1, "more": 2}),
        ({"k": 1, "more": 2}, {"k": 1}),
    ],
)
def test_any_other_change_is_refused_by_name_and_changes_nothing(daemon, stream, first, second):
    with daemon.writer(stream, evolve=True) as writer, daemon.writer(stream, evolve=True) as late:
        writer.append({"odd": first})
        for each in (writer, late):
            with pytest.raises(ColumnError, match="column 'odd") as refusal:
                each.append({"odd": second, "new": 1})
            assert "evolve=True" not in str(refusal.value)
        writer.append({"odd": first})
    assert [list(file) for file in files(daemon, stream)] == [["odd"]]


def test_a_writer_fits_its_values_to_what_another_has_made_of_a_column(daemon, stream):
    with daemon.writer(stream, evolve=True) as one, daemon.writer(stream, evolve=True) as other:
        one.append({"a": 1}), other.append({"a": 2})
        one.append({"a": 3, "value": 0.5, "note": "x"}), one.flush()
        with pytest.raises(ColumnError, match="column 'note'"):
            other.append({"a": 4, "note": 1})
        other.append({"a": 5, "value": 1, "more": True})
    (file,) = files(daemon, stream)
    assert sorted(zip(file["a"], file["value"], strict=True)) == [(1, None), (2, None), (3, 0.5), (5, 1.0)]


def test_a_writer_without_infos_goes_on_after_another_has_added_them(daemon, stream):
    with daemon.writer(stream) as old:
        old.append({"a": 1})
    with daemon.writer(stream, evolve=True) as new:
        new.append({"a": 2, "infos": {}})
    with daemon.writer(stream) as old:
        old.append({"a": 3})
    assert files(daemon, stream) == [{"a": [1, 2, 3], "infos": ["null", None, "null"]}]


def test_the_setting_lets_every_writer_evolve_and_limits_still_hold(make_daemon):
    daemon = make_daemon(streams={"free": {"evolve": True}}, limits={"max_columns": 2}).start()
    with daemon.writer("free") as writer:
        writer.append({"a": 1})
        writer.append({"a": 2, "b": 2})
        with pytest.raises(LimitError, match="max_columns"):
            writer.append({"a": 3, "c": 3})
        writer.append({"a": 4})
    assert files(daemon, "free") == [{"a": [1, 2, 4], "b": [None, 2, None]}]


def test_daemons_that_share_a_folder_keep_each_others_types(make_daemon):
    one = make_daemon().start()
    other = make_daemon(output={"path": str(one.output)}).start()
    with one.writer("s", evolve=True) as first, other.writer("s", evolve=True) as second:
        for writer in (first, second):
            writer.append({"a": 1}), writer.publish()
        first.append({"a": 2, "value": 0.5}), first.publish()
        with pytest.raises(ColumnError, match="column 'value'"):
            second.append({"a": 3, "value": "text"})
        second.append({"a": 4, "value": 1}), second.publish()
        first.append({"a": 5, "both": 1}), second.append({"a": 6, "both": "text"})
        first.publish(), second.publish()
    assert sorted(a for file in files(one, "s") for a in file["a"]) == [1, 1, 2, 4, 5]
    (aside,) = one.output.glob("s@*/*.parquet")
    assert pq.read_table(aside)["both"].to_pylist() == ["text"]


def test_the_spool_gets_the_new_version_only_once_a_table_evolves(make_daemon):
    daemon = make_daemon().start()
    for evolve, version in [(False, 1), (True, 2)]:
        with daemon.writer("s", evolve=evolve) as writer:
            writer.append({"a": 1})
        assert f'"version":{version}' in (daemon.spool / "spool.json").read_text()


def test_rounding_is_on_request_and_never_overflows(daemon, stream):
    columns = {
        "a": Column("float32", round=True),
        "n": {"k": Column("uint8", round=True)},
        "actions": Column(round=True),
    }
    sample = {"a": 0.1, "n": {"k": 2.6}, "actions": np.array([0.1])}
    with daemon.writer(stream, columns=columns, action_space=Box(-1, 1, (1,))) as writer:
        writer.append(sample)
        for wrong in ({"a": 1e300}, {"n": {"k": 256}}, {"n": {"k": float("nan")}}):
            with pytest.raises(ColumnError, match="cannot hold"):
                writer.append(sample | wrong)
    tenth = float(np.float32(0.1))
    assert files(daemon, stream) == [{"a": [tenth], "n": [{"k": 3}], "actions": [[tenth]]}]


def test_waiting_gives_way_to_dropping_until_the_daemon_is_back(make_daemon):
    daemon = make_daemon().start()
    with (
        daemon.writer("s", on_full="wait_then_drop", timeout=0.2, buffer_size=1000) as writer,
        writer.episode() as take,
    ):
        take.append({"a": bytes(2000)}), writer.flush(60)
        daemon.process.send_signal(signal.SIGSTOP)
        with warnings.catch_warnings(record=True, action="always", category=RecordingWarning) as said:
            for _ in range(100):
                take.append({"a": bytes(2000)})
        daemon.process.send_signal(signal.SIGCONT)
        writer.flush(60)
        assert (writer.dropped, len(said)) == (99, 2)
    daemon.publish()
    labels = pq.read_table(daemon.output / "s@labels", columns=["eps_id", "name"])
    assert labels.to_pylist() == [{"eps_id": take.id, "name": "@dropped"}]
