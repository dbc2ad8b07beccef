"""The table of labels: one row for each name that an episode is given. The latest value of a name holds.

Its `eps_id` is a number. Where an episode has a text id, that is the id's hash, and a label's name is `<name>@<id>`.
"""

import hashlib
from typing import Any

from rolloutd.columns.layout import Array, Field, Json, Struct, Text
from rolloutd.columns.steps import EPISODE

LABELS_LAYOUT = Struct((Field(EPISODE, Array("int64")), Field("name", Text()), Field("value", Json())))

# The label that hides an episode from readers.
DISCARD = "discard"
# A writer gives this label to an episode of which it has dropped steps.
DROPPED = "@dropped"


def to_stored(episodes: list[Any], names: list[str]) -> dict[str, list[Any]]:
    """The first two columns of the rows that give each of these episodes the name beside it."""
    return {
        EPISODE: [_hash(episode) if isinstance(episode, str) else episode for episode in episodes],
        "name": [f"{name}@{e}" if isinstance(e, str) else name for e, name in zip(episodes, names, strict=True)],
    }


def from_stored(episode: int, name: str) -> tuple[int | str, str]:
    """The hash tells a text id from a name that merely has an `@` in it."""
    if (at := name.find("@", 1)) > 0 and _hash(name[at + 1 :]) == episode:
        return name[at + 1 :], name[:at]
    return episode, name


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8], "big") >> 1
