import base64
import contextlib
import gzip
import io
import json
import pickle
import shutil
import subprocess
import sys
import tracemalloc
import zipfile

import fsspec
import gymnasium
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rolloutd
from rolloutd import Dataset, DatasetError, DatasetWarning
from rolloutd.rllib.formats import lines, survey, values
from rolloutd.rllib.formats.packed import pack
from tests.rllib import truth
from tests.rllib.sources import batch, by_policy, steps, text, write
from tests.support.daemons import cli
from tests.support.samples import assert_numbered, assert_same, numbered

pytestmark = pytest.mark.filterwarnings("error::rolloutd.DatasetWarning")

CLEAN = text(batch(0, 5), batch(5, 10), batch(10, 15))
# The old stack has written the last steps of agents that left these samples' episodes again.
REPEATED_ROWS = {"dataset_json_multiagent": 4, "jsonwriter_multiagent": 8}


def zipped(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def ray_field(name, storage, kind, parameters=b""):
    metadata = {"ARROW:extension:name": f"ray.data.arrow_{kind}", "ARROW:extension:metadata": parameters}
    return pa.field(name, storage, metadata=metadata)


@pytest.mark.parametrize("name", truth.NAMES)
def test_every_sample_reads_to_its_truth(name):
    repeats = REPEATED_ROWS.get(name)
    with pytest.warns(DatasetWarning, match=f"repeat so: {repeats},") if repeats else contextlib.nullcontext():
        dataset = Dataset(truth.SAMPLES / name)
    truth.assert_true_to(dataset, name)
    tables = [dataset[module] for module in dataset.modules] or [dataset]
    if repeats:
        columns = [table.read() for table in tables]
        places = [place for c in columns for place in zip(c["eps_id"], c["agent_index"], c["t"], strict=True)]
        assert len(places) - len(set(places)) == repeats
    for table in tables:
        assert sum(
            len(part["obs"] if "dict" not in name else part["rewards"]) for part in table.batches(7, True)
        ) == len(table)
        assert sum(len(episode["rewards"]) for episode in table.episodes()) == len(table)
        assert len(rolloutd.Replay(table).sample(4)["rewards"]) == 4


def test_episodes_bring_their_spaces():
    dataset = Dataset(truth.SAMPLES / "new_episodes_cartpole")
    env = gymnasium.make("CartPole-v1")
    assert (dataset.observation_space, dataset.action_space) == (env.observation_space, env.action_space)
    assert isinstance(Dataset(truth.SAMPLES / "new_episodes_dict").observation_space["pair"], gymnasium.spaces.Tuple)


def test_a_folder_a_file_a_glob_a_url_and_a_list_open_in_the_order_of_writing(tmp_path):
    files = [write(tmp_path / f"runs/output_{n}.json", batch(5 * n, 5 * n + 5)) for n in range(12)]
    memory = fsspec.filesystem("memory")
    memory.put(str(tmp_path / "runs"), f"/{tmp_path.name}", recursive=True)
    for paths in (tmp_path, files, f"{tmp_path}/*/*.json", f"{tmp_path}/r*", f"memory://{tmp_path.name}"):
        dataset = Dataset(paths)
        assert steps(dataset) == list(range(60))
        assert [int(part["actions"][0]) for part in dataset.follow(timeout=0)] == list(range(0, 60, 5))
    assert steps(pickle.loads(pickle.dumps(Dataset(files[1])))) == [5, 6, 7, 8, 9]
    assert len(Dataset([tmp_path, shutil.copy(files[0], tmp_path / "copy.json")])) == 60


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", CLEAN),
        ("a.json", CLEAN.rstrip()),
        ("a.json", b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n")),
        ("a.json", b"\n \n" + CLEAN.replace(b"\n", b"\n\t\n")),
        ("a.json", CLEAN.replace(b'"type": "SampleBatch", ', b"").replace(b"terminateds", b"dones")),
        ("a.json.gz", gzip.compress(b"\xef\xbb\xbf" + CLEAN)),
        ("a.json.gz", CLEAN),
        (
            "a.zip",
            zipped(
                **{
                    "b.json.gz": gzip.compress(text(batch(10, 15))),
                    "a.json": text(batch(0, 5), batch(5, 10)),
                    "README": b"Hello",
                    "__MACOSX/._a.json": b"\0\5",
                }
            ),
        ),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("group_entries", [1, 1024])
def test_ordinary_files_read_as_clean_ones_do(tmp_path, monkeypatch, name, data, group_entries):
    monkeypatch.setattr(survey, "_GROUP_ENTRIES", group_entries)
    (tmp_path / name).write_bytes(data)
    for dataset in Dataset(tmp_path), Dataset(tmp_path / name):
        columns = dataset.read()
        assert columns["obs"][:, 0].tolist() == list(range(15))
        assert columns["eps_id"].tolist() == [2**60 + 1 + step // 5 for step in range(15)]
        assert columns["terminateds"].sum() == 3
        assert sorted(np.concatenate([part["actions"] for part in dataset.batches(4, True, 1)])) == list(range(15))


def test_types_widen_to_hold_every_record_of_every_file(tmp_path):
    write(
        tmp_path / "a.json",
        batch(0, 2, rewards=[0, 1], t=[0.0, 1.0], value=[1, 2], tokens=[[1], [2]], note=[None, None]),
    )
    nan, newer = float("nan"), {"truncateds": [0, 1], "infos": [{}, {"x": 1}], "note": ["a", None]}
    write(tmp_path / "b.json", batch(2, 4, rewards=[nan, -np.inf], value=[0.5, None], tokens=[[], [3, 4]], **newer))
    columns = Dataset(tmp_path).read()
    np.testing.assert_array_equal(columns["rewards"], [0, 1, nan, -np.inf])
    np.testing.assert_array_equal(columns["value"], [1, 2, 0.5, nan])
    assert [row.tolist() for row in columns["tokens"]] == [[1], [2], [], [3, 4]]
    assert_same(columns["truncateds"], np.array([False, False, False, True]))
    assert columns["infos"].tolist() == [{}, {}, {}, {"x": 1}]
    assert_same(columns["t"], np.arange(4))
    assert columns["note"].tolist() == [None, None, "a", None]


def test_a_column_may_be_packed_whole_and_by_row_and_text_stays_text(tmp_path):
    rows = [np.full(2, n, np.float32) for n in range(3)]
    words = ["BCJNG", pack(1), base64.b64encode(b"text").decode()]
    twice = pack(np.array(list(map(pack, rows))))
    write(
        tmp_path / "a.json", batch(0, 3, obs=twice, new_obs=list(map(pack, rows)), words=words, same=["BCJNGAAA"] * 3)
    )
    columns = Dataset(tmp_path).read()
    assert_same(columns["obs"], np.stack(rows))
    assert_same(columns["new_obs"], np.stack(rows))
    assert (columns["words"].tolist(), columns["same"].tolist()) == (words, ["BCJNGAAA"] * 3)


def test_a_listed_tuple_stays_one_in_a_batch_with_as_many_rows_as_it_has_parts(tmp_path):
    write(tmp_path / "a.json", batch(0, 3, obs=[[1, 2, 3], [4, 5, 6]]), batch(3, 5, obs=[[7, 8], [9, 10]]))
    assert_same(Dataset(tmp_path).read()["obs"], (np.array([1, 2, 3, 7, 8]), np.array([4, 5, 6, 9, 10])))


def test_a_recurrent_policy_s_state_goes_to_each_row_of_its_sequence(tmp_path):
    write(tmp_path / "a.json", batch(0, 5, seq_lens=[3, 2], state_in_0=[[0.5], [1.5]], run_id=["x"] * 5))
    columns = Dataset(tmp_path).read()
    assert columns["state_in_0"].ravel().tolist() == [0.5, 0.5, 0.5, 1.5, 1.5]
    assert columns["source_run_id"].tolist() == ["x"] * 5


def test_agents_that_share_a_policy_are_kept_apart(tmp_path):
    first, second = batch(0, 5, agent_index=[0] * 5), batch(0, 5, agent_index=[1] * 5, rewards=[100] * 5)
    write(tmp_path / "a.json", by_policy(default_policy=first), by_policy(default_policy=second))
    dataset = Dataset(tmp_path)
    assert {agent: rows["rewards"].sum() for agent, rows in dataset.episodes()[0].agents.items()} == {0: 5, 1: 500}
    assert set(rolloutd.Replay(dataset, seed=0).sample(200, n_step=2, gamma=1)["rewards"]) == {1, 2, 100, 200}


def test_default_policy_beside_others_is_a_module_and_any_id_names_one(tmp_path):
    write(tmp_path / "a.json", batch(0, 5), by_policy(**{"../red team": batch(0, 3)}))
    dataset = Dataset(tmp_path)
    assert [module.partition("-")[0] for module in dataset.modules] == ["default_policy", "red_team"]
    assert (len(dataset), len(dataset.files)) == (8, 1)


@pytest.mark.slow
def test_a_last_line_that_is_torn_anywhere_is_reported_and_the_rest_kept(tmp_path):
    last = json.dumps(batch(5, 6, rewards=[float("nan")], infos=[{"é\n}": -1.5e-7}]), ensure_ascii=False).encode()
    for end in [*(last[:cut] for cut in range(1, len(last))), last[:9] + bytes(50), bytes(50), last[:30] + b"\n"]:
        (tmp_path / "a.json").write_bytes(text(batch(0, 5)) + end)
        with pytest.warns(DatasetWarning, match="a.json, line 2: the last line is cut short"):
            assert len(Dataset(tmp_path)) == 5


def test_a_gzip_file_that_ends_early_keeps_its_whole_lines(tmp_path):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(CLEAN, 0)[:-40])
    with pytest.warns(DatasetWarning, match="line 3: the compressed data ends here"):
        assert steps(Dataset(tmp_path)) == list(range(10))


class Evil:
    def __reduce__(self):
        return print, ("ran",)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (CLEAN[:60], "not JSON"),
        (b"hello", "not JSON"),
        (b"[1, 2]", "a record is a JSON object"),
        (b"{}", "no columns"),
        (b'{"a": "\xff"}', "not UTF-8"),
        (b"[" * 100_000, "recursion"),
        (batch(0, 2, type="Episode"), "its type is 'Episode'"),
        ({"type": "MultiAgentBatch"}, "policy_batches"),
        (batch(0, 2, actions=[1]), "expected 2 rows"),
        (batch(0, 2, actions=["1", 2]), "actions"),
        (batch(0, 2, rewards=["1", "2"]), "'rewards' holds numbers"),
        (batch(0, 2, rewards=1), "rewards"),
        (batch(0, 2, terminateds=[0, 2]), "true or false"),
        (batch(0, 2, obs="plain text"), "column 'obs' is str"),
        (batch(0, 2, obs=batch(0, 2)["obs"][:-24]), "column 'obs' cannot be unpacked"),
        (batch(0, 2, obs=[[1, 2, 3], [1]]), "differ in length"),
        (batch(0, 2, obs=[[1, 2, 3]] * 2), r"'obs' is int64\[3\] here and float32\[2\] in .*line 1"),
        (batch(0, 2, extra=[1, 2]), "'extra' is int64 here and absent"),
        (batch(0, 2, eps_id=[2**60 + 1, 0.5]), "no one dtype holds"),
    ],
    ids=range(19),
)
def test_a_bad_record_is_an_error_with_file_line_and_cause(tmp_path, record, cause):
    write(tmp_path / "a.json", batch(0, 5), b"", record, batch(5, 10))
    with pytest.raises(DatasetError, match=f"a.json, line 3: .*{cause}"):
        Dataset(tmp_path)


