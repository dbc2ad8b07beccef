import numpy as np
import pytest
from hypothesis import given

from rolloutd.columns import layout, trees
from rolloutd.columns.batch import Batch, flat, validate
from rolloutd.columns.decode import decode
from rolloutd.columns.layout import Array, Field, Optional, Ragged, Struct, Text
from rolloutd.errors import ColumnError
from tests.formats.test_parquet_writing import LAYOUTS, batch_of, made_up

BYTE = Array("uint8")


def struct(form="dict", /, **nodes):
    return Struct(tuple(Field(key, node) for key, node in nodes.items()), form)


def pair(first, second):
    return Struct((Field(0, first), Field(1, second)), "tuple")


ONE = struct(obs=struct(name=Text(), seen=Ragged(Optional(struct(x=BYTE, y=BYTE)))), actions=pair(BYTE, BYTE))
OTHER = struct(actions=pair(BYTE, BYTE), obs=struct(seen=Ragged(Optional(struct(y=BYTE, x=BYTE))), name=Text()))


def one_row():
    two = flat(np.array([2], "<u4"))
    return Batch(ONE, 1, [two, flat(b"hi"), two, *map(flat, (b"\0\1", b"\3", b"\4", b"\5", b"\6"))])


def test_map_matches_dicts_by_key_and_takes_a_list_for_a_leaf():
    got = trees.map(lambda a, b: a + b, {"a": (1, [2]), "b": {}, "c": 3}, {"c": 30, "b": {}, "a": (10, [20])})
    assert list(got.items()) == [("a", (11, [2, 20])), ("b", {}), ("c", 33)]


def test_a_path_leads_to_its_leaf():
    tree = {"a": (1, {7: 2}), "b": 3}
    found = list(trees.leaves_with_paths(tree))
    assert found == [(("a", 0), 1), (("a", 1, 7), 2), (("b",), 3)]
    assert [trees.at(tree, path) for path, _ in found] == list(trees.leaves(tree))


def test_leaves_know_their_buffers_and_what_holds_them():
    assert [(at.name, at.buffers, [up.buffer for up in at.above]) for at in layout.leaves(ONE)] == [
        ("obs.name", slice(0, 2), []),
        ("obs.seen.x", slice(4, 5), [2, 3]),
        ("obs.seen.y", slice(5, 6), [2, 3]),
        ("actions.0", slice(6, 7), []),
        ("actions.1", slice(7, 8), []),
    ]


def test_tree_leaves_are_the_arrays_that_a_reader_gets():
    decoded = trees.leaves_with_paths(decode(one_row()))
    assert [at.path for at in layout.tree_leaves(ONE)] == [path for path, _ in decoded]


def test_layouts_agree_in_any_order_and_keep_the_first():
    assert layout.merge(ONE, OTHER) == ONE
    assert layout.merge(OTHER, ONE) == OTHER


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        (struct(a=BYTE), struct(a=BYTE, b=Text()), "column 'b' is absent in one and text in the other"),
        (struct(a=BYTE), struct(a=Optional(BYTE)), "column 'a' is uint8 in one and optional uint8 in the other"),
        (struct(a=pair(BYTE, Text())), struct(a=pair(Text(), BYTE)), r"column 'a' is \(uint8, text\) in one"),
        (
            struct(a=struct(x=BYTE, y=BYTE)),
            struct(a=struct(y=Array("uint8", (), True), x=BYTE)),
            "in two ways",
        ),
    ],
)
def test_layouts_that_disagree_name_the_column(one, other, message):
    with pytest.raises(ColumnError, match=message):
        layout.merge(one, other)
    with pytest.raises(ColumnError, match="column '"):
        Batch(other, 0, []).conform(one)


def test_a_reordered_batch_has_the_same_values_in_the_same_buffers():
    batch = one_row()
    moved = batch.conform(OTHER)
    validate(moved)
    columns = decode(moved)
    assert list(columns) == ["actions", "obs"]
    assert trees.map(np.ndarray.tolist, columns) == {
        "actions": ([5], [6]),
        "obs": {"seen": [[None, {"y": 4, "x": 3}]], "name": ["hi"]},
    }
    assert list(map(id, moved.conform(ONE).buffers)) == list(map(id, batch.buffers))


@given(LAYOUTS)
def test_reordering_gives_the_buffers_that_the_other_layout_would_have(one):
    other = layout.rewrite(lambda node: Struct(node.fields[::-1]) if isinstance(node, Struct) else node, one)
    rng = np.random.default_rng(0)
    rows = [made_up(one, rng) for _ in range(5)]
    assert list(map(bytes, batch_of(one, rows).conform(other).buffers)) == list(
        map(bytes, batch_of(other, rows).buffers)
    )
