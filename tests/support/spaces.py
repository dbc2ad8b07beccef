"""Generated spaces of every kind, and a comparison that misses none of their parameters."""

import inspect
import math

import numpy as np
from gymnasium import spaces as gym
from hypothesis import strategies as st

from rolloutd.columns.spaces.extra import Described, FlexDict, Repeated, Simplex

INTEGER_DTYPES = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOAT_DTYPES = ["float16", "float32", "float64"]
BOX_DTYPES = ["bool", *INTEGER_DTYPES, *FLOAT_DTYPES]

DISCRETE_TAKES_DTYPE = "dtype" in inspect.signature(gym.Discrete.__init__).parameters

_SMALL_SHAPES = st.lists(st.integers(1, 4), max_size=3).map(tuple)
_ZERO_SIZE_SHAPES = st.sampled_from([(0,), (0, 3), (2, 0)])
# On both sides of 1,024 elements, where an array becomes a byte cell.
_IMAGE_SHAPES = st.sampled_from([(31, 33), (32, 32), (1024,), (24, 24, 3), (4, 84, 84)])
_BOX_SHAPES = st.sampled_from([_SMALL_SHAPES] * 4 + [_ZERO_SIZE_SHAPES, _IMAGE_SHAPES]).flatmap(lambda s: s)
_KEYS = st.sampled_from(["z", "obs", "a", "B", "a.b", "ключ", "$tuple", "0", 0, 7, -1])


def spaces(max_leaves=6):
    """Spaces of every kind but custom ones, nested. Each can be seeded and sampled."""
    leaves = st.one_of(boxes(), _discretes(), _multi_discretes(), _multi_binaries(), _texts(), _simplexes(), _graphs())
    nested = st.recursive(leaves, _containers, max_leaves=max_leaves)
    # `recursive` alone seldom gives a bare leaf, which is what most environments have.
    return st.sampled_from([nested, nested, leaves]).flatmap(lambda strategy: strategy)


@st.composite
def boxes(draw, shapes=_BOX_SHAPES):
    shape, dtype = draw(shapes), np.dtype(draw(st.sampled_from(BOX_DTYPES)))
    if dtype.kind == "b":
        return gym.Box(0, 1, shape, dtype)
    least = 0 if dtype.kind == "u" else -100
    if draw(st.booleans()):
        low = draw(st.sampled_from([0, least] if dtype.kind == "u" else [0, least, -math.inf]))
        high = draw(st.sampled_from([1, 255] if dtype.kind == "u" else [1, 100, math.inf]))
        # gymnasium overflows when it samples an int64 that is unbounded above only.
        if dtype == np.int64 and high == math.inf:
            low = -math.inf
        return gym.Box(low, high, shape, dtype)
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    low, high = rng.uniform(least, 10, shape), rng.uniform(20, 100, shape)
    if dtype.kind == "f":
        low = np.where(rng.random(shape) < 0.2, -math.inf, low)
        high = np.where(rng.random(shape) < 0.2, math.inf, high)
    return gym.Box(np.array(low).astype(dtype), np.array(high).astype(dtype), shape, dtype)


@st.composite
def _discretes(draw):
    dtype = np.dtype(draw(st.sampled_from(INTEGER_DTYPES)) if DISCRETE_TAKES_DTYPE else "int64")
    n, start = draw(st.integers(1, 100)), draw(st.integers(0 if dtype.kind == "u" else -20, 20))
    return gym.Discrete(n, start=start, **({"dtype": dtype} if DISCRETE_TAKES_DTYPE else {}))


@st.composite
def _multi_discretes(draw):
    dtype = np.dtype(draw(st.sampled_from(INTEGER_DTYPES)))
    shape = draw(st.sampled_from([(1,), (3,), (2, 3), (70,)]))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    start = rng.integers(0 if dtype.kind == "u" else -5, 6, shape) if draw(st.booleans()) else None
    return gym.MultiDiscrete(rng.integers(1, 10, shape), dtype=dtype, start=start)


def _multi_binaries():
    return st.builds(gym.MultiBinary, st.integers(1, 5) | st.lists(st.integers(1, 3), min_size=1, max_size=3))


@st.composite
def _texts(draw):
    min_length = draw(st.integers(0, 3))
    charset = draw(st.sampled_from(["ab", "zyx 10", 'é"\\\n漢🙂']))
    return gym.Text(min_length + draw(st.integers(0, 8)), min_length=min_length, charset=charset)


@st.composite
def _simplexes(draw):
    shape = draw(st.sampled_from([(1,), (3,), (2, 4)]))
    weights = st.lists(st.floats(0.5, 5), min_size=shape[-1], max_size=shape[-1])
    return Simplex(shape, draw(st.none() | weights), draw(st.sampled_from(FLOAT_DTYPES)))


def _graphs():
    # The only features that gymnasium 1.1 allows.
    features = boxes(_SMALL_SHAPES) | _discretes()
    return st.builds(gym.Graph, features, st.none() | features)


def _containers(children):
    # As pairs, so that gymnasium leaves the keys unsorted.
    pairs = st.lists(st.tuples(_KEYS, children), max_size=3, unique_by=lambda pair: str(pair[0]))
    return st.one_of(
        st.builds(gym.Dict, pairs),
        st.builds(gym.Tuple, st.lists(children, max_size=3)),
        st.builds(gym.Sequence, children),
        st.builds(gym.Sequence, children, stack=st.just(True)),
        st.builds(gym.OneOf, st.lists(children, min_size=1, max_size=3)),
        st.builds(Repeated, children, st.integers(1, 4)),
        st.builds(FlexDict, pairs),
    )


_PARAMETERS = {
    gym.Box: ["low", "high", "bounded_below", "bounded_above"],
    gym.Discrete: ["n", "start"],
    gym.MultiDiscrete: ["nvec", "start"],
    gym.MultiBinary: ["n"],
    gym.Text: ["min_length", "max_length", "character_list"],
    gym.Dict: ["spaces", "sort_keys"],
    gym.Tuple: ["spaces"],
    gym.Sequence: ["feature_space", "stack"],
    gym.Graph: ["node_space", "edge_space"],
    gym.OneOf: ["spaces"],
    Simplex: ["dim", "concentration"],
    Repeated: ["child_space", "max_len"],
    FlexDict: ["spaces", "sort_keys"],
    Described: ["class_name", "text"],
}


def assert_same_space(a, b, where="space"):
    """Stricter than `==`, which ignores key order, charset order and boundedness, and rounds bounds."""
    assert type(a) is type(b), f"{where}: {a!r} is not of the class of {b!r}"
    for name in ["shape", "dtype", *_PARAMETERS[type(a)]]:
        # Only newer releases of gymnasium have `sort_keys`.
        default = [True] if name == "sort_keys" else []
        _assert_same(getattr(a, name, *default), getattr(b, name, *default), f"{where}.{name}")


def _assert_same(a, b, where):
    message = f"{where}: {a!r} differs from {b!r}"
    if isinstance(a, gym.Space):
        assert_same_space(a, b, where)
    elif isinstance(a, np.ndarray | np.generic):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), message
    elif isinstance(a, dict):
        _assert_same(tuple(a), tuple(b), f"{where} keys")
        for key in a:
            _assert_same(a[key], b[key], f"{where}[{key!r}]")
    elif isinstance(a, tuple):
        assert isinstance(b, tuple), message
        assert len(a) == len(b), message
        for index, pair in enumerate(zip(a, b, strict=True)):
            _assert_same(*pair, f"{where}[{index}]")
    else:
        assert (type(a), a) == (type(b), b), message
