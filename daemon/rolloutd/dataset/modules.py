"""Batches of multi-agent data."""

from typing import Any

from rolloutd import names
from rolloutd.columns import trees
from rolloutd.columns.steps import ENV_STEP, EPISODE, STEP, as_ids


def title(module: str) -> str:
    """What messages call a table."""
    return f"module {module!r}" if names.is_module(module) else "the dataset"


class ModuleBatch(dict[str, dict[str, Any]]):
    """Each module's columns, by module id."""

    @property
    def agent_steps(self) -> int:
        """The rows of all modules."""
        return sum(map(_rows, self.values()))

    @property
    def env_steps(self) -> int:
        """How many different environment steps the rows are from.

        That takes the columns `eps_id` and `env_t`, or else `t`. Without them it is the largest module's rows.
        """
        for step in (ENV_STEP, STEP):
            if self and all(EPISODE in columns and step in columns for columns in self.values()):
                by_module = ([as_ids(columns[name]).tolist() for name in (EPISODE, step)] for columns in self.values())
                return len({pair for lists in by_module for pair in zip(*lists, strict=True)})
        return max(map(_rows, self.values()), default=0)


def _rows(columns: dict[str, Any]) -> int:
    return next(map(len, trees.leaves(columns)), 0)
