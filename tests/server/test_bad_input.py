"""Whatever one client sends, it alone gets an error, and nothing of it is stored."""

import re
import socket
import struct
from functools import reduce

import lz4.frame
import numpy as np
import pytest
import zstandard

from tests.support.daemons import Daemon
from tests.support.raw_client import (
    BYTES,
    JSON,
    PREAMBLE,
    TEXT,
    RawClient,
    array,
    batch,
    cells,
    frame,
    lengths,
    optional,
    paged_batch,
    ragged,
    record,
)
from tests.support.samples import assert_numbered, assert_same, numbered

BYTE, EMPTY = array(), array("uint8", 0)
WIDE = record({str(key): array("float64") for key in range(500)})
ONE_OF = record({"index": array("int64"), 0: optional(BYTE), 1: optional(BYTE)}, "one_of")
FORGED = "a\n2030-01-01T00:00:00+0000 ERROR forged\r\x1b[2J\x85\u2028"
BAD_NAMES = [
    "../x",
    "..",
    "a/../../x",
    "/x",
    "a/",
    "a//b",
    ".a",
    "a\0",
    "a\n",
    "module=a",
    "a@labels",
    "a" * 201,
    FORGED,
]


def nest(levels, wrap, inner):
    return reduce(lambda value, _: wrap(value), range(levels), inner)


def index(number):
    return struct.pack("<q", number)


def squeezed(squeeze):
    return batch([bytes(64)], 64, squeeze, codec="lz4")


def disguised(size):
    """An LZ4 frame of so many bytes, under the header of one that has 64."""
    return lambda body: lz4.frame.compress(body)[:15] + lz4.frame.compress(bytes(size))[15:]


def in_a_page(squeeze):
    """A page that is large enough for a file to take it as it is."""
    return paged_batch([bytes(range(256)) * 4096], {0: [1 << 20]}, 1024, squeeze)


def zstd(**parameters):
    parameters = zstandard.ZstdCompressionParameters(**{"window_log": 27} | parameters)
    return zstandard.ZstdCompressor(compression_params=parameters).compress


def with_a_flipped_block(plain):
    data = bytearray(zstd()(plain))
    data[zstandard.frame_header_size(data)] |= 6
    return data


def box(shape, **fields):
    return {"type": "box", "dtype": "float32", "shape": shape, "low": 0.0, "high": 1.0} | fields


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """One of this module's own, so that all of its files and all of its log can be accounted for."""
    own = Daemon(tmp_path_factory.mktemp("bad-input") / "daemon")
    try:
        yield own.start()
        assert own.stop() == 0
    finally:
        own.close()
    assert [path.name for path in own.root.parent.iterdir()] == ["daemon"]
    assert {path.name for path in own.root.iterdir()} == {"daemon.log", "rolloutd.yaml", "spool", "output"}
    assert all(path.name.startswith((".", "good", "stream-")) for path in own.output.iterdir())
    assert "Traceback" not in own.log
    for line in own.log.splitlines():
        assert re.match(r"\S+ (INFO|WARNING) ", line), line
        assert line.isprintable(), line
        assert len(line) < 1200, line


@pytest.fixture(scope="module")
def good_writer(daemon):
    """Gives a function that stores one more row, on a connection that lasts through every case."""
    rows = 0

    def go_on():
        nonlocal rows
        writer.write(numbered(rows, rows + 1))
        writer.flush()
        rows += 1

    with daemon.writer("good") as writer:
        go_on()
        yield go_on
    assert_numbered(daemon.dataset("good").read(), {0: rows})
    assert daemon.metric("rolloutd_resent_batches_total", stream="good") == 0


@pytest.fixture
def client(daemon, good_writer):
    with RawClient(daemon.address) as raw:
        yield raw
    good_writer()


def assert_refused(reply, reason, words, **fields):
    assert re.search(words, reply.pop("message", "")), reply
    assert reply == {"type": "refused", "reason": reason, **fields}


def assert_nothing_stored(daemon, stream):
    daemon.publish(stream)
    assert daemon.stream(stream)["samples"] == 0
    assert not list(daemon.output.glob(f"{stream}/**/*.parquet")) + daemon.files(f"{stream}@labels")


