"""How each episode went, as a few numbers, for datasets with too many episodes to hold an object for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutd.columns.decode import decode
from rolloutd.columns.layout import WRITTEN_AT, Array, Bytes, Node, Text
from rolloutd.dataset.modules import AGENT, ENV_STEP
from rolloutd.dataset.scanning import scan
from rolloutd.dataset.table import EPISODE, Table

_END_FLAGS = ("terminateds", "truncateds", "dones")
# How the rows of one agent's episode add up. `first` and `last` are row numbers in the table.
_TOTALS = {"rows": "sum", "reward": "sum", "ended": "any", "step": "max", "time": "max", "first": "min", "last": "max"}


@dataclass(frozen=True)
class Outcomes:
    """A value an episode, in the order in which they ended. They mean what those of `Episodes` do."""

    ids: NDArray[Any]
    rows: NDArray[np.int64]
    lengths: NDArray[np.int64]
    returns: NDArray[np.float64]
    finished: NDArray[np.bool_]
    written_at: NDArray[np.int64]
    first_row: NDArray[np.int64]
    last_row: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.ids)

    def only(self, chosen: NDArray[Any]) -> "Outcomes":
        return Outcomes(*(getattr(self, field.name)[chosen] for field in fields(self)))

    def comparable(self) -> "Outcomes":
        """The finished episodes, since a part of one would drag statistics down; or all, where none is."""
        return self.only(self.finished) if self.finished.any() else self


def has_episodes(table: Table) -> bool:
    return is_id(table.layout.nodes().get(EPISODE))


def has_rewards(table: Table) -> bool:
    return _is_number(table.layout.nodes().get("rewards"))


def is_id(node: Node | None) -> bool:
    return isinstance(node, Text | Bytes) or (isinstance(node, Array) and not node.shape and _is_number(node))


def _is_number(node: Node | None) -> bool:
    return isinstance(node, Array) and np.dtype(node.dtype).kind in "biuf"


def tally(name: str, table: Table, advance: Callable[[float], None]) -> pa.Table:
    """The totals of each agent's part in each episode. `advance` is told of the rows that have been read."""
    nodes = table.layout.nodes()
    wanted = [column for column in ("rewards", ENV_STEP, WRITTEN_AT, *_END_FLAGS) if _is_number(nodes.get(column))]
    wanted += [column for column in (EPISODE, AGENT) if is_id(nodes.get(column))]
    parts, done = [], 0
    for columns in scan(table.chunks, wanted, decode):
        steps = _steps(columns, name, done)
        parts.append(_merge(steps, ["id", "agent"], _TOTALS))
        done += len(steps)
        advance(len(steps))
        # Interleaved episodes are in many parts each. Merging at each doubling keeps both memory and time linear.
        if len(parts) > 64 and sum(map(len, parts)) > 2 * len(parts[0]):
            parts = [_merge(pa.concat_tables(parts), ["id", "agent"], _TOTALS)]
    return _merge(pa.concat_tables(parts), ["id", "agent"], _TOTALS)


def outcomes(tallies: Sequence[pa.Table]) -> Outcomes:
    """The episodes of one table, or of several modules together."""
    if len({part["id"].type for part in tallies}) > 1:
        tallies = [part.set_column(0, "id", _as_text(part["id"].to_numpy())) for part in tallies]
    agents = _merge(pa.concat_tables(tallies), ["id", "agent"], _TOTALS) if len(tallies) > 1 else tallies[0]
    episodes = _merge(agents, ["id"], _TOTALS | {"ended": "all"}).sort_by(
        [("time", "ascending"), ("last", "ascending")]
    )
    ids, rows, reward, ended, step, time, first, last = (column.to_numpy() for column in episodes.columns)
    return Outcomes(ids, rows, np.where(step >= 0, step + 1, rows), reward, ended, time, first, last)


def _steps(columns: dict[str, Any], table: str, first_row: int) -> pa.Table:
    ids = columns[EPISODE]
    rows = len(ids)

    def by_row(how: np.ufunc, name: str, default: Any, dtype: Any) -> Any:
        if name not in columns:
            return np.full(rows, default, dtype)
        with np.errstate(all="ignore"):
            return how.reduce(columns[name].reshape(rows, -1).astype(dtype), axis=1, initial=default)

    numbers = np.arange(first_row, first_row + rows)
    return pa.table(
        {
            "id": ids.astype(float) if ids.dtype.kind == "f" else ids,
            # Modules whose rows name no agent are an agent each.
            "agent": _as_text(columns[AGENT]) if AGENT in columns else pa.repeat(table, rows),
            "rows": np.ones(rows, np.int64),
            "reward": by_row(np.add, "rewards", 0.0, float),
            "ended": np.any([by_row(np.logical_or, name, False, bool) for name in _END_FLAGS], axis=0),
            "step": by_row(np.maximum, ENV_STEP, -1, np.int64),
            "time": columns[WRITTEN_AT],
            "first": numbers,
            "last": numbers,
        }
    )


def _as_text(values: NDArray[Any]) -> pa.Array:
    return pa.array(map(str, values.tolist()), pa.string())


def _merge(parts: pa.Table, keys: list[str], totals: dict[str, str]) -> pa.Table:
    merged = parts.group_by(keys, use_threads=False).aggregate(list(totals.items()))
    return merged.select([*keys, *(f"{name}_{how}" for name, how in totals.items())]).rename_columns([*keys, *totals])
