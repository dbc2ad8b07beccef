"""A cursor: the rows that a reader is done with, as text."""

import json

from rolloutd import names
from rolloutd.errors import UsageError
from rolloutd.table.rows import RowSet

_VERSION = 1


def dumps(rows: RowSet) -> str:
    return json.dumps({"version": _VERSION, "rows": rows.edges}, separators=(",", ":"))


def loads(cursor: str | None) -> RowSet:
    if cursor is None:
        return RowSet()
    try:
        parsed = json.loads(cursor)
        rows = parsed["rows"]
        is_sound = parsed["version"] == _VERSION and all(
            len(edges) % 2 == 0 and edges == sorted(set(map(int, edges))) for edges in rows.values()
        )
    except (TypeError, ValueError, KeyError, AttributeError):
        is_sound = False
    if not is_sound:
        raise UsageError(f"{names.shorten(cursor)} is no cursor; give the text that `follower.cursor` had")
    return RowSet(rows)