@cases(
    {
        "garbage": (b"GET / HTTP/1.1\r\n\r\n", "protocol", "this is a rolloutd socket"),
        "a later version": (b"rolloutd\2\0\0\0", "protocol", "version 2 and this daemon version 1"),
        "half a preamble": (b"rollo", "protocol", "ended in mid-frame"),
        "half a prefix": (PREAMBLE + b"\1\0\0", "protocol", "ended in mid-frame"),
        "half a message": (PREAMBLE + frame({"type": "status"})[:-1], "protocol", "ended in mid-frame"),
        "an oversized message": (PREAMBLE + b"\xff" * 8, "protocol", "the most is 4194304"),
        "an oversized body": (PREAMBLE + frame(b"{}", announced=2**32 - 1), "limit", "limits.max_frame_size"),
        "no message": (PREAMBLE + frame(b""), "protocol", "malformed"),
        "no JSON": (PREAMBLE + frame(b"\xff\0{"), "protocol", "malformed"),
        "no UTF-8": (PREAMBLE + frame(b'{"type":"forget","stream":"\xff"}'), "protocol", "malformed"),
        "a forged log line as type": (PREAMBLE + frame({"type": FORGED}), "protocol", "malformed"),
        "a forged log line as a node's field": (
            PREAMBLE + frame({"type": "declare", "table": "", "layout": {FORGED: 1}}),
            "protocol",
            "unknown field",
        ),
        "an endless number": (PREAMBLE + frame(b'{"type":"dropped","samples":%s}' % (b"9" * 9000)), "protocol", "malf"),
        "deep JSON": (PREAMBLE + frame(b'{"type":"status","x":' + b"[" * 10**6), "protocol", "nested too deeply"),
        "a deep layout": (
            PREAMBLE + frame(b'{"type":"declare","layout":{"fields":[{"node":' + b'{"kind":"ragged","item":' * 10**5),
            "protocol",
            "nested too deeply",
        ),
        "a body on a request": (PREAMBLE + frame({"type": "status"}, bytes(8)), "protocol", "no batch"),
        "a batch before hello": (PREAMBLE + batch([b"a"]), "protocol", "must say hello"),
    }
)
def test_a_malformed_frame_ends_its_connection_with_the_reason(daemon, good_writer, case):
    data, reason, words = case
    with RawClient(daemon.address, preamble=data) as client:
        client.socket.shutdown(socket.SHUT_WR)
        assert_refused(client.receive(), reason, words, closing=True)
        assert client.receive() is None
    good_writer()


@cases(
    {f"the stream {name[:12]!r}": ({"stream": name}, "usage", "not a stream name") for name in [*BAD_NAMES, ""]}
    | {
        "a negative producer": ({"producer": -1}, "protocol", "not from 0"),
        "a producer past 64 bits": ({"producer": 2**64}, "protocol", "not from 0"),
        "huge metadata": ({"metadata": {"a": "a" * 50_000}}, "limit", "at most 49152 bytes"),
        "deep metadata": ({"metadata": {"a": nest(300, lambda x: [x], 0)}}, "limit", "nested 100 deep"),
        "metadata too deep to read": ({"metadata": {"a": nest(70, lambda x: [x], 0)}}, "usage", "64 levels"),
        "metadata with a huge integer": ({"metadata": {"a": 2**70}}, "usage", "64 bits"),
        "metadata with an unknown tag": ({"metadata": {"a": {f"${FORGED}": 1}}}, "usage", "is unknown"),
        "metadata that is a tuple": ({"metadata": {"$tuple": []}}, "usage", "is a dict"),
    }
)
def test_a_bad_hello_opens_no_stream(daemon, client, stream, case):
    fields, reason, words = case
    hello = {"stream": stream, "producer": 1} | fields
    assert_refused(client.ask("hello", **hello), reason, words, closing=True)
    assert client.receive() is None
    assert not daemon.stream(hello["stream"])


