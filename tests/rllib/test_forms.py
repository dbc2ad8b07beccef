"""The forms that other releases of Ray wrote, and files that are not RLlib's."""

import base64
import json
import pickle

import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rolloutd import Dataset, DatasetError, DatasetWarning
from rolloutd.rllib import from_json
from rolloutd.rllib.formats import joining, survey, templates
from rolloutd.rllib.formats.packed import pack
from rolloutd.rllib.formats.unpickle import PickleError
from tests.fuzz.pickles import as_in_2020
from tests.rllib.sources import batch, by_policy, steps, write
from tests.rllib.test_import import refusal, run
from tests.support.samples import assert_same

pytestmark = pytest.mark.filterwarnings("error::rolloutd.DatasetWarning")


def framed(data):
    return base64.b64encode(lz4.frame.compress(data)).decode()


def step(n, **changes):
    values = {"obs": {"at": [n, 0.5], "seen": n}, "actions": n, "rewards": n / 2, "dones": n % 5 == 4}
    return values | {"eps_id": 2**60 + n // 5, "agent_id": None, "module_id": None} | changes


def read(path):
    return {name: column for name, column in Dataset(path).read().items() if name not in ("run_id", "written_at")}


@pytest.mark.parametrize("count", [1, 2, 300])
@pytest.mark.parametrize(
    "changes", [{}, {"obs": pack(np.ones(2, "f4"))}, {"rewards": [1.0, 2.0]}, {"eps_id": "a"}], ids=range(4)
)
def test_a_step_a_line_reads_as_the_same_table_in_parquet(tmp_path, count, changes):
    rows = [step(n, **changes, dones=n == count - 1) for n in range(count)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    columns = read(write(tmp_path / "a.json", *rows))
    assert columns["actions"].tolist() == list(range(count))
    assert_same(columns, read(tmp_path / "a.parquet"))


def test_steps_go_to_their_modules_and_keep_their_infos(tmp_path):
    write(tmp_path / "a.json", *(step(n, module_id="ab"[n % 2], infos={"n": n} if n % 3 else {}) for n in range(6)))
    assert Dataset(tmp_path)["b"].read()["infos"].tolist() == [{"n": 1}, {}, {"n": 5}]
    assert from_json(json.dumps(step(3, module_id="b")), ["mine"])["obs"]["at"].tolist() == [[3, 0.5]]


@pytest.mark.parametrize("record", [batch(0, 5), by_policy(red=batch(0, 5)), step(0)], ids=range(3))
def test_a_record_may_be_wrapped_in_value(tmp_path, record):
    wrapped, plain = Dataset(write(tmp_path / "a.json", {"value": record})), Dataset(write(tmp_path / "b.json", record))
    assert_same(dict(wrapped.read(["obs", "actions"])), dict(plain.read(["obs", "actions"])))
    assert from_json({"value": record}).keys() == from_json(record).keys()


def test_the_pickles_of_2020_are_read_with_the_same_checks(tmp_path):
    obs = np.arange(10, dtype="f4").reshape(5, 2)
    pickled = as_in_2020(pickle.dumps(obs, 5))
    assert b"cloudpickle_fast" in pickled
    assert_same(read(write(tmp_path / "a.json", batch(0, 5, obs=framed(pickled))))["obs"], obs)
    with pytest.raises(DatasetError, match="pointers"):
        Dataset(write(tmp_path / "a.json", batch(0, 5, obs=framed(pickled.replace(b"\x02f4", b"\x02O8")))))


@pytest.mark.parametrize("by_row", [False, True])
def test_the_form_of_2019_is_refused_as_what_it_is(tmp_path, by_row):
    # `pyarrow.serialize` wrote three counts, and then an Arrow schema with a field named for the value's kind.
    obs = framed(np.int32([0, 1, 0]).tobytes() + pa.schema({"ndarray": pa.int32()}).serialize().to_pybytes())
    source = write(tmp_path / "a.json", batch(0, 2, obs=[obs, obs] if by_row else obs))
    with pytest.raises(DatasetError, match=r"line 1: .*pyarrow\.serialize.*2019.*compress_columns=\[\]$"):
        Dataset(source)
    assert "--skip-bad" not in refusal(tmp_path / "out/old", source)


@pytest.mark.parametrize("name", ["main_data.hdf5", "a.h5"])
def test_an_hdf5_file_is_refused_as_what_it_is_or_left_out_beside_samples(tmp_path, name):
    file = write(tmp_path / "in" / name, b"\x89HDF\r\n\x1a\n" + bytes(500))
    for path in file, file.parent:
        with pytest.raises(DatasetError, match=r"is an HDF5 file.*h5py"):
            Dataset(path)
        assert "is an HDF5 file" in refusal(tmp_path / "out/old", path)
    write(tmp_path / "in/metadata.json", {"total_episodes": 1})
    for path in file, file.parent, tmp_path:
        result = run("verify", path)
        assert (result.exit_code, "is an HDF5 file" in result.output) == (1, True)
    (tmp_path / "in/metadata.json").unlink()
    write(tmp_path / "in/a.json", batch(0, 5))
    with pytest.warns(DatasetWarning, match=r"HDF5.*left out"):
        assert len(Dataset(file.parent)) == 5


def test_verify_sends_rllibs_json_to_inspect(tmp_path):
    assert "`rolloutd inspect` checks" in run("verify", write(tmp_path / "a.json", batch(0, 5)).parent).output


@pytest.mark.parametrize("form", ["parquet", "json"])
def test_an_export_opens_whatever_its_columns(daemon, stream, tmp_path, form):
    columns = {"tokens": np.arange(6).reshape(3, 2), "score": np.array([0.5, 1.5, 2.5])}
    with daemon.writer(stream) as writer:
        writer.write(columns)
        writer.publish()
    assert run("export", daemon.output / stream, "--format", form, "--output", tmp_path / "out").exit_code == 0
    assert_same(Dataset(tmp_path / "out").read(list(columns)), columns)


ODD_LINES = {
    "plain": lambda n: {},
    "widening": lambda n: {
        "value": [n if n < 200 else n + 0.5],
        "obs": pack(np.full((1, 2), n, "f4" if n < 150 else "f8")),
    },
    "ragged": lambda n: {"tokens": [[n] * (1 + n % 3)], "words": [str(n)]},
    "defaults": lambda n: {"truncateds": [False], "infos": [{"n": n}]} if n % 7 == 0 else {},
    "nested": lambda n: {"obs": {"a": [[n]], "b": [n]}, "state": pack((np.array([n]), np.array([[0.5]])))},
    "listed-tuple": lambda n: {"obs": [[n], [[0.5, n]]]},
    "packed-infos": lambda n: {"infos": pack(np.array([{"n": n}])), "obs": [pack(np.full(2, n))]},
}


@pytest.mark.parametrize("kind", ODD_LINES)
def test_short_lines_read_together_as_they_do_one_by_one(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(survey, "_GROUP_ENTRIES", 100)
    source = write(tmp_path / "a.json", *(batch(n, n + 1, **ODD_LINES[kind](n)) for n in range(260)))
    together, runs = read(source), Dataset(source).runs.keys()
    monkeypatch.setattr(joining, "_LINES", 1)
    assert_same(together, read(source))
    assert Dataset(source).runs.keys() == runs


def test_a_bad_line_among_short_ones_is_found_even_if_another_makes_up_for_it(tmp_path):
    records = [batch(n, n + 1) for n in range(200)]
    records[140]["actions"], records[141]["actions"] = [140, 141], []
    with pytest.raises(DatasetError, match="line 141: "):
        Dataset(source := write(tmp_path / "a.json", *records))
    assert run("import", source, "--stream", "s", "--output", tmp_path, "--skip-bad").exit_code == 0
    assert steps(Dataset(tmp_path / "s")) == [n for n in range(200) if n not in (140, 141)]


@pytest.mark.parametrize("protocol", range(2, 6))
def test_pickles_of_one_size_each_give_their_own_array(protocol):
    arrays = [
        np.full(shape, n, dtype)
        for n in (0, 1, 46, 98, 0)
        for shape in ((1,), (2, 3), (3, 2))
        for dtype in ("u1", "i4", "f4")
    ]
    for array in [*arrays, np.arange(6).reshape(2, 3), np.arange(6).reshape(3, 2).T]:
        found = templates.loads(pickled := pickle.dumps(array, protocol))
        assert_same(found, array)
        assert found.flags.writeable
        with pytest.raises(PickleError):
            templates.loads(pickled.replace(b"dtype", b"dtypo"))
