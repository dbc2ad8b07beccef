"""What comes back from `Dataset` is what went in."""

import itertools
import warnings

import duckdb
import numpy as np
import polars as pl
import pytest
from gymnasium import spaces
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import rolloutd
from rolloutd import Column
from rolloutd.columns.decode import select
from rolloutd.columns.spaces import kind_of
from tests.support import spaces as generated
from tests.support.samples import assert_same

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "g", "c8", "c16"]


def objects(*rows):
    return np.fromiter(rows, object)


def round_trip(daemon, stream, columns, **options):
    with daemon.writer(stream, **options) as writer:
        writer.write(columns)
    return daemon.dataset(stream).read(list(columns))


def appended(daemon, stream, samples, **options):
    with daemon.writer(stream, **options) as writer:
        for sample in samples:
            writer.append(sample)
    columns = daemon.dataset(stream).read()
    return {name: column for name, column in columns.items() if name not in ("run_id", "written_at")}


def any_bits(dtype, shape, rng):
    """Every bit pattern: NaNs with payloads, infinities, negative zeros, the ends of each integer range."""
    if dtype == "?":
        return rng.random(shape) < 0.5
    return rng.integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype).reshape(shape)


@pytest.mark.parametrize("shape", [(), (1,), (5,), (2, 3), (4, 16, 16), (1500,), (0,), (3, 0, 2)], ids=str)
def test_every_dtype_keeps_its_bits(daemon, stream, shape):
    rng = np.random.default_rng(0)
    columns = {np.dtype(dtype).name: any_bits(dtype, (25, *shape), rng) for dtype in DTYPES}
    assert_same(round_trip(daemon, f"ten/{stream}", columns), columns)
    samples = [select(columns, row) for row in range(25)]
    assert_same(appended(daemon, f"ten/{stream}-rows", samples), columns)


def test_arrays_in_any_memory_layout(daemon, stream):
    base = np.arange(3 * 40 * 40, dtype=np.int32).reshape(3, 40, 40)
    columns = {
        "strided": base[:, ::2, ::-1],
        "fortran": np.asfortranarray(base),
        "big_endian": base.astype(">i4"),
        "broadcast": np.broadcast_to(np.float32(1.5), (3, 4)),
        "unaligned": np.frombuffer(bytes(range(25)), np.int64, offset=1),
    }
    expected = {name: np.ascontiguousarray(a, a.dtype.newbyteorder("=")) for name, a in columns.items()}
    assert_same(round_trip(daemon, stream, columns), expected)
    assert_same(appended(daemon, f"{stream}-rows", [select(columns, row) for row in range(3)]), expected)


def test_the_callers_arrays_may_be_overwritten_as_soon_as_a_call_returns(daemon, stream):
    obs, tokens, info = np.zeros((3, 40, 40), np.uint8), np.zeros(2, np.int32), {"a": np.zeros(1)}
    with daemon.writer(stream, columns={"tokens": Column(ragged=True)}, linger=60) as writer:
        writer.write({"obs": obs, "new_obs": obs, "tokens": [tokens] * 3, "infos": [info] * 3})
        writer.append({"obs": obs[0], "new_obs": obs[0], "tokens": tokens, "infos": info})
        obs[:], tokens[:], info["a"][:] = 1, 1, 1
    columns = daemon.dataset(stream).read()
    assert not columns["obs"].any()
    assert not columns["new_obs"].any()
    assert_same(list(columns["tokens"]), [np.zeros(2, np.int32)] * 4)
    assert_same(list(columns["infos"]), [{"a": np.zeros(1)}] * 4)


def test_nesting_keeps_key_order_and_tuples(daemon, stream):
    x = np.arange(3)
    columns = {"z": {"b": x, "a": (x * 0.5, {7: x > 0}), "none": {}, "unit": ()}, "z.b": x + 1, "Z": (x,), "e": {}}
    assert_same(round_trip(daemon, stream, columns), columns)
    assert_same(daemon.dataset(stream).read("z.b"), {"z.b": x + 1})
    assert_same(appended(daemon, f"{stream}-rows", [select(columns, row) for row in range(3)]), columns)


