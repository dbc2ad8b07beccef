"""One episode's samples, numbered as they are written."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rolloutd.columns.encode import length_of
from rolloutd.errors import ColumnError

if TYPE_CHECKING:
    from rolloutd.client.writer import Writer


class Episode:
    """Adds `eps_id` and `t` to each sample. Each module, and each `agent_id` in it, counts its own steps.

    Leaving the `with` block ends nothing in the data: whether an episode is finished is in its
    `terminateds` and `truncateds`.
    """

    def __init__(self, writer: "Writer") -> None:
        self.id = writer.new_episode_id()
        self._writer = writer
        self._steps: dict[tuple[str | None, str | None], int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None

    def append(self, sample: Mapping[str, Any], module_id: str | None = None) -> None:
        """Add one step."""
        agent = sample.get("agent_id") if isinstance(sample, Mapping) else None
        self._add(self._writer.append, sample, module_id, agent, None)

    def write(self, columns: Mapping[str, Any], module_id: str | None = None) -> None:
        """Add consecutive steps of one agent, as columns."""
        rows = length_of(columns)
        agents = set(map(str, columns.get("agent_id", ())))
        if len(agents) > 1:
            raise ColumnError("column 'agent_id': expected one agent in a call, since its steps are numbered")
        self._add(self._writer.write, columns, module_id, next(iter(agents), None), rows)

    def _add(
        self, store: Callable[..., None], values: Any, module_id: str | None, agent: object, rows: int | None
    ) -> None:
        if not isinstance(values, Mapping) or "eps_id" in values or "t" in values:
            raise ColumnError("an episode takes a dict of columns, and adds 'eps_id' and 't' to it by itself")
        key = module_id, None if agent is None else str(agent)
        first = self._steps.get(key, 0)
        numbers: dict[str, Any] = {"eps_id": self.id, "t": first}
        if rows is not None:
            numbers = {"eps_id": np.full(rows, self.id), "t": np.arange(first, first + rows)}
        # Counted first, so that Ctrl-C can leave a hole in `t`, which is true, and never a repeat.
        self._steps[key] = first + (1 if rows is None else rows)
        try:
            store({**values, **numbers}, module_id)
        except Exception:
            self._steps[key] = first
            raise

    def label(self, **labels: Any) -> None:
        self._writer.label(self.id, **labels)

    def discard(self) -> None:
        """Hide the episode from readers."""
        self.label(discard=True)
