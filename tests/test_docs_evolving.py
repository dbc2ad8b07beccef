"""The recipes of docs/evolving.md, and what the same libraries do without them."""

import re
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

from tests.support.evolved import ROWS, expected, publish_evolved
from tests.support.exports import export

# The recipes need a stream to read, so they are fenced as `py`, apart from the examples that run by themselves.
RECIPES = re.findall(r"```py\n(.*?)```", (Path(__file__).parents[1] / "docs/evolving.md").read_text(), re.DOTALL)
ENGINES = dict(zip(("duckdb", "polars", "pyarrow"), RECIPES, strict=True))


@pytest.fixture(params=ENGINES)
def query(request, tmp_path, monkeypatch):
    """Runs a recipe on a folder, and gives lists by column."""

    def run(folder):
        (tmp_path / "rollouts").mkdir()
        (tmp_path / "rollouts/weeks").symlink_to(folder)
        monkeypatch.chdir(tmp_path)
        exec(ENGINES[request.param], names := {})
        return names["table"].to_dict(as_series=False) if request.param == "polars" else names["table"].to_pydict()

    return run


def two_files(daemon, stream, first, second):
    with daemon.writer(stream, evolve=True) as writer:
        for sample in (first, second):
            writer.append({"n": 0} | sample)
            writer.publish()
    return daemon.output / stream


@pytest.mark.parametrize("shape", [(2,), (2, 3)], ids=str)
def test_a_recipe_gives_every_value(daemon, stream, query, shape):
    got = query(publish_evolved(daemon, f"ten/{stream}", shape))
    assert sorted(got["index"]) == list(range(ROWS))
    for name, values in expected(shape).items():
        flat = values.reshape(ROWS, -1) if values.ndim > 1 else values
        assert got[name] == flat[got["index"]].tolist(), name


def test_a_recipe_takes_each_kind_of_change(daemon, stream, query):
    halves, tenths = np.full((2, 2), 0.5, np.float32), np.full((2, 2), 0.1)
    widened = {"int": (np.int32(2**31 - 1), 0.1), "byte": (np.uint8(255), np.int8(-1))}
    first, second = ({name: pair[side] for name, pair in widened.items()} for side in (0, 1))
    first |= {"dict": {"k": halves[0]}, "old vector": halves[0], "old matrix": halves}
    second |= {"dict": {"k": tenths[0]}, "new matrix": tenths}
    got = query(two_files(daemon, stream, first, second))
    assert (got["int"], got["byte"]) == ([2**31 - 1, 0.1], [255, -1])
    assert got["dict"] == [{"k": [0.5] * 2}, {"k": [0.1] * 2}]
    assert (got["old vector"], got["old matrix"]) == ([[0.5] * 2, None], [[0.5] * 4, None])
    assert got["new matrix"] == [None, [0.1] * 4]


def test_an_export_gives_a_widened_cell_and_a_nested_tensor_one_type(daemon, stream, query, tmp_path):
    samples = ({"cell": np.full((32, 32), x), "dict": {"k": np.full((2, 2), x)}} for x in (np.float32(0.5), 0.1))
    export(two_files(daemon, stream, *samples), "--format", "parquet", "--output", tmp_path / "export")
    got = query(tmp_path / "export")
    assert (got["cell"], got["dict"]) == ([[0.5] * 1024, [0.1] * 1024], [{"k": [0.5] * 4}, {"k": [0.1] * 4}])


def silent_defaults(folder):
    return [duckdb.sql(f"FROM '{folder}/*.parquet'").to_arrow_table().to_pydict(), pq.read_table(folder).to_pydict()]


def test_the_defaults_omit_an_added_column(daemon, stream):
    folder = two_files(daemon, stream, {}, {"a": 1.5})
    assert [list(got) for got in silent_defaults(folder)] == [["n", "run_id", "written_at"]] * 2
    with pytest.raises(pl.exceptions.SchemaError):
        pl.read_parquet(folder)


def test_the_defaults_round_a_widened_column(daemon, stream):
    folder = two_files(daemon, stream, {"a": np.float32(0.5)}, {"a": 0.1})
    assert [got["a"] for got in silent_defaults(folder)] == [[0.5, float(np.float32(0.1))]] * 2
    with pytest.raises(pl.exceptions.SchemaError):
        pl.read_parquet(folder)


def test_the_defaults_read_a_left_out_number_but_not_always_an_array(daemon, stream):
    numbers = two_files(daemon, f"{stream}/numbers", {"a": 1.5}, {})
    assert [got["a"] for got in silent_defaults(numbers)] == [[1.5, None]] * 2
    assert pl.read_parquet(numbers)["a"].to_list() == [1.5, None]
    arrays = two_files(daemon, f"{stream}/arrays", {"a": np.ones(2)}, {})
    assert [got["a"] for got in silent_defaults(arrays)] == [[[1, 1], None]] * 2
    with pytest.raises(pl.exceptions.SchemaError):
        pl.read_parquet(arrays)
