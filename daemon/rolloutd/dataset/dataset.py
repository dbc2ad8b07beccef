"""`Dataset`: published files as NumPy columns."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from rolloutd import names
from rolloutd.columns import tagged
from rolloutd.columns.labels import DISCARD
from rolloutd.dataset.files import DataFile, Paths, find, load, resolve
from rolloutd.dataset.labels import read_labels
from rolloutd.dataset.table import Table
from rolloutd.errors import DatasetError, UsageError
from rolloutd.formats.metadata import Run


class Dataset:
    """The files that a stream's folder holds at this moment.

    Args:
        paths: A stream's folder, a file or a URL, or a list of them.
        storage_options: For fsspec, where the paths are URLs.
        include_discarded: Keep the episodes that are labelled `discard=True`.

    For multi-agent data, `read`, `columns` and the spaces give a dict by module, and `dataset[module]` is
    one module's dataset.
    """

    def __init__(
        self,
        paths: Paths,
        storage_options: Mapping[str, Any] | None = None,
        *,
        include_discarded: bool = False,
    ) -> None:
        found = load([file for place in resolve(paths, storage_options) for file in find(place)])
        #: For each labelled episode, by `eps_id`, the latest value of each label.
        self.labels = read_labels(found)
        hidden = [] if include_discarded else [id_ for id_, labels in self.labels.items() if labels.get(DISCARD)]
        by_table: dict[str, list[DataFile]] = {}
        for file in found:
            by_table.setdefault(file.metadata.table, []).append(file)
        if len(by_table) > 1 and not all(map(names.is_module, by_table)):
            one, other = (by_table[name][0].place for name in sorted(by_table)[:2])
            raise DatasetError(f"{one} and {other} are tables of different kinds; open them as two datasets")
        self._tables = {name: Table(by_table[name], hidden) for name in sorted(by_table)}
        # One module's own folder is a plain table, as `dataset[module]` is.
        self._by_module = all(map(names.is_module, by_table)) and not _names_one_module(paths, len(by_table))

    def _each(self, get: Callable[[Table], Any]) -> Any:
        results = {name: get(table) for name, table in self._tables.items()}
        return results if self._by_module else next(iter(results.values()))

    def __len__(self) -> int:
        return sum(map(len, self._tables.values()))

    def __repr__(self) -> str:
        modules = f", modules {self.modules}" if self._by_module else ""
        return f"<rolloutd.Dataset of {len(self)} samples in {len(self.files)} files{modules}>"

    @property
    def modules(self) -> list[str]:
        """The module ids of multi-agent data; none otherwise."""
        return list(self._tables) if self._by_module else []

    def __getitem__(self, module_id: str) -> "Dataset":
        if module_id not in self.modules:
            known = f"its modules are {self.modules}" if self.modules else "for columns, use read()"
            raise UsageError(f"the dataset has no module {names.shorten(module_id)}; {known}")
        module = copy.copy(self)
        module._tables, module._by_module = {module_id: self._tables[module_id]}, False
        return module

    @property
    def files(self) -> list[str]:
        return [str(file.place) for table in self._tables.values() for file in table.files]

    @property
    def columns(self) -> Any:
        """The columns' names."""
        return self._each(lambda table: table.narrow(None))

    @property
    def observation_space(self) -> Any:
        """None if the writers gave none."""
        return self._each(lambda table: table.space("observation"))

    @property
    def action_space(self) -> Any:
        return self._each(lambda table: table.space("action"))

    @property
    def runs(self) -> dict[int, Run]:
        """Each writer that has rows here, by the `run_id` of those rows, oldest first."""
        runs = {run.id: run for table in self._tables.values() for file in table.files for run in file.metadata.runs}
        return {
            run.id: msgspec.structs.replace(run, metadata=tagged.from_plain(run.metadata))
            for run in sorted(runs.values(), key=lambda run: run.started_at)
        }

    def read(self, columns: str | Sequence[str] | None = None) -> dict[str, Any]:
        """Every row: for each column an array, or a dict or tuple of arrays."""
        result: dict[str, Any] = self._each(lambda table: table.read(columns))
        return result


def _names_one_module(paths: Any, tables: int) -> bool:
    listed = paths if isinstance(paths, list | tuple) else [paths]
    return tables == 1 and all(names.MODULE_PREFIX in str(path) for path in listed)
