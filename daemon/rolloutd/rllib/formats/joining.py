"""Short lines as one record, since checking and encoding a record costs the same for one row as for hundreds.

Records that are not alike raise `ValueError` here, and the caller then takes them one by one.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np

from rolloutd.columns.encode import INFO_COLUMNS
from rolloutd.columns.numbers import NUMERIC_KINDS
from rolloutd.rllib.formats import values
from rolloutd.rllib.formats.entries import Entry, Problem, RllibRecord

_LINES = 128
_SHORT_LINE_BYTES = 32 << 10
_MAX_UNPACKED_BYTES = 16 << 20


def joined(entries: Iterable[Entry | Problem]) -> Iterator[Entry | Problem]:
    """The entries, with one for each run of short lines."""
    for block, members in groupby(entries, _block):
        if block is None:
            yield from members
            continue
        lines = [entry for entry in members if isinstance(entry, Entry)]
        first, texts = lines[0], [text for line in lines for text in line.lines]
        whole = Entry(first.start, lines[-1].stop, first.where, partial(_decode, lines), texts, lines.__iter__)
        yield whole if len(lines) > 1 else first


def _block(entry: Entry | Problem) -> int | None:
    """Line numbers decide the runs, so that every pass makes the same ones, wherever it starts."""
    if isinstance(entry, Problem) or len(entry.lines[0]) > _SHORT_LINE_BYTES:
        return None
    return (entry.start.number - 1) // _LINES


def _decode(lines: Sequence[Entry], unwanted: Collection[str]) -> RllibRecord:
    budget = values.UnpackBudget(_MAX_UNPACKED_BYTES)
    by_policy: dict[str, list[dict[str, Any]]] = {}
    for line in lines:
        for policy, raw in line.decode(unwanted).policies.items():
            columns = {name: values.unpack_column(raw[name], budget) for name in raw if name not in unwanted}
            for name in INFO_COLUMNS:
                if isinstance(columns.get(name), np.ndarray):
                    columns[name] = list(columns[name])
            by_policy.setdefault(policy, []).append(columns)
    _require(all(len(records) == len(lines) for records in by_policy.values()))
    return RllibRecord({policy: _join_records(records) for policy, records in by_policy.items()})


def _join_records(records: list[dict[str, Any]]) -> Any:
    lengths: set[tuple[int, ...]] = set()
    columns = _join(records, lengths)
    _require(len(lengths) == 1 and all(lengths.pop()))
    return columns


def _join(parts: list[Any], lengths: set[tuple[int, ...]]) -> Any:
    """One column from each record's part of it. For each array or list, `lengths` gets the rows of all parts."""
    first = parts[0]
    _require(len(set(map(type, parts))) == 1)
    if isinstance(first, Mapping):
        _require(all(part.keys() == first.keys() for part in parts))
        return {key: _join([part[key] for part in parts], lengths) for key in first}
    if isinstance(first, tuple):
        return tuple(_join(list(inner), lengths) for inner in zip(*parts, strict=True))
    lengths.add(tuple(map(len, parts)))
    if isinstance(first, np.ndarray):
        _require(first.dtype.kind in NUMERIC_KINDS)
        return np.concatenate(parts, casting="no")
    _require(
        isinstance(first, list) and not any(len(part) > 1 and values.may_be_tuple(part, len(part)) for part in parts)
    )
    return list(chain.from_iterable(parts))


def _require(is_alike: bool) -> None:
    if not is_alike:
        raise ValueError("the records are not alike")