@cases(
    {f"the module {name[:12]!r}": ({"table": name}, "usage", "not a module id") for name in [*BAD_NAMES, "a/b"]}
    | {
        name: ({"layout": record(columns)}, reason, words)
        for name, (columns, reason, words) in {
            "no column": ({}, "columns", "at least one column"),
            "a column of the daemon's": ({"run_id": BYTE}, "columns", "added to every row"),
            "objects": ({FORGED: array("object")}, "columns", "cannot be stored"),
            "a negative shape": ({"x": array("uint8", -1)}, "columns", "cannot be stored"),
            "a huge shape": ({"x": array("uint8", 2**40, 2**40)}, "columns", "1 GiB"),
            "a huge shape with no elements": ({"x": array("uint8", 0, 2**62)}, "columns", "1 GiB"),
            "a sample larger than a frame": ({"x": array("uint8", 2**29)}, "limit", "limits.max_frame_size"),
            "deep nesting": ({"x": nest(200, ragged, BYTE)}, "limit", "limits.max_nesting"),
            "many columns": (dict.fromkeys(map(str, range(5000)), EMPTY), "limit", "limits.max_columns"),
            "a long name over many columns": ({"x" * 10**6: WIDE}, "limit", "over 1024 characters"),
            "a one-of with no index": ({"x": record({0: optional(BYTE)}, "one_of")}, "columns", "is a one_of"),
        }.items()
    }
    | {
        name: ({"spaces": spaces}, reason, words)
        for name, (spaces, reason, words) in {
            "a third space": ({"reward": box([])}, "usage", "no other"),
            "an unknown space": ({"action": {"type": FORGED}}, "usage", "is unknown"),
            "crossed bounds": ({"action": box([2], low=2.0)}, "usage", "could not be read back"),
            "a huge space": ({"observation": box([2**20, 2**20])}, "usage", "512 MiB"),
            "a deep space": ({"action": nest(300, lambda x: {"space": x}, {})}, "limit", "nested 100 deep"),
        }.items()
    }
)
def test_a_bad_declaration_fixes_nothing(daemon, client, stream, case):
    fields, reason, words = case
    client.hello(stream)
    assert_refused(client.ask("declare", **{"table": "", "layout": record({"x": BYTE})} | fields), reason, words)
    assert client.ask("declare", table="") == {"type": "agreed", "layout": None}
    assert_nothing_stored(daemon, stream)


