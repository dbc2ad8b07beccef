"""What a step's columns mean: when an episode has ended, which episode a row is in, and an episode's totals.

The functions take columns as `decode` gives them. A new end flag is one more name in one of the three tuples below.
"""

import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import trees
from rolloutd.columns.layout import RUN_ID, WRITTEN_AT, Array, Bytes, Json, Node, Optional, Text

EPISODE, AGENT, STEP, ENV_STEP, REWARDS = "eps_id", "agent_id", "t", "env_t", "rewards"
# This column is set in a row whose `new_obs` is not a real observation.
NEW_OBS_MISSING = "new_obs_missing"

# Recorders and exports write these two flags. `write_rollout` numbers episodes by them alone: by any other flag it
# would add `eps_id` and `t` to streams that already exist without them.
TERMINATEDS, TRUNCATEDS = STANDARD_FLAGS = ("terminateds", "truncateds")

TERMINATION_FLAGS = (TERMINATEDS, "terminated", "terminations")
TRUNCATION_FLAGS = (TRUNCATEDS, "truncated", "truncations")
# These say that an episode has ended, but not how.
DONE_FLAGS = ("dones", "done")
END_FLAGS = (*TERMINATION_FLAGS, *TRUNCATION_FLAGS, *DONE_FLAGS)

_LIKE_A_FLAG = re.compile(
    r"(is_|next_)?(terminal|terminat(ed|ion)|truncat(ed|ion)|done|time_?out)s?|(is|episode)_(start|first|end|last)s?",
    re.IGNORECASE,
)

Mask: TypeAlias = NDArray[np.bool_]
# An array for each name in `_REDUCERS` that the data has. An entry stands for one row, or for several added up.
Totals: TypeAlias = dict[str, NDArray[Any]]

_REDUCERS: dict[str, np.ufunc] = {
    "rows": np.add,
    "ended": np.logical_or,
    "finished": np.logical_and,
    "has_holes": np.logical_or,
    "first_row": np.minimum,
    "last_row": np.maximum,
    "first_steps": np.add,
    "numbered_rows": np.add,
    "first_end": np.minimum,
    REWARDS: np.add,
    STEP: np.maximum,
    ENV_STEP: np.maximum,
    WRITTEN_AT: np.maximum,
    RUN_ID: np.maximum,
}
# The columns that go into totals, each with the value that stands for none.
_NEUTRAL = {REWARDS: 0.0, STEP: -1, ENV_STEP: -1, WRITTEN_AT: 0, RUN_ID: 0}


class Ends(NamedTuple):
    """How each row ends its episode. A step can both terminate and truncate it."""

    terminated: Mask
    truncated: Mask

    @property
    def ended(self) -> Mask:
        return self.terminated | self.truncated


def ends(columns: Mapping[str, Any], rows: int) -> Ends:
    """A done flag means termination, unless the row is truncated or has a termination flag that is not set."""
    columns = _flags(columns, rows)
    terminated, truncated, done = (
        any_set(columns, names, rows) for names in (TERMINATION_FLAGS, TRUNCATION_FLAGS, DONE_FLAGS)
    )
    if done.any():
        says_how = np.any([_has_number(columns.get(name), rows) for name in TERMINATION_FLAGS], axis=0)
        terminated |= done & ~truncated & ~says_how
    return Ends(terminated, truncated | (done & ~terminated))


def _flags(columns: Mapping[str, Any], rows: int) -> Mapping[str, Any]:
    """The end flags. Beside both standard flags, a name such as `done` is the user's own, as it was in version 1.

    That is decided row by row, since a stream that evolves can go from one set of flags to another.
    """
    flags = {name: columns[name] for name in END_FLAGS if name in columns}
    if others := [name for name in flags if name not in (*STANDARD_FLAGS, "dones")]:
        has_standard = np.all([_has_number(columns.get(name), rows) for name in STANDARD_FLAGS], axis=0)
        for name in others if has_standard.any() else ():
            is_known = _has_number(flags[name], rows) & ~has_standard
            flags[name] = np.where(is_known, any_set(flags, [name], rows).astype(object), np.array(None))
    return flags


def present(column: NDArray[Any]) -> Mask:
    """The rows that are not None."""
    if column.dtype != object:
        return np.ones(len(column), bool)
    return np.fromiter((value is not None for value in column), bool, len(column))


def _has_number(column: Any, rows: int) -> Mask:
    return present(column) if _is_numeric(column) else np.zeros(rows, bool)


def any_set(columns: Mapping[str, Any], names: Iterable[str], rows: int) -> Mask:
    """The rows in which one of these columns is not zero. A column that is absent or holds no numbers is never set."""
    result = np.zeros(rows, bool)
    for name in names:
        if _is_numeric(columns.get(name)):
            result |= _by_row(columns[name], np.logical_or, False)
    return result


def is_like_a_flag(name: object) -> bool:
    """Whether a column is an end flag, or has a name that other libraries give to one."""
    return name in END_FLAGS or bool(_LIKE_A_FLAG.fullmatch(str(name)))


