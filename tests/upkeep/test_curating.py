"""`save`, `split`, `stats`, `episodes().to_arrow()` and `inspect --by`."""

import json
import os

import duckdb
import numpy as np
import pytest

import rolloutd
from rolloutd.columns.decode import select
from rolloutd.dataset import stats
from tests.support import evolved, upkeep
from tests.support.daemons import cli
from tests.support.samples import IMAGE, assert_same

pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.DatasetWarning")


@pytest.mark.parametrize(("prefix", "modules", "shape"), [("sparse/", [None], IMAGE), ("json/", ["a", "b"], (4,))])
def test_a_saved_stream_has_the_chosen_rows_with_their_runs_labels_and_spaces(fill, tmp_path, prefix, modules, shape):
    folder, runs = fill(prefix, modules, shape)
    chosen = rolloutd.Dataset(folder).filter(metadata={"seed": [0, 2]}, t=lambda t: t != 2)
    saved = chosen.save(tmp_path / "best/s", max_num_samples_per_file=25)
    assert_same(dict(saved.read()), dict(chosen.read()))
    assert (list(saved.runs), saved.runs, saved.observation_space) == (runs[::2], chosen.runs, chosen.observation_space)
    assert saved.labels == {episode: labels for episode, labels in chosen.labels.items() if episode // 1000 != 1}
    assert (len(saved.files), sorted(os.listdir(tmp_path / "best"))) == (3 * len(modules), ["s", "s@labels"])
    assert cli("verify", tmp_path / "best").returncode == 0


def test_several_streams_become_one_that_a_daemon_can_add_to(daemon, stream, steps, tmp_path):
    with daemon.writer(f"{stream}-old") as writer:
        writer.write(evolved.written(0, 6) | {"eps_id": np.full(6, 99)})
        writer.publish()
    both = rolloutd.Dataset([evolved.publish_evolved(daemon, stream), daemon.output / f"{stream}-old"], union=True)
    assert_same(both.save(daemon.output / f"{stream}-all").read(), both.read())
    with daemon.writer(f"{stream}-all", evolve=True) as writer:
        writer.write(evolved.written(42, 48))
    assert daemon.dataset(f"{stream}-all").read()["index"].tolist() == [*both.read()["index"], *range(42, 48)]


def test_a_transform_changes_columns_and_rows(fill, tmp_path):
    dataset = rolloutd.Dataset(fill()[0])

    def transform(batch):
        batch = select(batch, batch["index"] >= 14)
        return {name: batch[name] for name in ("eps_id", "infos", "run_id", "written_at")} | {"obs": batch["obs"][:, 0]}

    with pytest.warns(rolloutd.DatasetWarning, match="no observation space"):
        saved = dataset.save(tmp_path / "s", transform)
    expected = transform(dataset.read())
    assert_same(saved.read(list(expected)), expected)
    assert (saved.observation_space, sorted(saved.labels)[:2]) == (None, [2, 3])


def test_rows_keep_their_run_in_any_order_and_ragged_columns_their_kind_under_any_name(daemon, stream, tmp_path):
    for seed in (2, 3):
        with daemon.writer(stream, columns={"tok": rolloutd.Column("int32", ragged=True)}) as writer:
            writer.write({"eps_id": [seed, seed], "tok": [list(range(seed))] * 2})
            writer.label(seed, good=True)
            writer.publish()
    upkeep.compact(daemon.output / stream)
    dataset = daemon.dataset(stream)
    with pytest.warns(rolloutd.DatasetWarning, match="labels do not follow"):
        saved = dataset.save(
            tmp_path / "s", lambda b: {"eps_id": -b["eps_id"][::-1], "a": b["tok"], "b": b["tok"][::-1]}
        )
    rows, before = saved.read(), dataset.read()
    assert_same(
        (rows["a"], rows["b"], rows["run_id"], -rows["eps_id"]),
        tuple(map(before.get, ["tok", "tok", "run_id", "eps_id"])),
    )


def test_streams_whose_episodes_share_an_id_are_not_joined(daemon, stream, steps, tmp_path):
    for name in "ab":
        with daemon.writer(stream + name) as writer:
            writer.write(steps(0, 5) if name == "a" else steps(0, 10))
            writer.label(0, discard=name == "b")
            writer.publish()
    with pytest.raises(rolloutd.UsageError, match=r"several of the streams have the episodes \[0\]"):
        rolloutd.Dataset([daemon.output / (stream + name) for name in "ab"]).save(tmp_path / "s")


def failing(batch):
    return 1 / 0 if batch["index"].max() > 30 else batch


@pytest.mark.parametrize(
    ("transform", "error", "words"),
    [
        (failing, ZeroDivisionError, "division"),
        (lambda batch: None, rolloutd.UsageError, "must return a dict"),
        (lambda batch: {f"x{batch['index'][0]}": batch["index"]}, rolloutd.ColumnError, "x0"),
        (lambda batch: select(batch, slice(0)), rolloutd.DatasetError, "no rows"),
    ],
)
def test_a_save_that_fails_leaves_nothing(fill, tmp_path, transform, error, words):
    with pytest.raises(error, match=words):
        rolloutd.Dataset(fill()[0]).save(tmp_path / "s", transform, max_num_samples_per_file=10)
    assert os.listdir(tmp_path) == []


def test_a_save_replaces_nothing(fill, tmp_path):
    dataset = rolloutd.Dataset(fill()[0])
    dataset.save(tmp_path / "s")
    before = upkeep.tree(tmp_path)
    with pytest.raises(rolloutd.UsageError, match="replaces nothing"):
        dataset.filter(source=1).save(tmp_path / "s")
    with pytest.raises(rolloutd.UsageError, match="no option 'overwrite'"):
        dataset.save(tmp_path / "s", overwrite=True)
    assert upkeep.tree(tmp_path) == before


def test_a_split_keeps_episodes_whole_and_on_their_side_as_the_stream_grows(daemon, stream, steps):
    with daemon.writer(stream) as writer:
        writer.write(steps(0, 1003))
        writer.flush()
        early = daemon.dataset(stream).split(0.8, seed=1)
        followers = [part.follow(timeout=0) for part in early]
        writer.write(steps(1003, 5000))
    dataset = daemon.dataset(stream)
    train, test = ([*part.episodes().ids] for part in dataset.split(0.8, seed=1))
    assert sorted(train + test) == list(range(1000))
    assert 760 < len(train) < 840
    for ids, part, follower in zip((train, test), early, followers, strict=True):
        assert part.episodes().ids.tolist() == [one for one in ids if one <= 200]
        assert np.concatenate([batch["eps_id"] for batch in follower]).tolist() == np.repeat(ids, 5).tolist()
    assert dataset.split(0.8, seed=2)[1].episodes().ids.tolist() != test
    assert dataset.split([0.5, 0.3, 0.2], seed=1)[2].episodes().ids.tolist() == test
    with pytest.raises(rolloutd.UsageError, match="add up to 1"):
        dataset.split([0.5, 0.2])


def test_stats_agree_with_numpy_for_every_kind_of_column(daemon, stream):
    rng = np.random.default_rng(0)
    obs = {"far": 1e9 + rng.normal(size=(95, 2)), "image": rng.integers(256, size=(95, 2, 3), dtype=np.uint8)}
    tokens, some = [np.arange(row % 4) for row in range(95)], [None if row % 3 else row / 7 for row in range(95)]
    noisy = np.where(np.arange(95) % 10, rng.normal(size=95), np.inf)
    columns = {"tokens": rolloutd.Column("int64", ragged=True), "some": rolloutd.Column("float64", optional=True)}
    with daemon.writer(f"ten/{stream}", columns=columns) as writer:
        writer.write({"obs": obs, "tokens": tokens, "some": some, "noisy": noisy, "ok": noisy > 0, "text": ["a"] * 95})
    dataset = daemon.dataset(f"ten/{stream}")
    with pytest.warns(rolloutd.DatasetWarning, match="'noisy' leave out 10 values"):
        found = dataset.stats(quantiles=[0.1, 0.5])
    expected = {"obs.far": obs["far"], "obs.image": obs["image"], "tokens": np.concatenate(tokens), "ok": noisy > 0}
    expected |= {"some": np.array(some[::3]), "noisy": noisy[noisy < np.inf]}
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert found[name]["count"] == (95 if name == "noisy" else len(values))
        assert_same((found[name]["min"], found[name]["max"]), (values.min(axis=0), values.max(axis=0)))
        np.testing.assert_allclose(found[name]["mean"], values.mean(axis=0), rtol=1e-12)
        np.testing.assert_allclose(found[name]["std"], values.std(axis=0), rtol=1e-6)
        np.testing.assert_allclose(found[name]["quantiles"][0.1], np.quantile(values.astype(float), 0.1, axis=0))
    with pytest.raises(rolloutd.UsageError, match="'text'"):
        dataset.stats(["obs", "text"])


def test_quantiles_beyond_the_memory_are_those_of_a_uniform_sample(daemon, stream, monkeypatch):
    monkeypatch.setattr(stats, "_SAMPLE_BYTES", 32_000)
    monkeypatch.setattr(stats, "_STEP", 1000)
    with daemon.writer(stream) as writer:
        writer.write({"x": np.arange(100_000)})
    found = daemon.dataset(stream).stats("x")["x"]
    assert found["mean"] == pytest.approx(49_999.5)
    assert found["quantiles"][0.5] != 49_999.5
    assert list(found["quantiles"].values()) == pytest.approx([100_000 * q for q in stats.QUANTILES], abs=4000)


def test_episodes_come_as_a_table_for_sql(daemon, fill, stream):
    folder, runs = fill()
    with daemon.writer(f"ten/{stream}") as writer:
        writer.label([5, 6], mixed=[True, 0.5])
        writer.publish()
    episodes = rolloutd.Dataset(folder).episodes().to_arrow()
    query = 'SELECT metadata_seed, "metadata_config.lr", run_id, count(*), avg(total_reward), max(label_score)'
    found = duckdb.from_arrow(episodes).query("e", f"{query} FROM e GROUP BY ALL ORDER BY 1").fetchall()
    assert found == [(seed, seed // 2, runs[seed], 7, 5 * seed, 28) for seed in range(3)]
    assert episodes["label_mixed"].drop_null().to_pylist() == ["true", "0.5"]
    assert rolloutd.Dataset(folder).episodes(min_length=99).to_arrow().num_rows == 0


@pytest.mark.slow
def test_inspect_compares_runs_by_a_key(fill, tmp_path):
    folder, runs = fill()
    groups = json.loads(cli("inspect", folder, "--by", "config.lr", "--json").stdout)["groups"]
    figures = [(own["value"], own["runs"], own["episodes"], own["final_return"], own["best_return"]) for own in groups]
    assert figures == [(0, runs[:2], 14, 2.5, 5), (1, runs[2:], 7, 10, 10)]
    result = cli("inspect", folder, "--by", "seed", "--plot", tmp_path / "seeds.svg")
    assert result.stdout.splitlines()[3].split() == ["2", "1", "7", "35", "5", "10", "10", "10"], result.stderr
    assert "Samples of the run" in (tmp_path / "seeds.svg").read_text()
    assert "the nearest are ['seed'" in cli("inspect", folder, "--by", "sead").stderr
