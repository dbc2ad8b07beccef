"""The files of a LeRobot dataset. Rows and frames go to them as they come, and no episode is split between two."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rolloutd.export.lerobot.features import CameraFeature, Feature
from rolloutd.export.lerobot.options import LeRobotOptions
from rolloutd.export.target import ExportTarget

# LeRobot looks frames up by float32 times, to within 0.1 ms. From here on such times are further apart than that.
# LeRobot 0.6 compares them as float32 too. LeRobot 0.7 does not, and fails only from 2,048 s into an episode.
MAX_VIDEO_SECONDS = 1024

_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH = f"data/{_FILE}.parquet"
_VIDEO_PATH = f"videos/{{video_key}}/{_FILE}.mp4"
_EPISODES_PATH = f"meta/episodes/{_FILE}.parquet"
_ORIGINS_PATH = "meta/rolloutd_episodes.jsonl"
_FILES_A_CHUNK = 1000
_ROW_GROUP_BYTES = 32 << 20
_EPISODES_A_ROW_GROUP = 1000


class _Series:
    """Numbered files, of which one at a time is open."""

    def __init__(self, target: ExportTarget, pattern: str) -> None:
        self._target, self._pattern, self._number = target, pattern, 0

    @property
    def position(self) -> dict[str, int]:
        return dict(zip(("chunk_index", "file_index"), divmod(self._number, _FILES_A_CHUNK), strict=True))

    def _stage(self) -> Path:
        return self._target.stage(self._pattern.format(**self.position))

    def _advance(self) -> None:
        self._target.finish(self._pattern.format(**self.position))
        self._number += 1


class _ParquetSeries(_Series):
    def __init__(self, target: ExportTarget, pattern: str) -> None:
        super().__init__(target, pattern)
        self._writer: pq.ParquetWriter | None = None
        self._held: list[pa.Table] = []
        self._size = self._held_size = 0

    def begin_episode(self) -> dict[str, int]:
        if self._size >= self._target.max_file_size:
            self.finish()
        return self.position

    def add(self, rows: pa.Table) -> None:
        self._held.append(rows)
        self._held_size += rows.nbytes
        if self._held_size >= _ROW_GROUP_BYTES:
            self.end_row_group()

    def end_row_group(self) -> None:
        if self._held:
            self._writer = self._writer or pq.ParquetWriter(self._stage(), self._held[0].schema)
            self._writer.write_table(pa.concat_tables(self._held))
            self._size += self._held_size
            self._held, self._held_size = [], 0

    def finish(self) -> None:
        self.end_row_group()
        if self._writer is not None:
            self.close()
            self._writer, self._size = None, 0
            self._advance()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class _VideoSeries(_Series):
    def __init__(self, target: ExportTarget, name: str, camera: CameraFeature) -> None:
        from rolloutd.export.mp4 import Mp4Writer

        assert camera.encoding is not None
        super().__init__(target, _VIDEO_PATH.replace("{video_key}", name))
        self._open = partial(Mp4Writer, height=camera.height, width=camera.width, encoding=camera.encoding)
        self._fps = camera.fps
        self._writer: Mp4Writer | None = None

    def begin_episode(self, length: int) -> dict[str, float]:
        """Its times follow from counts of frames, since a sum of durations would drift."""
        if (writer := self._writer) and (
            writer.size >= self._target.max_file_size or writer.frames + length > MAX_VIDEO_SECONDS * self._fps
        ):
            self.finish()
        self._writer = self._writer or self._open(self._stage(), fps=self._fps)
        first = self._writer.frames
        return {**self.position, "from_timestamp": first / self._fps, "to_timestamp": (first + length) / self._fps}

    def add(self, frames: NDArray[Any]) -> None:
        assert self._writer is not None
        for frame in frames:
            self._writer.add(frame)

    def finish(self) -> None:
        if self._writer is not None:
            self._writer.finish()
            self._writer = None
            self._advance()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class LeRobotFiles:
    """Call `begin_episode`, `add` and `end_episode` for each episode, and then `finish`. `stack` closes the files."""

    def __init__(
        self, target: ExportTarget, features: Mapping[str, Feature], options: LeRobotOptions, stack: ExitStack
    ) -> None:
        self.episodes = self.rows = 0
        self._target, self._features, self._options = target, features, options
        self._data = stack.enter_context(closing(_ParquetSeries(target, _DATA_PATH)))
        self._index = stack.enter_context(closing(_ParquetSeries(target, _EPISODES_PATH)))
        self._videos = {
            name: stack.enter_context(closing(_VideoSeries(target, name, feature)))
            for name, feature in features.items()
            if isinstance(feature, CameraFeature) and feature.encoding
        }
        self._origins = stack.enter_context(target.stage(_ORIGINS_PATH).open("w", encoding="ascii"))
        self._entries: list[dict[str, Any]] = []

    def begin_episode(self, length: int, tasks: Sequence[str], origin: Mapping[str, Any]) -> None:
        """`origin` says where the episode came from, for which LeRobot's own files have no place."""
        entry = {"episode_index": self.episodes, "tasks": tasks, "length": length}
        entry |= {"dataset_from_index": self.rows, "dataset_to_index": self.rows + length}
        entry |= _prefixed("data", self._data.begin_episode())
        for name, video in self._videos.items():
            entry |= _prefixed(f"videos/{name}", video.begin_episode(length))
        self._entries.append(entry | _prefixed("meta/episodes", self._index.position))
        self._origins.write(json.dumps({"episode_index": self.episodes, **origin}, default=repr) + "\n")

    def add(self, values: Mapping[str, NDArray[Any]]) -> None:
        for name, video in self._videos.items():
            video.add(values[name])
        tabular = {name: feature for name, feature in self._features.items() if name not in self._videos}
        rows = pa.table({name: feature.to_arrow(values[name]) for name, feature in tabular.items()})
        self._data.add(rows)
        self.rows += len(rows)

    def end_episode(self, statistics: Mapping[str, Mapping[str, Any]]) -> None:
        self._data.end_row_group()
        for name, figures in statistics.items():
            self._entries[-1] |= _prefixed(f"stats/{name}", figures)
        self.episodes += 1
        if len(self._entries) == _EPISODES_A_ROW_GROUP:
            self._write_entries()

    def _write_entries(self) -> None:
        if self._entries:
            self._index.add(pa.Table.from_pylist(self._entries))
            self._index.end_row_group()
            self._entries = []

    def finish(self, tasks: Sequence[str], statistics: Mapping[str, Any]) -> None:
        self._write_entries()
        for video in self._videos.values():
            video.finish()
        self._data.finish()
        self._index.finish()
        self._origins.close()
        self._target.finish(_ORIGINS_PATH)
        pq.write_table(_task_table(tasks), self._target.stage("meta/tasks.parquet"))
        self._target.finish("meta/tasks.parquet")
        # A folder is a dataset to LeRobot once it has `info.json`, so that comes last.
        for name, content in {"meta/stats.json": statistics, "meta/info.json": self._info(len(tasks))}.items():
            self._target.stage(name).write_text(json.dumps(content, indent=4), encoding="ascii")
            self._target.finish(name)

    def _info(self, tasks: int) -> dict[str, Any]:
        megabytes = max(1, self._target.max_file_size >> 20)
        return {
            "codebase_version": "v3.0",
            "robot_type": self._options.robot_type,
            "fps": self._options.fps,
            "total_episodes": self.episodes,
            "total_frames": self.rows,
            "total_tasks": tasks,
            "splits": {"train": f"0:{self.episodes}"},
            "chunks_size": _FILES_A_CHUNK,
            "data_files_size_in_mb": megabytes,
            "video_files_size_in_mb": megabytes,
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if self._videos else None,
            "features": {name: feature.declaration() for name, feature in self._features.items()},
        }


def _prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{key}": value for key, value in values.items()}


def _task_table(tasks: Sequence[str]) -> pa.Table:
    """LeRobot takes a task's text from the pandas index, which this entry in the footer declares."""
    types = {"task_index": ("int64", "int64"), "task": ("unicode", "object")}
    columns = [
        {"name": name, "field_name": name, "pandas_type": pandas, "numpy_type": numpy, "metadata": None}
        for name, (pandas, numpy) in types.items()
    ]
    footer = {"pandas": json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": columns})}
    return pa.table({"task_index": range(len(tasks)), "task": tasks}, metadata=footer)
