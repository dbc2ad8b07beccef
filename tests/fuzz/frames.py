"""Fuzzes the way of a frame: whatever is not refused with one of our errors is encoded, and read back as it came.

A declaration with `evolve` may follow the batch, which must then read the same from a file of the merged layout.

python -m tests.fuzz.frames -max_total_time=120
"""

import json
import struct
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import msgspec
import zstandard

from rolloutd.columns import layout as layouts
from rolloutd.columns import sparse, tagged
from rolloutd.columns.batch import flat
from rolloutd.columns.checking import MAX_NESTING, check_layout
from rolloutd.columns.decode import decode
from rolloutd.columns.spaces import rebuild
from rolloutd.config import Output
from rolloutd.errors import Error, LimitError
from rolloutd.formats.metadata import Run
from rolloutd.formats.parquet import ParquetReader, check_round_trip
from rolloutd.output.file import OpenFile, Piece
from rolloutd.protocol import frames, messages
from rolloutd.server.commit import payloads
from rolloutd.server.commit.entries import TableState
from rolloutd.server.intake import validate
from tests.fuzz.choices import Choices, fuzz
from tests.support import raw_client as raw

_MAX_FRAME_SIZE = 1 << 16
_KEYS = ["a", "b", "obs", "a.b", "a.list.element", "list", "element", "array", "é\n", "A", "eps_id", "index"]
_DTYPES = ["uint8", "bool", "int64", "float16", "float32", "complex64"]
_TAGS = [
    *("$tuple", "$set", "$frozenset", "$dict", "$int", "$float", "$complex", "$bytes", "$str", "$str_", "$bytes_"),
    *("$float64", "$float32", "$int64", "$int32", "$bool", "$longdouble", "$datetime64[s]", "$U1", "$object", "$", "a"),
]
_LEAVES = [0, 1, -1, 2**31, 2**63, 0.5, 1e39, 1e-50, True, None, "", "a", "nan", "inf", "0x7fc00001", "AAAA", "1e9999"]
_SPACES = [
    {"type": "discrete", "dtype": "int64", "n": 2, "start": 0},
    {"type": "box", "dtype": "float32", "shape": [2], "low": 0, "high": 1},
    {"type": "box", "dtype": "uint8", "shape": [], "low": 0, "high": 1, "bounded_above": False},
    {"type": "multi_discrete", "dtype": "int8", "shape": [2], "nvec": [2, 3], "start": 0},
    {"type": "multi_binary", "n": [2]},
    {"type": "text", "min_length": 0, "max_length": 2, "charset": "ab"},
    {"type": "simplex", "dtype": "float32", "shape": [2], "concentration": 1, "concentration_dtype": "int64"},
    {"type": "custom", "class": "A", "repr": "A", "shape": [1], "dtype": "int8"},
]


def run(data):
    """Returns whether a batch was stored."""
    choices = Choices(data)
    # A file takes only large pages as they are, and these inputs are small.
    with mock.patch("rolloutd.columns.paged.MIN_PAGE_BYTES", 2):
        return _serve(choices.rest() if choices.rarely() else _conversation(choices))


def _value(choices, depth=0):
    match choices.below(6) if depth < 4 else 0:
        case 0 | 1:
            return choices.one_of(_LEAVES)
        case 2:
            return [_value(choices, depth + 1) for _ in range(choices.below(3))]
        case 3 | 4:
            return {choices.one_of(_TAGS): _value(choices, depth + 1)}
    values = [_value(choices, depth + 1) for _ in range(choices.below(3))]
    dtype = choices.one_of([*_DTYPES, "object", "T", "U0", "U2", "S0", "S2", "longdouble", "timedelta64[9as]"])
    elements = {"base64": choices.one_of(["", "AAAA", "/////w=="])} if choices.below(2) else {"values": values}
    return {"$array": {"dtype": dtype, "shape": [choices.one_of([len(values), 0, 1, 2**63])], **elements}}


def _space(choices, depth=0):
    kind = choices.one_of(
        [None, None, "dict", "tuple", "one_of", "sequence", "repeated", "graph"] if depth < 3 else [0]
    )
    if not kind:
        space = dict(choices.one_of(_SPACES))
    else:
        inner = [_space(choices, depth + 1) for _ in range(1 + choices.below(2))]
        listed = [[_value(choices), child] for child in inner] if kind == "dict" else inner[choices.rarely() :]
        space = {"type": kind, "spaces": listed, "space": inner[0], "node_space": inner[0], "edge_space": inner[-1]}
        space |= {"stack": bool(choices.below(2)), "max_len": 2}
    if choices.below(4) == 3:
        space[choices.one_of(list(space))] = _value(choices)
    return space


