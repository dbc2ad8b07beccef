import multiprocessing
from functools import partial

import gymnasium
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers

import rolloutd
from tests.support.daemons import wait_for
from tests.support.environments import (
    COLUMNS,
    INFO_COLUMNS,
    Counting,
    Logged,
    Sampling,
    assert_logged,
    episodes_of,
    plain,
)

pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.RecordingWarning")

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
every_mode = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)
KINDS = {
    "sync": SyncVectorEnv,
    "sync uncopied": partial(SyncVectorEnv, copy=False),
    "async": AsyncVectorEnv,
    "async uncopied": partial(AsyncVectorEnv, copy=False),
    "async unshared": partial(AsyncVectorEnv, shared_memory=False),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def counting(mode=NEXT, kind="sync", lengths=(1, 2, 5), reuses=False):
    makers = [lambda n=n, length=length: Logged(Counting(n, length, reuses)) for n, length in enumerate(lengths, 1)]
    return KINDS[kind](makers, autoreset_mode=mode)


def play(env, steps, mode=NEXT):
    env.action_space.seed(0)
    env.reset(seed=0)
    for number in range(steps):
        is_counting = env.single_action_space == Counting.action_space
        actions = np.arange(env.num_envs) + number % 50 if is_counting else env.action_space.sample()
        _, _, terminated, truncated, _ = env.step(actions)
        if mode is DISABLED and (done := terminated | truncated).any():
            env.reset(options={"reset_mask": done})


def logs(env):
    return env.unwrapped.get_attr("log")


class WithoutFinals(VectorWrapper):
    def step(self, actions):
        *result, infos = self.env.step(actions)
        return *result, {key: value for key, value in infos.items() if "final_obs" not in key}


@pytest.mark.slow
@every_mode
@every_kind
def test_staggered_episodes_are_recorded_as_they_ran(record, read, mode, kind):
    env = record(counting(mode, kind))
    play(env, 13, mode)
    expected, columns = logs(env), read(env)
    assert_logged(columns, expected)
    assert list(columns)[:11] == COLUMNS + INFO_COLUMNS


@every_mode
@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1", "FrozenLake-v1", "Pendulum-v1"])
def test_real_environments_are_recorded_as_they_ran(daemon, stream, record, read, mode, name):
    env = record(SyncVectorEnv([lambda: Logged(gymnasium.make(name, max_episode_steps=12))] * 3, autoreset_mode=mode))
    play(env, 40, mode)
    # gymnasium casts all of a key's values to the type of the first, and FrozenLake's are of two types.
    assert_logged(read(env), logs(env), ignore=INFO_COLUMNS if "Frozen" in name else ())
    assert daemon.dataset(stream).runs[env.writer.run_id].metadata["env_id"] == name


@every_mode
def test_every_kind_of_space_is_recorded(record, read, mode):
    env = record(SyncVectorEnv([lambda n=n: Logged(Sampling(seed=n)) for n in range(2)], autoreset_mode=mode))
    play(env, 7, mode)
    assert_logged(read(env), logs(env))


@pytest.mark.parametrize("make", [Counting, Sampling, partial(gymnasium.make, "Blackjack-v1")])
def test_a_single_and_a_vector_environment_share_a_stream(record, read, make):
    single, vector = Logged(make()), record(SyncVectorEnv([lambda: Logged(make())] * 2))
    with record(single) as env:
        env.reset()
        env.action_space.seed(0)
        env.step(env.action_space.sample())
    play(vector, 4)
    assert_logged(read(vector), [single.log, *logs(vector)])


@pytest.mark.slow
@pytest.mark.parametrize("mode", [NEXT, SAME])
@pytest.mark.parametrize("kind", ["sync", "async", "async unshared"])
@pytest.mark.parametrize("mask", [None, [True, False, True], [False, False, True]])
def test_no_row_spans_a_manual_reset(record, read, mode, kind, mask):
    env = record(counting(mode, kind, lengths=(2, 2, 5)))
    play(env, 2)
    env.reset(options=mask and {"reset_mask": np.array(mask)})
    for _ in range(4):
        env.step([1, 2, 3])
    expected = logs(env)
    assert_logged(read(env), expected)


@pytest.mark.parametrize("mode", [NEXT, DISABLED])
def test_reused_observations_and_infos_are_copied(record, read, mode):
    env = record(counting(mode, "sync uncopied", reuses=True))
    play(env, 8, mode)
    assert_logged(read(env), logs(env))


def test_a_final_observation_is_never_invented(record, read):
    env = record(WithoutFinals(counting(SAME)))
    with pytest.warns(rolloutd.RecordingWarning, match="no final observation") as caught:
        play(env, 6)
    assert len(caught) == 1
    columns = read(env)
    missing = columns["new_obs_missing"]
    assert (missing == columns["terminateds"] | columns["truncateds"]).all()
    assert not columns["new_obs"][missing].any()
    assert (columns["new_obs"][~missing] == columns["obs"][~missing] + [0, 0, 1]).all()
    assert_logged(columns, logs(env), ignore=["new_obs", "new_obs_missing"])


def test_a_missing_observation_is_blank_in_every_kind_of_space(record, read):
    env = record(WithoutFinals(SyncVectorEnv([partial(Sampling, seed=n) for n in range(4)], autoreset_mode=SAME)))
    with pytest.warns(rolloutd.RecordingWarning):
        play(env, 2)
    for _, last in episodes_of(read(env)):
        blank = plain(last["new_obs"])
        assert last["new_obs_missing"]
        assert (blank["text"], blank["pair"], blank["sequence"], blank["stacked"]) == ("", [0, ""], [], [])
        assert blank["one_of"] in ([0, [0, 0]], [1, ""])
        assert not np.any(blank["graph"][0])


@pytest.mark.parametrize("mode", [NEXT, SAME])
def test_episode_statistics_stay_with_their_episode_also_in_listed_infos(record, read, mode):
    inner = SyncVectorEnv([lambda: Logged(gymnasium.make("CartPole-v1"))] * 3, autoreset_mode=mode)
    env = record(wrappers.DictInfoToList(wrappers.RecordEpisodeStatistics(inner)))
    play(env, 60)
    columns = read(env)
    assert_logged(columns, logs(env), ignore=INFO_COLUMNS)
    assert ["episode" in info for info in columns["infos"]] == list(columns["terminateds"] | columns["truncateds"])
    assert not any("episode" in info for info in columns["reset_infos"])


def test_what_a_wrapper_beneath_shows_is_what_is_recorded(record, read):
    env = record(wrappers.TransformObservation(counting(), lambda obs: obs * 2))
    play(env, 6)
    columns = read(env)
    assert (columns["new_obs"] - columns["obs"] == [0, 0, 2]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "mode"),
    [
        (partial(gymnasium.make_vec, "CartPole-v1", 3, "vector_entry_point"), NEXT),
        (partial(AtariVectorEnv, "breakout", num_envs=2, max_num_frames_per_episode=60), NEXT),
        (partial(AtariVectorEnv, "breakout", num_envs=2, max_num_frames_per_episode=60, autoreset_mode=SAME), SAME),
    ],
    ids=["CartPole", "Atari", "Atari same step"],
)
def test_native_vector_environments_are_recorded_as_they_ran(record, read, make, mode):
    env = record(make())
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    log = [[[]] for _ in obs]
    is_due = [False] * len(obs)
    for _ in range(40):
        actions = env.action_space.sample()
        new_obs, rewards, terminated, truncated, infos = env.step(actions)
        for i, episodes in enumerate(log):
            if is_due[i]:
                is_due[i] = False
                continue
            done = terminated[i] or truncated[i]
            last = infos["final_obs"][i] if done and mode is SAME else new_obs[i]
            row = {"obs": obs[i].copy(), "actions": actions[i], "rewards": float(rewards[i]), "new_obs": last.copy()}
            row |= {"terminateds": terminated[i], "truncateds": truncated[i], "new_obs_missing": False}
            episodes[-1].append(row | {"t": len(episodes[-1])})
            if done:
                episodes.append([])
                is_due[i] = mode is NEXT
        obs = new_obs
    assert all(len(episodes) > 1 for episodes in log)
    assert_logged(read(env), log, ignore=INFO_COLUMNS)


