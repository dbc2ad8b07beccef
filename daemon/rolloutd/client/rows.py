"""Single samples, queued as bare tuples and laid out as columns only when many are sent together.

A step of a cheap environment takes a few microseconds, so whatever is done once a sample shows.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from operator import is_not
from typing import Any

import numpy as np

from rolloutd import names
from rolloutd.client.outbox import BUFFER_OVERHEAD, Outbox, Row
from rolloutd.client.packing import ELIDE_BYTES, Piece
from rolloutd.columns import sparse
from rolloutd.columns.batch import LENGTH, MAX_ROWS
from rolloutd.columns.encode import TableEncoder
from rolloutd.columns.layout import Array, Json, Layout

_TRANSITION = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds", "eps_id", "t", "new_obs_missing")
_SCALARS = {"rewards": "float64", "eps_id": "int64", "t": "int64"} | dict.fromkeys(
    ("terminateds", "truncateds", "new_obs_missing"), "bool"
)
_INFOS = ("infos", "reset_infos")


class Samples:
    """Rows of `append`: the key, and then the sample's buffers."""

    def __init__(self, outbox: Outbox, table: str, layout: Layout) -> None:
        self.layout = layout
        self.key = outbox.register(table, self._pieces)

    def _pieces(self, rows: Sequence[Row], batch_size: int, written_at: int) -> Iterator[Piece]:
        buffers = [b"".join(parts) for parts in list(zip(*rows, strict=True))[1:]]
        yield Piece(self.layout, self.layout, len(rows), buffers, sum(map(len, buffers)), written_at)


class Transitions:
    """Rows of a recorder whose observations and actions are plain arrays or numbers, and who has checked them.

    A row is the key; `obs` as bytes; the action; the reward; `new_obs` as bytes, which may be the very object that is
    the next row's `obs`; the two end flags; `eps_id`; `t`; and the two infos as JSON, empty for none.
    """

    def __init__(self, outbox: Outbox, encoder: TableEncoder, obs: Array, action: Array) -> None:
        self._layout = encoder.layout
        self._encoder = encoder
        self._is_sparse = obs.nbytes >= ELIDE_BYTES
        self.key = outbox.register(names.MAIN, self._pieces)
        self.put = outbox.put_row
        self.cost = obs.nbytes + action.nbytes + 2 * BUFFER_OVERHEAD
        self._fixed_size = 2 * obs.nbytes + action.nbytes + 2 * BUFFER_OVERHEAD
        self.obs_dtype, self.obs_shape = np.dtype(obs.dtype), obs.shape
        self.action_dtype, self.action_shape = np.dtype(action.dtype), action.shape

    @classmethod
    def of(cls, outbox: Outbox, encoder: TableEncoder) -> "Transitions | None":
        """None unless the table has just a recorder's own columns, of their usual types."""
        nodes = encoder.layout.nodes()
        obs, action = nodes.get("obs"), nodes.get("actions")
        is_usual = (
            tuple(nodes) in (_TRANSITION, (*_TRANSITION, *_INFOS))
            and all(nodes[name] == Array(dtype) for name, dtype in _SCALARS.items())
            and all(isinstance(nodes.get(name, Json()), Json) for name in _INFOS)
            and obs == nodes["new_obs"]
        )
        if is_usual and isinstance(obs, Array) and isinstance(action, Array) and obs.size and action.size:
            return cls(outbox, encoder, obs, action)
        return None

    def encode_info(self, column: str, info: Any) -> bytes:
        out: list[bytes] = []
        self._encoder.fields[column].row(info, out)
        return out[1]

    def _pieces(self, rows: Sequence[Row], batch_size: int, written_at: int) -> Iterator[Piece]:
        _, obs, actions, rewards, new_obs, terminated, truncated, ids, steps, *infos = zip(*rows, strict=True)
        count, texts = len(rows), [b"".join(column) for column in infos]
        size = count * self._fixed_size + sum(map(len, texts))
        if count > 1 and (size > batch_size or count > MAX_ROWS):
            step = max(1, min(MAX_ROWS, count * batch_size // size))
            for start in range(0, count, step):
                yield from self._pieces(rows[start : start + step], batch_size, written_at)
            return
        form: Layout = sparse.sparse_form(self._layout) if self._is_sparse else self._layout
        buffers = [b"".join(obs), _packed(actions, self.action_dtype), _packed(rewards, np.float64)]
        if self._is_sparse:
            stored = bytes(map(is_not, new_obs, (*obs[1:], None)))
            buffers += (stored, b"".join(compress(new_obs, stored)))
        else:
            buffers.append(b"".join(new_obs))
        buffers += (
            _packed(terminated, bool),
            _packed(truncated, bool),
            _packed(ids, np.int64),
            _packed(steps, np.int64),
        )
        buffers.append(bytes(count))
        for column, text in zip(infos, texts, strict=True) if _INFOS[0] in self._encoder.fields else ():
            buffers += (_packed(list(map(len, column)), LENGTH) if text else bytes(count * LENGTH.itemsize), text)
        yield Piece(self._layout, form, count, buffers, sum(map(len, buffers)), written_at)


def _packed(values: Sequence[Any], dtype: Any) -> bytes:
    if isinstance(values[0], np.ndarray):
        return np.array(values, dtype).tobytes()
    return np.fromiter(values, dtype, len(values)).tobytes()
