"""Ids of every integer type and shape match exactly, wherever they are matched."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import rolloutd
from rolloutd.cli import cli
from tests.support.exports import episode, export, records, states

# Neighbours of this are one and the same float64.
BIG = 2**62
FORMS = {
    "unsigned": (BIG, lambda ids: ids.astype(np.uint64), None),
    "column": (BIG, lambda ids: ids[:, None], None),
    "optional": (BIG, lambda ids: ids, {"eps_id": rolloutd.Column("int64", optional=True)}),
    "optional-column": (
        BIG,
        lambda ids: ids.astype(np.uint64)[:, None],
        {"eps_id": rolloutd.Column("uint64", (1,), optional=True)},
    ),
    "narrow": (100, lambda ids: ids.astype(np.int8), None),
}


def ids_of(columns):
    return sorted({np.asarray(cell).item() for cell in columns["eps_id"]})


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_ids_match_exactly(daemon, stream, form, tmp_path):
    first, shaped, declared = FORMS[form]
    a, b, c, d = range(first, first + 4)
    with daemon.writer(stream, columns=declared) as writer:
        for number in (a, b, c, d):
            columns = episode(0, 3, end=None if number == d else "terminateds")
            writer.write(columns | {"eps_id": shaped(np.full(3, number))})
        writer.label(a, good=True)
        writer.label(c + 256, discard=True)  # As an int8, this would be `c`.
        writer.publish()
        replay = rolloutd.Replay(daemon.dataset(stream))
        writer.label(b, discard=True)
        writer.publish()
    dataset, folder = daemon.dataset(stream), daemon.output / stream
    assert ids_of(dataset.read()) == dataset.episodes().ids.tolist() == [a, c, d]
    assert ids_of(dataset.filter(label={"good": True}).read()) == [a]
    assert ids_of(dataset.filter(eps_id=[np.uint64(c), -1]).read()) == [c]
    assert ids_of(dataset.episode(dataset.read()["eps_id"][3])) == [c]
    replay.refresh()
    assert ids_of(replay.sample(200, n_step=2)) == [a, c, d]
    assert daemon.metric("rolloutd_measured_episodes_total", stream=stream) == 3

    figures = json.loads(CliRunner().invoke(cli, ["inspect", str(folder), "--json"]).stdout)
    assert (figures["episodes"]["count"], figures["episodes"]["discarded"]) == (3, 1)
    export(folder, "--format", "episodes", "--output", tmp_path / "episodes")
    assert list(states(tmp_path / "episodes")) == [str(a), str(c)]
    export(folder, "--format", "json", "--incomplete", "skip", "--output", tmp_path / "json")
    assert len(records(tmp_path / "json")) == 2
    assert ids_of(rolloutd.Dataset(tmp_path / "json").read()) == [a, c]


def test_modules_with_ids_of_two_types_share_their_episodes(daemon, stream):
    with daemon.writer(stream) as writer:
        for module, dtype in {"a": np.int64, "b": np.uint64}.items():
            ids = np.array([BIG, BIG + 1], dtype)
            writer.write({"eps_id": ids, "t": [0, 0], "terminateds": [True, True]}, module_id=module)
    dataset = daemon.dataset(stream)
    assert dataset.episodes().ids.tolist() == [BIG, BIG + 1]
    assert dataset.read().env_steps == 2
    batch = rolloutd.Replay(dataset).sample(20, together=True)
    assert batch["a"]["eps_id"].tolist() == batch["b"]["eps_id"].tolist()


@pytest.mark.parametrize("columns", [{"eps_id": ["1"]}, {"eps_id": np.ones((1, 2), int)}, {"x": [1]}])
def test_discards_that_cannot_be_applied_get_a_warning(daemon, stream, columns):
    with daemon.writer(stream) as writer:
        writer.write(columns)
        writer.publish()
        replay = rolloutd.Replay(daemon.dataset(stream))
        writer.label(1, discard=True)
    dataset = daemon.dataset(stream)
    for read in (lambda: len(dataset), replay.refresh):
        with pytest.warns(rolloutd.DatasetWarning, match="no integer column 'eps_id'"):
            read()
    assert "no integer column 'eps_id'" in CliRunner().invoke(cli, ["inspect", str(daemon.output / stream)]).output
