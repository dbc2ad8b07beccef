"""Labels for episodes that have lost steps. A gap in `t` shows a loss in an episode's middle, but not at its end."""

from collections.abc import Iterable
from time import time_ns
from typing import Any

from rolloutd import names
from rolloutd.client.outbox import BUFFER_OVERHEAD, Outbox
from rolloutd.client.packing import copied
from rolloutd.columns.batch import LENGTH, Batch
from rolloutd.columns.decode import decode_column
from rolloutd.columns.encode import TableEncoder
from rolloutd.columns.labels import DROPPED, LABELS_LAYOUT, to_stored
from rolloutd.columns.layout import Array, Optional, Text
from rolloutd.columns.steps import EPISODE

# Labels may take this much beyond the buffer. The episodes that were under way when it filled are the first to get one.
_SPARE_BYTES = 32 << 20
_MAX_REMEMBERED = 1 << 16


def episodes_in(batches: Iterable[Batch]) -> set[Any]:
    """The ids in the batches' `eps_id`, where that is an integer or a text a row."""
    ids: set[Any] = set()
    for batch in batches:
        node = batch.layout.nodes().get(EPISODE)
        node = node.item if isinstance(node, Optional) else node
        if isinstance(node, Array) and node.size == 1 and "int" in node.dtype:
            ids.update(batch.columns()[EPISODE][-1].view(node.dtype).tolist())
        elif isinstance(node, Text):
            lengths, data = batch.columns()[EPISODE][-2:]
            ids.update(decode_column(node, iter([lengths, data]), len(lengths) // LENGTH.itemsize))
    return ids


def mark_incomplete(outbox: Outbox, episodes: Iterable[Any]) -> None:
    """Queue the label `DROPPED` for each episode that lacks it. A number beyond int64 can have no label."""
    with outbox.lock:
        if len(outbox.incomplete) > _MAX_REMEMBERED:
            outbox.incomplete.clear()
        new = [id_ for id_ in set(episodes) - outbox.incomplete if isinstance(id_, str) or -(1 << 63) <= id_ < 1 << 63]
        if new and outbox.has_room(_SPARE_BYTES):
            columns = to_stored(new, [DROPPED] * len(new)) | {"value": [True] * len(new)}
            batch = TableEncoder(LABELS_LAYOUT, lambda key, value: None).batch(columns)
            outbox.put(
                [(names.LABELS, [copied(batch, time_ns())], batch.nbytes + BUFFER_OVERHEAD * len(batch.buffers))]
            )
            outbox.incomplete.update(new)