@cases(
    {
        "sizes that miss the body": (BYTE, batch([b"a"], buffers=[9]), "protocol", "do not add up"),
        "a negative size": (TEXT, batch(cells(b"a"), buffers=[24, -8]), "protocol", "do not add up"),
        "a short array": (array("int32"), batch([b"abc"]), "columns", "expected 4 bytes, got 3"),
        "no rows": (BYTE, batch([b""], rows=0), "columns", "1 to 1048576 rows"),
        "countless empty rows": (EMPTY, batch([b""], rows=2**62), "columns", "1 to 1048576 rows"),
        "too few lengths": (BYTES, batch(cells(b"a"), rows=2), "columns", "expected 8 bytes"),
        "lengths past the values": (BYTES, batch([lengths(2), b"a"]), "columns", "expected 2 bytes"),
        "lengths that wrap around": (BYTES, batch([lengths(2**32 - 1, 2), b"a"], 2), "columns", "expected 4294967297"),
        "counts past the items": (ragged(BYTE), batch([lengths(2), b"a"]), "columns", "expected 2 bytes"),
        "a presence byte of 2": (optional(BYTE), batch([b"\2", b"a"]), "columns", "presence byte"),
        "a value that is absent": (optional(BYTE), batch([b"\0", b"a"]), "columns", "expected 0 bytes"),
        "no UTF-8": (TEXT, batch(cells(b"\xff")), "columns", "utf-8"),
        "a character across two values": (TEXT, batch(cells(b"\xc3", b"\xa9"), 2), "columns", "middle of a UTF-8"),
        "JSON across two values": (JSON, batch(cells(b"[1", b"]"), 2), "columns", "corrupt"),
        "an index past the choices": (ONE_OF, batch([index(2), b"\0", b"", b"\0", b""]), "columns", "one-of"),
        "an index of the absent choice": (ONE_OF, batch([index(0), b"\0", b"", b"\1", b"a"]), "columns", "one-of"),
        "sparse with no obs": (BYTE, batch([b"a", b""], sparse=True), "columns", "can be sparse only"),
        "a list of countless empty items": (ragged(EMPTY), batch([lengths(2**20), b""]), "limit", "most for them"),
        "many columns of empty items": (
            record(dict.fromkeys(map(str, range(100)), ragged(EMPTY))),
            batch([lengths(2**20, *[0] * 255), b""] * 100, 256),
            "limit",
            "absent and empty items",
        ),
        "a list of wide absent items": (
            ragged(optional(WIDE)),
            batch([lengths(200_000), bytes(200_000), *[b""] * 500]),
            "limit",
            "absent and empty items",
        ),
        "a list of wide empty lists": (
            ragged(ragged(WIDE)),
            batch([lengths(200_000), bytes(800_000), *[b""] * 500]),
            "limit",
            "absent and empty items",
        ),
        "JSON of countless parts": (JSON, batch(cells(b"[" + b"[]," * 2**20 + b"0]")), "limit", "commas and brackets"),
        "a gap in the sequence": (BYTE, batch([b"a"], sequence=2), "protocol", "batch 2 where 1 is next"),
    }
    | {
        f"an LZ4 frame {name}": (BYTE, squeezed(squeeze), "protocol", words)
        for name, (squeeze, words) in {
            "that is none": (lambda body: body, "no LZ4 frame"),
            "that is empty": (lambda body: b"", "no LZ4 frame"),
            "with no size": (lambda body: lz4.frame.compress(body, store_size=False), "content size 64"),
            "of another size": (lambda body: lz4.frame.compress(body * 2), "content size 64"),
            "cut short": (lambda body: lz4.frame.compress(body)[:-5], "cannot be decoded"),
            "with another behind it": (lambda body: lz4.frame.compress(body) * 2, "cannot be decoded"),
            "with less than it says": (disguised(8), "cannot be decoded"),
            "with more than it says": (disguised(60_000), "cannot be decoded"),
        }.items()
    }
    | {
        f"a page {name}": (array("uint8", 32, 32) | {"cell": True}, in_a_page(squeeze), "columns", words)
        for name, (squeeze, words) in {
            "that is none": (lambda plain: plain, "a page is corrupt"),
            "with no size": (zstd(write_content_size=False), "its header says -1"),
            "of another size": (lambda plain: zstd()(plain * 2), "its header says 2097152"),
            "cut short": (lambda plain: zstd()(plain)[:-5], "a page is corrupt"),
            "with another behind it": (lambda plain: zstd()(plain) * 2, "unused data"),
            "with a bad block": (with_a_flipped_block, "a page is corrupt"),
            "with a wrong checksum": (lambda plain: zstd(write_checksum=True)(plain)[:-1] + b"x", "checksum"),
            "with a small window": (zstd(window_log=12), "single segment"),
        }.items()
    }
    | {"bad text in a page": (TEXT, paged_batch(cells(b"\xff"), {1: [1]}), "columns", "utf-8")}
    | {"pages past the body": (BYTE, paged_batch([b"a"], {0: [1]}, pages={0: [(1, 99)]}), "protocol", "do not add up")}
    | {"bad text in an LZ4 frame": (TEXT, batch(cells(b"\xff"), codec="lz4"), "columns", "utf-8")}
    | {
        f"JSON with {name}": (JSON, batch(cells(b"{}", b"", text, b"1"), 4), "columns", words)
        for name, (text, words) in {
            "a bare NaN": (b"NaN", "malformed"),
            "an overflowing float": (b"1e999", "out of range"),
            "an endless integer": (b"9" * 5000, "out of range"),
            "half a surrogate pair": (b'"\\ud800 and more"', "surrogate"),
            "more levels than readers take": (b"[" * 65 + b"]" * 65, "64 levels"),
            "more levels than the stack takes": (b"[" * 10**5 + b"]" * 10**5, "recursion"),
            "an unknown tag": (b'{"a":{"$pickle":"x"}}', "is unknown"),
            "an escaped tag": (b'{"\\u0024pickle":"x"}', "is unknown"),
            "a scalar past its dtype": (b'{"$int64":9223372036854775808}', "does not fit"),
            "a float past its dtype": (b'{"$float32":1.0e39}', "overflow"),
            "a list in a set": (b'{"$set":[[]]}', "unhashable"),
            "a huge array": (b'{"$array":{"dtype":"int8","shape":[9999999999],"values":[]}}', "reshape"),
        }.items()
    }
)
def test_a_bad_batch_is_refused_and_ends_its_connection(daemon, client, stream, case):
    node, data, reason, words = case
    client.join(stream, {FORGED: node}).send(data)
    reply = client.receive()
    assert reply.pop("sequence") == (2 if "is next" in words else 1)
    assert_refused(reply, reason, words, closing=True)
    assert client.ask("status") is None
    assert_nothing_stored(daemon, stream)


