"""The text that says what is done in each step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.layout import RUN_ID, Optional, Text, tree_leaves
from rolloutd.columns.sparse import OBS
from rolloutd.columns.steps import EPISODE, as_ids
from rolloutd.dataset.passes import Columns
from rolloutd.errors import DatasetError, UsageError
from rolloutd.export.job import ExportSource
from rolloutd.export.lerobot.options import LeRobotOptions
from rolloutd.names import shorten

_DEFAULT_KEY = "task"


class Tasks:
    """A step's task is the first text in a column, its episode's labels and its run's metadata, or else `--task`.

    Attributes:
        column: The dotted name of the column that has tasks, if there is one.
        texts: The tasks so far, in the order of their `task_index`.
    """

    def __init__(self, source: ExportSource, options: LeRobotOptions) -> None:
        self._options, self._stream = options, source.table.files[0].metadata.stream
        self._key = options.task_from or (_DEFAULT_KEY if options.task is None else None)
        self._labels, self._runs = source.dataset.labels, source.dataset.runs
        texts = [leaf.name for leaf in tree_leaves(source.table.layout) if leaf.node in (Text(), Optional(Text()))]
        self.column = next((name for name in (self._key, f"{OBS}.{self._key}") if name in texts), None)
        self.texts: list[str] = []
        self._numbers: dict[str, int] = {}
        self._guessed: set[str] = set()
        self._fallbacks = 0
        keyed = [*self._labels.values(), *(run.metadata for run in self._runs.values())]
        if options.task_from and not self.column and not any(map(self._text_in, keyed)):
            keys = {key for values in keyed for key, value in values.items() if isinstance(value, str)}
            raise UsageError(
                f"no column, label or run metadata called {shorten(options.task_from)} holds text; "
                f"choose --task-from among {sorted(keys.union(texts))}, or give --task TEXT"
            )

    def of(self, steps: Columns) -> NDArray[np.int64]:
        """The `task_index` of each of one episode's steps."""
        texts = steps[self.column].tolist() if self.column else [None] * len(steps[EPISODE])
        other = "" if all(texts) else self._of_episode(steps)
        return np.array([self._number(text or other) for text in texts], np.int64)

    def _number(self, text: str) -> int:
        if text not in self._numbers:
            self._numbers[text] = len(self.texts)
            self.texts.append(text)
        return self._numbers[text]

    def _of_episode(self, steps: Columns) -> str:
        (episode,) = as_ids(steps[EPISODE][:1]).tolist()
        run = self._runs.get(int(steps[RUN_ID][0])) if RUN_ID in steps else None
        metadata = run.metadata if run else {}
        if text := self._text_in(self._labels.get(episode, {})) or self._text_in(metadata):
            return text
        self._fallbacks += 1
        if self._options.task is not None:
            return self._options.task
        if self._options.task_from:
            raise DatasetError(
                f"episode {shorten(episode)} has steps with no text for {shorten(self._key)}; "
                "add --task TEXT for such steps"
            )
        self._guessed.add(guess := str(metadata.get("env_id") or self._stream or "unknown"))
        return guess

    def _text_in(self, values: Mapping[Any, Any]) -> str | None:
        return text if isinstance(text := values.get(self._key), str) else None

    def notes(self) -> list[str]:
        if self._guessed:
            return [
                f"Episodes with no task: {self._fallbacks:,}. They have the name of their environment or stream, "
                f"{shorten(sorted(self._guessed))}. Give the instruction with --task TEXT or --task-from NAME."
            ]
        if self._fallbacks and self._key:
            return [f"Episodes that have --task, for lack of {shorten(self._key)}: {self._fallbacks:,}."]
        return []
