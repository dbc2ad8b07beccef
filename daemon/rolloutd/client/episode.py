"""One episode's samples, numbered as they are written."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np

from rolloutd.columns.encode import length_of
from rolloutd.columns.foreign import plain
from rolloutd.columns.numbers import is_scalar
from rolloutd.columns.steps import as_id
from rolloutd.errors import ColumnError, UsageError
from rolloutd.names import shorten

if TYPE_CHECKING:
    from rolloutd.client.writer import BaseWriter, Writer  # noqa: F401

_W = TypeVar("_W", bound="BaseWriter")


class Numbers:
    """Adds `eps_id` and `t`. Each module, and each `agent_id` in it, counts its own steps."""

    def __init__(self, episode_id: int | str) -> None:
        self._id = episode_id
        self._steps: dict[tuple[str | None, str | None], int] = {}

    def sample(self, sample: Mapping[str, Any], module_id: str | None) -> AbstractContextManager[dict[str, Any]]:
        agent = (sample := _checked(sample)).get("agent_id")
        return self._numbered(sample, module_id, None if agent is None else str(agent), None)

    def batch(self, columns: Mapping[str, Any], module_id: str | None) -> AbstractContextManager[dict[str, Any]]:
        given = (columns := _checked(columns)).get("agent_id", ())
        agents = set() if is_scalar(given) else set(map(str, given))  # a scalar is for the writer to refuse
        if len(agents) > 1:
            raise ColumnError("column 'agent_id': expected one agent in a call, since its steps are numbered")
        return self._numbered(columns, module_id, next(iter(agents), None), length_of(columns))

    @contextmanager
    def _numbered(
        self, values: Mapping[str, Any], module_id: str | None, agent: str | None, rows: int | None
    ) -> Iterator[dict[str, Any]]:
        first = self._steps.get((module_id, agent), 0)
        after = first + (1 if rows is None else rows)
        # The steps are counted before the write, so Ctrl-C can leave a gap in `t` but never a repeated number.
        self._steps[module_id, agent] = after
        try:
            if rows is None:
                yield {**values, "eps_id": self._id, "t": first}
            else:
                yield {
                    **values,
                    "eps_id": np.full(rows, self._id, object if isinstance(self._id, str) else None),
                    "t": np.arange(first, after),
                }
        except Exception:
            if self._steps[module_id, agent] == after:
                self._steps[module_id, agent] = first
            raise


def _checked(values: Any) -> Mapping[str, Any]:
    if not isinstance(values := plain(values), dict) or "eps_id" in values or "t" in values:
        raise ColumnError("an episode takes a dict of columns, and adds 'eps_id' and 't' to it by itself")
    return values


class BaseEpisode(Generic[_W]):
    """What `Episode` and `AsyncEpisode` share."""

    def __init__(self, writer: _W, episode_id: int | str | None = None) -> None:
        self.id = writer.new_episode_id() if episode_id is None else as_id(episode_id)
        if not isinstance(self.id, int | str):
            raise UsageError(f"an episode's id is an integer or a text; got {shorten(episode_id)}")
        self._writer: _W = writer
        self._numbers = Numbers(self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None


class Episode(BaseEpisode["Writer"]):
    """Adds `eps_id` and `t` to each sample. A call that raises an error takes no number, so it can be repeated.

    Leaving the `with` block ends nothing in the data: whether an episode is finished is in its
    `terminateds` and `truncateds`.
    """

    def append(self, sample: Mapping[str, Any], module_id: str | None = None) -> None:
        """Add one step."""
        with self._numbers.sample(sample, module_id) as numbered:
            self._writer.append(numbered, module_id)

    def write(self, columns: Mapping[str, Any], module_id: str | None = None) -> None:
        """Add consecutive steps of one agent, as columns."""
        with self._numbers.batch(columns, module_id) as numbered:
            self._writer.write(numbered, module_id)

    def label(self, **labels: Any) -> None:
        self._writer.label(self.id, **labels)

    def discard(self) -> None:
        """Hide the episode from readers."""
        self.label(discard=True)