@cases(
    {
        "half a small body": (batch([bytes(100)], 100)[:-9], "ended in mid-frame"),
        "half a large body": (batch([bytes(10**6)], 10**6)[:-9], "ended in mid-frame"),
        "an undeclared table": (batch([b"a"], table=FORGED), "did not declare"),
        "a buffer too many": (batch([b"a", b""]), "2 buffers"),
        "an unknown codec": (batch([b"a"], codec="gzip"), "malformed"),
        "a negative size with a codec": (batch([b"a"], codec="lz4", buffers=[-8]), "negative buffer size"),
        "zstd without pages": (batch([b"a"], codec="zstd"), "only one of"),
        "pages without zstd": (batch([b"a"], pages={0: [(1, 1)]}), "only one of"),
        "pages of no buffer": (paged_batch([b"a"], {0: [1]}, pages={1: [(1, 10)]}), "buffer 1"),
        "pages of too few bytes": (paged_batch([b"ab"], {0: [1]}, 2), "do not add up to buffer 0"),
        "an empty page": (paged_batch([b"a"], {0: [1, 0]}), "do not add up to buffer 0"),
        "sequence 0": (batch([b"a"], sequence=0), "not from 1"),
        "a time past 64 bits": (batch([b"a"], written_at=2**63), "not from 1"),
        "a negative count of drops": (frame({"type": "dropped", "samples": -1}), "not from 0"),
        "a second hello": (frame({"type": "hello", "stream": "other", "producer": 1}), "hello twice"),
    }
)
def test_a_producer_that_breaks_the_protocol_is_disconnected(daemon, client, stream, case):
    data, words = case
    client.join(stream, {"x": BYTE}).send(data)
    client.socket.shutdown(socket.SHUT_WR)
    assert_refused(client.receive(), "protocol", words, closing=True)
    assert_nothing_stored(daemon, stream)


@pytest.mark.parametrize("request_type", ["publish", "forget"])
def test_a_command_for_a_path_is_refused(client, request_type):
    assert_refused(client.ask(request_type, stream="../output/good"), "refused", "has no stream")


def test_a_sparse_batch_needs_its_last_new_obs(daemon, client, stream):
    client.join(stream, {"obs": BYTE, "new_obs": BYTE}).send(batch([b"ab", b"\1\0", b"c"], 2, sparse=True))
    assert_refused(client.receive(), "columns", "no new_obs", sequence=1, closing=True)
    assert_nothing_stored(daemon, stream)


def test_a_discard_label_that_is_neither_true_nor_false_is_refused(daemon, client, stream):
    value = b'{"$array":{"dtype":"bool","shape":[2],"values":[true,false]}}'
    client.join(stream, {}, "@labels").send(batch([index(1), *cells(b"discard"), *cells(value)], table="@labels"))
    assert_refused(client.receive(), "columns", "true or false", sequence=1, closing=True)
    assert_nothing_stored(daemon, stream)


def test_of_pipelined_batches_only_those_before_a_bad_one_are_stored(daemon, client, stream):
    client.join(stream, {"x": BYTE}).send(batch([b"a"]) + batch([b"bb"], sequence=2) + batch([b"c"], sequence=3))
    assert client.receive() == {"type": "ack", "sequence": 1}
    assert_refused(client.receive(), "columns", "corrupt", sequence=2, closing=True)
    assert daemon.dataset(stream).read()["x"].tobytes() == b"a"


