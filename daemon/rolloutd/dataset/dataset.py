"""`Dataset`: published files as NumPy columns."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from rolloutd import names
from rolloutd.dataset import arguments, filters, splitting, stats
from rolloutd.dataset.arrivals import Live
from rolloutd.dataset.batches import SHUFFLE_BYTES, Batches, Plan
from rolloutd.dataset.catalog import Catalog
from rolloutd.dataset.episodes import Episodes, RecordedEpisode, Summary, summarize
from rolloutd.dataset.following import Follower
from rolloutd.dataset.groups import Groups
from rolloutd.dataset.modules import ModuleBatch
from rolloutd.dataset.records import why_empty
from rolloutd.dataset.shaping import Shaping, label_names
from rolloutd.dataset.table import Names, Table, listed
from rolloutd.dataset.taking import RowReader
from rolloutd.dataset.transforms import transform_identity
from rolloutd.dataset.windows import Windows
from rolloutd.errors import DatasetError, UsageError
from rolloutd.formats.metadata import Run
from rolloutd.table.listing import module_of
from rolloutd.table.location import Paths, resolve
from rolloutd.table.rows import RowSet

# `sample` keeps an iterator, and its memory, for each of this many sets of arguments.
_MAX_SAMPLERS = 8


class Dataset:
    """The files that some paths hold at this moment. It needs no daemon, and it can be pickled.

    Args:
        paths: A stream's folder, a file, a glob or a URL, or a list of them. RLlib's files open too.
        storage_options: For fsspec, where the paths are URLs or `filesystem` is a name.
        filesystem: An fsspec or pyarrow filesystem, or "s3", "gcs" or "abs".
        include_discarded: Keep the episodes that are labelled `discard=True`.
        allow_empty: Take a path with no files yet, to `follow` it.
        union: Take streams whose columns differ, by the rules of `evolve`.

    For multi-agent data, reads, `columns` and the spaces come as a dict by module, and `dataset[module]` is
    one module's dataset.
    """

    # The filters may leave holes by these columns. A pickle keeps them, though it has no filters.
    _cutting_columns: tuple[str, ...] = ()

    def __init__(
        self,
        paths: Paths,
        storage_options: Mapping[str, Any] | None = None,
        *,
        filesystem: Any = None,
        include_discarded: bool = False,
        allow_empty: bool = False,
        union: bool = False,
    ) -> None:
        sources = resolve(paths, storage_options, filesystem)
        self._catalog = Catalog(sources, union=union).refreshed(allow_empty)
        # Paths that all lie in one module's folder are that module's dataset.
        modules = set(map(module_of, sources))
        self._module = modules.pop() if len(modules) == 1 else None
        if self._catalog.foreign_places and any(file.metadata.table != self._module for file in self._catalog.files):
            self._module = None  # these are RLlib's files, in a folder that only has such a name
        self.include_discarded = include_discarded
        self._filters: tuple[filters.Filter, ...] | None = () if include_discarded else (filters.without_discarded,)
        self._samplers: dict[tuple[Any, ...], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has the chosen rows, but not the filters that chose them, which may hold any function."""
        is_plain = all(f is filters.without_discarded or isinstance(f, filters.Having) for f in self._filters or ())
        kept = self._filters if is_plain else None
        return {**vars(self), "tables": self.tables, "_filters": kept, "_samplers": {}}

    @cached_property
    def tables(self) -> dict[str, Table]:
        """The chosen rows, by table. This is meant for rolloutd's own readers."""
        return filters.apply(self._filters or (), self._catalog.tables(self._module), self._catalog.labels)

    def _with(self, tables: dict[str, Table], *added: filters.Filter) -> "Dataset":
        other = object.__new__(Dataset)
        other._catalog, other._module, other._samplers = self._catalog, self._module, {}
        other._filters = None if self._filters is None else (*self._filters, *added)
        other._cutting_columns = (*self._cutting_columns, *filters.cutting(added))
        other.tables, other.include_discarded = tables, self.include_discarded
        return other

    def _each(self, get: Callable[[Table], Any]) -> Any:
        results = {name: get(table) for name, table in self._filled().items()}
        return results if self.modules else next(iter(results.values()))

    def _filled(self) -> dict[str, Table]:
        if not self.tables:
            raise why_empty(self._catalog.sources[0])
        return self.tables

    def __len__(self) -> int:
        """The files' metadata gives it; but once an episode is discarded, `eps_id` is read to count its rows."""
        return sum(map(len, self.tables.values()))

    def __repr__(self) -> str:
        modules = f", modules {self.modules}" if self.modules else ""
        return f"<rolloutd.Dataset of {len(self)} samples in {len(self.files)} files{modules}>"

    @property
    def modules(self) -> list[str]:
        """The module ids of multi-agent data; none otherwise."""
        return [] if self._module is not None else [name for name in self.tables if names.is_module(name)]

    def __iter__(self) -> NoReturn:
        raise UsageError("a dataset can be gone through in several ways: loop over batches(size) or episodes()")

    def __getitem__(self, module_id: str) -> "Dataset":
        if module_id not in self.modules:
            known = f"its modules are {self.modules}" if self.modules else "for columns, use read()"
            raise UsageError(f"the dataset has no module {names.shorten(module_id)}; {known}")
        module = self._with({module_id: self.tables[module_id]})
        module._module = module_id
        return module

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(str(file.place) for table in self.tables.values() for file in table.files))

    @property
    def columns(self) -> Any:
        """The columns' names."""
        return self._each(Table.names)

    @property
    def observation_space(self) -> Any:
        """None if the writers gave none."""
        return self._each(lambda table: table.space("observation"))

    @property
    def action_space(self) -> Any:
        return self._each(lambda table: table.space("action"))

    @cached_property
    def labels(self) -> dict[Any, dict[str, Any]]:
        """For each labelled episode, by `eps_id`, the latest value of each label."""
        return dict(self._catalog.labels)

    @property
    def dropped(self) -> frozenset[Any]:
        """The `eps_id` of each episode of which a writer has dropped steps."""
        return self._catalog.dropped

    @cached_property
    def runs(self) -> dict[int, Run]:
        """Each writer that has rows here, by the `run_id` of those rows, oldest first."""
        runs: dict[int, Run] = {}
        for table in self.tables.values():
            counts = dict.fromkeys(table.files, 0)
            for chunk in table.chunks:
                counts[chunk.file] += chunk.rows
            # A footer names its file's runs, so `run_id` is read only where a filter has removed some of the rows.
            partial = table.only([chunk for chunk in table.chunks if counts[chunk.file] < chunk.file.metadata.rows])
            present = set(np.unique(partial.read("run_id")["run_id"]).tolist())
            for file, rows in counts.items():
                runs |= {run.id: run for run in file.metadata.runs if rows == file.metadata.rows or run.id in present}
        return {run.id: filters.readable(run) for run in sorted(runs.values(), key=lambda run: run.started_at)}

    def filter(
        self,
        where: Mapping[str, Any] | None = None,
        /,
        *,
        run: Any = None,
        metadata: Any = None,
        label: Any = None,
        **columns: Any,
    ) -> "Dataset":
        """The rows that meet every condition. A wanted value may also be a list of choices, or a function.

        Args:
            where, columns: Wanted values by column. A function gets many rows of it, and gives a bool for each.
            run: A run, its id, a list of those, or a function of a run.
            metadata: Wanted values by key of the run's metadata, or a function of all of it.
            label: Wanted values by name of the episode's labels, or a function of all of them.
        """
        if not isinstance(where, Mapping | None):
            raise UsageError(f"give conditions by column, as in filter(rewards=lambda r: r > 0); got {where!r}")
        added: list[filters.Filter] = []
        added += [filters.RunFilter(run, metadata)] if run is not None or metadata is not None else []
        added += [filters.by_label(label)] if label is not None else []
        added += [filters.by_column(name, wanted) for name, wanted in {**(where or {}), **columns}.items()]
        return self._with(filters.apply(added, self.tables, self._catalog.labels), *added)

    def having(self, *columns: str) -> "Dataset":
        """The rows in which none of these columns is None. Optional columns then read as plain ones.

        A module that lacks a column is left with no rows. So is a dataset in which no file has it yet, with a warning,
        and `follow` gives the rows that have it once they are published.
        """
        if not columns or not all(isinstance(name, str) for name in columns):
            raise UsageError(f'give the names of columns, as in having("value", "logp"); got {names.shorten(columns)}')
        for name in columns:
            filters.warn_of_unknown(name, self.tables.values(), "no rows match")
        added = list(map(filters.Having, columns))
        return self._with(filters.apply(added, self.tables, self._catalog.labels), *added)

    def split(self, fractions: float | Sequence[float], seed: int = 0) -> tuple["Dataset", ...]:
        """Two datasets, the first with about this fraction of the episodes; or one for each of several fractions.

        An episode's side depends only on its `eps_id` and the seed, so it stays as the stream grows or shrinks.
        """
        shares = splitting.shares(fractions, seed)
        return tuple(self._with(filters.apply([share], self.tables, self._catalog.labels), share) for share in shares)

    def stats(self, columns: Names = None, quantiles: Sequence[float] = stats.QUANTILES) -> dict[str, Any]:
        """For each array of numbers, by its dotted name: `count`, `mean`, `std`, `min`, `max` and `quantiles`."""
        wanted = [arguments.real("a quantile", quantile, 1) for quantile in quantiles]
        result: dict[str, Any] = self._each(lambda table: stats.of_table(table, columns, wanted))
        return result

    def save(
        self,
        path: str | os.PathLike[str],
        transform: Any = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
        ray: bool | Mapping[str, Any] = False,
        codecs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> "Dataset":
        """Write these rows as a new stream, with their runs, labels and spaces, and return its dataset.

        Args:
            path: The new stream's folder or URL, which must not hold anything.
            transform: Maps each batch, as for `batches`. It may change columns and leave out rows.
            ray: Read, transform and write on Ray's workers. A dict has options for their tasks.
            codecs: For images that are to get another codec, a `Column` by dotted name. Others keep their own.
            settings: Those of `output`, such as `max_num_samples_per_file`, `compression` or `new_obs`.
        """
        from rolloutd.export.saving import refuse_shared_ids, save

        refuse_shared_ids(self._catalog.tables(self._module), self._filled(), self._catalog.labels)
        url = save(self, path, transform, storage_options, ray, codecs or {}, settings)
        return Dataset(url, storage_options if "://" in url else None, include_discarded=self.include_discarded)

    @property
    def required_columns(self) -> list[str]:
        """The columns that were given to `having`. This is meant for rolloutd's own readers."""
        return filters.required(self._filters or ())

    def read(self, columns: Names = None, *, labels: Names = None, pad: Any = None) -> dict[str, Any]:
        """Every row: for each column an array, or a dict or tuple of arrays.

        Args:
            labels: Labels of the rows' episodes, to give as columns too.
            pad: A number with which to pad each ragged column into one array, or a number by column. Such a column
                comes with `<name>_length` and `<name>_is_pad`.
        """

        def read(table: Table) -> dict[str, Any]:
            shaping = Shaping.of(table, table.names(columns), self._catalog.labels, labels, pad)
            return shaping.apply(table.read(shaping.to_read))

        result: dict[str, Any] = self._each(read)
        return ModuleBatch(result) if self.modules else result

    @cached_property
    def _rows(self) -> RowReader:
        if self.modules:
            raise UsageError(f"rows are numbered within one module; ask dataset[{self.modules[0]!r}] for them")
        return RowReader(*self._filled().values())

    def take(self, rows: Any, columns: Names = None) -> dict[str, Any]:
        """These rows of what `read` gives, in this order. Only the pages that hold them are read."""
        return self._rows.take(self._rows.numbers(rows), self._rows.table.names(columns))

    def windows(self, offsets: Mapping[str, int | Iterable[int]], transform: Any = None) -> Windows:
        """For each row, the steps at these distances from it, as in `{"obs.top": [-1, 0], "actions": range(16)}`.

        A single number gives that one step, with no axis for offsets. `transform` maps each window.
        """
        return Windows(self._rows, offsets, transform, self.dropped, list(self._cutting_columns))

    def batches(
        self,
        batch_size: int,
        shuffle: bool = False,
        seed: int | None = None,
        *,
        columns: Names = None,
        drop_last: bool = False,
        transform: Any = None,
        shuffle_bytes: int = SHUFFLE_BYTES,
        labels: Names = None,
        pad: Any = None,
    ) -> Batches:
        """One pass over the rows, in bounded memory. `read` explains `labels` and `pad`.

        Args:
            batch_size: Rows in a batch; for multi-agent data, of each module that has some left.
            shuffle: Read row groups in random order from all files, and mix the rows of several at a time.
            seed: The same seed gives the same batches from the same files.
            transform: Maps each batch: a function, a class (built once a process), or the dotted path of either.
            shuffle_bytes: The memory for mixing rows. With more, a batch draws from more of the data.
        """
        arguments.whole("batch_size", batch_size)
        arguments.whole("shuffle_bytes", shuffle_bytes)
        seed = int.from_bytes(os.urandom(8), "little") if seed is None else arguments.whole("seed", seed, least=0)
        chosen = {name: table.names(columns) for name, table in self._filled().items()}
        shapings = None
        if labels or pad is not None:
            shapings = {
                name: Shaping.of(self.tables[name], chosen[name], self._catalog.labels, labels, pad) for name in chosen
            }
            chosen = {name: shaping.to_read for name, shaping in shapings.items()}
        plan = Plan(self.tables, chosen, bool(self.modules), int(batch_size), shuffle, seed, drop_last)
        return Batches(replace(plan, transform=transform, shuffle_bytes=shuffle_bytes, shapings=shapings))

    def sample(
        self,
        num_samples: int,
        return_iterator: bool = False,
        num_shards: int = 1,
        *,
        columns: Names = None,
        shuffle: bool = True,
        seed: int | None = None,
        transform: Any = None,
        materialize: bool | str = False,
        epochs: int | None = 1,
        ray: bool | Mapping[str, Any] = False,
    ) -> Any:
        """Full batches of `num_samples` rows. `batches` explains the arguments that it shares.

        By default each call gives the next batch, and the data starts over when it runs out. With
        `return_iterator` the result is an iterator. With several shards it is a list of that many iterators,
        disjoint and of equal length, which can be pickled.

        Args:
            materialize: Keep the "raw" rows in memory after the first pass (also True), or the "transformed" batches.
            epochs: How many passes an iterator makes; None for no end.
            ray: Read and transform on Ray's workers. A dict passes options on to Ray: keyword arguments under
                "read", "map" and "iterate", and a node id a shard under "locality_hints".
        """
        arguments.whole("num_samples", num_samples)
        arguments.whole("num_shards", num_shards)
        if epochs is not None:
            arguments.whole("epochs", epochs)
        if materialize not in (False, None, True, "raw", "transformed"):
            raise UsageError(f'materialize is False, "raw" or "transformed"; got {names.shorten(materialize)}')
        is_single = num_shards == 1 and not return_iterator
        key = (
            num_samples,
            repr(columns),
            shuffle,
            seed,
            transform_identity(transform, materialize),
            materialize,
            repr(ray),
        )
        if is_single and key in self._samplers:
            self._samplers[key] = sampler = self._samplers.pop(key)
            sampler.use_transform(transform)
            return next(sampler)
        plan = self.batches(num_samples, shuffle, seed, columns=columns, drop_last=True, transform=transform).plan
        kept: Any = "raw" if materialize is True else materialize or None
        plan = replace(plan, shards=num_shards, epochs=None if is_single else epochs, materialize=kept)
        if max(map(plan.rows, self.tables.values())) < (1 if plan.epochs is None else num_samples):
            raise DatasetError(
                f"the dataset has {len(self)} samples, too few for {num_shards} x {num_samples}; ask for fewer"
            )
        shards: list[Any]
        if ray in (False, None):
            shards = [Batches(replace(plan, shard=shard)) for shard in range(num_shards)]
        else:
            from rolloutd.dataset.on_ray import sampling

            shards = sampling.shards(plan, ray)
        if is_single:
            self._samplers[key] = shards[0]
            if len(self._samplers) > _MAX_SAMPLERS:
                del self._samplers[next(iter(self._samplers))]
            return next(self._samplers[key])
        return shards if num_shards > 1 else shards[0]

    def to_ray(self, columns: Names = None, **read_options: Any) -> Any:
        """A Ray Data dataset, read and decoded on the workers. The options are those of `ray.data.read_datasource`.

        Arrays are tensors, and each leaf of a dict or tuple is a column of its own, such as `obs.image`.
        """
        from rolloutd.dataset.on_ray import rows

        return self._each(lambda table: rows.read(table, columns, read_options))

    @cached_property
    def _summaries(self) -> list[Summary]:
        return summarize(self._filled(), self.dropped)

    def episodes(
        self,
        columns: Names = None,
        *,
        finished: bool | None = None,
        min_return: float = -np.inf,
        max_return: float = np.inf,
        min_length: float = 0,
        max_length: float = np.inf,
    ) -> Episodes:
        """The episodes within the bounds, which are inclusive; with `finished`, only those that are, or are not."""
        is_bounded = (min_return, max_return) != (-np.inf, np.inf)
        if is_bounded:
            self._each(lambda table: table.names("rewards"))
        chosen = [
            summary
            for summary in self._summaries
            if finished in (None, summary.finished)
            and min_length <= summary.length <= max_length
            and (not is_bounded or min_return <= summary.total_reward <= max_return)
        ]
        by_table = {name: table.names(columns) for name, table in self.tables.items()}
        return Episodes(chosen, self.tables, by_table, bool(self.modules), self._catalog.labels)

    @cached_property
    def _all_episodes(self) -> Episodes:
        return self.episodes()

    def episode(self, episode_id: Any) -> RecordedEpisode:
        """The episode with this `eps_id`."""
        return self._all_episodes.get(episode_id)

    def follow(
        self,
        cursor: str | None = None,
        *,
        columns: Names = None,
        last: int | None = None,
        poll: float = 1.0,
        timeout: float | None = None,
        live: Live = False,
    ) -> Follower:
        """Batches of the rows that are there, and then of each file as it is published, by whichever host.

        Args:
            cursor: An earlier follower's `cursor`, to go on after its last batch.
            last: With no cursor, begin with about the newest `last` rows; 0 for only those still to come.
            poll: Seconds between looks for new files.
            timeout: End once nothing new has come for this many seconds. 0 gives only what is there.
            live: Also give each row as soon as a daemon has synced it. True is the daemon that a writer would find,
                and an address or a list of addresses names the daemons.
        """
        if self._filters is None:
            raise UsageError("a filtered dataset cannot be followed after pickling; filter it in this process")
        if poll <= 0:
            raise UsageError(f"poll is a positive number of seconds; got {poll!r}")
        if last is not None:
            arguments.whole("last", last, least=0)
        return Follower(self._catalog, self._module, self._filters, columns, cursor, last, poll, timeout, live)

    def follow_rows(self, rows: RowSet, live: Live) -> Follower:
        """Just these rows, whatever filters and labels say of them by now. This is meant for rolloutd's own readers."""
        shaping = [narrow for narrow in self._filters or () if isinstance(narrow, filters.Having)]
        return Follower(self._catalog, self._module, shaping, None, None, None, 1.0, 0, live, rows)

    def groups(
        self,
        by: str,
        size: int,
        labels: Names = None,
        cursor: str | None = None,
        *,
        live: Live = False,
        timeout: float | None = None,
        columns: Names = None,
        pad: Any = None,
        poll: float = 1.0,
        max_age: float | None = None,
        max_bytes: int = 1 << 30,
    ) -> Groups:
        """Each group of `size` rows with one value of `by`, once all are there and their episodes have the `labels`.

        `follow` and `read` explain the arguments that they share.

        Args:
            max_age: Give up an incomplete group once rows come that were written this many seconds after its first.
            max_bytes: The memory for incomplete groups. Beyond it, the oldest are given up.
        """
        if not isinstance(by, str):
            raise UsageError(f"by is the name of a column; got {names.shorten(by)}")
        if self.modules:
            raise UsageError(f"groups are of one module's rows; ask for those of dataset[{self.modules[0]!r}]")
        timeout = None if timeout in (None, np.inf) else arguments.real("timeout", timeout)
        size, wanted = arguments.whole("size", size), label_names(labels)
        bounds = (
            np.inf if max_age is None else arguments.real("max_age", max_age),
            arguments.whole("max_bytes", max_bytes),
        )
        chosen = None if columns is None else listed(columns)
        follower = self.follow(cursor, columns=[by, *(chosen or ())], poll=poll, live=live)
        return Groups(follower, by, size, wanted, chosen, pad, timeout, *bounds, not self.include_discarded)
