"""Episodes for a recurrent module, from data with a step a row. This module imports Ray.

RLlib makes an episode of each row. Here Ray's workers join the rows with our own reader instead, and hand RLlib what
it would have read from an export of episodes.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata
from ray.rllib.offline.offline_data import OfflineData

from rolloutd.columns.steps import EPISODE
from rolloutd.dataset.dataset import Dataset
from rolloutd.dataset.episodes import Episodes, has_episodes
from rolloutd.dataset.files import warn
from rolloutd.errors import DatasetError
from rolloutd.export import trajectories, windows
from rolloutd.export.job import ExportSource, Job
from rolloutd.rllib.exporting import to_episodes

# This many episodes stand for all, where their length is wanted before training begins.
_SAMPLED_EPISODES = 64


class RowsAsEpisodes:
    """Each unbroken run of one agent's steps is an episode, which is truncated if it has no end."""

    def __init__(self, dataset: Dataset, columns: list[str]) -> None:
        self._dataset, self._columns = dataset, columns
        (table,) = dataset.tables.values()
        if not has_episodes(table):
            raise DatasetError(
                f"a recurrent module needs sequences, and the data has no {EPISODE!r} by which to join its rows; "
                "record that column, or use a module without state"
            )
        job, source = self._begin()
        trajectories.check(source)
        self.episodes = trajectories.episodes_of(job, source)
        self.steps_a_window = trajectories.steps_a_window(job, source, self.episodes)

    def _begin(self) -> tuple[Job, ExportSource]:
        job = Job(self._dataset, lambda name, total: lambda done: None, self._columns, False, True, None)
        (source,) = job.sources()
        return job, source

    def mean_length(self) -> float:
        some = next(windows.windows(self.episodes[:_SAMPLED_EPISODES], self.steps_a_window))
        job, source = self._begin()
        lengths = [trajectory.steps for trajectory in trajectories.trajectories(job, source, some)]
        if max(lengths) == 1 < some.lengths.max():
            raise DatasetError(
                f"a recurrent module needs sequences, and no row of the first {len(some)} episodes leads on to the "
                "next, by its t and its new_obs; record whole episodes, or use a module without state"
            )
        _warn_of_breaks(job, some)
        return sum(lengths) / len(lengths)

    def __getstate__(self) -> dict[str, Any]:
        """A task gets its own episodes, and has no use for the index of all."""
        return {"_dataset": self._dataset, "_columns": self._columns}

    def blocks(self, episodes: Episodes) -> Iterator[pa.Table]:
        job, source = self._begin()
        yield pa.table({"item": pa.array(to_episodes.items(job, source, episodes), pa.large_binary())})
        _warn_of_breaks(job, episodes)


def _warn_of_breaks(job: Job, episodes: Episodes) -> None:
    if job.broken:
        warn(
            f"a recurrent module starts afresh where steps are missing or a new_obs is not the next obs, as in "
            f"{job.broken:,} of {len(episodes):,} episodes here; to leave those out, export with --format episodes"
        )


class _EpisodesDatasource(ray.data.Datasource):  # type: ignore[misc]
    def __init__(self, rows: RowsAsEpisodes) -> None:
        super().__init__()
        self._rows = rows
        self.windows = list(windows.windows(rows.episodes, rows.steps_a_window))

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, **_: Any) -> list[Any]:
        return [self._task(window) for window in self.windows]

    def _task(self, window: Episodes) -> Any:
        reader = partial(self._rows.blocks, window)
        metadata = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return ray.data.ReadTask(lambda: reader(), metadata)  # Ray asks for its `__name__`


class SequenceData(OfflineData):  # type: ignore[misc]
    """The config alone names the data, so a checkpoint finds it again."""

    def __init__(self, config: Any) -> None:
        # RLlib's constructor reads at once, so it is given only the list of paths to read.
        unread = config.copy(copy_frozen=False)
        unread.input_read_method, unread.input_read_method_kwargs, unread.input_filesystem = "from_items", {}, None
        super().__init__(unread)
        self.config = config
        dataset = Dataset(config.input_, filesystem=config.input_filesystem, include_discarded=True, union=True)
        rows = RowsAsEpisodes(dataset, config.input_read_method_kwargs["columns"])
        source = _EpisodesDatasource(rows)
        # Left to itself, Ray cuts even a small dataset into hundreds of blocks.
        self.data = ray.data.read_datasource(source, override_num_blocks=len(source.windows))
        if config.materialize_data:
            self.data = self.data.materialize()
