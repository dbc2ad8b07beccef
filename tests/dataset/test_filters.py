import pickle

import numpy as np
import pytest

import rolloutd


@pytest.fixture(scope="module")
def dataset(daemon):
    """Three runs of two episodes of four rows; `x` counts the rows. The last episode is discarded."""
    for seed in range(3):
        with daemon.writer("ten/filters", metadata={"seed": seed, "sizes": [64, seed]}) as writer:
            for number in range(2):
                x = np.arange(4) + 8 * seed + 4 * number
                episode = writer.episode()
                episode.write({"x": x, "r": (x / 10).astype("f4"), "run": list("abab"), "obs": {"v": np.c_[x, x]}})
                if seed:
                    episode.label(success=not number, score=x[0], discard=(seed, number) == (2, 1))
    return daemon.dataset("ten/filters")


CASES = {
    "nothing": (lambda d: d.filter(), range(20)),
    "a run's id": (lambda d: d.filter(run=list(d.runs)[1]), range(8, 16)),
    "runs": (lambda d: d.filter(run=list(d.runs.values())[::2]), [*range(8), *range(16, 20)]),
    "a function of a run": (lambda d: d.filter(run=lambda run: run.metadata["seed"] > 0), range(8, 20)),
    "metadata": (lambda d: d.filter(metadata={"seed": [0, 1]}), range(16)),
    "a list in metadata": (lambda d: d.filter(metadata={"sizes": [64, 1]}), range(8, 16)),
    "a label": (lambda d: d.filter(label={"success": True}), [*range(8, 12), *range(16, 20)]),
    "a function of a label": (lambda d: d.filter(label={"score": lambda score: score > 10}), range(12, 20)),
    "no labels": (lambda d: d.filter(label=lambda labels: not labels), range(8)),
    "a value": (lambda d: d.filter(x=3), [3]),
    "a float32": (lambda d: d.filter(r=0.1), [1]),
    "choices": (lambda d: d.filter(x=[1, 12, 22]), [1, 12]),
    "text in a column with a taken name": (lambda d: d.filter({"run": "b"}), range(1, 20, 2)),
    "a function of a nested column": (lambda d: d.filter(obs=lambda obs: obs["v"][:, 1] < 3), range(3)),
    "several in turn": (lambda d: d.filter(x=lambda x: x % 3 == 0).filter({"run": "a"}, metadata={"seed": 1}), [12]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_filter_keeps_exactly_its_rows(dataset, case):
    narrow, expected = CASES[case]
    narrowed = pickle.loads(pickle.dumps(narrow(dataset)))
    assert narrowed.read()["x"].tolist() == list(expected)
    assert len(narrowed) == len(expected)
    assert [x for batch in narrowed.batches(3) for x in batch["x"]] == list(expected)
    assert [run.metadata["seed"] for run in narrowed.runs.values()] == sorted({x // 8 for x in expected})
    assert len(dataset) == 20


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"y": 1}, "no column 'y'"),
        ({"x": "three"}, "holds int64, which cannot equal 'three'"),
        ({"x": lambda x: x.sum()}, "must give one bool a row"),
        ({"obs": 1}, "several values a row"),
        ({"label": "success"}, "label is a dict"),
        ({"run": "first"}, "run is a run"),
    ],
)
def test_a_wrong_condition_is_explained(dataset, conditions, message):
    with pytest.raises(rolloutd.UsageError, match=message):
        dataset.filter(**conditions)


def test_choices_may_be_a_tuple_or_a_view_for_every_kind_of_value(daemon, stream):
    with daemon.writer(stream, metadata={"seed": 1}) as writer:
        writer.write({"eps_id": [1, 2, 3], "task": ["a", "b", "c"]})
        writer.label(1, level=7)
    dataset = daemon.dataset(stream)
    assert len(dataset.filter(task=("a", "c"))) == 2
    assert len(dataset.filter(metadata={"seed": (0, 1)})) == 3
    assert len(dataset.filter(label={"level": (7, 8)})) == 1
    assert len(dataset.filter(eps_id=dataset.labels.keys())) == 1


@pytest.mark.filterwarnings("error::rolloutd.errors.DatasetWarning")
def test_a_dotted_key_reaches_into_nested_values(daemon, stream):
    configs = [{}, {"cfg": {"lr": 0.1, "net": {"a.b": 1}}}, {"cfg": {"lr": 0.2}}, {"cfg.lr": 0.2, "cfg": {"lr": 0.1}}]
    for number, metadata in enumerate(configs):
        with daemon.writer(stream, metadata=metadata) as writer:
            writer.write({"eps_id": [number]})
            writer.label(number, score={"mean": number})
            writer.publish()
    dataset = daemon.dataset(stream)
    for conditions, expected in [
        ({"metadata": {"cfg.lr": 0.1}}, [1]),
        ({"metadata": {"cfg.lr": 0.2}}, [2, 3]),
        ({"metadata": {"cfg.net.a.b": 1, "cfg.net": {"a.b": 1}}}, [1]),
        ({"label": {"score.mean": 2}}, [2]),
    ]:
        chosen = dataset.filter(**conditions)
        assert chosen.read()["eps_id"].tolist() == expected
        # The first file that a follower filters has no run with the key.
        assert [batch["eps_id"].item() for batch in chosen.follow(timeout=0)] == expected


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"metadata": {"sed": 0}}, r"no run .* key 'sed'.* nearest keys are \['seed'"),
        ({"label": {"sucess": True}}, r"no episode .* key 'sucess'.* nearest keys are \['success'"),
    ],
)
def test_an_unknown_key_gets_one_warning(daemon, dataset, conditions, message, tmp_path):
    with pytest.warns(rolloutd.DatasetWarning, match=message):
        assert len(dataset.filter(**conditions)) == 0
    follower = rolloutd.Dataset(tmp_path / "ten/filters", allow_empty=True).filter(**conditions).follow(timeout=0)
    (tmp_path / "ten").symlink_to(daemon.output / "ten")
    with pytest.warns(rolloutd.DatasetWarning, match=message) as caught:
        assert list(follower) == []
    assert len(caught) == 1


@pytest.mark.filterwarnings("error::rolloutd.errors.DatasetWarning")
def test_a_key_of_one_module_s_runs_is_known(daemon, stream):
    for module, metadata in {"a": {}, "b": {"seed": 1}}.items():
        with daemon.writer(stream, metadata=metadata) as writer:
            writer.write({"x": [1]}, module_id=module)
    chosen = daemon.dataset(stream).filter(metadata={"seed": 1})
    assert (len(chosen["a"]), len(chosen["b"])) == (0, 1)
