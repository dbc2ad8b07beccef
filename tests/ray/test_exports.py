import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import rolloutd
from rolloutd.rllib import train_from
from tests.ray.configs import items, train_batch
from tests.support.exports import IMAGE, NESTED, episode, export, nested, observations, publish
from tests.support.samples import assert_same

VECTOR = {"observation_space": spaces.Box(0, 255, (4,)), "action_space": spaces.Discrete(2)}
EPISODES = [episode(0, 25), episode(1, 1), episode(2, 14, end="truncateds")]


@pytest.fixture(scope="module")
def vectors(daemon):
    """Episodes that take turns over four files, with sparse `new_obs` and the columns that recorders add."""
    added = [
        {
            "infos": [{"t": np.int32(t), 0: (t,)} for t in e["t"]],
            "reset_infos": [{}] * len(e["t"]),
            "logp": -e["rewards"],
        }
        for e in EPISODES
    ]
    return publish(
        daemon, "sparse/export-vectors", [e | more for e, more in zip(EPISODES, added, strict=True)], **VECTOR
    )


def read_json(folder):
    from ray.rllib.offline import JsonReader

    return list(JsonReader(str(folder)).read_all_files())


def read_episodes(folder):
    import msgpack
    import msgpack_numpy
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    states = [
        msgpack.unpackb(item, object_hook=msgpack_numpy.decode) for item in pq.read_table(folder)["item"].to_pylist()
    ]
    return sorted(map(SingleAgentEpisode.from_state, states), key=lambda one: one.id_)


@pytest.mark.no_cluster
@pytest.mark.parametrize("packed", ["obs,new_obs", "none"])
def test_rays_reader_gets_each_episode_from_json(vectors, tmp_path, packed):
    export(vectors, "--format", "json", "--output", tmp_path, "--compress-columns", packed)
    batches = sorted(read_json(tmp_path), key=lambda batch: batch["eps_id"][0])
    for batch, columns in zip(batches, EPISODES, strict=True):
        for name, values in columns.items():
            # A JSON list has no dtype.
            assert_same(batch[name].astype(values.dtype) if packed == "none" else batch[name], values, name)


@pytest.mark.no_cluster
def test_rays_reader_counts_the_steps_of_joined_modules(daemon, stream, tmp_path):
    modules = {"predator": episode(0, 15), "prey": episode(1, 6, (2,)) | {"eps_id": np.full(6, 2**62)}}
    with daemon.writer(f"sparse/{stream}") as writer:
        for module, columns in modules.items():
            writer.write(columns, module_id=module)
        writer.publish()
    export(daemon.output / "sparse" / stream, "--format", "json", "--output", tmp_path)
    (batch,) = read_json(tmp_path)
    assert (batch.env_steps(), batch.agent_steps()) == (15, 21)
    for module, columns in modules.items():
        assert_same({name: batch[module][name] for name in columns}, columns)


@pytest.mark.no_cluster
@pytest.mark.parametrize(
    ("observation_space", "action_space"), [(NESTED, spaces.Discrete(2)), (None, None)], ids=["spaces", "none"]
)
def test_rllib_reads_episodes_with_their_spaces(daemon, stream, tmp_path, observation_space, action_space):
    columns = nested(episode(0, 12, IMAGE, np.uint8))
    given = {"observation_space": observation_space, "action_space": action_space}
    folder = publish(daemon, f"sparse/{stream}", [columns], **given)
    export(folder, "--format", "episodes", "--output", tmp_path)
    (one,) = read_episodes(tmp_path)
    assert (len(one), one.is_terminated, one.observation_space, one.action_space) == (12, True, *given.values())
    one.to_numpy()
    # msgpack has only lists, so RLlib's own files lose their tuples too.
    seen = one.get_observations()
    assert_same(seen | {"pair": tuple(seen["pair"])}, observations(columns))
    assert_same([one.get_actions(), one.get_rewards()], [columns["actions"], columns["rewards"]])


@pytest.mark.no_cluster
def test_marwil_sees_whole_returns(vectors, tmp_path):
    from ray.rllib.algorithms.marwil import MARWILConfig

    export(vectors, "--format", "episodes", "--output", tmp_path)
    assert [one.get_return() for one in read_episodes(tmp_path)] == pytest.approx([sum(e["rewards"]) for e in EPISODES])

    config = train_from(MARWILConfig().training(gamma=1.0, train_batch_size_per_learner=1000), tmp_path)
    batch = train_batch(config, items(tmp_path))
    # The third is truncated, so its targets end in the value function's guess.
    for columns in EPISODES[:2]:
        drawn, steps = np.nonzero((batch["obs"][:, None] == columns["obs"]).all(axis=2) & batch["loss_mask"][:, None])
        returns = np.cumsum(columns["rewards"][::-1])[::-1]
        assert batch["value_targets"][drawn] == pytest.approx(returns[steps], abs=1e-3)
        assert len(set(np.bincount(steps, minlength=len(returns)))) == 1, "early steps are drawn as often as late ones"
        assert len(steps)


def test_ray_reads_tensors_from_parquet_with_no_settings(daemon, stream, vectors, tmp_path):
    import ray.data
    from ray.rllib.algorithms.bc import BCConfig

    columns = episode(0, 12, IMAGE, np.uint8)
    export(publish(daemon, f"sparse/{stream}", [columns]), "--format", "parquet", "--output", tmp_path / "images")
    read = ray.data.read_parquet(str(tmp_path / "images")).take_batch(100)
    assert_same({name: read[name] for name in columns}, columns)

    export(vectors, "--format", "parquet", "--output", tmp_path / "vectors")
    read = ray.data.read_parquet(str(tmp_path / "vectors")).take_batch(100)
    batch = train_batch(BCConfig().environment(**VECTOR).offline_data(input_=str(tmp_path / "vectors")), read)
    stored = rolloutd.Dataset(vectors).read(["obs", "actions"])
    assert_same({name: batch[name] for name in stored}, stored)
