import numpy as np
import pytest
from gymnasium import spaces

from rolloutd.columns import trees
from rolloutd.columns.spaces import flatten
from rolloutd.errors import DatasetError

SPACE = spaces.Dict([("z", spaces.Discrete(3, start=-1)), ("a", spaces.Tuple([spaces.Box(0, 9, (1, 2))]))])
COLUMN = {"a": (np.float32([[[4, 5]], [[6, 7]]]),), "z": np.array([-1, 1])}


def test_keys_come_in_the_order_of_gymnasium_or_of_rllib():
    rows = [trees.take(COLUMN, row) for row in range(2)]
    assert flatten(SPACE, COLUMN).tolist() == [spaces.flatten(SPACE, row).tolist() for row in rows]
    assert flatten(SPACE, COLUMN, sort_keys=True).tolist() == [[4, 5, 1, 0, 0], [6, 7, 0, 0, 1]]


def test_no_rows_keep_their_width():
    assert flatten(SPACE, trees.take(COLUMN, np.arange(0))).shape == (0, 5)


@pytest.mark.parametrize("value", [-2, 2, 0.5])
def test_a_discrete_value_outside_its_space_is_refused(value):
    with pytest.raises(DatasetError, match=f"{value} is not in Discrete"):
        flatten(SPACE, COLUMN | {"z": np.array([0, value])})
