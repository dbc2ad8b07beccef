"""Spans and windows over rows that have no `t`, and over ids that writers have reused."""

import numpy as np
import pytest

import rolloutd
from rolloutd import Dataset, DatasetError, DatasetWarning, Replay
from tests.dataset.test_replay import write
from tests.rllib import sources
from tests.rllib.test_import import run
from tests.support.daemons import cli

pytestmark = pytest.mark.filterwarnings("error::rolloutd.DatasetWarning")


def step(episode, t, length=5, agent=0):
    obs = np.array([episode, agent, t, np.nan], np.float32)
    row = {"obs": obs, "new_obs": obs + np.float32([0, 0, 1, 0]), "rewards": 1.0, "terminateds": t == length - 1}
    return row | {"eps_id": episode, "agent_id": agent}


def reaches(replay):
    """For each row's episode, agent and step, the number of steps in its longest span."""
    batch = replay.sample(2000, n_step=99, gamma=1)
    np.testing.assert_array_equal(batch["new_obs"][:, :3] - batch["obs"][:, :3], np.outer(batch["rewards"], [0, 0, 1]))
    return dict(zip(map(tuple, batch["obs"][:, :3].tolist()), batch.steps.tolist(), strict=True))


@pytest.mark.parametrize("capacity", [None, 13])
def test_interleaved_rows_link_in_their_order_across_files_and_refreshes(daemon, stream, capacity):
    keys = [(episode, agent, t) for t in range(5) for episode in range(3) for agent in range(2)]
    rows = [step(episode, t, agent=agent) for episode, agent, t in keys]
    replay = Replay(Dataset(write(daemon, stream, rows[:8])), capacity)
    assert max(reaches(replay).values()) == 2
    write(daemon, stream, rows[8:])
    replay.refresh()
    assert reaches(replay) == {key: 5 - key[2] for key in keys[-(capacity or 30) :]}
    windows = replay.windows(50, 2)["obs"][:, :, :3]
    assert (np.diff(windows, axis=1) == [0, 0, 1]).all()
    with pytest.raises(DatasetError, match="together takes the columns 'eps_id' and 't'"):
        replay.sample(1, together=True)


def test_a_span_stops_where_the_observations_show_a_missing_step(daemon, stream):
    replay = Replay(Dataset(write(daemon, stream, [step(0, t) for t in (0, 1, 3, 4)])))
    replay.sample(1)
    with pytest.warns(DatasetWarning, match="after 1 of its rows the next 'obs' is not the row's 'new_obs'"):
        assert list(dict(sorted(reaches(replay).items())).values()) == [2, 1, 2, 1]


def test_only_filters_that_keep_episodes_whole_allow_spans(daemon, stream):
    dataset = Dataset(write(daemon, stream, [step(episode, t) for episode in range(2) for t in range(5)]))
    assert reaches(Replay(dataset.filter(eps_id=1))) == {(1, 0, t): 5 - t for t in range(5)}
    with pytest.raises(DatasetError, match="a filter on 'obs' leaves out"):
        Replay(dataset.filter(obs=lambda obs: obs[:, 2] != 2)).windows(1, 2)


def test_an_episode_with_dropped_steps_gives_single_steps(daemon, stream, monkeypatch):
    replay = Replay(Dataset(write(daemon, stream, [step(episode, t) for episode in range(2) for t in range(5)])))
    assert reaches(replay)[0, 0, 0] == 5
    monkeypatch.setattr(rolloutd.dataset.catalog.Catalog, "dropped", frozenset([0]))
    assert reaches(replay) == {(episode, 0, t): 5 - t if episode else 1 for episode in range(2) for t in range(5)}


def test_rllib_s_rows_need_no_ids_where_observations_confirm_their_order(tmp_path):
    rows = [step(episode, t) for episode in range(2) for t in range(5)]
    lines = ({name: np.array([row[name]]).tolist() for name in row if not name.endswith("_id")} for row in rows)
    source = sources.write(tmp_path / "a.json", *lines)
    assert run("import", source, "--stream", "s", "--output", tmp_path).exit_code == 0
    for path in source, tmp_path / "s":
        assert reaches(Replay(Dataset(path))) == {(episode, 0, t): 5 - t for episode in range(2) for t in range(5)}
    with pytest.raises(DatasetError, match="takes the columns 'eps_id'"):
        Replay(Dataset(source), columns=["obs", "rewards"]).windows(1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("has_t", [True, False])
def test_writers_that_reuse_an_id_get_a_warning_from_every_reader(daemon, stream, tmp_path, has_t):
    for _ in range(2):
        folder = write(daemon, stream, [step(7, t) | ({"t": t} if has_t else {}) for t in range(5)])
    dataset = Dataset(folder)
    for read in dataset.episodes, lambda: Replay(dataset).windows(1, 2):
        with pytest.warns(DatasetWarning, match=r"in the episodes \[7\].*filter\(run=\.\.\.\)"):
            read()
    assert [dataset.filter(run=each).episodes().lengths.tolist() for each in dataset.runs] == [[5], [5]]
    for command in ["inspect", folder], ["export", folder, "--format", "json", "--output", tmp_path / "out"]:
        assert "in the episodes [7]" in cli(*command).stderr
