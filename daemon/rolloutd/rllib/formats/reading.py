"""Reading the groups of records that a survey has found."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from rolloutd.columns import module_ids
from rolloutd.columns.batch import Batch, Index, concat, flat
from rolloutd.columns.layout import RUN_ID, WRITTEN_AT, Layout, narrow
from rolloutd.columns.selection import columns_of
from rolloutd.errors import DatasetError
from rolloutd.formats.metadata import FileMetadata, stored_layout
from rolloutd.rllib.formats import fitting
from rolloutd.rllib.formats.entries import MALFORMED, Entry, EntryReader, Problem
from rolloutd.rllib.formats.episode_ids import Renumbering
from rolloutd.rllib.formats.survey import Group, open_source
from rolloutd.rllib.formats.values import UnpackBudget

# Only these columns are worth leaving packed when they are not wanted. Another column must give the number of rows.
_LARGE = ("obs", "new_obs")


def read_group(
    source: EntryReader, name: str, group: Group, layouts: Mapping[str, Layout], unwanted: Collection[str] = ()
) -> dict[str, Batch]:
    """The rows of the policies in `layouts`, which are without the `unwanted` columns."""
    found: dict[str, list[Batch]] = {policy: [] for policy in layouts if group.rows[policy]}
    entries = []
    checksum = source.stamp
    for entry in source.entries(group.start, group.stop):
        if isinstance(entry, Problem):
            raise DatasetError(str(entry))
        checksum = zlib.crc32(b"".join(entry.lines), checksum)
        entries.append(entry)
    if checksum != group.checksum:
        raise DatasetError(f"{name} has changed since it was first read; start again")
    for policy, batch in _batches(entries, layouts, unwanted):
        found[policy].append(batch)
    return {policy: concat(batches) for policy, batches in found.items()}


def _batches(
    entries: Iterable[Entry], layouts: Mapping[str, Layout], unwanted: Collection[str]
) -> Iterator[tuple[str, Batch]]:
    for entry in entries:
        try:
            yield from _encoded(entry, layouts, unwanted).items()
        except MALFORMED as error:
            if entry.parts is None:
                raise DatasetError(f"{entry.where}: {error}") from error
            yield from _batches(entry.parts(), layouts, unwanted)


def _encoded(entry: Entry, layouts: Mapping[str, Layout], unwanted: Collection[str]) -> dict[str, Batch]:
    batches, budget = {}, UnpackBudget()
    for name, raw in entry.decode(unwanted).policies.items():
        if (policy := module_ids.of_policy(name)) in layouts:
            wanted = {column: values for column, values in raw.items() if column not in unwanted}
            if columns := fitting.prepared(policy, wanted, layouts[policy], budget):
                batches[policy] = fitting.encode(layouts[policy], columns)
    return batches


@dataclass(frozen=True)
class Share:
    """One policy's part of a file. `size` is its part of the file's bytes, and `raw` its bytes by column.

    Version 1 pickled this class, so a new field needs a default value.
    """

    policy: str
    groups: Sequence[Group]
    size: int
    raw: Mapping[str, int]
    renumbering: Renumbering | None = None


class ShareReader:
    """Reads a share as a file of ours is read. `metadata` has one run, whose id and time all rows get."""

    def __init__(self, file: Any, name: str, share: Share, metadata: FileMetadata) -> None:
        self._source = open_source(file, name)
        self._name = name
        self._share = share
        self.metadata = metadata
        self.group_rows = [group.rows[share.policy] for group in share.groups]
        self._first_rows = list(accumulate(self.group_rows, initial=0))

    def read(self, group: int, columns: Collection[str], rows: Index | None = None) -> Batch:
        policy, layout, (run,) = self._share.policy, self.metadata.layout, self.metadata.runs
        whole = columns_of(stored_layout(layout, sparse=False), columns)
        unwanted = [name for name in _LARGE if name not in whole and "rewards" in layout.nodes()]
        wanted = narrow(layout, frozenset(layout.nodes()).difference(unwanted))
        batch = read_group(self._source, self._name, self._share.groups[group], {policy: wanted}, unwanted)[policy]
        if self._share.renumbering:
            batch = self._share.renumbering.applied(batch, self._first_rows[group])
        added = {RUN_ID: run.id, WRITTEN_AT: run.started_at}
        buffers = batch.columns() | {name: [flat(np.full(batch.rows, n, np.int64))] for name, n in added.items()}
        stored = narrow(stored_layout(layout, sparse=False), whole)
        return Batch.from_columns(stored, batch.rows, buffers).select(rows)
