import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces

from rolloutd.columns.decode import select
from tests.support import evolved
from tests.support.exports import IMAGE, NESTED, episode, export, nested, observations, publish, refusal
from tests.support.samples import assert_same


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


@pytest.fixture
def exported(root):
    def export_and_load(folder, *options):
        said = export(folder, "--format", "minari", "--output", root / "ours/data-v0", *options)
        return minari.load_dataset("ours/data-v0"), said

    return export_and_load


def test_the_recovered_environment_replays_a_recording(daemon, stream, record, exported):
    with record(gymnasium.make("CartPole-v1", max_episode_steps=9, sutton_barto_reward=True)) as env:
        for seed in range(2):
            env.reset(seed=seed)
            while not any(env.step(env.action_space.sample() if seed else 0)[2:4]):
                continue
        env.writer.publish()
    dataset, _ = exported(daemon.output / stream)
    assert list(minari.list_local_datasets()) == [dataset.spec.dataset_id]
    assert (dataset.total_episodes, dataset.total_steps) == (2, len(daemon.dataset(stream)))
    again = dataset.recover_environment()
    assert (dataset.observation_space, dataset.action_space) == (again.observation_space, again.action_space)
    for seed, one in enumerate(dataset):
        first, _ = again.reset(seed=seed)
        seen, rewards, terminations, truncations, _ = zip(*map(again.step, one.actions), strict=True)
        assert_same(one.observations, np.array([first, *seen]))
        assert_same(one.rewards, np.array(rewards))
        assert (tuple(one.terminations), tuple(one.truncations)) == (terminations, truncations)


@pytest.mark.parametrize("shape", [(84, 84), (64, 64, 3), (64, 64, 4), (4, 84, 84), (4, 32, 32, 3)], ids=str)
def test_images_come_back_bit_for_bit(daemon, stream, exported, shape):
    episodes = [episode(0, 1, shape, np.uint8), episode(1, 13, shape, np.uint8, end="truncateds")]
    given = {"observation_space": spaces.Box(0, 255, shape, np.uint8), "action_space": spaces.Discrete(2)}
    dataset, _ = exported(publish(daemon, f"sparse/{stream}", episodes, **given))
    assert (dataset.observation_space, dataset.action_space) == tuple(given.values())
    for one, columns in zip(dataset, episodes, strict=True):
        assert_same(one.observations, observations(columns))
        got = [one.actions, one.rewards, one.terminations, one.truncations]
        assert_same(got, [columns[name] for name in ("actions", "rewards", "terminateds", "truncateds")])
    ids = [entry["eps_id"] for entry in dataset.storage.get_episode_metadata([0, 1])]
    assert ids == [str(columns["eps_id"][0]) for columns in episodes]


def test_nested_observations_and_text_keep_their_spaces(daemon, stream, exported):
    columns = nested(episode(0, 3, IMAGE, np.uint8)) | {"actions": ["a", "é", "aa"]}
    given = {"observation_space": NESTED, "action_space": spaces.Text(2, charset="aé")}
    dataset, _ = exported(publish(daemon, stream, [columns], **given))
    assert (dataset.observation_space, dataset.action_space) == tuple(given.values())
    assert_same(dataset[0].observations, observations(columns))
    assert dataset[0].actions == columns["actions"]


def test_spaces_that_were_not_recorded_are_boxes(daemon, stream, exported):
    dataset, said = exported(publish(daemon, stream, [episode(0, 3)]))
    assert dataset.observation_space == spaces.Box(-np.inf, np.inf, (4,))
    assert "recorded for actions" in said
    assert "no env spec" in said


def test_infos_and_extra_columns_are_the_same_arrays_in_every_episode(daemon, stream, exported):
    first = {"reset_infos": [{"lives": 3}, {}], "infos": [{"lives": 2, "name": "a"}, {"end": {"at": [1.5, 2]}}]}
    second = {"reset_infos": [{}, {}], "infos": [{0: 1}, {}]}
    episodes = [episode(n, 2) | own | {"value": np.float32([1, 2])} for n, own in enumerate([first, second])]
    dataset, said = exported(publish(daemon, stream, episodes))
    expected = {
        "_lives": np.array([True, True, False]),
        "end": {"_at": np.array([False, False, True]), "at": np.array([[0, 0], [0, 0], [1.5, 2]])},
        "lives": np.array([3, 2, 0]),
        "value": np.float32([0, 1, 2]),
    }
    assert_same(dataset[0].infos, expected)
    assert list(dataset[1].infos) == list(expected)
    assert "['infos.name', 'infos.0']" in said


def test_multi_agent_data_needs_a_module(daemon, stream, root, exported):
    with daemon.writer(stream) as writer:
        writer.write(episode(0, 3), module_id="predator")
        writer.write(episode(0, 2, (2,)), module_id="prey")
        writer.publish()
    assert "--module" in refusal(daemon.output / stream, "--format", "minari", "--output", root / "both-v0")
    dataset, _ = exported(daemon.output / stream, "--module", "prey")
    assert_same(dataset[0].observations, observations(episode(0, 2, (2,))))


def test_observations_that_minari_cannot_hold_are_refused(daemon, stream, root):
    columns = episode(0, 2) | {"obs": [[1], [1, 2]], "new_obs": [[1, 2], [3]]}
    said = refusal(publish(daemon, stream, [columns]), "--format", "minari", "--output", root / "ragged-v0")
    assert "'obs' is list of int64" in said
    assert list(root.iterdir()) == []


@pytest.mark.parametrize("given", [{}, {"observation_space": spaces.Box(0, 400, (2,))}])
def test_a_stream_that_has_evolved_is_exact_and_masks_what_rows_lack(daemon, stream, exported, given):
    dataset, _ = exported(evolved.publish_evolved(daemon, f"sparse/{stream}", **given))
    assert dataset.total_episodes == 4
    for one in dataset:
        own = select(evolved.expected(), one.infos["index"][1:])
        assert_same(one.observations, observations(own))
        for name in ("logp", "value"):
            assert np.where(one.infos[f"_{name}"], one.infos[name], None).tolist() == [None, *own[name]]
