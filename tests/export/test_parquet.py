import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import rolloutd
from rolloutd.columns.decode import select
from tests.support.exports import IMAGE, NESTED, episode, export, nested, publish, refusal
from tests.support.samples import assert_same


def test_byte_cells_become_tensors_and_new_obs_is_full(images, out):
    export(images[0], "--format", "parquet", "--output", out)
    table, stored = pq.read_table(out), rolloutd.Dataset(images[0]).read()
    assert table.column_names == list(stored)
    for name, values in stored.items():
        column = table[name].combine_chunks()
        assert_same(column.to_numpy_ndarray() if "obs" in name else np.array(column), values, name)
    assert table["new_obs"].type == pa.fixed_shape_tensor(pa.uint8(), IMAGE)


def test_files_are_cut_by_size_and_keep_the_order(images, out):
    assert "in 4 files" in export(images[0], "--format", "parquet", "--output", out, "--max-file-size", "1")
    assert [file.name for file in sorted(out.iterdir())] == [f"part-00000{n}.parquet" for n in range(4)]
    assert pq.read_table(out)["t"].to_pylist() == rolloutd.Dataset(images[0]).read()["t"].tolist()


def test_columns_that_stop_rllib_are_named_with_the_option_that_leaves_them_out(daemon, stream, tmp_path):
    with daemon.writer(stream) as writer:
        writer.write(episode(0, 2) | {"tokens": [[1], [2, 3]], "blob": [b"a", b""], "text": ["a", "b"]})
        writer.publish()
    said = export(daemon.output / stream, "--format", "parquet", "--output", tmp_path / "all")
    assert "with tokens (list of int64), blob (bytes)." in said
    assert pq.read_table(tmp_path / "all")["tokens"].to_pylist() == [[1], [2, 3]]
    again = export(daemon.output / stream, "--format", "parquet", "--output", tmp_path / "some", *said.split()[-2:])
    assert "RLlib" not in again
    assert pq.read_table(tmp_path / "some").column_names == [*episode(0, 2), "text", "run_id", "written_at"]


def test_nested_observations_are_structs_or_flattened_as_gymnasium_does(daemon, stream, tmp_path):
    columns = nested(episode(0, 12, IMAGE, np.uint8))
    folder = publish(daemon, f"sparse/{stream}", [columns], observation_space=NESTED)
    assert "--flatten" in export(folder, "--format", "parquet", "--output", tmp_path / "nested")
    image = pq.read_table(tmp_path / "nested")["new_obs"].combine_chunks().field("image")
    assert_same(image.to_numpy_ndarray(), columns["new_obs"]["image"])

    export(folder, "--format", "parquet", "--output", tmp_path / "flat", "--flatten")
    for name in ("obs", "new_obs"):
        expected = np.array([spaces.flatten(NESTED, select(columns[name], n)) for n in range(12)], np.float32)
        assert_same(np.stack(pq.read_table(tmp_path / "flat")[name].to_numpy()), expected)


def test_flattening_counts_from_a_spaces_start(daemon, stream, out):
    space = spaces.MultiDiscrete([[2, 3]], start=[[-1, 5]])
    seen = np.array([[[-1, 7]], [[0, 5]]])
    folder = publish(daemon, stream, [{"obs": seen, "rewards": np.zeros(2)}], observation_space=space)
    export(folder, "--format", "parquet", "--output", out, "--flatten")
    assert pq.read_table(out)["obs"].to_pylist() == [[1, 0, 0, 0, 1], [0, 1, 1, 0, 0]]


def test_text_cannot_be_flattened(daemon, stream, out):
    folder = publish(daemon, stream, [{"obs": ["a"], "rewards": np.zeros(1)}])
    assert "these are text" in refusal(folder, "--format", "parquet", "--output", out, "--flatten")


def test_each_module_gets_a_folder(hunt, out):
    export(hunt[0], "--format", "parquet", "--output", out)
    rows = {folder.name: len(pq.read_table(folder)) for folder in out.iterdir()}
    assert rows == {"module=predator": 48, "module=prey": 10}


@pytest.mark.parametrize("kind", ["parquet", "episodes"])
def test_modules_with_the_same_columns_are_read_back_apart(daemon, stream, out, kind):
    modules = {"cat": episode(0, 3), "mouse": episode(1, 2)}
    with daemon.writer(stream) as writer:
        for module, columns in modules.items():
            writer.write(columns, module_id=module)
        writer.publish()
    export(daemon.output / stream, "--format", kind, "--output", out)
    read = dict(rolloutd.Dataset(out).read("obs"))
    assert_same(read, {module: {"obs": own["obs"]} for module, own in modules.items()})
    assert_same(rolloutd.Dataset(out / "module=mouse").read("obs"), {"obs": modules["mouse"]["obs"]})


def test_infos_are_read_back_as_they_were(daemon, stream, out):
    infos = [{"speed": np.float32(0.5), 7: (1, 2)}, {}]
    export(publish(daemon, stream, [episode(0, 2) | {"infos": infos}]), "--format", "parquet", "--output", out)
    assert_same(list(rolloutd.Dataset(out).read("infos")["infos"]), infos)


def test_discarded_episodes_are_left_out(flawed, out):
    export(flawed[0], "--format", "parquet", "--output", out)
    assert {number - 2**62 for number in pq.read_table(out)["eps_id"].to_pylist()} == {0, 1, 2, 3}
