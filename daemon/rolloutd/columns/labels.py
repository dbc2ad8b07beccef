"""The table of labels: one row for each name that an episode is given. The latest value of a name holds."""

from collections.abc import Mapping
from typing import Any

from rolloutd.columns.layout import Array, Field, Json, Struct, Text
from rolloutd.columns.steps import EPISODE, IdSet

LABELS_LAYOUT = Struct((Field(EPISODE, Array("int64")), Field("name", Text()), Field("value", Json())))

# The label that hides an episode from readers.
DISCARD = "discard"
# A writer gives this label to an episode of which it has dropped steps.
DROPPED = "@dropped"


def discarded(labels: Mapping[int, Mapping[str, Any]]) -> IdSet:
    """The episodes that are hidden from readers."""
    return IdSet(episode for episode, given in labels.items() if given.get(DISCARD))