def flag_warning(columns: Mapping[str, Any]) -> str | None:
    """What to tell the user of columns that look like end flags and that `ends` ignores. None if all is clear."""
    used = {name for name in END_FLAGS if _is_numeric(columns.get(name))}
    has_both = not used.isdisjoint(TERMINATION_FLAGS) and not used.isdisjoint(TRUNCATION_FLAGS)
    ignored = [n for n in columns if n not in used and (n in END_FLAGS or (is_like_a_flag(n) and not has_both))]
    # An episode's start follows from the end of the one before.
    ignored = [name for name in ignored if not (used and re.search("start|first", name, re.IGNORECASE))]
    if not ignored:
        return None
    return (
        f"the columns {ignored} look like end flags, but they end no episode here; record a bool named "
        f"{TERMINATEDS!r} or {TRUNCATEDS!r} that is set on an episode's last step"
    )


def holds_numbers(node: Node | None) -> bool:
    """Whether a column has real numbers of a fixed shape, in all rows or in some."""
    node = node.item if isinstance(node, Optional) else node
    return isinstance(node, Array) and np.dtype(node.dtype).kind in "biuf"


def holds_ids(node: Node | None) -> bool:
    """Whether a column has at most one number or text a row."""
    node = node.item if isinstance(node, Optional) else node
    if isinstance(node, Array):
        return node.size == 1 and holds_numbers(node)
    return isinstance(node, Json | Text | Bytes)


def label_id_kinds(node: Node | None) -> set[str]:
    """Which of the two kinds of id that labels have, "integer" and "text", a column can hold."""
    node = node.item if isinstance(node, Optional) else node
    kinds = {"integer": isinstance(node, Array | Json) and holds_ids(node), "text": isinstance(node, Text | Json)}
    return {kind for kind, is_held in kinds.items() if is_held}


def as_ids(column: NDArray[Any]) -> NDArray[Any]:
    """A column of one value a row as a flat array, whose `tolist` gives values that hash and compare exactly."""
    if column.dtype != object:
        return column.reshape(len(column))
    return np.fromiter(map(as_id, column), object, len(column))


def as_id(value: Any) -> Any:
    """One id as Python's own value, since NumPy may compare integers of two types as floats."""
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        return value.item()
    return value if isinstance(value, Hashable) else repr(value)


def concat_ids(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """The ids of all parts, as Python's objects where NumPy's common type would change some."""
    kinds = {part.dtype.kind for part in parts}
    return np.concatenate(parts, dtype=object if len(kinds) > 1 else None)


def numbered(ids: NDArray[Any]) -> NDArray[np.int64]:
    """A number for each id, from 0 and with no gaps, the same for equal ids."""
    if ids.dtype != object:
        return np.unique(ids, return_inverse=True)[1]
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in ids.tolist()], np.int64)


def group(ids: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The rows in an order that puts equal ids together, and where in that order each id's rows start."""
    keys = ids if ids.dtype.kind in "biu" else numbered(ids)
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    return order, np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))


class IdSet:
    """Ids to look for in columns. `np.isin` alone compares int64 with uint64 as floats, which merges large ids."""

    def __init__(self, ids: Iterable[Any]) -> None:
        self._ids = set(map(as_id, ids))
        self._by_dtype: dict[np.dtype[Any], NDArray[Any]] = {}

    def __len__(self) -> int:
        return len(self._ids)

    @cached_property
    def kinds(self) -> set[str]:
        """As `label_id_kinds` names them."""
        return {"text" if isinstance(one, str) else "integer" for one in self._ids}

    def matches(self, column: NDArray[Any]) -> Mask:
        """Which rows hold one of the ids."""
        ids = as_ids(column)
        if ids.dtype.kind not in "iu":
            return np.fromiter((value in self._ids for value in ids.tolist()), bool, len(ids))
        if ids.dtype not in self._by_dtype:
            low, high = np.iinfo(ids.dtype).min, np.iinfo(ids.dtype).max
            possible = [int(n) for n in self._ids if isinstance(n, int | float) and low <= n <= high and n == int(n)]
            self._by_dtype[ids.dtype] = np.array(possible, ids.dtype)
        return np.isin(ids, self._by_dtype[ids.dtype])


def row_totals(columns: Mapping[str, Any], rows: int) -> Totals:
    """What each row adds to its episode. A row's reward is the sum of its values."""
    with np.errstate(all="ignore"):
        return {"ended": any_set(_flags(columns, rows), END_FLAGS, rows)} | {
            name: _by_row(columns[name], _REDUCERS[name], neutral)
            for name, neutral in _NEUTRAL.items()
            if _is_numeric(columns.get(name))
        }


def add_up(totals: Totals, starts: NDArray[np.int64]) -> Totals:
    """An entry for each run of entries that begins at one of `starts`. An id is taken from the run's first entry."""
    with np.errstate(all="ignore"):
        return {
            name: _REDUCERS[name].reduceat(values, starts) if name in _REDUCERS else values[starts]
            for name, values in totals.items()
        }


