"""What a table's columns mean to a replay."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import selection, trees
from rolloutd.columns.batch import Batch
from rolloutd.columns.decode import decode, select
from rolloutd.columns.layout import RUN_ID, Array, Layout, Node, Optional, buffer_count
from rolloutd.columns.paged import empty
from rolloutd.columns.sparse import NEW_OBS, OBS, obs_twin
from rolloutd.columns.steps import (
    AGENT,
    ENV_STEP,
    EPISODE,
    NEW_OBS_MISSING,
    REWARDS,
    STEP,
    Mask,
    as_id,
    as_ids,
    is_like_a_flag,
    label_id_kinds,
    present,
)
from rolloutd.dataset.passes import Columns
from rolloutd.errors import DatasetError, UsageError
from rolloutd.names import shorten

_KEYS = (EPISODE, AGENT, STEP, ENV_STEP)


def to_read(wanted: Sequence[str], known: Sequence[str]) -> list[str]:
    """The columns to read in order to give the wanted ones. `run_id` is always there to count the rows by."""
    sources = [name if name in known or NEW_OBS in known else obs_twin(name) or name for name in wanted]
    needed = {*sources, *_KEYS, *filter(is_like_a_flag, known), NEW_OBS_MISSING, RUN_ID}
    # Other names are dotted ones, or stay in for the reader to refuse with a list of the known ones.
    pairs = zip(wanted, sources, strict=True)
    others = [source for name, source in pairs if source not in known and name not in (NEW_OBS, NEW_OBS_MISSING)]
    return [name for name in known if name in needed] + list(dict.fromkeys(others))


def is_bookkeeping(name: str) -> bool:
    """Whether a replay needs a column for more than giving it."""
    return name in (*_KEYS, REWARDS, NEW_OBS_MISSING, RUN_ID) or is_like_a_flag(name)


class RowSource(NamedTuple):
    """What is known of a table's rows beside their columns. `cutting_columns` are those of filters that leave holes."""

    evolves: bool = False
    is_from_rllib: bool = False
    has_unique_ids: bool = False
    cutting_columns: Sequence[str] = ()