def _node(choices, depth=0):
    match choices.below(8) if depth < 4 else 0:
        case 0 | 1:
            shape = [choices.one_of([1, 2, 3, 0]) for _ in range(choices.below(3))]
            dtype = choices.one_of(_DTYPES)
            return raw.array(dtype, *shape) | {"cell": dtype == "complex64" or choices.below(3) == 2}
        case 2:
            return choices.one_of([raw.JSON, raw.TEXT, raw.BYTES])
        case 3:
            return raw.ragged(_node(choices, depth + 1)) | {"form": choices.one_of(["list", "tuple", "stacked"])}
        case 4 | 5:
            return raw.optional(_node(choices, depth + 1))
    form = choices.one_of(["dict", "tuple", "graph", "one_of"])
    nodes = [_node(choices, depth + 1) for _ in range(3 if form == "graph" else choices.below(3))]
    if form == "one_of":
        return raw.record({"index": raw.array("int64")} | dict(enumerate(map(raw.optional, nodes))), form)
    keys = {"tuple": range(3), "graph": layouts.GRAPH_KEYS}.get(form) or [choices.one_of([*_KEYS, 0]) for _ in nodes]
    return raw.record(dict(zip(keys, nodes, strict=False)), form)


def _buffers(choices, node, count, present=None):
    match node["kind"]:
        case "array":
            data = choices.take(count * layouts.Array(node["dtype"], tuple(node["shape"])).nbytes)
            return [bytes(byte & 1 for byte in data) if node["dtype"] == "bool" else data]
        case "optional":
            present = bytes(choices.below(2) for _ in range(count)) if present is None else present
            return [present, *_buffers(choices, node["item"], sum(present))]
        case "ragged":
            counts = [choices.below(3) for _ in range(count)]
            return [raw.lengths(*counts), *_buffers(choices, node["item"], sum(counts))]
        case "json":
            texts = [json.dumps(_value(choices), separators=(",", ":")).encode() for _ in range(count)]
            return raw.cells(*[choices.damage(text) if choices.rarely() else text for text in texts])
        case "text" | "bytes":
            return raw.cells(*[choices.one_of(_KEYS).encode() for _ in range(count)])
    nodes = [field["node"] for field in node["fields"]]
    if node["form"] != "one_of":
        return [buffer for inner in nodes for buffer in _buffers(choices, inner, count)]
    chosen = [choices.below(max(1, len(nodes) - 1)) for _ in range(count)]
    buffers = [struct.pack(f"<{count}q", *chosen)]
    for number, inner in enumerate(nodes[1:]):
        buffers += _buffers(choices, inner, count, bytes(index == number for index in chosen))
    return buffers


def _changed(choices, node):
    """Mostly a node that `node` can evolve to."""
    match node["kind"]:
        case _ if choices.rarely():
            return _node(choices, 2)
        case "array" if choices.below(2):
            return node | {"dtype": choices.one_of(["float64", "int16", "complex128", *_DTYPES])}
        case "optional" | "ragged":
            return node | {"item": _changed(choices, node["item"])}
        case "struct":
            return node | {"fields": [field | {"node": _changed(choices, field["node"])} for field in node["fields"]]}
    return node


