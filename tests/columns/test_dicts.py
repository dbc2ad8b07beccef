import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rolloutd.columns import tagged
from rolloutd.columns.dicts import Dicts

COUNT = 3
_dtypes = (
    arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | arrays.floating_dtypes()
)
_shapes = st.sampled_from([(COUNT,), (COUNT, 1), (COUNT, 2, 3), (COUNT, 0), (COUNT, 65), (2,), ()])
_leaves = arrays.arrays(_dtypes, _shapes) | st.floats() | st.booleans() | arrays.arrays(bool, COUNT)
_keys = st.sampled_from(["a", "_a", "b", "_b", "__a", "a {,}"])
_infos = st.dictionaries(_keys, st.recursive(_leaves, lambda inner: st.dictionaries(_keys, inner), max_leaves=4))


@given(_infos)
def test_json_in_bulk_is_that_of_each_dict(infos):
    dicts = Dicts(infos, COUNT)
    assert dicts.has_only_numbers()
    assert dicts.dumps() == list(map(tagged.dumps, dicts))


def test_masks_choose_and_other_values_go_to_all():
    infos = {"x": np.arange(3), "_x": np.array([True, False, True]), "_y": np.array([True] * 3), "clock": [1, 2]}
    assert list(Dicts(infos, COUNT))[:2] == [{"x": 0, "_y": True, "clock": [1, 2]}, {"_y": True, "clock": [1, 2]}]
