"""Episodes that share an id in RLlib's files are kept apart, and one that goes on in another file stays whole."""

import json
import shutil
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rolloutd import Dataset, DatasetWarning, Replay
from rolloutd.rllib.formats.packed import pack
from tests.rllib.sources import by_policy, write
from tests.rllib.test_import import names, run
from tests.support.releases import first_release  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::rolloutd.DatasetWarning", "ignore:episodes that reuse")


def part(mark, eps_id, start, stop, ends=True, has_t=True, **changes):
    """Steps of the episode `mark`, which its observations and rewards give away."""
    t = range(start, stop)
    columns = {"obs": [[mark, n] for n in t], "new_obs": [[mark, n + 1] for n in t], "actions": list(t)}
    columns |= {"rewards": [mark] * len(t), "dones": [ends and n == stop - 1 for n in t], "eps_id": [eps_id] * len(t)}
    return columns | ({"t": list(t)} if has_t else {}) | changes


def together(*parts):
    return {name: [value for each in parts for value in each[name]] for name in parts[0]}


def lengths(path):
    """Each episode's length by its mark, once it is seen to hold all of that episode's steps and no others."""
    episodes = [episode["obs"].tolist() for episode in Dataset(path).episodes()]
    assert all(obs == [[obs[0][0], n] for n in range(len(obs))] for obs in episodes), episodes
    assert len({obs[0][0] for obs in episodes}) == len(episodes)
    return {obs[0][0]: len(obs) for obs in episodes}


def ids(path):
    columns = Dataset(path).read()
    return dict(zip(map(tuple, columns["obs"].tolist()), columns["eps_id"].tolist(), strict=True))


def imported(output, *arguments):
    result = run("import", *arguments, "--stream", "s", "--output", output)
    assert result.exit_code == 0, result.output
    return output / "s"


def rotating(folder, seed, has_t):
    """Two runs of two workers, each with two environments and ids from 0. It returns each episode's length."""
    rng, expected = np.random.default_rng(seed), {}
    for day in range(2):
        for worker in range(2):
            count, lanes = 0, [None, None]
            for rotation in range(3):
                parts = []
                for lane in (0, 1, 0, 1):
                    if lanes[lane] is None:
                        lanes[lane], count = (len(expected), count), count + 1
                    mark, eps_id = lanes[lane]
                    start, ends = expected.get(mark, 0), bool(rng.random() < 0.5)
                    expected[mark] = start + int(rng.integers(1, 3))
                    parts.append(part(mark, eps_id, start, expected[mark], ends, has_t))
                    lanes[lane] = None if ends else lanes[lane]
                write(
                    folder / f"output-{day}-{rotation}_worker-{worker}_{rotation}.json",
                    together(*parts[:2]),
                    *parts[2:],
                )
    return expected


@pytest.mark.parametrize("has_t", [True, False])
@pytest.mark.parametrize("seed", range(8))
def test_workers_and_runs_that_number_their_episodes_alike(tmp_path, seed, has_t):
    expected = rotating(tmp_path / "in", seed, has_t)
    assert lengths(tmp_path / "in") == expected
    assert ids(imported(tmp_path, tmp_path / "in")) == ids(tmp_path / "in")


@pytest.mark.parametrize("has_t", [True, False])
def test_an_import_gives_the_same_ids_file_by_file_and_after_a_loss(tmp_path, has_t):
    rotating(tmp_path / "in", 0, has_t)
    expected = ids(tmp_path / "in")
    for source in sorted((tmp_path / "in").iterdir()):
        imported(tmp_path / "apart", source)
    assert ids(tmp_path / "apart/s") == expected
    folder = imported(tmp_path / "whole", tmp_path / "in", "--max-num-samples-per-file", 7)
    for lost in slice(4, None), slice(5, 6):
        for name in names(folder)[lost]:
            (folder / name).unlink()
        assert ids(imported(folder.parent, tmp_path / "in", "--max-num-samples-per-file", 7)) == expected


