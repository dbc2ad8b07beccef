"""Spans and windows, held to a slow reference that looks each next step up by its key."""

import itertools

import numpy as np
import pytest

import rolloutd

GAMMA = 0.9


def rollouts(seed, count=90, envs=3, agents=("a",), new_obs=True, shuffle=False):
    """Interleaved rows with short episodes, holes, both kinds of end, no end at all, and missing observations."""
    rng, episodes, rows = np.random.default_rng(seed), itertools.count(envs), []
    running = [[env, dict.fromkeys(agents, 0)] for env in range(envs)]
    while len(rows) < count:
        env = rng.integers(envs)
        episode, steps = running[env]
        end = rng.choice(["", "terminated", "truncated", "reset"], p=[0.82, 0.08, 0.07, 0.03])
        for agent in agents:
            t = steps[agent] + (rng.random() < 0.06)
            steps[agent] = t + 1
            obs = np.array([episode, ord(agent), t], np.float32)
            row = {"obs": obs, "rewards": rng.normal(), "eps_id": episode, "agent_id": agent, "t": t}
            row |= {"terminateds": bool(end == "terminated"), "truncateds": bool(end == "truncated")}
            rows.append(row | ({"new_obs": obs + 0.5, "new_obs_missing": rng.random() < 0.06} if new_obs else {}))
        if end:
            running[env] = [next(episodes), dict.fromkeys(agents, 0)]
    order = rng.permutation(len(rows)) if shuffle else range(len(rows))
    return [rows[at] | {"index": index} for index, at in enumerate(order)]


def write(daemon, stream, rows):
    with daemon.writer(stream) as writer:
        writer.write({name: np.array([row[name] for row in rows]) for name in rows[0]})
        writer.publish()
    return daemon.output / stream


class Reference:
    def __init__(self, rows):
        self.rows = {(row["eps_id"], row["agent_id"], row["t"]): row for row in rows}

    def following(self, row):
        if row["terminateds"] or row["truncateds"]:
            return None
        return self.rows.get((row["eps_id"], row["agent_id"], row["t"] + 1))

    def is_drawable(self, row):
        return row["terminateds"] or (not row["new_obs_missing"] if "new_obs" in row else bool(self.following(row)))

    def spans(self, length):
        """By the index of each drawable row, the rows from it on."""
        spans = {row["index"]: [row] for row in self.rows.values() if self.is_drawable(row)}
        for span in spans.values():
            while len(span) < length and (row := self.following(span[-1])) and self.is_drawable(row):
                span.append(row)
        return spans

    def new_obs(self, row):
        return row["new_obs"] if "new_obs" in row else (self.following(row) or row)["obs"]


def assert_matches(replay, rows):
    reference = Reference(rows)
    assert len(replay) == len(rows)
    for n_step in (1, 2, 3, 50):
        spans, batch = reference.spans(n_step), replay.sample(2000, n_step, GAMMA)
        indexes, places = np.unique(batch["index"], return_index=True)
        assert indexes.tolist() == sorted(spans)
        for index, at in zip(indexes, places, strict=True):
            span, last = spans[index], spans[index][-1]
            assert batch.steps[at] == len(span)
            assert abs(batch["rewards"][at] - sum(GAMMA**k * row["rewards"] for k, row in enumerate(span))) < 1e-12
            assert abs(batch.discounts[at] - (0 if last["terminateds"] else GAMMA ** len(span))) < 1e-12
            assert batch["obs"][at].tolist() == span[0]["obs"].tolist()
            assert batch["new_obs"][at].tolist() == reference.new_obs(last).tolist()
            assert batch["new_obs_missing"][at] == last.get("new_obs_missing", last["terminateds"])
            assert (batch["terminateds"][at], batch["truncateds"][at]) == (last["terminateds"], last["truncateds"])
    for length in (1, 2, 3, 4, 7):
        spans = reference.spans(length).values()
        if expected := {tuple(row["index"] for row in span) for span in spans if len(span) == length}:
            assert set(map(tuple, replay.windows(2000, length)["index"].tolist())) == expected
        else:
            with pytest.raises(rolloutd.DatasetError, match="shorter windows"):
                replay.windows(1, length)


