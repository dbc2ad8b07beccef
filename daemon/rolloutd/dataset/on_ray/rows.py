"""A table as a Ray Data dataset, a row a sample."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from rolloutd.dataset import passes
from rolloutd.dataset.files import Chunk
from rolloutd.dataset.on_ray import blocks
from rolloutd.dataset.on_ray.options import check_read
from rolloutd.dataset.table import Names, Table


def read(table: Table, columns: Names, options: Mapping[str, Any]) -> Any:
    check_read(options)
    return ray.data.read_datasource(RolloutsDatasource(table, table.names(columns)), **options)


class RolloutsDatasource(ray.data.Datasource):  # type: ignore[misc]
    """Workers read with our own reader, so filters, discards, sparse `new_obs` and checksums all hold."""

    def __init__(self, table: Table, columns: list[str]) -> None:
        super().__init__()
        self._table = table
        self._columns = columns
        self._schema = blocks.schema(table.layout, columns)
        self._row_bytes = blocks.row_bytes(table.layout, columns)

    def estimate_inmemory_data_size(self) -> int:
        return len(self._table) * self._row_bytes

    def get_read_tasks(self, parallelism: int, per_task_row_limit: int | None = None, **_: Any) -> list[Any]:
        chunks = self._table.chunks
        # With no rows there is still one task, to tell the schema.
        count = max(1, min(parallelism, len(chunks)))
        shares = (chunks[len(chunks) * n // count : len(chunks) * (n + 1) // count] for n in range(count))
        return [self._task(share, per_task_row_limit) for share in shares]

    def _task(self, chunks: Sequence[Chunk], limit: int | None) -> Any:
        rows = sum(chunk.rows for chunk in chunks)
        files = tuple(str(file.place) for file in dict.fromkeys(chunk.file for chunk in chunks))
        metadata = BlockMetadata(num_rows=rows, size_bytes=rows * self._row_bytes, input_files=files, exec_stats=None)
        reader = partial(_blocks, chunks, self._columns, self._schema)
        return ray.data.ReadTask(lambda: reader(), metadata, self._schema, limit)  # Ray asks for its `__name__`


def _blocks(chunks: Sequence[Chunk], columns: list[str], schema: pa.Schema) -> Iterator[pa.Table]:
    """Each row group becomes one block, so the size of a block is bounded."""
    if not chunks:
        yield pa.Table.from_batches([], schema)
    for (_, values), _ in passes.read(chunks, columns):
        yield blocks.block(values, schema)
