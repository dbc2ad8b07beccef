"""Batches as the records of RLlib's JSON lines."""

import json
import re
from collections.abc import Collection, Iterable, Mapping

import msgspec

from rolloutd.columns.batch import Batch
from rolloutd.columns.module_ids import DEFAULT_POLICY
from rolloutd.rllib.formats import cells

DEFAULT_PACKED = ("obs", "new_obs")

_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


def sample_batch(batch: Batch, packed: Collection[str]) -> bytes:
    """Where a column is called `type`, which is the record's own key, the columns go under `default_policy`."""
    if "type" in batch.layout.nodes():
        return multi_agent_batch({DEFAULT_POLICY: batch}, batch.rows, packed)
    return _object([("type", b'"SampleBatch"'), *_columns(batch, packed)])


def multi_agent_batch(batches: Mapping[str, Batch], count: int, packed: Collection[str]) -> bytes:
    """`count` is the number of environment steps."""
    policies = _object((policy, _object(_columns(batch, packed))) for policy, batch in batches.items())
    return _object([("type", b'"MultiAgentBatch"'), ("count", b"%d" % count), ("policy_batches", policies)])


def _columns(batch: Batch, packed: Collection[str]) -> Iterable[tuple[str, bytes]]:
    for field, buffers in zip(batch.layout.fields, batch.columns().values(), strict=True):
        name = str(field.key)
        yield name, cells.to_json(name, field.node, buffers, batch.rows, name in packed)


def _object(members: Iterable[tuple[str, bytes]]) -> bytes:
    """In ASCII, as RLlib's are: readers open the files in their locale's encoding, and some split lines at U+2028."""
    text = msgspec.json.encode({key: msgspec.Raw(value) for key, value in members})
    return text if text.isascii() else _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], text.decode()).encode()
