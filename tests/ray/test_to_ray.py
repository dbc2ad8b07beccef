import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import ray

import rolloutd
from tests.support import evolved
from tests.support.samples import assert_numbered, assert_same, numbered


def whole(data, *keys):
    batch = data.take_batch(10_000)
    order = np.lexsort([batch[key] for key in keys or ["index"]])
    return {name: values[order] for name, values in batch.items()}


def test_images_that_ray_tasks_wrote_come_back_as_tensors_with_new_obs_filled_in(daemon):
    @ray.remote
    def roll_out(writer, source):
        with writer:
            writer.write(numbered(0, 25, source, shape=(32, 32)))

    with daemon.writer("sparse/tasks") as writer:
        ray.get([roll_out.remote(writer, source) for source in range(3)])
    dataset = daemon.dataset("sparse/tasks")
    assert len(dataset.runs) == 3
    assert_numbered(whole(dataset.to_ray()), dict.fromkeys(range(3), 25), shape=(32, 32))


def test_the_count_and_the_schema_need_no_reading(hundred, tmp_path):
    dataset = rolloutd.Dataset(shutil.copytree(hundred, tmp_path / "copy"))
    shutil.rmtree(tmp_path / "copy")
    data = dataset.to_ray(["obs", "index"])
    assert data.count() == 100
    assert data.schema().names == ["obs", "index"]
    assert data.schema().types[0].shape == (4,)


def test_every_kind_of_column_keeps_its_values(varied):
    dataset = rolloutd.Dataset(varied)
    got, expected = whole(dataset.to_ray()), dataset.read()
    assert_same(got["obs.image"], expected["obs"]["image"])
    assert_same((got["obs.pair.0"], got["obs.pair.1"]), expected["obs"]["pair"])
    for name in ("tokens", "text", "blob", "infos", "run_id"):
        assert_same(got[name], expected[name], name)
    for name in ("phase", "nothing"):
        assert_same(list(got[name]), list(expected[name]), name)


def test_filters_and_discards_hold(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write({"index": np.arange(30), "eps_id": np.arange(30) // 10})
        writer.label(1, discard=True)
    data = daemon.dataset(stream).filter(index=lambda index: index % 2 == 0).to_ray()
    assert data.count() == 10
    assert whole(data)["index"].tolist() == [*range(0, 10, 2), *range(20, 30, 2)]


def test_no_rows_make_an_empty_dataset_with_a_schema(hundred):
    data = rolloutd.Dataset(hundred).filter(index=-1).to_ray("index")
    assert (data.count(), data.schema().names, data.take_all()) == (0, ["index"], [])


def test_multi_agent_data_is_a_dataset_a_module(agents):
    data = rolloutd.Dataset(agents).to_ray()
    assert {module: rows.count() for module, rows in data.items()} == {"predator": 40, "prey": 20}
    assert_numbered(whole(data["prey"]), {0: 20}, shape=(2,))


def test_read_options_reach_ray(hundred):
    assert rolloutd.Dataset(hundred).to_ray(override_num_blocks=5).materialize().num_blocks() == 5


def test_a_task_gives_blocks_of_bounded_size(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write({"obs": np.zeros((160, 512, 512), np.uint8)})
    data = daemon.dataset(stream).to_ray("obs", override_num_blocks=1)
    data.context.target_max_block_size = 8 << 20
    rows = [len(batch["obs"]) for batch in data.iter_batches(batch_size=None)]
    assert sum(rows) == 160
    assert max(rows) <= 80


def test_a_damaged_page_names_its_file(hundred, tmp_path):
    file = sorted(shutil.copytree(hundred, tmp_path / "copy").iterdir())[3]
    column = pq.read_metadata(file).row_group(0).column(0)
    content = bytearray(file.read_bytes())
    content[column.data_page_offset + column.total_compressed_size - 1] ^= 1
    file.write_bytes(content)
    with pytest.raises(rolloutd.DatasetError, match=file.name):
        rolloutd.Dataset(file.parent).to_ray().materialize()


def test_mistakes_are_named_before_anything_runs(hundred, daemon, stream):
    with pytest.raises(rolloutd.UsageError, match="no column 'reward'"):
        rolloutd.Dataset(hundred).to_ray("reward")
    with pytest.raises(rolloutd.UsageError, match="no option 'num_cpu'"):
        rolloutd.Dataset(hundred).to_ray(num_cpu=1)
    with daemon.writer(stream) as writer:
        writer.append({"obs": {"x": 1}, "obs.x": 2})
    with pytest.raises(rolloutd.UsageError, match=r"both be 'obs\.x'"):
        daemon.dataset(stream).to_ray()


def test_a_stream_that_has_evolved_comes_whole(daemon, stream):
    dataset = rolloutd.Dataset(evolved.publish_evolved(daemon, f"sparse/{stream}"))
    got = whole(dataset.to_ray())
    for name, values in evolved.expected().items():
        assert got[name].tolist() == values.tolist(), name
    assert_same(whole(dataset.having("value").to_ray(["index", "value"]))["value"], np.flatnonzero(evolved.IS_NEW) / 10)


def test_workers_save_a_stream_and_a_failure_leaves_none(hundred, tmp_path):
    dataset = rolloutd.Dataset(hundred).filter(index=lambda index: index % 3 > 0)
    saved = dataset.save(tmp_path / "s", lambda b: b | {"twice": 2 * b["index"]}, ray=True, max_num_samples_per_file=25)
    assert_same(saved.read(dataset.columns), dataset.read())
    assert (saved.read()["twice"].tolist(), len(saved.files)) == ((2 * dataset.read()["index"]).tolist(), 3)
    with pytest.raises(rolloutd.UsageError, match="must return a dict"):
        dataset.save(tmp_path / "t", lambda b: b if b["index"][0] < 60 else None, ray=True, max_num_samples_per_file=25)
    assert [path.name for path in tmp_path.iterdir()] == ["s"]