@pytest.mark.parametrize(
    ("make", "lengths"),
    [
        (partial(gymnasium.make_vec, "CartPole-v1", 2, "vector_entry_point"), [1, 1, 2, 2]),
        (partial(AtariVectorEnv, "breakout", num_envs=2), [1, 2, 3]),
    ],
    ids=["ignored", "obeyed"],
)
def test_a_native_environment_may_ignore_the_reset_mask(record, read, make, lengths):
    env = record(make())
    play(env, 2)
    env.reset(options={"reset_mask": np.array([True, False])})
    env.step(np.array([0, 0]))
    assert sorted(map(len, episodes_of(read(env)))) == lengths


def test_an_environment_that_steps_in_smaller_batches_is_refused(record):
    with pytest.raises(rolloutd.UsageError, match="batch_size"):
        record(AtariVectorEnv("breakout", num_envs=2, batch_size=1))


def test_an_undeclared_mode_is_asked_for_and_not_guessed(record, read, monkeypatch):
    class Silent(VectorEnv):
        def __init__(self, inner):
            self.reset, self.step, self.num_envs = inner.reset, inner.step, inner.num_envs
            self.single_observation_space, self.single_action_space = Counting.observation_space, Counting.action_space
            self.action_space = inner.action_space

    # As making an Atari environment does.
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", NEXT)
    inner = counting(SAME)
    with pytest.raises(rolloutd.UsageError, match="an autoreset_mode"):
        record(Silent(inner))
    with pytest.raises(rolloutd.UsageError, match="got 'later'"):
        record(Silent(inner), autoreset_mode="later")
    env = record(Silent(inner), autoreset_mode="SameStep")
    play(env, 6)
    assert_logged(read(env), logs(inner))