class Schema:
    """What a replay holds and gives of a table, worked out from the table's layout and first rows in it.

    Attributes:
        keys: Those of the columns that place a row in its episode which hold one value a row.
        has_steps: Whether `t` puts rows in order within their trajectories.
        is_in_order: Whether there is no `t`, and a trajectory's rows are taken in the order in which they are stored.
        can_compare_observations: Whether `obs` and `new_obs` are held, as numbers of the same shapes.
        derives_new_obs: Whether `new_obs` is to be taken from the next step.
        given: The columns of a batch.
        stored: The columns to hold.
        on_disk: The columns to read from their files at each draw.
        partial_keys: The `keys` that an evolving table's rows may lack. Such a row is no part of a trajectory.
    """

    # A schema that version 1 pickled has these defaults.
    layout: Layout | None = None
    partial_keys: Sequence[str] = ()
    source = RowSource()
    is_in_order = False
    on_disk: Sequence[str] = ()

    def __init__(
        self,
        where: str,
        example: Columns,
        wanted: Sequence[str] | None,
        layout: Layout,
        source: RowSource,
        on_disk: Sequence[str] = (),
    ) -> None:
        """`example` lacks the columns that are `on_disk`."""
        if on_disk:
            nothing = selection.picked(layout, on_disk)
            example = example | decode(Batch(nothing, 0, [empty(0)] * buffer_count(nothing)))
            example = {
                name: example[name] for name in selection.picked(layout, example).nodes() if isinstance(name, str)
            }
        self.where, self.layout, self.source = where, layout, source
        nodes = layout.nodes()
        self.partial_keys = [
            name
            for name in (EPISODE, STEP, ENV_STEP)
            if source.evolves and isinstance(node := nodes.get(name), Optional)
            if _is_whole_number(node.item) or (name == EPISODE and _is_key(name, example.get(name)))
        ]
        self.keys = [name for name in _KEYS if name in self.partial_keys or _is_key(name, example.get(name))]
        self.has_steps = EPISODE in self.keys and STEP in self.keys
        parts = [name for name in wanted or () if obs_twin(name)]
        derivable = [name for name in (NEW_OBS, *parts) if obs_twin(name) in example]
        can_derive = self.has_steps and bool(derivable) and NEW_OBS not in nodes
        known = list(dict.fromkeys([*example, *derivable, NEW_OBS_MISSING] if can_derive else example))
        self.given = known if wanted is None else list(dict.fromkeys(wanted))
        for name in self.given:
            if obs_twin(name) and name not in known:
                raise UsageError(
                    f"{where} has no column {NEW_OBS!r}, and to take it from the next step takes "
                    f"{OBS!r}, {EPISODE!r} and {STEP!r}; leave it out of `columns`"
                )
            if name not in known:
                raise UsageError(f"{where} has no column {shorten(name)}; it has {known}")
        self.derives_new_obs = can_derive and (self.gives_new_obs or NEW_OBS_MISSING in self.given)
        needed = {*self.given, *self.keys, *(map(obs_twin, self.given) if self.derives_new_obs else ())}
        self.stored = [name for name in example if name in needed and name not in on_disk]
        self.on_disk = [name for name in on_disk if name in needed]
        rewards = trees.leaves(example[REWARDS]) if REWARDS in self.given else ()
        self.can_sum_rewards = all(leaf.dtype != object for leaf in rewards)
        self.can_compare_observations = {OBS, NEW_OBS} <= {*self.stored, *self.on_disk} and _are_alike(
            example[OBS], example[NEW_OBS]
        )
        # RLlib writes an episode's rows together. Our writers may interleave them, so those need an id.
        has_trajectories = EPISODE in self.keys or (source.is_from_rllib and self.can_compare_observations)
        self.is_in_order = has_trajectories and not self.has_steps and not source.cutting_columns

    @property
    def gives_new_obs(self) -> bool:
        return any(map(obs_twin, self.given))

    def places(self, columns: Columns) -> tuple[Mask, NDArray[Any], NDArray[Any] | None, NDArray[Any] | None]:
        """Which rows belong to a trajectory, and the episode, agent and `t` of those."""
        keys = {name: as_ids(columns[name]) for name in self.keys}
        is_placed = np.ones(len(columns[RUN_ID]), bool)
        if partial := [name for name in self.partial_keys if name in (EPISODE, STEP)]:
            is_placed = np.all([present(keys[name]) for name in partial], axis=0)
            keys = select(keys, is_placed)
        episodes = keys.get(EPISODE, np.zeros(np.count_nonzero(is_placed), np.int64))
        return is_placed, episodes, keys.get(AGENT), keys[STEP] if self.has_steps else None

    @property
    def has_links(self) -> bool:
        return self.has_steps or self.is_in_order

    @property
    def id_kinds(self) -> set[str]:
        """The kinds of id by which labels can find these rows. Version 1 knew only integers."""
        if EPISODE not in self.keys:
            return set()
        return {"integer"} if self.layout is None else label_id_kinds(self.layout.nodes()[EPISODE])

    def is_optional(self, name: str) -> bool:
        return self.layout is not None and isinstance(selection.picked(self.layout, [name]).nodes().get(name), Optional)

    def require_links(self, what: str) -> None:
        if not self.has_links and EPISODE in self.keys and self.source.cutting_columns:
            raise DatasetError(
                f"{what} takes the column {STEP!r} to find the steps that a filter on "
                f"{self.source.cutting_columns[0]!r} leaves out, and {self.where} lacks it; draw single steps, or "
                f"filter whole episodes, by {EPISODE!r}, label or run"
            )
        if not self.has_links:
            self.require_steps(what)

    def require_steps(self, what: str) -> None:
        if not self.has_steps:
            raise DatasetError(
                f"{what} takes the columns {EPISODE!r} and {STEP!r} (a whole number) to find a row's next step, and "
                f"{self.where} lacks them; draw single steps, or record with rolloutd.record or writer.episode()"
            )


def _are_alike(one: Any, other: Any) -> bool:
    leaves = dict(trees.leaves_with_paths(one)), dict(trees.leaves_with_paths(other))
    shapes = [{path: leaf.shape for path, leaf in each.items()} for each in leaves]
    return shapes[0] == shapes[1] and all(leaf.dtype != object for each in leaves for leaf in each.values())


def _is_whole_number(node: Node) -> bool:
    return isinstance(node, Array) and node.size == 1 and np.dtype(node.dtype).kind in "iu"


def _is_key(name: str, column: Any) -> bool:
    if not isinstance(column, np.ndarray) or column.size != len(column):
        return False
    if name in (STEP, ENV_STEP):
        return column.dtype.kind in "iu"
    return column.dtype != object or isinstance(column[0], str | bytes) or isinstance(as_id(column[0]), int | None)
