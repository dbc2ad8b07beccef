"""Fuzzes the messages of the live feed: a `subscribe` as the daemon takes it, and `rows` as a reader takes them.

Either is refused with one of our errors, or is read.

python -m tests.fuzz.feed -max_total_time=120
"""

import json
import struct
import warnings
import zlib
from contextlib import suppress

from rolloutd.columns.decode import decode
from rolloutd.config import Config, Output
from rolloutd.dataset.live import _as_files
from rolloutd.errors import Error
from rolloutd.formats.metadata import stored_layout
from rolloutd.protocol import frames, messages
from rolloutd.server.feed import rights
from rolloutd.table.location import resolve
from tests.fuzz.choices import Choices, fuzz
from tests.fuzz.frames import _batch, _buffers, _changed, _node, _value
from tests.support import raw_client as raw

_CONFIG = Config(output=Output(path="/nonexistent"), streams={"b/*": {"path": "s3://bucket"}})
_PARTS = ["nonexistent", "a", "b", "..", "", "s3:", "bucket", "\0", "é", "module=a", "a" * 300]
_RUN = {"id": 1, "started_at": 1, "host": "", "user": "", "pid": 1, "metadata": {}}


def run(data):
    """Returns whether rows were read."""
    choices = Choices(data)
    with suppress(Error), warnings.catch_warnings(action="ignore"):
        return _subscribe(choices) if choices.below(8) == 7 else _read(_rows(choices))
    return False


def _subscribe(choices):
    paths = ["/".join(choices.one_of(_PARTS) for _ in range(choices.below(5))) for _ in range(2)]
    text = json.dumps({"type": "subscribe", "folder": paths[0], "stream": paths[1] * choices.below(2)}).encode()
    if isinstance(
        request := frames.parse_request(choices.damage(text) if choices.rarely() else text), messages.Subscribe
    ):
        name, _ = rights.find_stream(_CONFIG, request, ["a", "b/a"])
        assert ".." not in name.split("/")
    return False


def _rows(choices):
    columns = {"x": _node(choices), "obs": (obs := _node(choices, 3)), "new_obs": obs}
    rows, is_sparse = 1 + choices.below(4), choices.below(4) == 3
    buffers = _buffers(choices, raw.record(columns | {"new_obs": raw.optional(obs) if is_sparse else obs}), rows)
    if buffers and choices.below(4) == 3:
        which = choices.below(len(buffers))
        buffers[which] = choices.damage(buffers[which])
    frame = _batch(choices, buffers, rows, is_sparse)
    end = 8 + struct.unpack_from("<I", frame)[0]
    evolved = {key: _changed(choices, node) for key, node in columns.items()} if choices.below(3) == 2 else None
    message = json.loads(frame[8:end]) | {"type": "rows", "stream": "s", "log": "a", "first_row": 0, "run": _RUN}
    message |= {"layout": raw.record(columns), "table_layout": evolved and raw.record(evolved)}
    message |= {"checksum": zlib.crc32(frame[end:]), "delays": list(range(rows * choices.below(2)))}
    if choices.below(4) == 3:
        message[choices.one_of(list(message))] = _value(choices)
    data = raw.frame(message, frame[end:]) * (1 + choices.below(2))
    return choices.damage(data) if choices.rarely() else data


def _read(data):
    (folder,), replies = resolve("/nonexistent"), frames.ReplyParser().feed(data, takes_rows=True)
    files = list(_as_files([(folder, reply) for reply in replies if isinstance(reply, messages.Rows)]))
    for file in files:
        names = list(stored_layout(file.layout, sparse=False).nodes())
        assert len(decode(file.live.read(0, names))["run_id"]) == file.metadata.rows
        for name in names:
            assert list(decode(file.live.read(0, [name], slice(0, 1)))) == [name]
    return bool(files)


if __name__ == "__main__":
    fuzz(run)
