"""A client that sends any bytes. It follows docs/protocol.md, and shares no code with the real one."""

import contextlib
import itertools
import json
import socket
import struct

import lz4.frame
import zstandard

PREAMBLE = b"rolloutd\1\0\0\0"
TEXT, BYTES, JSON = {"kind": "text"}, {"kind": "bytes"}, {"kind": "json"}

_producers = itertools.count(1)


def array(dtype="uint8", *shape):
    return {"kind": "array", "dtype": dtype, "shape": shape}


def ragged(item):
    return {"kind": "ragged", "item": item}


def optional(item):
    return {"kind": "optional", "item": item}


def record(nodes, form="dict"):
    return {"kind": "struct", "form": form, "fields": [{"key": key, "node": node} for key, node in nodes.items()]}


def lengths(*counts):
    return struct.pack(f"<{len(counts)}I", *counts)


def cells(*values):
    """The two buffers of text, bytes or JSON."""
    return [lengths(*map(len, values)), b"".join(values)]


def frame(message, body=b"", announced=None):
    """`message` is a dict, or its bytes. `announced` is the body's size, if the frame is to claim another."""
    text = message if isinstance(message, bytes) else json.dumps(message).encode()
    return struct.pack("<II", len(text), len(body) if announced is None else announced) + text + body


def body(buffers):
    return b"".join(bytes(buffer) + bytes(-len(buffer) % 8) for buffer in buffers)


def batch(values, rows=1, squeeze=None, **fields):
    """The frame of a batch whose buffers are `values`. With a codec, `squeeze` may stand in for it."""
    sizes = [len(buffer) for buffer in values]
    message = {"type": "data", "table": "", "sequence": 1, "rows": rows, "written_at": 1, "buffers": sizes}
    plain = body(values)
    return frame(message | fields, (squeeze or lz4.frame.compress)(plain) if "codec" in fields else plain)


def paged_batch(values, cuts, rows=1, squeeze=zstandard.compress, **fields):
    """The same with zstd. `cuts` has the sizes of the pages of some buffers, by their numbers."""
    stored, sizes = list(values), {}
    for number, plain in cuts.items():
        spans = itertools.pairwise(itertools.accumulate(plain, initial=0))
        parts = [squeeze(values[number][start:stop]) for start, stop in spans]
        stored[number], sizes[number] = b"".join(parts), list(zip(plain, map(len, parts), strict=True))
    return batch(values, rows, lambda _: body(stored), **{"codec": "zstd", "pages": sizes} | fields)


class RawClient:
    def __init__(self, address, preamble=PREAMBLE):
        self.producer = next(_producers)
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self.socket.connect(address)
        self.socket.settimeout(60)  # only ends a test that has failed
        self._replies = self.socket.makefile("rb")
        self.send(preamble)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._replies.close()
        self.socket.close()

    def send(self, data):
        """Where the daemon has hung up, `receive` has its last words."""
        with contextlib.suppress(ConnectionError):
            self.socket.sendall(data)

    def receive(self):
        """The next reply, or None once the daemon has closed the connection."""
        try:
            prefix = self._replies.read(8)
        except ConnectionResetError:
            return None
        return json.loads(self._replies.read(struct.unpack("<II", prefix)[0])) if prefix else None

    def ask(self, kind, **fields):
        self.send(frame({"type": kind, **fields}))
        return self.receive()

    def hello(self, stream, **fields):
        return self.ask("hello", **{"stream": stream, "producer": self.producer} | fields)

    def join(self, stream, columns, table=""):
        """Say hello and declare a table, and see that both are accepted."""
        assert (reply := self.hello(stream))["type"] == "welcome", reply
        assert (reply := self.ask("declare", table=table, layout=record(columns)))["type"] == "agreed", reply
        return self
