"""Steps of vector environments, each queued as one row, and sorted into lanes when many are sent together.

A step costs its caller one comparison of its arrays' types, and copying them into one *record*. Observations are
not in the record, since the recorder's copy of each serves as `new_obs` and then as `obs`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutd import names
from rolloutd.client.outbox import BUFFER_OVERHEAD, Outbox, Row
from rolloutd.client.packing import ELIDE_BYTES, QueuedRows, widened
from rolloutd.columns import layout as layouts
from rolloutd.columns import sparse, trees
from rolloutd.columns.batch import LENGTH, MAX_ROWS, Batch, Flat, flat
from rolloutd.columns.dicts import Dicts
from rolloutd.columns.encode import INFO_COLUMNS, TableEncoder
from rolloutd.columns.layout import Array, Field, Json, Layout, Optional, Struct
from rolloutd.columns.sparse import NEW_OBS, OBS
from rolloutd.columns.steps import Mask
from rolloutd.columns.trees import KeyPath

# Fewer steps than this are sorted along with the rows that `Writer.write` has queued around them.
_MIN_STEPS = 8
# A number takes at most this much as JSON.
_NUMBER_BYTES = 25
_MAX_FORMS = 256
# Infos are encoded from this many bytes of arrays at a time, since their objects take thirty times as much.
_INFO_BYTES_AT_ONCE = 128 << 10
# From this size, observations are picked one by one, since that costs less than stacking them all first.
_WIDE_BYTES = 8 << 10

_type_of = attrgetter("__class__", "dtype", "shape")


@dataclass(slots=True)
class VectorStep:
    """One step of all environments. Only its observations are kept after the call, and nobody may change those."""

    #: `obs`, `new_obs` as the step has returned it, and the other columns but for the infos.
    obs: Any
    new_obs: Any
    columns: dict[str, Any]
    #: The environments that make a row, and their number.
    kept: Mask
    rows: int
    #: The environments whose true `new_obs` is an entry of `finals` instead.
    ended: list[int]
    finals: Any
    has_infos: bool
    #: Each environment's info is that in `last_infos`, else that in `infos`, else empty.
    infos: Dicts | Sequence[Any] | None
    last_infos: Mapping[int, Any]
    reset_infos: Mapping[int, Any]

    def info(self, index: int) -> Any:
        if index in self.last_infos:
            return self.last_infos[index]
        return {} if self.infos is None else self.infos[index]


class _Form(NamedTuple):
    """How a record is laid out. Its fields are `kept`, the columns' arrays by path, and an info's arrays by key."""

    record: np.dtype[np.void]
    fields: dict[KeyPath, str]
    info_fields: dict[str, str]
    # About the memory that the step takes, with its infos as JSON.
    size: int


class _Rarities(NamedTuple):
    """What most steps lack: final observations, and by info column the environments' infos that are JSON already."""

    ended: list[int]
    finals: list[NDArray[Any]]
    texts: tuple[dict[int, bytes], dict[int, bytes]]