def test_a_last_line_that_is_no_start_of_a_record_is_not_torn(tmp_path):
    (tmp_path / "a.json").write_bytes(CLEAN + b"{oops, 1")
    with pytest.raises(DatasetError, match="line 4: it is not JSON"):
        Dataset(tmp_path)


def test_compression_bombs_are_refused_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 1 << 20)
    monkeypatch.setattr(values, "MAX_RECORD_BYTES", 2 << 20)
    (tmp_path / "long.gz").write_bytes(gzip.compress(b"1" * (1 << 20)) * 100)
    write(tmp_path / "rows.json", batch(0, 100, obs=[pack(np.zeros(1 << 20, np.uint8))] * 100))
    tracemalloc.start()
    try:
        for name, cause in ("long.gz", "line 1: it is longer than 1 MiB"), ("rows.json", "unpacks to over 2 MiB"):
            with pytest.raises(DatasetError, match=cause):
                Dataset(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_file_may_grow_but_not_change_under_a_dataset(tmp_path):
    dataset = Dataset(file := write(tmp_path / "a.json", batch(0, 5)))
    write(file, batch(0, 5), batch(5, 10))
    assert steps(dataset) == list(range(5))
    write(file, batch(1, 6))
    with pytest.raises(DatasetError, match="has changed"):
        dataset.read()


def test_other_json_is_left_out_beside_rllib_s_with_a_warning_and_beside_ours_without(tmp_path, daemon, stream):
    write(tmp_path / "old/a.json", batch(0, 5))
    (tmp_path / "old/params.json").write_text(json.dumps({"lr": 0.1}, indent=2))
    (tmp_path / "old/empty.json").touch()
    with pytest.warns(DatasetWarning, match="params.json holds none of RLlib's records"):
        assert len(Dataset(tmp_path / "old")) == 5
    with daemon.writer(stream) as writer:
        writer.write(numbered(0, 10))
        writer.publish()
    ours = shutil.copytree(daemon.output / stream, tmp_path / "output/ours")
    for folder in ours, ours.parent:
        write(folder / "notes.json", b"not even JSON")
        write(folder / "batch.json", batch(0, 5))
    assert len(Dataset(ours)) == len(Dataset(f"{ours}/*")) == 10
    with pytest.raises(DatasetError, match="is not a stream's folder"):
        Dataset(ours.parent)
    next(ours.glob("*.parquet")).rename(ours / "renamed.parquet")
    assert len(Dataset(ours)) == 10


@pytest.mark.slow
def test_our_json_and_parquet_read_as_one_in_one_folder(make_daemon):
    daemon = make_daemon()
    for start, form in (0, "json"), (10, "parquet"), (20, "json"):
        daemon.configure(output={"format": form})
        with daemon.start().writer("mixed") as writer:
            writer.write(numbered(start, start + 10))
        assert daemon.stop() == 0
    folder = daemon.output / "mixed"
    assert_numbered(Dataset(folder).read(), {0: 30})
    assert cli("verify", folder).returncode == 0
    found = json.loads(cli("inspect", folder, "--json").stdout)
    assert (found["samples"], found["stored_bytes"]) == (30, sum(file.stat().st_size for file in folder.iterdir()))
    min(folder.iterdir()).unlink()
    assert "put back" in cli("verify", folder).stdout


@pytest.mark.slow
def test_inspect_shows_rllib_s_files():
    result = cli("inspect", truth.SAMPLES / "jsonwriter_multiagent", "--json")
    found = json.loads(result.stdout)
    assert (found["files"], found["samples"], list(found["modules"])) == (1, 104, ["p0", "p1"])
    assert "uint8[42, 42, 3]" in cli("inspect", truth.SAMPLES / "new_rows_image").stdout


def tensors(path, parameters):
    fields = [ray_field("obs", pa.large_list(pa.float32()), "tensor_v2", parameters), pa.field("rewards", pa.float64())]
    pq.write_table(pa.table([[[1, 2, 3, 4]], [1.0]], pa.schema(fields)), path)
    return path


def test_a_tensor_s_shape_may_be_pickled(tmp_path):
    columns = Dataset(tensors(tmp_path / "a.parquet", pickle.dumps((2, 2)))).read()
    assert_same(columns["obs"], np.array([[[1, 2], [3, 4]]], np.float32))


def test_no_registered_extension_type_sees_a_file(tmp_path):
    """The name's place in the footer's base64 moves with the length of the one before it."""
    for length in range(1, 13):
        fields = [ray_field("obs", pa.large_binary(), "pickled_object"), pa.field("r" * length, pa.int8())]
        pq.write_table(pa.table([[pickle.dumps(Evil())], [1]], pa.schema(fields)), tmp_path / f"{length}.parquet")
    tensors(tmp_path / "0.parquet", pickle.dumps(Evil()))
    script = f"""
import glob, pyarrow as pa, rolloutd
class Watcher(pa.ExtensionType):
    def __arrow_ext_serialize__(self):
        return b""
    @classmethod
    def __arrow_ext_deserialize__(cls, storage, data):
        print("seen")
        return cls(storage, "ray.data.arrow_pickled_object")
for name in "pickled_object", "tensor_v2":
    pa.register_extension_type(Watcher(pa.large_binary(), "ray.data.arrow_" + name))
for path in glob.glob({str(tmp_path / "*")!r}):
    try:
        rolloutd.Dataset(path)
    except rolloutd.DatasetError as error:
        print("builtins.print" in str(error))
import pyarrow.parquet as pq
pq.ParquetFile({str(tmp_path / "1.parquet")!r})
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert said[:14] == ["True"] * 13 + ["seen"]


def test_steps_go_to_their_modules_and_a_bad_one_is_named_by_its_row(tmp_path):
    count = 600
    columns = {
        "obs": [pack(np.full(2, n)) for n in range(count)],
        "actions": range(count),
        "rewards": [0.5] * count,
        "module_id": ["a", "b"] * (count // 2),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=400)
    assert steps(Dataset(tmp_path)["b"]) == list(range(1, count, 2))
    columns["obs"][499] = columns["obs"][499][:-12]
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=400)
    with pytest.raises(DatasetError, match=r"a\.parquet, row 500: column 'obs' cannot be unpacked"):
        Dataset(tmp_path)


def test_a_damaged_footer_is_an_error_and_no_crash(tmp_path):
    file = tmp_path / "a.parquet"
    pq.write_table(pa.table({"rewards": [1.0]}), file)
    # In the footer's schema, this makes the optional column a required one, unlike its chunk.
    file.write_bytes(file.read_bytes().replace(b"\x25\x02\x18\x07rewards", b"\x25\x00\x18\x07rewards"))
    result = cli("inspect", file)
    assert result.returncode == 1
    assert "rows 1 to 1: they cannot be read" in result.stderr


def test_a_damaged_footer_of_ours_is_an_error_and_no_crash(tmp_path):
    assert cli("import", truth.SAMPLES / "jsonwriter_cartpole", "--stream", "s", "--output", tmp_path).returncode == 0
    (file,) = (tmp_path / "s").glob("*.parquet")
    file.write_bytes(file.read_bytes().replace(b"\x25\x02\x18\x05infos", b"\x25\x00\x18\x05infos"))
    result = cli("inspect", file)
    assert (result.returncode, file.name in result.stderr) == (1, True)


def test_a_finalized_chunk_gives_its_own_steps_without_the_lookback(tmp_path):
    def nd(array):
        if array.dtype == object:
            return {b"nd": True, b"type": "|O", b"kind": b"O", b"shape": array.shape, b"data": pickle.dumps(array)}
        return {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape, b"data": array.tobytes()}

    def buffer(data):
        return {"data": data, "lookback": 1, "finalized": True, "space": None}

    state = {
        "id_": "e",
        "t_started": 7,
        "observations": buffer([nd(np.arange(4)), nd(np.array(list("abcd"), object))]),
        "actions": buffer(nd(np.arange(3))),
        "rewards": buffer(nd(np.ones(3, np.float32))),
        "infos": {"data": [{"n": n} for n in range(4)], "lookback": 1, "finalized": False},
        "is_truncated": True,
    }
    pq.write_table(pa.table({"item": [msgspec.msgpack.encode(state)]}), tmp_path / "a.parquet")

    columns = Dataset(tmp_path).read()
    assert [part.tolist() for part in columns["new_obs"]] == [[2, 3], ["c", "d"]]
    assert [columns[name].tolist() for name in ("t", "actions", "truncateds")] == [[7, 8], [1, 2], [False, True]]
    assert columns["infos"].tolist() == [{"n": 2}, {"n": 3}]


def test_two_policies_that_would_share_a_module_are_refused(tmp_path):
    write(tmp_path / "a.json", by_policy(**{"red  team": batch(0, 3), "red__team-b8bb6eb4": batch(0, 2)}))
    with pytest.raises(rolloutd.DatasetError, match="'red  team' and 'red__team-b8bb6eb4' would share"):
        len(rolloutd.Dataset(tmp_path))


def test_a_step_that_is_done_and_truncated_has_not_terminated(tmp_path):
    record = batch(0, 10, truncateds=[step == 9 for step in range(10)])
    record["dones"] = record.pop("terminateds")
    columns = Dataset(write(tmp_path / "a.json", record)).read()
    assert np.flatnonzero(columns["terminateds"]).tolist() == [4]
    assert np.flatnonzero(columns["truncateds"]).tolist() == [9]
