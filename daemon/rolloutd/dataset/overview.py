"""Labels and runs' metadata as Arrow columns, for pandas and SQL."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from rolloutd.columns import tagged


def columns(prefix: str, entries: Sequence[Mapping[str, Any]]) -> dict[str, pa.Array]:
    """A column for each key, which is null where an entry lacks it. A key inside a dict has its dotted path."""
    flat = [dict(_flattened(entry, prefix)) for entry in entries]
    return {name: column([entry.get(name) for entry in flat]) for name in sorted(set().union(*flat))}


def _flattened(values: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def column(values: list[Any]) -> pa.Array:
    """Values that no one Arrow type holds become JSON text."""
    kinds = {type(value) for value in values if value is not None}
    # Arrow would take True for 1.0 beside floats, and text for bytes beside those.
    for own in (None, pa.uint64()) if len(kinds) <= 1 or kinds == {int, float} else ():
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(values, own)
    return pa.array([None if value is None else tagged.dumps(value).decode() for value in values], pa.string())
