"""Batches of multi-agent data."""

from typing import Any

import numpy as np

from rolloutd.columns import trees
from rolloutd.dataset.table import EPISODE

ENV_STEP = "env_t"
AGENT = "agent_id"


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
        for step in (ENV_STEP, "t"):
            if self and all(EPISODE in columns and step in columns for columns in self.values()):
                episodes, steps = (np.concatenate([c[name] for c in self.values()]) for name in (EPISODE, step))
                return len(set(zip(episodes.tolist(), steps.tolist(), strict=True)))
        return max(map(_rows, self.values()), default=0)


def _rows(columns: dict[str, Any]) -> int:
    return next(map(len, trees.leaves(columns)), 0)
