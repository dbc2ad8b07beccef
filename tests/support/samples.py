"""Rows that tell where they came from, and strict comparison of what comes back."""

import numpy as np

# Observations of this shape shrink as a game's frames do, so that writers send them as compressed pages.
IMAGE = (4, 64, 64)


def numbered(start, stop, source=0, shape=(4,)):
    """Transitions `start` to `stop` of a rollout in which every value follows from `source` and `index`."""
    index = np.arange(start, stop)

    def obs(steps):
        cells = np.arange(np.prod(shape, dtype=int)).reshape(shape) // (1024 if shape == IMAGE else 1)
        return (steps.reshape(-1, *[1] * len(shape)) * 7 + cells + source).astype(np.float32)

    return {"obs": obs(index), "new_obs": obs(index + 1), "index": index, "source": np.full(len(index), source)}


def assert_numbered(columns, counts, shape=(4,)):
    """`columns` holds exactly rows 0 to `counts[source]` of each source, each source's in order."""
    assert set(columns["source"].tolist()) == {source for source, count in counts.items() if count}
    for source, count in counts.items():
        own = columns["source"] == source
        expected = numbered(0, count, source, shape)
        assert_same({name: columns[name][own] for name in expected}, expected, f"source {source}")


def assert_numbered_in_parts(dataset, counts, shape):
    """The same for a dataset that is too large to read at once."""
    seen = dict.fromkeys(counts, 0)
    for columns in dataset.batches(1000, columns=list(numbered(0, 1))):
        for source in set(columns["source"].tolist()):
            own = columns["source"] == source
            expected = numbered(seen[source], seen[source] + own.sum(), source, shape)
            assert_same({name: columns[name][own] for name in expected}, expected, f"source {source}")
            seen[source] += own.sum()
    assert seen == counts


def assert_same(got, expected, path="value"):
    """The same types, dtypes, shapes, key order and bits."""
    assert type(got) is type(expected), f"{path}: {type(got)} is not {type(expected)}"
    if isinstance(expected, dict):
        assert list(got) == list(expected), f"{path}: the keys {list(got)} are not {list(expected)}"
        for key in expected:
            assert_same(got[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), f"{path}: {got!r} is not {expected!r}"
        if expected.dtype == object:
            assert_same(got.tolist(), expected.tolist(), path)
        elif got.tobytes() != expected.tobytes():
            np.testing.assert_array_equal(got, expected, err_msg=path)
            raise AssertionError(f"{path}: equal values with other bits")
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), f"{path}: {len(got)} items, not {len(expected)}"
        for index, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    else:
        assert repr(got) == repr(expected), f"{path}: {got!r} is not {expected!r}"
