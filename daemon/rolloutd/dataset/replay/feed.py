"""A dataset's rows and discarded episodes, as they appear."""

from collections.abc import Iterator, Sequence
from functools import partial

from rolloutd.columns.labels import discarded
from rolloutd.columns.layout import Layout
from rolloutd.columns.steps import IdSet
from rolloutd.dataset.dataset import Dataset
from rolloutd.dataset.labels import Labels
from rolloutd.dataset.modules import ModuleBatch
from rolloutd.dataset.passes import Columns
from rolloutd.dataset.replay.schema import RowSource, to_read

# Data that does not come by module has its only table under this key.
ONLY = ""


class Feed:
    def __init__(self, dataset: Dataset, capacity: int | None, wanted: Sequence[str] | None) -> None:
        tables = list(dataset.tables.values())
        # A column that the only table lacks is refused at once, even if there are no rows to read.
        is_known = wanted is not None and tables and not dataset.modules
        columns = to_read(wanted or (), tables[0].names()) if is_known else None
        self._follower = dataset.follow(columns=columns, last=capacity, timeout=0)
        self._follower.choose = None if wanted is None else partial(to_read, wanted)
        self._hides_discarded = not dataset.include_discarded
        self._labels: Labels | None = None

    def new_rows(self) -> Iterator[tuple[str, Columns, Layout]]:
        for group in self._follower:
            assert self._follower.layout is not None
            for name, columns in group.items() if isinstance(group, ModuleBatch) else [(ONLY, group)]:
                yield name, columns, self._follower.layout

    def first_layout(self, name: str) -> Layout:
        return self._follower.first_layout(name)

    def source(self, name: str) -> RowSource:
        table = self._follower.found(name)
        is_from_rllib = all(file.is_from_rllib for file in table.files)
        return RowSource(self._follower.may_change, is_from_rllib, table.has_unique_ids, self._follower.cutting_columns)

    @property
    def dropped(self) -> frozenset[int]:
        return self._follower.dropped

    def discarded(self) -> IdSet:
        """The ids of the discarded episodes; none if no label has come since the last call."""
        known, self._labels = self._labels, self._follower.labels
        return discarded(self._labels if self._hides_discarded and self._labels is not known else {})
