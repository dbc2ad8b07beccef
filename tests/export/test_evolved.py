"""Exports of streams whose columns have changed."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import rolloutd
from rolloutd.columns.decode import select
from tests.support.evolved import IS_NEW, ROWS, STEPS, expected, publish_evolved, written
from tests.support.exports import export, observations, refusal, states
from tests.support.samples import assert_same


@pytest.fixture(scope="module")
def folder(daemon):
    return publish_evolved(daemon, "sparse/export-evolved")


def reopened(out):
    rows = rolloutd.Dataset(out).read()
    return select(rows, np.argsort(rows["index"]))


@pytest.mark.parametrize("kind", ["json", "parquet", "episodes"])
def test_every_value_comes_back_and_optional_columns_are_named(folder, out, kind):
    said = export(folder, "--format", kind, "--output", out)
    assert "--having logp,value" in said
    got, truth = reopened(out), expected()
    for name in set(truth) - {"eps_id"}:
        assert got[name].tolist() == truth[name].tolist(), name


def test_parquet_files_have_one_schema(folder, out):
    export(folder, "--format", "parquet", "--output", out)
    got = pq.read_table(out).sort_by("index").to_pydict()
    for name, values in expected().items():
        assert got[name] == values.tolist(), name


def test_an_episode_that_spans_the_change_is_whole(folder, out):
    assert "Incomplete" not in export(folder, "--format", "episodes", "--output", out)
    own = select(expected(), slice(STEPS, 2 * STEPS))
    assert_same(np.array(states(out)["1"]["observations"]["data"]), observations(own))


@pytest.mark.parametrize(("kind", "first"), [("json", 18), ("parquet", 18), ("episodes", 36)])
def test_having_exports_a_plain_column(folder, out, kind, first):
    said = export(folder, "--format", kind, "--output", out, "--having", "value")
    assert ("1 with steps missing" in said) == (kind == "episodes")
    assert_same(reopened(out)["value"], np.flatnonzero(IS_NEW & (np.arange(ROWS) >= first)) / 10)


def test_having_that_leaves_nothing_is_refused(folder, out):
    assert "no row has all" in refusal(folder, "--format", "json", "--output", out, "--having", "value,logp")
    assert not out.exists()


def test_union_exports_streams_whose_columns_differ(daemon, stream, out):
    for name, start in (("old", 0), ("new", 36)):
        with daemon.writer(f"{stream}/{name}") as writer:
            writer.write(written(start, start + STEPS))
            writer.publish()
    arguments = *(daemon.output / stream / name for name in ("old", "new")), "--format", "parquet", "--output", out
    assert "--union" in refusal(*arguments)
    export(*arguments, "--union")
    truth = select(expected(), np.r_[0:STEPS, 36:ROWS])
    assert pq.read_table(out, columns=list(truth)).to_pydict() == {name: truth[name].tolist() for name in truth}


@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_end_flags_that_changed_their_names_become_the_standard_ones(daemon, stream, out, kind):
    with daemon.writer(stream, evolve=True) as writer:
        for index, flags in enumerate([{"done": False}, {"done": True}, {"terminateds": False, "truncateds": True}]):
            writer.append({"index": index, "obs": 0.0, "actions": 0, "rewards": 0.0} | flags)
        writer.publish()
    export(daemon.output / stream, "--format", kind, "--output", out)
    got = reopened(out)
    assert (got["terminateds"].tolist(), got["truncateds"].tolist()) == ([False, True, False], [False, False, True])


def test_episodes_refuse_rows_with_no_new_obs_and_name_the_way_out(daemon, stream, out):
    with daemon.writer(stream, evolve=True) as writer:
        writer.write(written(0, STEPS))
        writer.write({name: values for name, values in written(24, 36).items() if name != "new_obs"})
        writer.publish()
    arguments = daemon.output / stream, "--format", "episodes", "--output", out
    assert "--having new_obs" in refusal(*arguments)
    assert "--having new_obs" in refusal(*arguments, "--flatten")
    export(*arguments, "--having", "new_obs")
    assert list(states(out)) == ["0"]


@pytest.mark.parametrize("kind", ["json", "parquet", "episodes"])
@pytest.mark.parametrize("having", [(), ("--having", "value")])
def test_one_module_has_changed_beside_another(daemon, stream, out, kind, having):
    with daemon.writer(stream) as writer:
        writer.write(written(0, STEPS), module_id="hare")
    folder = publish_evolved(daemon, stream, module_id="fox")
    said = export(folder, "--format", kind, "--output", out, "--incomplete", "keep", *having)
    assert ("'hare' has the columns in --having" in said) == bool(having)
    got = rolloutd.Dataset(out / "module=fox").read() if kind != "json" else rolloutd.Dataset(out)["fox"].read()
    assert sorted(got["index"].tolist()) == np.flatnonzero(IS_NEW | (not having)).tolist()
    for name in ("new_obs", "value"):
        assert got[name].tolist() == expected()[name][got["index"]].tolist()


@pytest.mark.parametrize("kind", ["json", "parquet", "episodes"])
def test_infos_and_arrays_that_were_added_later_are_exported(daemon, stream, out, kind):
    with daemon.writer(stream, evolve=True) as writer:
        writer.write(written(0, 6))
        writer.publish()
        more = {"infos": [{"k": 1}] * 6, "state": np.ones((6, 2, 2)), "picture": np.ones((6, 32, 32), np.uint8)}
        writer.write(written(6, STEPS) | more)
        writer.publish()
    export(daemon.output / stream, "--format", kind, "--output", out)
    got = reopened(out)
    for name in ("state", "picture"):
        values = [None if value is None else np.ravel(value).tolist() for value in got[name]]
        assert values == [None] * 6 + [more[name][0].ravel().tolist()] * 6
    assert [bool(info) for info in got["infos"]] == [False] * 6 + [True] * 6