@pytest.mark.parametrize("has_t", [True, False])
@pytest.mark.parametrize("eps_id", [0, 2**63 + 1, "a"])
def test_one_id_for_every_episode_of_a_growing_file(tmp_path, has_t, eps_id):
    parts = [
        part(1, eps_id, 0, 2, has_t=has_t),
        part(2, eps_id, 0, 3, has_t=has_t),
        part(3, eps_id, 0, 1, False, has_t),
    ]
    imported(tmp_path, source := write(tmp_path / "in/a.json", together(*parts)))
    write(source, together(*parts), part(3, eps_id, 1, 2, has_t=has_t), part(4, eps_id, 0, 1, False, has_t))
    write(tmp_path / "in/b.json", part(4, eps_id, 1, 4, has_t=has_t), part(5, eps_id, 0, 1, has_t=has_t))
    shutil.copy(source, tmp_path / "in/copy.json")
    assert lengths(tmp_path / "in") == lengths(imported(tmp_path, tmp_path / "in")) == {1: 2, 2: 3, 3: 2, 4: 4, 5: 1}
    assert ids(tmp_path / "s")[1, 0] == eps_id


def two_runs(folder, has_t=True):
    """The first run leaves its last episode unfinished."""
    write(folder / "a.json", part(1, 0, 0, 3, has_t=has_t), part(2, 1, 0, 2, False, has_t))
    write(folder / "b.json", part(10, 0, 0, 3, has_t=has_t), part(20, 1, 0, 4, has_t=has_t))
    return folder


@pytest.mark.parametrize("has_t", [True, False])
def test_every_reader_keeps_two_runs_apart_and_says_so(tmp_path, has_t):
    source = two_runs(tmp_path / "in", has_t)
    with pytest.warns(DatasetWarning, match=r"kept apart under new ids: 0 in .*b\.json and 1 more$"):
        dataset = Dataset(source)
    assert dataset.episodes().returns.tolist() == [3, 4, 30, 80]
    assert set(Replay(dataset).sample(300, n_step=9, gamma=1)["rewards"]) == {1, 2, 3, 4, 10, 20, 30, 40, 60, 80}
    assert "4 (3 finished, 1 unfinished)" in run("inspect", source).output
    assert "kept apart" in run("import", source, "--stream", "s", "--output", tmp_path).output
    for form in "json", "parquet", "episodes":
        assert (
            run("export", source, "--format", form, "--incomplete", "keep", "--output", tmp_path / form).exit_code == 0
        )
        assert lengths(tmp_path / form) == {1: 3, 2: 2, 10: 3, 20: 4}


def test_new_ids_never_change_since_later_imports_look_for_them(tmp_path):
    write(tmp_path / "a.json", part(1, 7, 0, 1), part(2, 7, 0, 1))
    write(tmp_path / "b.json", *(part(n, 7, 0, 1) | {"eps_id": pack(np.int32([7]))} for n in (1, 2)))
    assert [ids(tmp_path / name)[2, 0] for name in ("a.json", "b.json")] == [4531321399632545, 1080351209]


def test_a_join_that_nothing_confirms_is_told_once_ids_are_seen_to_repeat(tmp_path):
    write(tmp_path / "a.json", part(1, 0, 0, 2, False, False), part(2, 1, 0, 2, has_t=False))
    write(tmp_path / "b.json", part(1, 0, 2, 4, has_t=False), part(3, 1, 0, 2, has_t=False))
    with pytest.warns(DatasetWarning, match=r"taken to continue .*: 0 in .*b\.json; if that file is of another run"):
        assert lengths(tmp_path) == {1: 4, 2: 2, 3: 2}


def test_a_file_that_appears_later_is_kept_apart_for_each_follower(tmp_path):
    dataset = Dataset(write(tmp_path / "a.json", part(1, 0, 0, 2), part(2, 1, 0, 2, False)).parent)
    replays = Replay(dataset), Replay(dataset)
    write(tmp_path / "b.json", part(2, 1, 2, 3), part(3, 0, 0, 2))
    for replay in replays:
        replay.refresh()
        drawn = replay.sample(200)
        assert len(set(zip(drawn["rewards"], drawn["eps_id"], strict=True))) == len(set(drawn["eps_id"])) == 3


@pytest.mark.filterwarnings("error:episodes that reuse")
def test_steps_in_any_order_and_in_any_file_keep_their_ids(tmp_path):
    table = pa.table(together(*(part(n, n, 0, 200) for n in range(3)))).take(np.random.default_rng(0).permutation(600))
    for start in 0, 300:
        pq.write_table(table.slice(start, 300), tmp_path / f"{start}.parquet")
    assert lengths(tmp_path) == {0: 200, 1: 200, 2: 200}


