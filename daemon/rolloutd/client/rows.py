"""Single samples, queued as bare tuples or bytes, and laid out as columns only when many are sent together.

A step of a cheap environment takes a few microseconds, so any work that is done for each sample slows it noticeably.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import compress
from operator import is_not
from typing import Any

import numpy as np

from rolloutd import names
from rolloutd.client.outbox import BUFFER_OVERHEAD, Outbox, Row
from rolloutd.client.packing import ELIDE_BYTES, QueuedRows, widened
from rolloutd.columns import sparse
from rolloutd.columns.batch import LENGTH, MAX_ROWS
from rolloutd.columns.encode import TableEncoder
from rolloutd.columns.layout import Array, Field, Json, Layout, Struct, holds

TRANSITION = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds", "eps_id", "t", "new_obs_missing")
_SCALARS = {"rewards": "float64", "eps_id": "int64", "t": "int64"} | dict.fromkeys(
    ("terminateds", "truncateds", "new_obs_missing"), "bool"
)
_INFOS = ("infos", "reset_infos")
# Up to this size, a second copy of an observation costs less than a tuple, which the garbage collector tracks.
_MAX_PACKED_OBS = 512


class SampleRows:
    """The row format of `append`: the key, and then the sample's buffers."""

    def __init__(self, outbox: Outbox, table: str, layout: Layout) -> None:
        self.layout = layout
        self.key = outbox.register(table, self._convert)

    def _convert(self, rows: Sequence[Row], batch_size: int, written_at: int) -> Iterator[QueuedRows]:
        buffers = [b"".join(parts) for parts in list(zip(*rows, strict=True))[1:]]
        yield QueuedRows(self.layout, self.layout, len(rows), buffers, sum(map(len, buffers)), written_at)


class TransitionRows:
    """The row format of a recorder whose observations and actions are plain arrays or numbers. Nothing is checked here.

    A row is the key; `obs` as bytes; the action, as an integer if `has_int_actions` and else as bytes; the reward;
    `new_obs` as bytes, which may be the very object that is the next row's `obs`; the two end flags; `eps_id`; `t`; and
    the two infos as JSON, empty for none. With no infos, it may also be what `pack` makes of the rest.
    """

    def __init__(self, outbox: Outbox, encoder: TableEncoder, layout: Layout, obs: Array, action: Array) -> None:
        self._layout = layout
        self._encoder = encoder
        self.encode_info = encoder.encode_info
        self._info_columns = sum(name in layout.nodes() for name in _INFOS)
        self._is_sparse = obs.nbytes >= ELIDE_BYTES
        self.key = outbox.register(names.MAIN, self._convert)
        self.outbox = outbox
        self._fixed_size = 2 * obs.nbytes + action.nbytes + 2 * BUFFER_OVERHEAD
        self.obs_dtype, self.obs_shape = np.dtype(obs.dtype), obs.shape
        self.action_dtype, self.action_shape = np.dtype(action.dtype), action.shape
        self.has_int_actions = action == Array("int64")
        seen, taken = f"{obs.nbytes}s", "q" if self.has_int_actions else f"{action.nbytes}s"
        codes = ("B", seen, taken, "d", seen, "?", "?", "q", "q")
        self._struct = struct.Struct("<" + "".join(codes))
        sizes = [f"V{struct.calcsize(code)}" for code in codes]
        self._record = np.dtype(list(zip(("key", *TRANSITION[:-1]), sizes, strict=True)))
        self.pack = self._struct.pack if obs.nbytes <= _MAX_PACKED_OBS and self.key < 256 else None
        self.cost = self._fixed_size if self.pack else self._fixed_size - obs.nbytes

    @classmethod
    def of(cls, outbox: Outbox, encoder: TableEncoder, has_infos: bool) -> "TransitionRows | None":
        """Returns None unless the recorder's own columns have their usual types, and any others may be None."""
        nodes, own = encoder.layout.nodes(), (*TRANSITION, *(_INFOS if has_infos else ()))
        if not nodes.keys() >= set(own):
            return None
        layout, obs, action = Struct(tuple(Field(name, nodes[name]) for name in own)), nodes["obs"], nodes["actions"]
        is_usual = (
            holds(encoder.layout, layout)
            and all(nodes[name] == Array(dtype) for name, dtype in _SCALARS.items())
            and all(isinstance(nodes.get(name, Json()), Json) for name in _INFOS)
            and obs == nodes["new_obs"]
        )
        if is_usual and isinstance(obs, Array) and isinstance(action, Array) and obs.size and action.size:
            return cls(outbox, encoder, layout, obs, action)
        return None

    def _convert(self, rows: Sequence[Any], batch_size: int, written_at: int) -> Iterator[QueuedRows]:
        is_packed, count = set(map(type, rows)) == {bytes}, len(rows)
        if not is_packed:
            rows = [(*self._struct.unpack(row), b"", b"") if type(row) is bytes else row for row in rows]
        size = count * self._fixed_size + (0 if is_packed else sum(len(row[-2]) + len(row[-1]) for row in rows))
        if count > 1 and (size > batch_size or count > MAX_ROWS):
            step = max(1, min(MAX_ROWS, count * batch_size // size))
            for start in range(0, count, step):
                yield from self._convert(rows[start : start + step], batch_size, written_at)
            return
        is_sparse = self._is_sparse and not is_packed
        buffers = self._of_packed(rows) if is_packed else self._of_tuples(rows, is_sparse)
        wire_layout: Layout = sparse.sparse_form(self._layout) if is_sparse else self._layout
        part = QueuedRows(self._layout, wire_layout, count, buffers, sum(map(len, buffers)), written_at)
        yield widened(part, self.outbox.encoders.get(names.MAIN, self._encoder).layout)

    def _of_packed(self, rows: Sequence[bytes]) -> list[bytes]:
        records = np.frombuffer(b"".join(rows), self._record)
        no_infos = [bytes(len(rows) * LENGTH.itemsize), b""] * self._info_columns
        return [*(records[name].tobytes() for name in TRANSITION[:-1]), bytes(len(rows)), *no_infos]

    def _of_tuples(self, rows: Sequence[Row], is_sparse: bool) -> list[bytes]:
        _, obs, actions, rewards, new_obs, terminated, truncated, ids, steps, *infos = zip(*rows, strict=True)
        taken = _to_bytes(actions, np.int64) if self.has_int_actions else b"".join(actions)
        buffers = [b"".join(obs), taken, _to_bytes(rewards, np.float64)]
        if is_sparse:
            stored = bytes(map(is_not, new_obs, (*obs[1:], None)))
            buffers += (stored, b"".join(compress(new_obs, stored)))
        else:
            buffers.append(b"".join(new_obs))
        buffers += (_to_bytes(flags, bool) for flags in (terminated, truncated))
        buffers += (_to_bytes(ids, np.int64), _to_bytes(steps, np.int64), bytes(len(rows)))
        for column in infos[: self._info_columns]:
            buffers += (_to_bytes(list(map(len, column)), LENGTH), b"".join(column))
        return buffers


def _to_bytes(values: Sequence[Any], dtype: Any) -> bytes:
    return np.fromiter(values, dtype, len(values)).tobytes()