def test_python_values(daemon, stream):
    columns = {
        "int": [1, -(1 << 63)],
        "unsigned": [1, (1 << 64) - 1],
        "float": (0.1, float("-inf")),
        "bool": [True, False],
        "text": ["", "é\0😀"],
        "array_of_text": np.array(["a", "bc"]),
        "bytes": [b"\0\xff\0", b""],
        "maybe": [None, 2.5],
        "none": [None, None],
        "list": [[1, 2], [3, 4]],
        "lists": [[[1.5], []], []],
        "chat": [[{"role": "user", "text": "hi"}], []],
    }
    expected = {
        "int": np.array([1, -(1 << 63)]),
        "unsigned": np.array([1, (1 << 64) - 1], np.uint64),
        "float": np.array([0.1, -np.inf]),
        "bool": np.array([True, False]),
        "text": objects("", "é\0😀"),
        "array_of_text": objects("a", "bc"),
        "bytes": objects(b"\0\xff\0", b""),
        "maybe": objects(None, np.float64(2.5)),
        "none": objects(None, None),
        "list": objects(np.array([1, 2]), np.array([3, 4])),
        "lists": objects([np.array([1.5]), np.array([])], []),
        "chat": objects([{"role": "user", "text": "hi"}], []),
    }
    assert_same(round_trip(daemon, stream, columns), expected)
    # What was read can be written again.
    assert_same(round_trip(daemon, stream, expected)["text"], objects(*columns["text"] * 2))


def test_an_integer_that_a_float_would_round_is_refused(daemon, stream):
    with daemon.writer(stream) as writer:
        for column in ([(1 << 60) + 1, 0.5], [(1 << 63) + 1, -1], [np.int64((1 << 60) + 1), np.float32(1)]):
            with pytest.raises(rolloutd.ColumnError, match=r"'x'.*the integer"):
                writer.write({"x": column})
        writer.write({"x": [0.5]})
        with pytest.raises(rolloutd.ColumnError, match="float64 cannot hold"):
            writer.write({"x": np.array([(1 << 60) + 1])})


def test_a_first_reward_of_zero_does_not_make_the_column_an_integer(daemon, stream):
    samples = [{"rewards": 0, "value": 0}, {"rewards": 0.5, "value": 0.5}]
    got = appended(daemon, stream, samples, columns={"value": "float32"})
    assert_same(got, {"rewards": np.array([0, 0.5]), "value": np.array([0, 0.5], np.float32)})


def test_declared_columns(daemon, stream):
    declared = {
        "pose": ("float32", (2,)),
        "points": Column("int16", (2,), ragged=True),
        "depth": Column("uint8", (2, 2), optional=True),
        "scan": Column(cell=True),
        "obs": {"goal": Column(str, optional=True)},
        "note": "json",
    }
    first = {"pose": [1, 2], "points": [], "scan": np.ones(3), "obs": {"x": 1}, "note": [1, "a"]}
    second = first | {"points": [[1, 2]], "depth": np.eye(2), "obs": {"x": 2, "goal": "up"}, "note": None}
    expected = {
        "pose": np.array([[1, 2]] * 2, np.float32),
        "points": objects(np.zeros((0, 2), np.int16), np.array([[1, 2]], np.int16)),
        "scan": np.ones((2, 3)),
        "obs": {"x": np.array([1, 2]), "goal": objects(None, "up")},
        "note": objects([1, "a"], None),
        "depth": objects(None, np.eye(2, dtype=np.uint8)),
    }
    assert_same(appended(daemon, stream, [first, second], columns=declared), expected)
    assert pl.read_parquet(daemon.output / stream).schema["scan"] == pl.Binary


@pytest.mark.parametrize("declared", ["float33", object, ("int8", (None,)), "datetime64[s]"])
def test_a_bad_declaration_names_its_column(daemon, stream, declared):
    with pytest.raises(rolloutd.UsageError, match=r"columns\['obs.x'\]"):
        daemon.writer(stream, columns={"obs": {"x": declared}})


def test_language_model_rollouts(daemon, stream):
    tokens = [np.array(row, np.int32) for row in ([], [5, 6, 7], [8])]
    logprobs = [np.array(row, np.float32) for row in ([], [-0.1, -2, -np.inf], [0])]
    samples = [
        {"prompt": "2+2?", "tokens": t, "logprobs": p, "rewards": len(t)} for t, p in zip(tokens, logprobs, strict=True)
    ]
    got = appended(daemon, stream, samples, columns=dict.fromkeys(["tokens", "logprobs"], Column(ragged=True)))
    assert_same((got["tokens"], got["logprobs"]), (objects(*tokens), objects(*logprobs)))
    query = f"SELECT prompt, tokens, rewards FROM '{daemon.output / stream}/*.parquet'"
    assert duckdb.sql(query).fetchall() == [("2+2?", [], 0), ("2+2?", [5, 6, 7], 3), ("2+2?", [8], 1)]


def test_a_first_list_that_is_empty_asks_for_a_declaration(daemon, stream):
    with (
        daemon.writer(stream) as writer,
        pytest.raises(rolloutd.ColumnError, match=r"'tokens' has no value.*ragged=True"),
    ):
        writer.append({"tokens": []})