CASES = {
    "one environment": {"envs": 1},
    "interleaved environments": {},
    "agents that share episodes": {"agents": ("a", "b")},
    "no new_obs": {"new_obs": False},
    "rows in any order": {"shuffle": True, "new_obs": False},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_spans_and_windows_stop_at_ends_holes_and_evicted_rows_but_not_at_files(daemon, stream, case):
    rows = rollouts(1, **CASES[case])
    dataset = rolloutd.Dataset(write(daemon, f"ten/{stream}", rows))
    assert_matches(rolloutd.Replay(dataset), rows)
    assert_matches(rolloutd.Replay(dataset, capacity=37), rows[-37:])


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_episodes_go_on_across_refreshes_from_an_empty_start(daemon, stream, case):
    rows, stream = rollouts(2, **CASES[case]), f"ten/{stream}"
    dataset = rolloutd.Dataset(daemon.output / stream, allow_empty=True)
    replays = {1000: rolloutd.Replay(dataset), 23: rolloutd.Replay(dataset, 23, alpha=0.6)}
    with pytest.raises(rolloutd.DatasetError, match="is empty; call refresh"):
        replays[23].sample(1)
    for start, stop in itertools.pairwise([0, 19, 26, len(rows)]):
        write(daemon, stream, rows[start:stop])
        for capacity, replay in replays.items():
            assert replay.refresh() == stop - start
            assert_matches(replay, rows[:stop][-capacity:])
    assert replays[23].refresh() == 0


def test_a_row_group_larger_than_the_capacity_leaves_its_newest_rows(daemon, stream):
    rows = rollouts(3)
    assert_matches(rolloutd.Replay(rolloutd.Dataset(write(daemon, stream, rows)), 20), rows[-20:])


def test_one_step_episodes_in_a_row_stay_apart_even_under_one_id(daemon, stream):
    ends = np.arange(12) % 2 == 0
    with daemon.writer(stream) as writer, writer.episode() as episode:
        episode.write({"rewards": np.ones(12), "terminateds": ends, "truncateds": ~ends})
    batch = rolloutd.Replay(daemon.dataset(stream)).sample(100, n_step=3, gamma=0.5)
    assert set(batch.steps) == set(batch["rewards"]) == {1}
    assert batch.discounts.tolist() == np.where(batch["terminateds"], 0, 0.5).tolist()


def test_refresh_drops_discarded_episodes_unless_the_dataset_includes_them(daemon, stream):
    rows = rollouts(4)
    path, hidden = write(daemon, stream, rows[:60]), rows[59]["eps_id"]
    hiding, including = (rolloutd.Replay(rolloutd.Dataset(path, include_discarded=it)) for it in (False, True))
    hiding.sample(1, n_step=2)
    with daemon.writer(stream) as writer:
        writer.label(hidden, discard=True)
        writer.publish()
    assert hiding.refresh() == 0
    assert_matches(hiding, [row for row in rows[:60] if row["eps_id"] != hidden])
    write(daemon, stream, rows[60:])
    hiding.refresh(), including.refresh()
    assert_matches(hiding, [row for row in rows if row["eps_id"] != hidden])
    assert_matches(including, rows)


def test_a_filtered_dataset_fills_the_capacity_from_as_far_back_as_it_takes(daemon, stream):
    rows = rollouts(5)
    dataset = rolloutd.Dataset(write(daemon, f"ten/{stream}", rows)).filter(index=lambda index: index % 30 < 10)
    assert_matches(rolloutd.Replay(dataset, 25), [row for row in rows if row["index"] % 30 < 10][-25:])


def test_rewards_keep_their_shape_and_an_infinite_one_spoils_no_other_span(daemon, stream):
    with daemon.writer(stream) as writer, writer.episode() as episode:
        episode.write({"rewards": np.array([[1, 2], [4, 8], [np.inf, 16]], np.float32)})
    batch = rolloutd.Replay(daemon.dataset(stream)).sample(50, n_step=2, gamma=0.5)
    assert batch["rewards"].dtype == np.float32
    assert dict(zip(batch["t"], batch["rewards"].tolist(), strict=True)) == {
        0: [3, 6],
        1: [np.inf, 16],
        2: [np.inf, 16],
    }


def test_rows_with_no_next_step_are_drawn_once_new_obs_is_not_asked_for(daemon, stream):
    with daemon.writer(stream) as writer, writer.episode() as episode:
        episode.append({"obs": 1.0, "truncateds": True})
    with pytest.raises(rolloutd.DatasetError, match="leave 'new_obs' out"):
        rolloutd.Replay(daemon.dataset(stream)).sample(1)
    assert rolloutd.Replay(daemon.dataset(stream), columns="obs").sample(1)["obs"].tolist() == [1.0]


def test_data_with_no_episodes_gives_single_steps_and_refuses_more(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write({"obs": np.arange(5), "dones": np.arange(5) == 4})
    replay = rolloutd.Replay(daemon.dataset(stream))
    batch = replay.sample(100, gamma=0.5)
    assert dict(zip(batch["obs"], batch.discounts, strict=True)) == {0: 0.5, 1: 0.5, 2: 0.5, 3: 0.5, 4: 0}
    for draw in (lambda: replay.sample(1, 2), lambda: replay.windows(1, 2), lambda: replay.sample(1, together=True)):
        with pytest.raises(rolloutd.DatasetError, match="takes the columns 'eps_id' and 't'"):
            draw()
    with pytest.raises(rolloutd.UsageError, match="from the next step"):
        rolloutd.Replay(daemon.dataset(stream), columns=["obs", "new_obs"])
