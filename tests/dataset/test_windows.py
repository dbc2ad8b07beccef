import multiprocessing
import pickle

import numpy as np
import pytest

import rolloutd
from tests.support import cameras
from tests.support.samples import assert_same


def test_a_window_repeats_its_episodes_edge_and_flags_that(daemon, stream):
    cameras.record(daemon, f"sparse/{stream}", 20)
    windows = daemon.dataset(f"sparse/{stream}").windows({"obs.top": [-1, 0], "actions": range(4), "new_obs": 1})
    assert len(windows) == 20
    first, late = windows[7], windows[-8]
    assert list(first) == ["obs.top", "obs.top_is_pad", "actions", "actions_is_pad", "new_obs", "new_obs_is_pad"]
    assert_same(first["obs.top"], cameras.expected([7, 7])["top"])
    assert first["obs.top_is_pad"].tolist() == [True, False]
    assert late["actions"][:, 0].tolist() == [12, 13, 13, 13]
    assert late["actions_is_pad"].tolist() == [False, False, True, True]
    assert_same(late["new_obs"]["depth"], cameras.expected([13], "new_obs")["depth"][0])
    assert not late["new_obs_is_pad"]
    assert windows.take([0, 19])["obs.top"].shape == (2, 2, *cameras.SIZE, 3)
    assert sum(1 for _ in windows) == 20


def shuffled_steps(rng, has_agents):
    """Interleaved episodes, of which some lack steps or are unfinished, and whose parts may come out of order."""
    parts = []
    for episode in range(12):
        for agent in "ab" if has_agents else "a":
            length, is_finished = int(rng.integers(1, 25)), rng.random() < 0.7
            own = [(episode, agent, t, is_finished and t == length - 1) for t in range(length) if rng.random() < 0.9]
            cuts = np.flatnonzero(rng.random(len(own)) < 0.4).tolist()
            parts += [
                (episode * 3 + start + rng.normal(0, 4), own[start:stop])
                for start, stop in zip([0, *cuts], [*cuts, None], strict=True)
            ]
    return [row for _, part in sorted(parts) for row in part]


@pytest.mark.parametrize("has_agents", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_no_window_crosses_an_end_or_a_hole(daemon, stream, seed, has_agents):
    rows = shuffled_steps(np.random.default_rng(seed), has_agents)
    with daemon.writer(f"ten/{stream}") as writer:
        for index, (episode, agent, t, ends) in enumerate(rows):
            writer.append(
                {"eps_id": episode, "t": t, "truncateds": ends, "index": index}
                | ({"agent_id": agent} if has_agents else {})
            )
        writer.label(3, discard=True)
    dataset = daemon.dataset(f"ten/{stream}").filter(index=lambda index: index % 17 != 0)
    kept = {row[:3]: index for index, row in enumerate(rows) if index % 17 and row[0] != 3}
    offsets = [-30, -2, -1, 0, 1, 5, 1]
    got = dataset.windows({"index": offsets}).take(slice(None))
    for number, (episode, agent, t) in enumerate(kept):
        low = high = t
        while (episode, agent, low - 1) in kept:
            low -= 1
        while (episode, agent, high + 1) in kept:
            high += 1
        assert got["index"][number].tolist() == [kept[episode, agent, min(max(t + n, low), high)] for n in offsets]
        assert got["index_is_pad"][number].tolist() == [not low <= t + n <= high for n in offsets]


@pytest.mark.parametrize("agent", [{}, {"agent_id": "a"}])
def test_two_writers_with_the_same_ids_stay_apart(daemon, stream, agent):
    with daemon.writer(f"ten/{stream}") as one, daemon.writer(f"ten/{stream}") as other:
        for t in range(8):
            for source, writer in enumerate((one, other) if t % 2 else (other, one)):
                writer.append({"eps_id": 0, "t": t, "run": writer.run_id, "source": source} | agent), writer.flush()
    with pytest.warns(rolloutd.DatasetWarning, match="eps_id"):
        got = daemon.dataset(f"ten/{stream}").windows({"run": [-1, 0, 1], "t": [-1, 0, 1]}).take(range(2, 14))
    assert (got["run"] == got["run"][:, :1]).all()
    assert (np.diff(got["t"]) == 1).all()


def test_without_step_numbers_a_break_in_the_observations_ends_a_window(daemon, stream):
    obs = np.float32([0, 1, 2, 5, 6, 7, 8])
    with daemon.writer(stream) as writer:
        writer.write({"eps_id": [0] * 7, "obs": obs, "new_obs": obs + 1, "terminateds": obs == 6})
    dataset = daemon.dataset(stream)
    with pytest.warns(rolloutd.DatasetWarning) as warned:
        got = dataset.windows({"obs": [1]}).take(range(7))
    assert any("after 1 of its rows the next 'obs'" in str(warning.message) for warning in warned)
    assert got["obs"].ravel().tolist() == [1, 2, 2, 6, 6, 8, 8]
    with pytest.raises(rolloutd.DatasetError, match="a filter on 'obs' leaves out"):
        dataset.filter(obs=lambda obs: obs != 1).windows({"obs": [1]})


@pytest.mark.parametrize(
    "offsets", [["obs"], {}, {"obs": []}, {"obs": [0.1]}, {"obs": "ab"}, {"obs": [2**63]}, {"x": 0}]
)
def test_bad_offsets_are_refused(hundred, offsets):
    with pytest.raises(rolloutd.UsageError, match=r"offsets|no column 'x'"):
        rolloutd.Dataset(hundred).windows(offsets)


def test_rows_without_episodes_have_no_windows(hundred):
    with pytest.raises(rolloutd.DatasetError, match="a window takes the columns 'eps_id' and 't'"):
        rolloutd.Dataset(hundred).windows({"obs": [0, 1]})


def brightness(window):
    return window["obs.top"].sum()


def _in_child(windows, results):
    results.put([windows[row] for row in range(len(windows))])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_and_pickled_copies_read_beside_the_original(daemon, stream):
    cameras.record(daemon, f"ten/{stream}", 30, size=(240, 320))
    windows = daemon.dataset(f"ten/{stream}").windows({"obs.top": [-2, -1, 0]}, transform=brightness)
    wanted, context = list(windows), multiprocessing.get_context("fork")
    results = context.Queue()
    children = [context.Process(target=_in_child, args=(windows, results)) for _ in range(2)]
    for child in children:
        child.start()
    assert list(windows) == list(pickle.loads(pickle.dumps(windows))) == wanted
    assert [results.get(timeout=120) for _ in children] == [wanted] * 2
    for child in children:
        child.join()


def test_a_pickle_remembers_that_a_filter_has_left_holes(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write({"eps_id": [0] * 5, "x": range(5)})
    dataset = pickle.loads(pickle.dumps(daemon.dataset(stream).filter(x=[0, 1, 4])))
    with pytest.raises(rolloutd.DatasetError, match="a filter on 'x' leaves out"):
        dataset.windows({"x": [0, 1]})


def test_without_step_numbers_a_lost_file_gives_a_warning(daemon, stream):
    with daemon.writer(f"ten/{stream}") as writer:
        writer.write({"eps_id": [0] * 30}), writer.publish()
    daemon.files(f"ten/{stream}")[1].unlink()
    with pytest.warns(rolloutd.DatasetWarning, match="its files lack some rows, so a window may pass over a hole"):
        daemon.dataset(f"ten/{stream}").windows({"eps_id": [0, 1]})