def test_infos_keep_changing_keys_and_an_unstorable_value_warns_once_a_key(daemon, stream):
    class Sim:
        def __repr__(self):
            return "<sim>"

    infos = [{}, {0: "int", "0": "text"}, {"a": {"b": (np.float32("nan"), np.arange(2))}}, None]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = appended(daemon, stream, [{"infos": i} for i in [*infos, *[{"sim": Sim(), "lives": 3}] * 3]])
    assert_same(list(got["infos"]), [*infos, *[{"sim": "<sim>", "lives": 3}] * 3])
    assert ["'infos.sim' holds a Sim" in str(warning.message) for warning in caught] == [True]
    query = (
        f"SELECT count(*) FILTER (infos IS NULL), sum((infos->>'lives')::INT) FROM '{daemon.output / stream}/*.parquet'"
    )
    assert duckdb.sql(query).fetchall() == [(1, 9)]


def test_a_space_gives_the_type_unless_the_values_would_not_fit(daemon, stream):
    box = spaces.Box(-1, 1, (2,), np.float32)
    sample = {"obs": [0, 1], "actions": np.array([0.1, 0.2])}
    got = appended(daemon, stream, [sample], observation_space=box, action_space=box)
    assert_same(got, {"obs": np.array([[0, 1]], np.float32), "actions": np.array([[0.1, 0.2]])})


def test_the_samples_of_a_custom_space_are_recorded(daemon, stream):
    class Molecules(spaces.Space):
        pass

    samples = [{"obs": {"smiles": "CC", "charge": np.ones(2)}}]
    got = appended(daemon, stream, samples, observation_space=Molecules())
    assert_same(got, {"obs": {"smiles": objects("CC"), "charge": np.ones((1, 2))}})
    assert "Molecules" in repr(daemon.dataset(stream).observation_space)


def as_stored(space, value):
    """A sample as the contract says that it comes back: a sequence of arrays is one array."""
    match kind_of(space):
        case "dict" | "flex_dict":
            return {key: as_stored(space[key], item) for key, item in value.items()}
        case "tuple":
            return tuple(map(as_stored, space.spaces, value))
        case "one_of":
            return np.int64(value[0]), as_stored(space.spaces[value[0]], value[1])
        case "graph":
            edges = None if value.edges is None else as_stacked(space.edge_space, value.edges)
            return value._replace(nodes=as_stacked(space.node_space, value.nodes), edges=edges)
        case "sequence" if space.stack:
            return as_stacked(space.feature_space, value)
        case "sequence" | "repeated":
            item = space.feature_space if kind_of(space) == "sequence" else space.child_space
            if item.shape is not None:
                return np.array(value, item.dtype).reshape(len(value), *item.shape)
            return type(value)(as_stored(item, one) for one in value)
        case "text":
            return value
    return np.asarray(value, space.dtype)[()]


def as_stacked(space, values):
    if kind_of(space) in ("dict", "flex_dict") and isinstance(values, dict):
        return {key: as_stacked(space[key], column) for key, column in values.items()}
    if kind_of(space) == "tuple":
        return tuple(map(as_stacked, space.spaces, values))
    if space.shape is not None:
        return np.asarray(values, space.dtype)
    return objects(*(as_stored(space, value) for value in values))


_examples = itertools.count()


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=HealthCheck, phases=[Phase.generate])
@given(space=generated.spaces(), seed=st.integers(0, 1000), prefix=st.sampled_from(["ten", "sparse", "json"]))
def test_samples_of_any_space_come_back_through_a_real_daemon(daemon, space, seed, prefix):
    stream = f"{prefix}/space-{next(_examples)}"
    space.seed(seed)
    values = [space.sample() for _ in range(13)]
    with daemon.writer(stream, observation_space=space) as writer:
        for obs, new_obs in itertools.pairwise(values[:5]):
            writer.append({"obs": obs, "new_obs": new_obs, "t": 0})
        writer.write({"obs": values[4:-1], "new_obs": values[5:], "t": [0] * 8})
    dataset = daemon.dataset(stream)
    columns = dataset.read()
    generated.assert_same_space(dataset.observation_space, space)
    for name, expected in (("obs", values[:-1]), ("new_obs", values[1:])):
        assert_same([select(columns[name], row) for row in range(12)], [as_stored(space, v) for v in expected])
    if prefix != "json":
        assert duckdb.sql(f"SELECT * FROM '{daemon.output / stream}/*.parquet'").to_arrow_table().num_rows == 12