def agent_totals(columns: Mapping[str, Any], first_row: int) -> Totals:
    """An entry for each agent's part of each episode in these rows, which are numbered from `first_row`."""
    rows = len(columns[EPISODE])
    numbers = np.arange(first_row, first_row + rows)
    totals = {name: as_ids(columns[name]) for name in (EPISODE, AGENT) if name in columns}
    totals |= {"rows": np.ones(rows, np.int64), "first_row": numbers, "last_row": numbers}
    totals |= row_totals(columns, rows)
    t = totals.get(STEP, np.full(rows, -1))
    totals |= {"first_steps": (t == 0).astype(np.int64), "numbered_rows": (t >= 0).astype(np.int64)}
    totals["first_end"] = np.where(totals["ended"], np.where(t >= 0, t, numbers), np.iinfo(np.int64).max)
    merged = merge([totals])
    return {name: np.full(len(merged[EPISODE]), neutral) for name, neutral in _NEUTRAL.items()} | merged


def reused_ids(agents: Totals) -> NDArray[Any]:
    """The ids in merged `agent_totals` that cannot be one episode's: a `t` repeats, or a step follows the end."""
    last = np.where(agents["numbered_rows"] > 0, agents[STEP], agents["last_row"])
    repeats = (agents["first_steps"] > 1) | (agents["numbered_rows"] > agents[STEP] + 1)
    ids = agents[EPISODE]
    return ids[(repeats | (agents["first_end"] < last)) & present(ids)]


def merge(parts: Sequence[Totals]) -> Totals:
    """One entry for all that have the same episode and, where they name one, the same agent."""
    totals = {name: concat_ids([part[name] for part in parts]) for name in parts[0]}
    keys = totals[EPISODE]
    order, starts = group(numbered(keys) * len(keys) + numbered(totals[AGENT]) if AGENT in totals else keys)
    in_order = trees.take(totals, order)
    return in_order if len(starts) == len(order) else add_up(in_order, starts)


@dataclass(frozen=True)
class Outcomes:
    """A value for each episode, in the order in which they ended. `RecordedEpisode` says what they mean."""

    ids: NDArray[Any]
    rows: NDArray[np.int64]
    lengths: NDArray[np.int64]
    returns: NDArray[np.float64]
    finished: Mask
    has_holes: Mask
    written_at: NDArray[np.int64]
    first_row: NDArray[np.int64]
    last_row: NDArray[np.int64]
    run_ids: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.ids)

    def only(self, chosen: NDArray[Any]) -> "Outcomes":
        return Outcomes(*(values[chosen] for values in vars(self).values()))

    @property
    def is_comparable(self) -> Mask:
        """The whole episodes, since a part of one would drag statistics down; or else the finished ones, or all."""
        choices = (self.finished & ~self.has_holes, self.finished)
        return next((chosen for chosen in choices if chosen.any()), np.ones(len(self), bool))

    def comparable(self) -> "Outcomes":
        return self.only(self.is_comparable)


def outcomes(tables: Sequence[Totals], dropped: Collection[int] = ()) -> Outcomes:
    """The episodes of one table, or of several modules together, from the merged totals of each.

    The `dropped` episodes have lost steps, whatever their `t` shows.
    """
    agents = merge(tables) if len(tables) > 1 else tables[0]
    verdicts = {"finished": agents["ended"], "has_holes": agents["rows"] <= agents[STEP]}
    whole = merge([{name: values for name, values in agents.items() if name != AGENT} | verdicts])
    if dropped:
        whole["has_holes"] = whole["has_holes"] | IdSet(dropped).matches(whole[EPISODE])
    lengths = np.where(whole[ENV_STEP] >= 0, whole[ENV_STEP] + 1, whole["rows"])
    rest = (whole[name] for name in (REWARDS, "finished", "has_holes", WRITTEN_AT, "first_row", "last_row", RUN_ID))
    found = Outcomes(whole[EPISODE], whole["rows"], lengths, *rest)
    return found.only(np.lexsort((found.last_row, found.written_at)))


def _is_numeric(column: Any) -> bool:
    if not isinstance(column, np.ndarray):
        return False
    if column.dtype != object:
        return column.dtype.kind in "biuf"
    return all(value is None or np.asarray(value).dtype.kind in "biuf" for value in column)


def _by_row(column: NDArray[Any], reducer: np.ufunc, neutral: Any) -> NDArray[Any]:
    """One value a row, of the type of `neutral`, which also stands for None."""
    dtype = np.asarray(neutral).dtype
    if column.dtype == object:
        cells = (np.asarray(neutral if value is None else value).astype(dtype) for value in column)
        return np.array([reducer.reduce(cell, axis=None, initial=neutral) for cell in cells], dtype)
    values = column.astype(dtype, copy=False)
    return values if values.ndim == 1 else reducer.reduce(values, axis=tuple(range(1, values.ndim)), initial=neutral)
