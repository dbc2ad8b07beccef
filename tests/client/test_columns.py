"""A stream's columns are fixed by its first batch, and what does not fit raises in the caller."""

import shutil

import numpy as np
import pytest
from gymnasium import spaces

import rolloutd
from tests.support.samples import assert_same


def batch(rows=2, **changes):
    columns = {"obs": np.zeros((rows, 4), np.float32), "actions": np.zeros(rows, np.int8), "note": ["a"] * rows}
    return {name: value for name, value in (columns | changes).items() if value is not ...}


MISFITS = {
    "unequal length": (batch(actions=np.zeros(3, np.int8)), r"'actions': expected 2 rows, as in column 'obs', got 3"),
    "missing": (batch(actions=...), r"'actions' is missing: expected int8, got only \['obs', 'note'\]"),
    "new": (batch(extra=[1, 2]), r"'extra' is new: expected only \['obs', 'actions', 'note'\]"),
    "shape": (batch(obs=np.zeros((2, 5), np.float32)), r"'obs': expected float32\[4\], got float32 of shape \(5,\)"),
    "rounding": (batch(obs=np.full((2, 4), 0.1)), r"'obs': expected float32\[4\], got float64 with the value 0.1"),
    "fraction": (batch(actions=[0, 0.5]), r"'actions': expected int8, got float64 with the value 0.5"),
    "overflow": (batch(actions=np.array([0, 300])), r"'actions': expected int8, got int64 with the value 300"),
    "sign": (batch(actions=np.array([0, 200], np.uint8)), r"'actions': expected int8, got uint8 with the value 200"),
    "nan": (batch(actions=np.array([0, np.nan])), r"'actions': expected int8, got float64 with the value nan"),
    "text for a number": (batch(actions=["1", "2"]), r"'actions': expected int8, got str '1'"),
    "number for text": (batch(note=[1, 2]), r"'note': expected text, got int 1"),
    "none": (batch(note=["a", None]), r"'note': expected text, got None; declare it optional"),
    "one sample": (batch(actions=3), r"'actions': expected int8, got int 3, not one value a row"),
    "one text": (batch(note="ab"), r"'note': expected text, got str 'ab', not one value a row"),
    "dict": (batch(obs={"a": [1, 2]}), r"'obs': expected float32\[4\], got a dict"),
    "masked": (batch(actions=np.ma.array([1, 2], np.int8, mask=[0, 1])), r"'actions'.*masked array"),
    "no dict": ([1, 2], r"expected a dict"),
}


@pytest.mark.parametrize("case", MISFITS)
def test_a_misfit_raises_by_name_stores_nothing_and_leaves_the_writer_usable(daemon, stream, case):
    columns, message = MISFITS[case]
    with daemon.writer(stream) as writer:
        writer.write(batch(1))
        with pytest.raises(rolloutd.ColumnError, match=message):
            writer.write(columns)
        writer.write(batch(4))
    assert len(daemon.dataset(stream)) == 5


def test_a_misfit_sample_raises_too(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.append({"x": 1, "y": np.float32(1)})
        for sample in ({"x": 0.5, "y": 1}, {"x": 1 << 63, "y": 1}, {"x": 1, "y": 0.1}, {"x": [1], "y": 1}, {"x": 1}):
            with pytest.raises(rolloutd.ColumnError, match=r"column '[xy]'"):
                writer.append(sample)
        writer.append({"y": 0.5, "x": 2.0})
    assert_same(daemon.dataset(stream).read(["x", "y"]), {"x": np.array([1, 2]), "y": np.array([1, 0.5], np.float32)})


def test_a_first_batch_that_raises_or_is_empty_fixes_nothing(daemon, stream):
    with daemon.writer(stream) as writer:
        with pytest.raises(rolloutd.ColumnError, match="expected 2 rows"):
            writer.write({"a": [1, 2], "b": [1]})
        writer.write({"c": []})
        writer.write({"d": np.zeros((0, 3))})
        writer.write({"e": [1.5]})
    assert daemon.dataset(stream).columns == ["e", "run_id", "written_at"]


def deep(levels):
    return {"x": deep(levels - 1)} if levels else np.ones(1)


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ({"run_id": [1]}, rolloutd.ColumnError, "'run_id' is added to every row"),
        ({"when": np.array(["2020"], "M8[s]")}, rolloutd.ColumnError, "'when'.*times to int64"),
        ({"thing": [object()]}, rolloutd.ColumnError, "'thing'.*got object"),
        ({"big": [1 << 70]}, rolloutd.ColumnError, "'big'"),
        ({"text": ["\ud800"]}, rolloutd.ColumnError, "'text'.*surrogate"),
        ({"obs": {0: [1], "0": [1]}}, rolloutd.ColumnError, "'obs' has two keys that read the same"),
        ({"d": {1 << 70: [1]}}, rolloutd.ColumnError, "'d' has an integer key past 64 bits"),
        ({3: [1]}, rolloutd.ColumnError, "name must be text"),
        ({}, rolloutd.ColumnError, "at least one column"),
        (deep(20), rolloutd.LimitError, "limits.max_nesting"),
        (deep(500), rolloutd.LimitError, "limits.max_nesting"),
        ({f"c{n}": [1] for n in range(1025)}, rolloutd.LimitError, "limits.max_columns is 1024"),
    ],
)
def test_what_a_file_cannot_hold_is_refused_before_any_acknowledgement(daemon, stream, columns, error, message):
    with daemon.writer(stream) as writer:
        with pytest.raises(error, match=message):
            writer.write(columns)
        writer.write({"fine": [1]})
    assert len(daemon.dataset(stream)) == 1


