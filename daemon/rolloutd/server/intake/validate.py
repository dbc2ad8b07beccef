"""Checks on all that a client sends. What passes is stored, so readers must be able to read it."""

from typing import Any

import msgspec
import numpy as np

from rolloutd import names
from rolloutd.columns import spaces, sparse, tagged
from rolloutd.columns.batch import Batch, validate
from rolloutd.columns.decode import decode
from rolloutd.columns.images import frame_count
from rolloutd.columns.labels import DISCARD, from_stored
from rolloutd.columns.layout import Layout, buffer_count
from rolloutd.columns.steps import EPISODE
from rolloutd.errors import ColumnError, DatasetError, LimitError, ProtocolError, UsageError
from rolloutd.formats import parquet
from rolloutd.names import shorten
from rolloutd.protocol.frames import check_pages
from rolloutd.protocol.messages import MAX_METADATA_BYTES, Data
from rolloutd.server.intake import padding

_MAX_JSON_DEPTH = 100
# Tiny frames take far more memory to encode than their bytes.
MAX_FRAMES = 1 << 16


def check_numbers(*numbers: int, least: int = 0) -> None:
    if not all(least <= number < 1 << 63 for number in numbers):
        raise ProtocolError(f"the client sent a number that is not from {least} to 2^63 - 1")


def check_data(message: Data, layout: Layout) -> None:
    """Check a batch's message, before its body is read."""
    check_numbers(message.sequence, message.written_at, least=1)
    if message.delays:
        if len(message.delays) != message.rows:
            raise ProtocolError(f"the client sent {len(message.delays)} delays for a batch of {message.rows} rows")
        check_numbers(min(message.delays), message.written_at + max(message.delays))
    if len(message.buffers) != buffer_count(layout) + message.sparse:
        raise ProtocolError(f"the client sent {len(message.buffers)} buffers, which its layout does not have")
    check_pages(message)


def check_metadata(metadata: dict[str, Any]) -> None:
    _check_json(metadata)
    if len(msgspec.json.encode(metadata)) > MAX_METADATA_BYTES:
        raise LimitError(f"a run's metadata takes at most {MAX_METADATA_BYTES} bytes as JSON")
    try:
        value = tagged.from_plain(metadata)
    except DatasetError as error:
        raise UsageError(f"the run's metadata could not be read back: {_cause(error)}") from None
    if not isinstance(value, dict):
        raise UsageError(f"a run's metadata is a dict, not a {type(value).__name__}")


def check_spaces(descriptions: dict[str, dict[str, Any]]) -> None:
    """This blocks. Bounds that differ by element are unpacked for a moment, up to `spaces.MAX_REBUILT_BYTES`."""
    if not descriptions.keys() <= {"observation", "action"}:
        raise UsageError("a table has an observation space and an action space, and no other")
    _check_json(descriptions)
    for role, description in descriptions.items():
        try:
            spaces.check(description)
        except DatasetError as error:
            raise UsageError(f"the {role} space could not be read back: {_cause(error)}") from None


def check_batch(batch: Batch, message: Data) -> None:
    """Check a batch's buffers. This blocks."""
    validate(batch)
    padding.check(batch)
    parquet.check_size(batch)
    if (count := frame_count(batch.layout, message.buffers)) > MAX_FRAMES:
        raise LimitError(
            f"the batch has {count} frames with a codec, and the most is {MAX_FRAMES}; "
            "frames as small as these gain nothing from one, so leave it out"
        )
    if message.sparse:
        sparse.check_end(batch)
    if message.table == names.LABELS:
        _check_labels(batch)


def _check_labels(batch: Batch) -> None:
    """Refuse a `discard` that is an array, because a reader must be able to tell whether it is true."""
    columns = decode(batch)
    arrays = (row for row, value in enumerate(columns["value"]) if isinstance(value, np.ndarray) and value.size != 1)
    if any(from_stored(int(columns[EPISODE][row]), columns["name"][row])[1] == DISCARD for row in arrays):
        raise ColumnError(f"the label {DISCARD!r} is true or false, not an array")


def _check_json(value: Any) -> None:
    """Refuse integers and nesting that could be written to a log or a footer, but not read back."""
    level = [value]
    for _ in range(_MAX_JSON_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
        if any(isinstance(item, int) and not -(1 << 63) <= item < 1 << 64 for item in level):
            raise UsageError("metadata and spaces hold integers of up to 64 bits")
        if not level:
            return
    raise LimitError(f"metadata and spaces may be nested {_MAX_JSON_DEPTH} deep")


def _cause(error: DatasetError) -> str:
    return shorten(str(error.__cause__), 300)