def test_the_mode_of_another_environment_of_the_class_is_not_taken(record, read):
    inner, _ = counting(SAME), counting(NEXT)
    env = record(inner)
    play(env, 6)
    assert_logged(read(env), logs(inner))


@every_mode
def test_infos_are_narrowed_to_the_given_keys(record, read, mode):
    env = record(counting(mode), infos=["count"])
    play(env, 6, mode)
    columns = read(env)
    assert list(columns["infos"]) == [{"count": t + 1} for t in columns["t"]]
    assert not any(columns["reset_infos"])


def test_infos_can_be_left_out(record, read):
    env = record(counting(SAME), infos=False)
    play(env, 6)
    columns = read(env)
    assert not set(INFO_COLUMNS) & set(columns)
    assert_logged(columns, logs(env), ignore=INFO_COLUMNS)


def test_added_columns_are_masked_with_the_rows(record, read):
    env = record(counting())
    env.reset()
    actions, logp = np.zeros(3, int), np.zeros(3, np.float32)
    for number in range(7):
        actions[:] = logp[:] = np.arange(3) + 10 * number
        env.add(logp=logp, version=number, policy="ppo", state={"h": logp[:, None]}, note=list(map(str, actions)))
        logp[:] = -1
        env.step(actions)
    with pytest.raises(rolloutd.UsageError, match="'logp' has 2 values"):
        env.add(logp=[0.0, 1.0])
    columns = read(env)
    taken = columns["actions"].tolist()
    assert len(taken) < 21
    assert columns["logp"].dtype == np.float32
    assert columns["logp"].tolist() == columns["state"]["h"][:, 0].tolist() == list(map(int, columns["note"])) == taken
    assert columns["version"].tolist() == [action // 10 for action in taken]
    assert set(columns["policy"]) == {"ppo"}


@pytest.mark.parametrize("mode", [NEXT, SAME])
def test_the_episode_that_has_just_ended_can_be_labelled(daemon, stream, record, read, mode):
    env = record(counting(mode))
    env.reset()
    for number in range(8):
        _, _, terminated, truncated, _ = env.step([number] * 3)
        for episode_id in env.episode_ids[terminated | truncated]:
            env.writer.label(episode_id, last_action=number)
    lasts = [rows[-1] for rows in episodes_of(read(env)) if rows[-1]["terminateds"] or rows[-1]["truncateds"]]
    assert daemon.dataset(stream).labels == {row["eps_id"]: {"last_action": row["actions"]} for row in lasts}


def test_a_tuple_of_scalar_arrays_has_one_value_an_environment(record, read):
    env = record(counting())
    env.reset()
    env.add(value=tuple(map(np.array, [0.0, 1.0, 2.0])))
    env.step([0, 1, 2])
    assert read(env)["value"].tolist() == [0, 1, 2]


def test_a_write_that_raises_leaves_a_hole_and_no_wrong_row(record, read):
    env = record(counting(SAME, lengths=(2, 5)))
    play(env, 1)
    env.add(surprise=1)
    with pytest.raises(rolloutd.ColumnError, match="surprise"):
        env.step([0, 0])
    env.step([0, 0])
    columns = read(env)
    assert sorted(columns["obs"].tolist()) == [[1, 0, 0], [1, 1, 0], [2, 0, 0], [2, 0, 2]]
    assert columns["t"].tolist() == columns["obs"][:, 2].tolist()


def test_after_a_step_that_raised_halfway_recording_resumes_with_the_next_episode(record, read):
    env = record(counting(lengths=(4, 4)))
    play(env, 1)
    with pytest.raises(RuntimeError, match="illegal"):
        env.step([0, 99])
    with pytest.warns(rolloutd.RecordingWarning, match="had raised"):
        env.step([0, 0])
    for _ in range(5):
        env.step([0, 0])
    columns = read(env)
    assert set(columns["obs"][:, 1]) == {0, 1}
    assert (columns["new_obs"] - columns["obs"] == [0, 0, 1]).all()
    assert columns["t"].tolist() == columns["obs"][:, 2].tolist()


def test_a_forked_copy_draws_new_episode_ids(record, read):
    env = record(counting(lengths=(5, 5)))
    play(env, 1)
    child = multiprocessing.get_context("fork").Process(target=env.step, args=[[7, 7]])
    child.start()
    child.join()
    env.step([8, 8])
    actions = sorted([row["actions"] for row in rows] for rows in episodes_of(read(env)))
    assert (child.exitcode, actions) == (0, [[0, 8], [1, 8], [7], [7]])


def test_steps_and_resets_in_two_calls_are_recorded(record, read):
    env = record(counting(kind="async"))
    env.reset_async(seed=0)
    env.reset_wait()
    for number in range(6):
        env.step_async([number] * 3)
        env.step_wait()
    expected = logs(env)
    assert_logged(read(env), expected)


def test_the_id_of_environments_in_workers_joins_the_metadata(daemon, stream, record, read):
    env = record(
        AsyncVectorEnv([lambda: gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: r)])
    )
    play(env, 1)
    read(env)
    assert daemon.dataset(stream).runs[env.writer.run_id].metadata["env_id"] == "CartPole-v1"


def test_the_environment_behaves_as_before(record):
    inner, twin = counting(SAME), counting(SAME)
    env = record(inner)
    assert plain(env.reset()) == plain(twin.reset())
    for _ in range(3):
        assert plain(env.step([1, 2, 3])) == plain(twin.step([1, 2, 3]))
    env.copy = False
    assert (env.get_attr("length"), env.envs, inner.copy) == ((1, 2, 5), inner.envs, False)
    assert not hasattr(env, "step_async")
    env.close()
    assert inner.closed


def test_rows_are_stored_in_runs_of_one_environment(record, read):
    env = record(counting(SAME), linger=3600)
    play(env, 20)
    assert read(env)["obs"][:, 0].tolist() == [1] * 20 + [2] * 20 + [3] * 20


@pytest.mark.parametrize(("options", "steps"), [({"linger": 0.05}, 2), ({"linger": 3600, "buffer_size": 64 << 10}, 20)])
def test_runs_are_bounded_in_age_and_bytes(record, options, steps):
    env = record(counting(SAME), **options)
    play(env, steps)
    wait_for(lambda: env.writer.unacknowledged < 3 * steps, "rows to be sent unasked")
    env.close()
