"""The rule for end flags, and exact matching of ids."""

import numpy as np
import pytest

from rolloutd.columns import steps

BIG = (1 << 62) + 1


def optional(*values):
    return np.fromiter(values, object, len(values))


@pytest.mark.parametrize(
    ("flags", "terminated", "truncated"),
    [
        ({"terminateds": [0, 1, 0, 1], "truncateds": [0, 0, 1, 1]}, [0, 1, 0, 1], [0, 0, 1, 1]),
        ({"terminated": [0, 1, 0], "truncated": [0, 0, 1]}, [0, 1, 0], [0, 0, 1]),
        ({"dones": [0, 1]}, [0, 1], [0, 0]),
        ({"dones": [0, 1, 1], "truncateds": [0, 0, 1]}, [0, 1, 0], [0, 0, 1]),
        ({"done": [0, 1, 1], "terminateds": [0, 1, 0]}, [0, 1, 0], [0, 0, 1]),
        ({"done": [1, 0], "terminateds": [0, 1], "truncateds": [0, 0]}, [0, 1], [0, 0]),
        ({"terminateds": [[0.0], [1.0]]}, [0, 1], [0, 0]),
        ({"terminateds": optional(None, np.True_, np.False_)}, [0, 1, 0], [0, 0, 0]),
        ({"terminateds": optional("no", "yes"), "dones": [0, 1]}, [0, 1], [0, 0]),
    ],
)
def test_flags_say_how_an_episode_ends(flags, terminated, truncated):
    ends = steps.ends({name: np.asarray(values) for name, values in flags.items()}, len(terminated))
    assert (ends.terminated.tolist(), ends.truncated.tolist()) == (terminated, truncated)


def test_only_flags_that_are_ignored_get_a_warning():
    flag = np.zeros(2, bool)
    assert "['terminals', 'timeouts']" in steps.flag_warning({"terminals": flag, "timeouts": flag, "obs": flag})
    assert "['timeouts']" in steps.flag_warning({"terminateds": flag, "timeouts": flag})
    assert "['dones']" in steps.flag_warning({"dones": {"a": flag}, "terminateds": flag, "truncateds": flag})
    assert steps.flag_warning({"terminateds": flag, "truncateds": flag, "episode_starts": flag}) is None
    assert steps.flag_warning({"dones": flag, "episode_starts": flag}) is None
    assert steps.flag_warning({"done": flag, "terminal_observation": flag}) is None


@pytest.mark.parametrize(
    "column",
    [
        np.array([BIG, BIG + 1], np.uint64),
        np.array([[BIG], [BIG + 1]]),
        optional(np.uint64(BIG), None),
        optional(np.array([BIG]), np.array([BIG + 1])),
        np.array([7, 255], np.uint8),
        np.array([7, (1 << 64) - 1], np.uint64),
        np.array([7.0, float(BIG)]),
    ],
)
def test_ids_match_exactly(column):
    assert steps.IdSet([np.int64(BIG), 7, -1, 511, 1 << 70, 255.5]).matches(column).tolist() == [True, False]


def test_ids_of_two_types_are_joined_unchanged():
    assert steps.concat_ids([np.array([BIG], np.uint64), np.array([-1])]).tolist() == [BIG, -1]