def test_an_episode_s_agents_get_one_new_id_even_one_that_the_earlier_episode_lacks(tmp_path):
    def agents(mark, *indexes):
        return together(*(part(mark, 0, 0, 2, agent_index=[index] * 2) for index in indexes))

    records = by_policy(red=agents(1, 0), blue=agents(1, 1)), by_policy(red=agents(2, 2, 0), blue=agents(2, 3))
    write(tmp_path / "in/a.json", *records)
    write(tmp_path / "in/b.json", by_policy(green=agents(5, 4), red=agents(5, 0)))
    for path in tmp_path / "in", imported(tmp_path, tmp_path / "in"):
        found = {episode.total_reward: sorted(episode.agents) for episode in Dataset(path).episodes()}
        assert found == {4: [0, 1], 12: [0, 2, 3], 20: [0, 4]}


@pytest.mark.parametrize("files", ["aaaa", "aabb", "abcd"])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_repeats_of_an_agent_that_has_left_stay_in_their_episode_and_are_told(tmp_path, files, stride):
    def agent(index, start, stop, ends):
        # The old stack's `t` is the environment's, so it has gaps where agents take turns.
        t = [stride * n + index % stride for n in range(start, stop)]
        return part(1, 7, start, stop, ends, t=t, agent_index=[index] * len(t))

    brief = [agent(1, 0, 3, False), *[agent(1, 3, 5, True)] * 3]
    records = [together(agent(0, 3 * n, 3 * n + 3, n == 3), brief[n]) for n in range(4)]
    for name in set(files):
        write(tmp_path / f"in/{name}.json", *(one for one, file in zip(records, files, strict=True) if file == name))
    with pytest.warns(DatasetWarning, match=r"Rows that repeat so: 4, .* take one row for each"):
        assert Dataset(tmp_path / "in").read()["eps_id"].tolist() == [7] * 21
    assert "Rows that repeat so: 4," in run("import", tmp_path / "in", "--stream", "s", "--output", tmp_path).output
    assert Dataset(tmp_path / "s").read()["eps_id"].tolist() == [7] * 21


@pytest.mark.parametrize("first", [0, 1])
def test_equal_episodes_of_several_agents_are_no_repeats(tmp_path, first):
    record = together(part(1, 7, first, 3, agent_index=[0] * (3 - first)), part(1, 7, 1, 3, agent_index=[1] * 2))
    assert len(Dataset(write(tmp_path / "a.json", record, record)).episodes()) == 2


def test_ids_with_no_room_for_new_ones_get_a_warning(tmp_path):
    write(tmp_path / "a.json", *(part(n, 0, 0, 2) | {"eps_id": pack(np.int8([0, 0]))} for n in (1, 2)))
    with pytest.warns(DatasetWarning, match=r"a step repeats or follows the end in the episodes \[0\]"):
        Dataset(tmp_path).episodes()


@pytest.mark.slow
def test_an_import_that_version_1_began_goes_on_with_no_row_twice(tmp_path, first_release):  # noqa: F811
    source, folder = two_runs(tmp_path / "in"), tmp_path / "s"
    write(source / "c.json", *(part(30, 5, n, n + 1, n == 299) for n in range(300)))
    arguments = ["import", source, "--stream", "s", "--output", tmp_path, "--max-num-samples-per-file", "6"]
    subprocess.run([*first_release.command, *arguments], check=True, capture_output=True)
    assert json.loads(run(*arguments, "--json").stdout)["samples"] == 0
    for name in names(folder)[1:]:
        (folder / name).unlink()
    found = ids(imported(tmp_path, source))
    assert len(Dataset(folder)) == len(found) == 312
    # Version 1 stored the first step of the episode 10 under the id of the episode 1, and it stays in one piece.
    assert [len({found[key] for key in found if key[0] in marks}) for marks in ([10], [1, 10], [2, 20])] == [1, 1, 2]
    with pytest.warns(DatasetWarning, match=r"episodes \[0\].*into a new stream"):
        Dataset(folder).episodes()