def test_a_resent_batch_is_stored_once(daemon, client, stream):
    client.join(stream, {"x": BYTE}).send(batch([b"a"]))
    assert client.receive() == {"type": "ack", "sequence": 1}
    client.send(batch([b"a"]) + batch([b"b"], sequence=2))
    assert client.receive() == {"type": "ack", "sequence": 2}
    assert daemon.dataset(stream).read()["x"].tobytes() == b"ab"


def test_a_producers_new_connection_fences_its_old_one(daemon, client, stream):
    stale = batch([b"o"])
    client.join(stream, {"x": BYTE}).send(stale[:-8])
    with RawClient(daemon.address) as new:
        new.producer = client.producer
        new.join(stream, {"x": BYTE})
        client.send(stale[-8:])
        assert_refused(client.receive(), "protocol", "a newer connection", closing=True)
        new.send(batch([b"n"]))
        assert new.receive() == {"type": "ack", "sequence": 1}
    assert daemon.dataset(stream).read()["x"].tobytes() == b"n"


def test_odd_but_sound_input_is_read_back(daemon, client, stream):
    client.hello(stream, host=FORGED, metadata={FORGED: {"$tuple": [1]}})
    client.ask("declare", table="", layout=record({FORGED: JSON}), spaces={"action": box([2])})
    client.send(batch(cells(b'"$5"', b'{"$float32":0.5}', b'{"$a":1,"b":2}', b"[" * 64 + b"]" * 64), 4))
    assert client.receive() == {"type": "ack", "sequence": 1}
    dataset = daemon.dataset(stream)
    expected = ["$5", np.float32(0.5), {"$a": 1, "b": 2}, nest(63, lambda x: [x], [])]
    assert_same(dataset.read()[FORGED].tolist(), expected)
    assert [(run.host, run.metadata) for run in dataset.runs.values()] == [(FORGED, {FORGED: (1,)})]
    assert dataset.action_space.shape == (2,)


def test_a_list_of_matrices_that_is_absent_in_every_row_is_read_back(daemon, client, stream):
    client.join(stream, {"x": optional(ragged(array("int64", 3, 2)))}).send(batch([b"\0", b"", b""]))
    assert client.receive() == {"type": "ack", "sequence": 1}
    assert daemon.dataset(stream).read()["x"].tolist() == [None]


@pytest.mark.parametrize("cuts", [[1 << 20, 1 << 20], [(1 << 20) + 1, (1 << 20) - 1], [1024, 2047 * 1024]], ids=str)
def test_pages_may_end_anywhere(daemon, client, stream, cuts):
    images = np.repeat(np.arange(2048, dtype=np.uint16), 512)
    client.join(stream, {"x": array("uint16", 16, 32) | {"cell": True}})
    client.send(paged_batch([images.tobytes()], {0: cuts}, 2048, zstd()))
    assert client.receive() == {"type": "ack", "sequence": 1}
    assert_same(daemon.dataset(stream).read()["x"], images.reshape(2048, 16, 32))


def test_a_batch_of_too_many_pages_is_refused(daemon, client, stream):
    client.join(stream, {"x": BYTE}).send(paged_batch([bytes(5000)], {0: [1] * 5000}, 5000))
    assert_refused(client.receive(), "limit", "at most 4096 pages", closing=True)
    assert_nothing_stored(daemon, stream)


def test_a_small_frame_cannot_decode_to_more_than_a_frame_may_hold(daemon, client, stream):
    client.join(stream, {"x": BYTES}).send(batch(cells(b"a"), codec="lz4", buffers=[4, 2**31]))
    assert_refused(client.receive(), "limit", "limits.max_frame_size", closing=True)
    assert_nothing_stored(daemon, stream)


@pytest.mark.slow
def test_a_row_that_no_page_could_hold_is_refused_before_its_acknowledgement(make_daemon):
    daemon, count = make_daemon(limits={"max_frame_size": "1GiB"}).start(), 2**27 + 1
    with RawClient(daemon.address).join("long", {"x": ragged(BYTE)}) as client:
        client.send(batch([lengths(count), bytes(count)], codec="lz4"))
        assert_refused(client.receive(), "limit", "'x' has more than 134217728 numbers", closing=True, sequence=1)
    assert_nothing_stored(daemon, "long")
