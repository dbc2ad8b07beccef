"""What is to be exported, and what has come of it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rolloutd import names
from rolloutd.columns.batch import Batch
from rolloutd.columns.decode import decode
from rolloutd.columns.encode import TableEncoder
from rolloutd.columns.layout import Array, Field, Layout, Struct, describe
from rolloutd.columns.sparse import NEW_OBS, OBS
from rolloutd.dataset.dataset import Dataset
from rolloutd.dataset.inspect.statistics import Stages
from rolloutd.dataset.passes import Columns
from rolloutd.dataset.scanning import scan
from rolloutd.dataset.table import Table
from rolloutd.errors import DatasetError, UsageError
from rolloutd.export import flattening


class Source:
    """One table's rows, with the columns and the observations that the export is to have."""

    def __init__(self, dataset: Dataset, module: str, columns: Collection[str] | None, flatten: bool) -> None:
        self.dataset = dataset
        self.module = module
        self.table: Table = next(iter(dataset.tables.values()))
        self._is_chosen = columns is not None
        self._unflat = flattening.checked_space(self.table) if flatten else None
        self.nodes = {str(key): node for key, node in self.table.layout.nodes().items()}
        if self._unflat is not None:
            flat = Array("float32", self.observation_space.shape)
            self.nodes |= {name: flat for name in (OBS, NEW_OBS) if name in self.nodes}
        self.columns = [name for name in self.nodes if columns is None or name in columns]
        if not self.columns:
            raise UsageError(f"{self.title} has none of the columns in --columns; it has {list(self.nodes)}")
        self.layout: Layout = Struct(tuple(Field(name, self.nodes[name]) for name in self.columns))

    @property
    def title(self) -> str:
        return f"module {self.module!r}" if self.module else "the dataset"

    @property
    def is_flattened(self) -> bool:
        return self._unflat is not None

    @cached_property
    def observation_space(self) -> Any:
        return self.table.space("observation") if self._unflat is None else flattening.flat_space(self._unflat)

    @cached_property
    def action_space(self) -> Any:
        return self.table.space("action")

    def without(self, always: Collection[str], unless_named: Collection[str]) -> list[str]:
        return [n for n in self.columns if n not in always and (self._is_chosen or n not in unless_named)]

    def observed(self, columns: Columns) -> Columns:
        """Stored columns, with their observations as the export is to have them."""
        if self._unflat is None:
            return columns
        return columns | {n: flattening.flatten(self._unflat, columns[n]) for n in (OBS, NEW_OBS) if n in columns}

    def encode(self, columns: Columns) -> Batch:
        """The chosen ones among stored columns."""
        return self._encoder.batch(self.observed({name: columns[name] for name in self.columns}))

    @cached_property
    def _encoder(self) -> TableEncoder:
        return TableEncoder(self.layout, _never_stored)

    def batches(self) -> Iterator[Batch]:
        """Every row, in the stored order."""
        for batch in scan(self.table.chunks, self.columns, lambda batch: batch):
            yield batch if self._unflat is None else self.encode(decode(batch))


def _never_stored(path: str, value: object) -> None:
    raise DatasetError(f"{path} holds {names.shorten(value)}, which cannot be exported; leave it out with --columns")


@dataclass
class Job:
    """`keep_incomplete` is None for the format's own choice."""

    dataset: Dataset
    stages: Stages
    columns: Sequence[str] | None
    flatten: bool
    keep_incomplete: bool | None
    packed: Sequence[str] | None
    rows: int = 0
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        known = list(dict.fromkeys(name for table in self.dataset.tables.values() for name in table.names()))
        for name in (*(self.columns or ()), *(self.packed or ())):
            if name not in known:
                raise UsageError(f"the dataset has no column {names.shorten(name)}; it has {known}")

    def sources(self) -> list[Source]:
        parts = {module: self.dataset[module] for module in self.dataset.modules} or {names.MAIN: self.dataset}
        sources = [Source(part, module, self.columns, self.flatten) for module, part in parts.items()]
        for source in sources if self.flatten else ():
            self.notes.append(f"The observations of {source.title} are now {describe(source.nodes[OBS])}.")
        return sources

    def start(self) -> Callable[[float], None]:
        """Gives the function that is told of the rows that have been dealt with."""
        return self.stages("Exporting", len(self.dataset))
