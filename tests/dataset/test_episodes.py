import random

import numpy as np
import pytest

import rolloutd

# Each episode's length, and how its last row ends.
PLAN = {1: (25, "terminateds"), 2: (1, "terminateds"), 3: (1, "truncateds"), 4: (12, None), 5: (7, "truncateds")}


@pytest.fixture(scope="module")
def dataset(daemon):
    turns = [episode for episode, (length, _) in PLAN.items() for _ in range(length)]
    random.Random(0).shuffle(turns)
    with daemon.writer("ten/episodes") as writer:
        for row, episode in enumerate(turns):
            t, (length, end) = turns[:row].count(episode), PLAN[episode]
            flags = {flag: flag == end and t == length - 1 for flag in ("terminateds", "truncateds")}
            writer.append({"obs": {"x": 100 * episode + t}, "rewards": episode, "eps_id": episode, "t": t, **flags})
        writer.label(5, success=True)
    return daemon.dataset("ten/episodes")


def assert_whole(episode):
    length, end = PLAN[episode.id]
    assert episode["obs"]["x"].tolist() == [100 * episode.id + t for t in range(length)]
    assert (episode.length, episode.total_reward) == (length, length * episode.id)
    assert (episode.finished, episode.has_holes) == (end is not None, False)


def test_interleaved_episodes_are_joined_across_files(dataset):
    episodes = dataset.episodes()
    assert sorted(episodes.ids) == list(PLAN)
    assert [episode.id for episode in episodes] == episodes.ids.tolist() == [episodes[at].id for at in range(5)]
    assert episodes.lengths.tolist() == [PLAN[id_][0] for id_ in episodes.ids]
    for episode in [*episodes, *episodes[::-1]]:
        assert_whole(episode)


@pytest.mark.parametrize(
    ("bounds", "ids"),
    [
        ({"finished": False}, [4]),
        ({"finished": True, "min_length": 2}, [1, 5]),
        ({"min_return": 25, "max_return": 35}, [1, 5]),
        ({"max_length": 1}, [2, 3]),
        ({"min_return": 1000}, []),
    ],
)
def test_episodes_are_filtered_by_return_length_and_end(dataset, bounds, ids):
    assert sorted(episode.id for episode in dataset.episodes(**bounds)) == ids


def test_episodes_are_fetched_by_id_and_sampled(dataset):
    assert_whole(dataset.episode(np.int64(4)))
    assert dataset.episode(5).labels == {"success": True}
    assert list(dataset.episodes("obs").get(1)) == ["obs"]
    episodes = dataset.episodes()
    drawn = episodes.sample(200, seed=0, replace=True)
    assert [episode.id for episode in episodes.sample(200, seed=0, replace=True)] == [episode.id for episode in drawn]
    assert all(25 < count < 55 for count in np.bincount([episode.id for episode in drawn])[1:])
    for episode in episodes.sample(5):
        assert_whole(episode)
    for call, message in [(lambda: dataset.episode(9), "no episode 9"), (lambda: episodes.sample(6), "6 of 5")]:
        with pytest.raises(rolloutd.UsageError, match=message):
            call()


def test_steps_are_put_in_order_and_holes_are_told(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write({"eps_id": ["a", "a", "a", "b", "b"], "t": [2, 0, 1, 0, 2]})
    found = [(e.id, e["t"].tolist(), e.has_holes, e.finished) for e in daemon.dataset(stream).episodes()]
    assert found == [("a", [0, 1, 2], False, False), ("b", [0, 2], True, False)]


def test_data_without_episodes_says_how_to_get_them(hundred):
    with pytest.raises(rolloutd.DatasetError, match=r"no column 'eps_id'.*writer\.episode"):
        rolloutd.Dataset(hundred).episodes()


def test_a_multi_agent_episode_holds_all_its_agents(daemon, stream):
    with daemon.writer(stream) as writer:
        done, going = writer.episode(), writer.episode()
        for episode, agent, module, steps, ends in [
            (done, "a", "pair", [0, 1], True),
            (going, "a", "pair", [0], True),
            (done, "b", "pair", [0, 1, 2], True),
            (done, "c", "solo", [1], True),
            (going, "b", "pair", [0], False),
        ]:
            flags = [ends and step == steps[-1] for step in steps]
            columns = {"agent_id": [agent] * len(steps), "env_t": steps, "rewards": [1] * len(steps)}
            episode.write(columns | {"terminateds": flags}, module_id=module)
    dataset = daemon.dataset(stream)
    episode = dataset.episode(done.id)
    assert (episode.length, episode.total_reward, episode.finished) == (3, 6, True)
    assert episode["pair"]["env_t"].tolist() == [0, 0, 1, 1, 2]
    assert {agent: c["env_t"].tolist() for agent, c in episode.agents.items()} == {
        "a": [0, 1],
        "b": [0, 1, 2],
        "c": [1],
    }
    assert [(e.id, list(e), e.finished) for e in dataset.episodes(finished=False)] == [(going.id, ["pair"], False)]


def test_an_array_of_positions_is_explained(dataset):
    episodes = dataset.episodes()
    with pytest.raises(rolloutd.UsageError, match="one position or a slice"):
        episodes[episodes.returns > 0]
