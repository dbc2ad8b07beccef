"""The bytes that a table's columns take, from its files' footers."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pyarrow as pa

from rolloutd.columns.layout import fixed_arrays
from rolloutd.dataset.files import DataFile
from rolloutd.dataset.table import Table
from rolloutd.formats.footers import column_chunks, open_parquet
from rolloutd.formats.json_lines import raw_columns
from rolloutd.formats.registry import JSON
from rolloutd.table.storage import FOOTER_THREADS


@dataclass
class Sizes:
    """Bytes: of whole files, and by column as stored and as arrays. RLlib's files have no `stored`."""

    files: int = 0
    stored: Counter[str] = field(default_factory=Counter)
    raw: Counter[str] = field(default_factory=Counter)


def measure(table: Table, advance: Callable[[float], None]) -> Sizes:
    """`advance` is told of each file."""
    total = Sizes()
    with ThreadPoolExecutor(FOOTER_THREADS) as pool:
        for sizes in pool.map(_measure, table.files):
            total.files += sizes.files
            total.stored += sizes.stored
            total.raw += sizes.raw
            advance(1)
    # Parquet's own count is the best there is for values of varying size. For the others it would take a uint8
    # for four bytes, and a sparse `new_obs` for none.
    rows = sum(file.metadata.rows for file in table.files)
    for column in table.layout.fields:
        if (arrays := fixed_arrays(column.node)) is not None:
            total.raw[str(column.key)] = rows * sum(array.nbytes for array in arrays)
    return total


def _measure(file: DataFile) -> Sizes:
    if file.share is not None:
        return Sizes(file.share.size, raw=Counter(file.share.raw))
    return _measure_json(file) if file.place.name.endswith(JSON.suffix) else _measure_parquet(file)


def _measure_json(file: DataFile) -> Sizes:
    """The footer says nothing of columns, so the lines are read, though not decoded."""
    sizes = Sizes()
    with file.place.reaching() as fs, fs.open(file.place.path, "rb") as lines:
        for line in lines:
            sizes.files += len(line)
            sizes.stored.update({name: len(text) for name, text in raw_columns(line).items()})
    sizes.raw = sizes.stored.copy()
    return sizes


def _measure_parquet(file: DataFile) -> Sizes:
    with file.place.reaching(), file.place.open() as source:
        # The read is buffered, so that the check of a chunk does not fetch its pages.
        parquet = open_parquet(source, buffer_size=1, pre_buffer=False)
        sizes, footer = Sizes(source.seek(0, 2)), parquet.metadata
        # Leaves are matched by position, since a leaf's dotted path is ambiguous where names have dots.
        owners = [column.name for column in parquet.schema_arrow for _ in range(_leaf_count(column.type))]
        for group in range(footer.num_row_groups):
            for name, leaf in zip(owners, column_chunks(parquet, group), strict=True):
                sizes.stored[name] += leaf.total_compressed_size
                sizes.raw[name] += leaf.total_uncompressed_size
    return sizes


def _leaf_count(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(index).type) for index in range(kind.num_fields)) or 1
