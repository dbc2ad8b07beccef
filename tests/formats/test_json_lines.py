import json
import shutil

import gymnasium as gym
import numpy as np
import pytest

import rolloutd
from rolloutd.columns import trees
from rolloutd.rllib.formats.packed import unpack
from tests.support.daemons import cli, patched, wait_for
from tests.support.samples import assert_numbered, assert_same, numbered

DTYPES = ["bool", *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)), "f2", "f4", "f8", "c8", "c16"]


def publish(daemon, stream, columns, **options):
    with daemon.writer(stream) as writer:
        writer.write(columns, **options)
        writer.publish()
    return daemon.files(stream)


def records(path):
    def refuse(word):
        raise AssertionError(f"{word} is no JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text("ascii").splitlines()]


def any_bits(dtype, rows, finite):
    rng = np.random.default_rng(0)
    if dtype == "bool":
        return rng.random((rows, 3)) < 0.5
    values = np.frombuffer(rng.bytes(rows * 3 * np.dtype(dtype).itemsize), dtype).reshape(rows, 3).copy()
    if finite:
        values[~np.isfinite(values)] = -0.0
    return values


@pytest.mark.slow
@pytest.mark.parametrize("finite", [True, False])
def test_any_bits_of_any_dtype_come_back(make_daemon, finite):
    daemon = make_daemon(output={"format": "json"}).start()
    columns = {dtype: any_bits(dtype, 3000, finite) for dtype in DTYPES}
    (path,) = publish(daemon, "s", columns)
    assert_same(daemon.dataset("s").read(DTYPES), columns)
    assert [len(record["i8"]) for record in records(path)] == [1024, 1024, 952]
    assert isinstance(records(path)[0]["f2"], list if finite else str)


def test_it_reads_as_parquet_does(daemon, stream):
    rows = [
        {
            "obs": {"image": np.full((32, 32, 3), n, np.uint8), "pair": (np.float16(n), np.arange(3) > n % 3)},
            "long": np.longdouble(n) / 3,
            "nothing": np.zeros((0, 2), np.float32),
            "tokens": list(range((n + 1) % 4)),
            "maybe": n if n % 2 else None,
            "text": f"BCJNG\n\u2028é{n}",
            "blob": b"\0" * n,
            "infos": {"lives": np.int32(n), 0: (1, "😀\n"), "nan": float("nan")} if n % 2 else {},
        }
        for n in range(25)
    ]
    for prefix in ("ten", "json"):
        with daemon.writer(f"{prefix}/{stream}", columns={"maybe": rolloutd.Column("int16", optional=True)}) as writer:
            for row in rows:
                writer.append(row)
    assert_same(*(daemon.dataset(f"{prefix}/{stream}").read(list(rows[0])) for prefix in ("json", "ten")))
    assert [len(records(path)) for path in daemon.files(f"json/{stream}")] == [1, 1, 1]


def test_records_are_sample_batches_with_packed_observations(daemon, stream):
    files = publish(daemon, f"json/{stream}", numbered(0, 35))
    lines = [record for path in files for record in records(path)]
    assert [(line["type"], len(line["index"])) for line in lines] == [("SampleBatch", n) for n in (10, 10, 10, 5)]
    assert list(lines[0]) == ["type", "obs", "new_obs", "index", "source", "run_id", "written_at"]
    assert_same(unpack(lines[1]["new_obs"]), numbered(10, 20)["new_obs"])
    assert cli("verify", daemon.output / "json" / stream).returncode == 0


def test_a_module_has_multi_agent_records_that_count_environment_steps(daemon, stream):
    columns = {"eps_id": np.array([7, 7, 7, 7, 8]), "env_t": np.array([0, 0, 1, 1, 0]), "rewards": np.arange(5.0)}
    (path,) = publish(daemon, f"json/{stream}", columns, module_id="prey")
    (record,) = records(path)
    assert (record["type"], record["count"], list(record["policy_batches"])) == ("MultiAgentBatch", 3, ["prey"])
    assert_same(daemon.dataset(f"json/{stream}")["prey"].read(list(columns)), columns)


def test_a_column_named_type_does_not_become_the_kind_of_record(daemon, stream):
    (path,) = publish(daemon, f"json/{stream}", {"type": np.arange(3)})
    assert records(path)[0]["policy_batches"]["default_policy"]["type"] == [0, 1, 2]
    assert_same(daemon.dataset(f"json/{stream}").read(["type"]), {"type": np.arange(3)})


def test_settings_choose_the_packed_columns_and_new_obs_is_always_full(make_daemon):
    streams = {"a": {"compress_columns": ["index"]}, "b": {"compression": "none", "new_obs": "sparse"}}
    daemon = make_daemon(output={"format": "json"}, streams=streams).start()
    for stream, packed in (("a", ["type", "index"]), ("b", ["type"])):
        (record,) = records(*publish(daemon, stream, numbered(0, 5, shape=(200,))))
        assert [name for name, value in record.items() if isinstance(value, str)] == packed
        assert record["new_obs"] == numbered(0, 5, shape=(200,))["new_obs"].tolist()
        assert_numbered(daemon.dataset(stream).read(), {0: 5}, (200,))


def test_spaces_and_labels_are_kept(daemon, stream):
    with rolloutd.record(gym.make("CartPole-v1"), f"json/{stream}", address=daemon.address) as env:
        for _ in range(2):
            env.reset(seed=0)
            env.step(0)
    dataset = daemon.dataset(f"json/{stream}")
    assert (dataset.observation_space, dataset.action_space) == (env.observation_space, env.action_space)
    with daemon.writer(f"json/{stream}") as writer:
        writer.label(dataset.read()["eps_id"][0], discard=True)
    assert (len(dataset), len(daemon.dataset(f"json/{stream}"))) == (2, 1)


@pytest.mark.slow
def test_no_flipped_bit_and_no_cut_reads_as_other_values(daemon, stream, tmp_path):
    (path,) = publish(daemon, f"json/{stream}", numbered(0, 4))
    data, victim = path.read_bytes(), tmp_path / path.name
    footer, expected = len(data.rstrip()), rolloutd.Dataset(path).read()
    for offset in [*range(footer), *range(footer, len(data), 23)]:
        # In the footer, the flip that leaves it white space.
        flipped = data[offset] ^ (1 << offset % 8 if offset < footer else ord(" ") ^ ord("\t"))
        for damaged in (data[:offset] + bytes([flipped]) + data[offset + 1 :], data[:offset]):
            victim.write_bytes(damaged)
            try:
                got = trees.concat(list(rolloutd.Dataset(victim).batches(4)))
            except rolloutd.DatasetError as error:
                assert path.name in str(error)  # noqa: PT017
            else:
                # The compressed footer has a few bits that mean nothing, in places that depend on its text.
                assert (offset >= footer, len(damaged)) == (True, len(data))
                assert_same(got, expected)


def test_a_file_whose_footer_was_trimmed_reads_under_another_name(daemon, stream, tmp_path):
    (path,) = publish(daemon, f"json/{stream}", numbered(0, 4))
    (tmp_path / path.name).write_bytes(path.read_bytes().rstrip() + b"\n")
    with pytest.raises(rolloutd.DatasetError, match="lost its footer"):
        rolloutd.Dataset(tmp_path / path.name)
    shutil.move(tmp_path / path.name, tmp_path / "trimmed.json")
    assert_numbered(rolloutd.Dataset(tmp_path / "trimmed.json").read(), {0: 4})


def test_a_cut_keeps_its_format_when_the_setting_changes(make_daemon):
    daemon = make_daemon(output={"format": "json", "max_num_samples_per_file": 10}).start()
    with daemon.writer("s") as writer:
        writer.write(numbered(0, 10))
        writer.publish()
        # A folder under the next file's name holds that file up, after its cut is logged.
        obstacle = daemon.output / "s" / daemon.files("s")[0].name.replace("-000000000000", "-000000000010")
        obstacle.mkdir()
        writer.write(numbered(10, 25))
    wait_for(lambda: daemon.stream("s")["error"], "publishing to fail")
    daemon.kill()
    obstacle.rmdir()
    daemon.configure(output={"format": "parquet"})
    assert_numbered(daemon.start().dataset("s").read(), {0: 25})
    assert [path.suffix for path in daemon.files("s")] == [".json", ".json", ".parquet"]


def test_a_value_too_large_to_pack_is_published_as_parquet(make_daemon):
    small_limit = patched("from rolloutd.rllib.formats import packed; packed.MAX_SIZE = 5000")
    daemon = make_daemon(output={"format": "json"}).start(command=small_limit)
    blobs = [b"small", bytes(10_000), b"small"]
    for blob in blobs:
        files = publish(daemon, "s", {"blob": [blob]})
    assert [path.suffix for path in files] == [".json", ".parquet", ".json"]
    assert daemon.dataset("s").read()["blob"].tolist() == blobs
    assert "cannot pack" in daemon.log