class LaneRows:
    """The row format for steps of `count` environments whose columns are all arrays, or dicts and tuples of arrays.

    A row is the key, its samples, its form, its record, the arrays of `obs` and of `new_obs`, and its rarities or None.
    """

    def __init__(self, outbox: Outbox, encoder: TableEncoder, layout: Layout, count: int) -> None:
        self._outbox = outbox
        self._encoder = encoder
        self._layout = layout
        self._count = count
        self._obs = layouts.narrow(layout, frozenset([OBS]))
        self._obs_paths = [at.path[1:] for at in layouts.leaves(self._obs)]
        self._others = layouts.narrow(layout, frozenset(layout.nodes().keys() - {OBS, NEW_OBS, *INFO_COLUMNS}))
        self.is_flat = not any(isinstance(field.node, Struct) for field in layout.fields)
        self._obs_bytes = sparse.observation_bytes(layout)
        self._row_bytes = self._obs_bytes + sum(array.nbytes for array in layouts.fixed_arrays(self._others) or ())
        self._step_bytes = count * self._obs_bytes + 4 * BUFFER_OVERHEAD
        self._forms: dict[tuple[Any, ...], _Form | None] = {}
        self._latest: tuple[tuple[Any, ...], _Form | None] = (), None
        self._key = outbox.register(names.MAIN, self._convert, count * self._row_bytes)

    @classmethod
    def of(cls, outbox: Outbox, encoder: TableEncoder, step: VectorStep) -> "LaneRows | None":
        """Returns None unless the table has such a step's columns as arrays, and any others may be None."""
        nodes, arrays = encoder.layout.nodes(), {OBS, NEW_OBS, *step.columns}
        infos = {name: Json() for name in INFO_COLUMNS if step.has_infos}
        if not arrays <= nodes.keys() or any(nodes.get(name) != infos.get(name) for name in INFO_COLUMNS):
            return None
        own = {name: node.item if isinstance(node, Optional) else node for name, node in nodes.items()}
        layout = Struct(tuple(Field(name, node) for name, node in own.items() if name in arrays or name in infos))
        parts = (part for name in arrays for part in layouts.walk(own[name]))
        is_usual = all(layouts.is_tree(part) or isinstance(part, Array) for part in parts)
        if is_usual and layouts.holds(encoder.layout, layout) and sparse.observation_bytes(layout):
            return cls(outbox, encoder, layout, len(step.kept))
        return None

    def row(self, step: VectorStep) -> tuple[Row, int] | None:
        """The step as a row, and the memory that it takes. None if a value needs converting, or may be too large."""
        if self.is_flat:
            paths, arrays = (), (step.obs, step.new_obs, *step.columns.values())
        else:
            tree = {OBS: step.obs, NEW_OBS: step.new_obs, **step.columns}
            paths, arrays = zip(*trees.leaves_with_paths(tree), strict=True)
        infos = step.infos if step.has_infos else None
        given = infos.given if type(infos) is Dicts else {}
        if not (form := self._form(step, paths, arrays, given)):
            given = {}
            if not (form := self._form(step, paths, arrays, given)):
                return None
        leaves = len(self._obs_paths)
        record = b"".join(map(np.ndarray.tobytes, (step.kept, *arrays[2 * leaves :], *given.values())))
        obs, new_obs = (arrays[:1], arrays[1:2]) if self.is_flat else map(self._obs_leaves, (step.obs, step.new_obs))
        size, rarities = form.size, None
        has_texts = step.has_infos and (step.last_infos or step.reset_infos or (infos is not None and not given))
        if step.ended or has_texts:
            texts = self._encode_infos(step, are_packed=bool(given)) if has_texts else ({}, {})
            rarities = _Rarities(step.ended, self._obs_leaves(step.finals) if step.ended else [], texts)
            lengths = [list(map(len, column.values())) for column in texts]
            if any(max(each, default=0) > self._outbox.max_frame_size // 8 for each in lengths):
                return None
            size += len(step.ended) * self._obs_bytes + sum(sum(each) + BUFFER_OVERHEAD * len(each) for each in lengths)
        return (self._key, step.rows, form, record, obs, new_obs, rarities), size

    def steady_row(
        self, kept: bytes, samples: int, arrays: tuple[Any, ...], infos: dict[Any, Any]
    ) -> tuple[Row, int] | None:
        """`row` for a flat step with no rarities, if it has the last one's types. `arrays` start with the two `obs`."""
        types, form = self._latest
        values = (*arrays, *infos.values())
        try:
            if form is None or ((), *infos, *map(_type_of, values)) != types:
                return None
        except AttributeError:
            return None
        record = kept + b"".join(map(np.ndarray.tobytes, values[2:]))
        return (self._key, samples, form, record, arrays[:1], arrays[1:2], None), form.size

    def _obs_leaves(self, obs: Any) -> list[NDArray[Any]]:
        return [trees.at(obs, path) for path in self._obs_paths]

    def _form(self, step: VectorStep, paths: Sequence[KeyPath], arrays: Sequence[Any], infos: Any) -> _Form | None:
        try:
            types = (paths, *infos, *map(_type_of, (*arrays, *infos.values())))
        except AttributeError:
            return None
        if types != self._latest[0]:
            if types not in self._forms:
                if len(self._forms) > _MAX_FORMS:
                    self._forms.clear()
                paths = paths or [(name,) for name in (OBS, NEW_OBS, *step.columns)]
                self._forms[types] = self._new_form(dict(zip(paths, arrays, strict=True)), infos)
            self._latest = types, self._forms[types]
        return self._latest[1]

    def _new_form(self, arrays: dict[KeyPath, Any], infos: dict[Any, Any]) -> _Form | None:
        count = self._count
        nodes = {at.path: at.node for at in layouts.leaves(self._layout) if isinstance(at.node, Array)}
        everything = [*arrays.values(), *infos.values()]
        fits = (
            arrays.keys() == nodes.keys()
            and all(type(array) is np.ndarray and array.shape[:1] == (count,) for array in everything)
            and all(arrays[path].shape[1:] == node.shape for path, node in nodes.items())
            and all(layouts.is_widening(arrays[path].dtype, np.dtype(node.dtype)) for path, node in nodes.items())
            and Dicts(infos, count).has_only_numbers()
        )
        if not fits:
            return None
        info_bytes = sum(len(key) + _NUMBER_BYTES * (array.size // count + 1) for key, array in infos.items())
        if max(2 * self._row_bytes, info_bytes) > self._outbox.max_frame_size // 8:
            return None
        others = {path: array for path, array in arrays.items() if path[0] not in (OBS, NEW_OBS)}
        record = np.dtype(
            [("", bool, (count,)), *(("", a.dtype, a.shape) for a in (*others.values(), *infos.values()))]
        )
        size = self._step_bytes + record.itemsize + count * info_bytes // 2
        fields = iter((record.names or ())[1:])
        return _Form(record, {path: next(fields) for path in others}, {key: next(fields) for key in infos}, size)

    def _encode_infos(self, step: VectorStep, are_packed: bool) -> tuple[dict[int, bytes], dict[int, bytes]]:
        """Infos that are not in the record are encoded now, while they are unchanged and a warning can be given."""
        infos, indices, kept = step.infos, list(step.last_infos), step.kept
        texts: dict[int, bytes] = {}
        if infos is not None and not are_packed:
            if isinstance(infos, Dicts) and infos.has_only_numbers():
                texts = dict(enumerate(infos.dumps()))
            else:
                indices = np.flatnonzero(kept).tolist()
        encode = self._encoder.encode_info
        texts.update({index: encode("infos", step.info(index)) for index in indices if kept[index]})
        firsts = {index: encode("reset_infos", info) for index, info in step.reset_infos.items() if kept[index]}
        return texts, firsts

    def _convert(self, steps: Sequence[Row], batch_size: int, written_at: int) -> Iterator[QueuedRows]:
        _, _, forms, records, obs, new_obs, rarities = zip(*steps, strict=True)
        rare = {number: each for number, each in enumerate(rarities) if each}
        kept, others, texts = self._unpack(forms, records, rare)
        lanes, times = np.nonzero(kept.T)
        # These index the entries of all steps, one step after the other.
        rows = times * self._count + lanes
        frames = _Frames(self._obs, self._count, obs, new_obs, rare)
        obs_at, new_obs_at = frames.obs_at[rows], frames.new_obs_at[rows]
        infos = {name: _chosen(column, rows) for name, column in zip(INFO_COLUMNS, texts, strict=True)}

        is_sorted = len(steps) >= _MIN_STEPS
        is_sparse = is_sorted and self._obs_bytes >= ELIDE_BYTES
        wire_layout = sparse.sparse_form(self._layout) if is_sparse else self._layout
        begins = np.append(True, new_obs_at[:-1] != obs_at[1:])
        stored = np.append(begins[1:], True) | (not is_sparse)
        sizes = self._row_bytes + stored * self._obs_bytes + sum(lengths for lengths, _ in infos.values())
        for part in _parts(sizes, batch_size):
            stored[part.stop - 1] = True
            columns = others.select(rows[part]).columns()
            columns[OBS] = frames.select(obs_at[part])
            columns[NEW_OBS] = [flat(stored[part])] * is_sparse + frames.select(new_obs_at[part][stored[part]])
            for name, (lengths, chosen) in infos.items():
                columns[name] = [flat(lengths[part]), flat(b"".join(chosen[part]))]
            batch = Batch.from_columns(wire_layout, part.stop - part.start, columns)
            queued = QueuedRows(self._layout, wire_layout, batch.rows, batch.buffers, batch.nbytes, written_at)
            queued = widened(queued, self._outbox.encoders.get(names.MAIN, self._encoder).layout)
            if not is_sorted:
                queued = queued._replace(lanes=lanes[part])
            elif layouts.image_leaves(self._obs):
                queued = self._outbox.packer.with_pages(names.MAIN, queued, np.flatnonzero(begins[part]).tolist())
            yield queued

    def _unpack(
        self, forms: Sequence[_Form], records: Sequence[bytes], rare: Mapping[int, _Rarities]
    ) -> tuple[Mask, Batch, list[NDArray[Any] | None]]:
        """By step and environment: whether it makes a row, its plain columns, and each info column's JSON if any."""
        shape = len(forms), self._count
        nodes = {at.path: at.node for at in layouts.leaves(self._others) if isinstance(at.node, Array)}
        kept, arrays = np.empty(shape, bool), {path: np.empty(shape + n.shape, n.dtype) for path, n in nodes.items()}
        has_texts = [any(each.texts[column] for each in rare.values()) for column in range(len(INFO_COLUMNS))]
        has_texts[0] |= any(form.info_fields for form in forms)
        texts: list[Any] = [np.full(shape, b"", object) if has else None for has in has_texts]
        by_form: dict[int, list[int]] = {}
        for number, form in enumerate(forms):
            by_form.setdefault(id(form), []).append(number)
        for numbers in by_form.values():
            form, steps = forms[numbers[0]], numbers if len(by_form) > 1 else slice(None)
            table = np.frombuffer(b"".join(map(records.__getitem__, numbers)), form.record)
            kept[steps] = table["f0"]
            with np.errstate(invalid="ignore"):  # NumPy would warn of a signalling NaN
                for path, name in form.fields.items():
                    arrays[path][steps] = table[name]
            if form.info_fields:
                given = {
                    key: table[f].reshape(kept[steps].size, *table[f].shape[2:]) for key, f in form.info_fields.items()
                }
                texts[0][steps] = np.fromiter(chain.from_iterable(_dumps(given)), object).reshape(-1, self._count)
        for number, each in rare.items():
            for column, ready in zip(texts, each.texts, strict=True):
                if ready:
                    column[number, list(ready)] = np.fromiter(ready.values(), object, len(ready))
        return kept, Batch(self._others, kept.size, list(map(flat, arrays.values()))), texts


class _Frames:
    """The observations of some steps, each once. `obs_at` and `new_obs_at` have their numbers, by step and lane."""

    def __init__(
        self, layout: Layout, count: int, obs: Sequence[Any], new_obs: Sequence[Any], rare: Mapping[int, _Rarities]
    ) -> None:
        blocks: list[Sequence[NDArray[Any]]] = []
        starts = []
        for before, after in zip(obs, new_obs, strict=True):
            if not (blocks and blocks[-1][0] is before[0]):
                blocks.append(before)
            starts.append(len(blocks) - 1)
            blocks.append(after)
        self.obs_at = (np.array(starts)[:, None] * count + np.arange(count)).ravel()
        self.new_obs_at = self.obs_at + count
        ended = [number * count + index for number, each in rare.items() for index in each.ended]
        self.new_obs_at[ended] = len(blocks) * count + np.arange(len(ended))
        blocks += [each.finals for each in rare.values() if each.ended]
        self._leaves: list[tuple[Any, str]] = []
        for arrays, node in zip(zip(*blocks, strict=True), layouts.fixed_arrays(layout) or (), strict=True):
            is_wide = node.nbytes >= _WIDE_BYTES
            self._leaves.append((list(chain(*arrays)) if is_wide else _joined(arrays, node.dtype), node.dtype))

    def select(self, numbers: NDArray[np.int64]) -> list[Flat]:
        return [
            flat(_joined([rows[n] for n in numbers.tolist()], dtype) if type(rows) is list else rows.take(numbers, 0))
            for rows, dtype in self._leaves
        ]


def _joined(arrays: Sequence[NDArray[Any]], dtype: str) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):  # NumPy would warn of a signalling NaN
        return np.concatenate(arrays, dtype=dtype)


def _dumps(given: dict[str, NDArray[Any]]) -> Iterator[list[bytes]]:
    rows = len(next(iter(given.values())))
    step = max(1, rows * _INFO_BYTES_AT_ONCE // max(sum(array.nbytes for array in given.values()), 1))
    for start in range(0, rows, step):
        yield Dicts({key: array[start : start + step] for key, array in given.items()}, min(step, rows - start)).dumps()


def _chosen(texts: NDArray[Any] | None, rows: NDArray[np.int64]) -> tuple[NDArray[Any], list[bytes]]:
    """The lengths and the JSON of an info column's `rows`. An empty dict is stored as no text."""
    if texts is None:
        return np.zeros(len(rows), LENGTH), []
    chosen = texts.ravel()[rows]
    lengths = np.fromiter(map(len, chosen), LENGTH, len(chosen))
    for row in np.flatnonzero(lengths == 2).tolist():
        if chosen[row] == b"{}":
            chosen[row], lengths[row] = b"", 0
    return lengths, chosen.tolist()


def _parts(sizes: NDArray[np.int64], batch_size: int) -> Iterator[slice]:
    """Runs of rows with these sizes, each of which passes `batch_size` by less than one row."""
    numbers = np.maximum(sizes, -(-batch_size // (MAX_ROWS - 1))).cumsum() // batch_size
    bounds = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(sizes)]
    return (slice(start, stop) for start, stop in pairwise(bounds))