def _batch(choices, buffers, rows, is_sparse):
    def squeeze(plain):
        return choices.damage(zstandard.compress(plain)) if choices.rarely() else zstandard.compress(plain)

    if (codec := choices.below(4)) == 2:
        # Most pages end where a row does.
        firsts = {n: len(each) // rows * choices.below(rows) + choices.rarely() for n, each in enumerate(buffers)}
        cuts = {n: [size for size in (first, len(buffers[n]) - first) if size] for n, first in firsts.items()}
        if chosen := {number: sizes for number, sizes in cuts.items() if sizes and choices.below(4)}:
            return raw.paged_batch(buffers, chosen, rows, squeeze, sparse=is_sparse)
    return raw.batch(buffers, rows, sparse=is_sparse, **({"codec": "lz4"} if codec == 3 else {}))


def _conversation(choices):
    """Mostly sound frames, since random bytes never get past the first check."""
    columns = {choices.one_of(_KEYS): _node(choices) for _ in range(1 + choices.below(3))}
    sent = columns
    if is_sparse := choices.below(4) == 3:
        columns["obs"] = columns["new_obs"] = _node(choices, 3)
        sent = columns | {"new_obs": raw.optional(columns["obs"])}
    rows = 1 + choices.below(4)
    buffers = _buffers(choices, raw.record(sent), rows)
    if buffers and choices.below(4) == 3:
        which = choices.below(len(buffers))
        buffers[which] = choices.damage(buffers[which])
    metadata = {"a": _value(choices)} if choices.below(4) == 3 else {}
    spaces = {"action": _space(choices)} if choices.below(4) == 3 else {}
    data = raw.frame({"type": "hello", "stream": "s", "producer": 1, "metadata": metadata})
    data += raw.frame({"type": "declare", "table": "", "layout": raw.record(columns), "spaces": spaces})
    data += _batch(choices, buffers, rows, is_sparse)
    if choices.below(2):
        changed = {key: _changed(choices, node) for key, node in columns.items() if choices.below(4) < 3}
        changed |= {choices.one_of(_KEYS): _node(choices) for _ in range(choices.below(3))}
        data += raw.frame({"type": "declare", "table": "", "layout": raw.record(changed), "evolve": True})
    return choices.damage(data) if choices.rarely() else data


def _requests(data):
    while len(data) >= frames.PREFIX.size:
        size, body = frames.PREFIX.unpack_from(data)
        frames.check_sizes(size, body, _MAX_FRAME_SIZE)
        data = data[frames.PREFIX.size :]
        yield frames.parse_request(data[:size]), flat(data[size : size + body])
        data = data[size + body :]


def _vet(layout):
    check_layout(layout, 16, 64)
    if sum(node.nbytes for node in layouts.walk(layout) if isinstance(node, layouts.Array)) > _MAX_FRAME_SIZE:
        raise LimitError("one sample is larger than a frame")
    check_round_trip(layout)
    return layout


def _serve(data):
    """The daemon's checks in the daemon's order, with no socket and no spool."""
    metadata, table, arrival = {}, None, None
    # A refusal ends the conversation, and a batch that came before it stays.
    with suppress(Error):
        for request, body in _requests(data):
            if isinstance(request, messages.Hello):
                validate.check_metadata(metadata := request.metadata)
            elif isinstance(request, messages.Declare) and request.layout and not table:
                validate.check_spaces(request.spaces)
                table = TableState(_vet(request.layout), request.spaces)
            elif isinstance(request, messages.Declare) and request.layout and request.evolve:
                check_layout(request.layout, MAX_NESTING, 64)
                table.evolved = _vet(layouts.merge(table.current, request.layout, evolve=True))
            elif isinstance(request, messages.Data) and table and not arrival:
                validate.check_data(request, table.current)
                if request.codec != "none":
                    frames.plain_size(request, _MAX_FRAME_SIZE)
                run_entry = msgspec.json.encode(Run(1, 0, "", "", 0, metadata))
                arrival = payloads.IncomingBatch(1, run_entry, request, table.current, body)
    if arrival is None:
        return False
    arrival.prepare()
    if arrival.refusal:
        assert "could not check" not in str(arrival.refusal), arrival.refusal
        return False
    _read_back(arrival, table)
    return True


def _read_back(arrival, table):
    own, layout, entry = arrival.layout, table.current, arrival.entry(0)
    assert table.unpack(table.pack(layout)) == layout
    assert payloads.encoded_size(entry, own, keeps_pages=True) > 0
    assert payloads.added_size(entry, own, layout, stays_sparse=False) >= 0
    batch = payloads.unpack(payloads.body_of(entry, arrival.payload.data), entry, own)
    with tempfile.TemporaryDirectory(prefix="rolloutd-fuzz-") as folder:
        path = str(Path(folder, "file"))
        file = OpenFile(path, layout, Output(new_obs="sparse" if batch.rows % 2 else "full"))
        file.add(file.encode([Piece(sparse.conform(batch, own, layout), "log", 0, 1, arrival.run, 1, b"")]))
        file.finish("s", "", table.spaces, None)
        with open(path, "rb") as source:
            reader = ParquetReader(source, path)
            back = reader.read(0, list(layout.nodes()))
            for name in layout.nodes():
                reader.read(0, [name])
            rest = slice(batch.rows // 2, batch.rows)
            some = reader.read(0, list(layout.nodes()), rest)
            assert list(map(bytes, some.buffers)) == list(map(bytes, back.select(rest).buffers))
    columns = decode(back)
    assert all(value is None for name in layout.nodes().keys() - own.nodes().keys() for value in columns[name])
    tagged.from_plain(reader.metadata.runs[0].metadata)
    for description in reader.metadata.spaces.values():
        rebuild(description)
    # Damage can make a bool's byte other than 0 or 1, and that comes back as 1.
    if not any(isinstance(node, layouts.Array) and node.dtype == "bool" for node in layouts.walk(own)):
        expected = (sparse.restore(batch, own) if entry.sparse else batch).conform(layout).plain()
        assert list(map(bytes, back.buffers)) == list(map(bytes, expected.buffers))


if __name__ == "__main__":
    fuzz(run, [b"\x0f" + _conversation(Choices(bytes([number]) * 60)) for number in range(8)])