def test_a_second_writer_is_held_to_the_first_ones_columns(daemon, stream):
    with daemon.writer(stream) as first, daemon.writer(stream) as second:
        first.write({"x": np.array([0.5], np.float32), "tokens": [[1, 2]]})
        first.flush()
        with pytest.raises(rolloutd.ColumnError, match="'y' is new"):
            second.write({"y": [1]})
        second.write({"tokens": [[]], "x": [1]})
    assert_same(daemon.dataset(stream).read()["x"], np.array([0.5, 1], np.float32))


def test_another_space_is_refused_and_a_missing_one_is_filled_in(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.append({"actions": 1})
    with daemon.writer(stream, action_space=spaces.Discrete(4)) as writer:
        writer.append({"actions": 1})
    other = daemon.writer(stream, action_space=spaces.Discrete(6))
    with other, pytest.raises(rolloutd.ColumnError, match=r"has the action space .*4.* this writer has .*6"):
        other.append({"actions": 5})
    assert daemon.dataset(stream).action_space == spaces.Discrete(4)


@pytest.mark.slow
def test_columns_outlive_a_restart_and_even_the_spool(make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("s") as writer:
        writer.write(batch())

    def assert_remembered():
        with daemon.start().writer("s") as writer, pytest.raises(rolloutd.ColumnError, match="'other' is new"):
            writer.write({"other": [1]})

    assert daemon.stop() == 0
    moved = (daemon.output / "s").rename(daemon.root / "moved")
    assert_remembered()
    daemon.kill()
    shutil.rmtree(daemon.spool)
    moved.rename(daemon.output / "s")
    assert_remembered()


@pytest.mark.parametrize("name", ["", "../x", "a/../b", "/a", "a/", "a//b", ".a", "a b", "a@labels", "é", "a\n", 3])
def test_a_bad_stream_or_module_name_is_refused(daemon, stream, name):
    with pytest.raises(rolloutd.UsageError, match="is not a stream name"):
        daemon.writer(name)
    with daemon.writer(stream) as writer, pytest.raises(rolloutd.UsageError, match="is not a module id"):
        writer.write({"x": [1]}, module_id=name)


def test_no_stream_lies_inside_another(daemon, stream):
    with daemon.writer(f"{stream}/a") as writer:
        writer.write({"x": [1]})
    for name in (stream, f"{stream}/a/b"):
        with daemon.writer(name) as writer, pytest.raises(rolloutd.RefusedError, match="one in the other"):
            writer.write({"x": [1]})
    with daemon.writer(f"{stream}/b") as writer:
        writer.write({"x": [1]})


def test_each_module_is_a_table_with_its_own_columns(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write({"x": [1, 2]}, module_id="prey")
        writer.write({"y": [0.5]}, module_id="predator")
        with pytest.raises(rolloutd.RefusedError, match="multi-agent data; give a module_id"):
            writer.write({"x": [1]})
    dataset = daemon.dataset(stream)
    assert sorted(path.name for path in (daemon.output / stream).iterdir()) == ["module=predator", "module=prey"]
    assert (dataset.modules, len(dataset), len(dataset["prey"])) == (["predator", "prey"], 3, 2)
    assert_same(dataset.read()["predator"]["y"], np.array([0.5]))
    assert_same(rolloutd.Dataset(daemon.output / stream / "module=prey").read("x"), {"x": np.array([1, 2])})
