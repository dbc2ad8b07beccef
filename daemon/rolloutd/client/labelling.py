"""The arguments of `Writer.label`, as rows of the table of labels."""

from collections.abc import Mapping, Sequence
from typing import Any

from rolloutd.columns.foreign import to_numpy
from rolloutd.columns.labels import DISCARD, to_stored
from rolloutd.columns.numbers import is_scalar
from rolloutd.errors import UsageError
from rolloutd.names import shorten


def label_columns(episode_id: Any, labels: Mapping[str, Any]) -> dict[str, list[Any]]:
    if not labels:
        raise UsageError("give at least one label, as in label(episode.id, success=True)")
    many = _as_list(episode_id)
    ids = [_as_python(episode_id)] if many is None else many
    if not all(isinstance(one, int | str) for one in ids):
        raise UsageError(f"label an episode by its 'eps_id', or many by a list of those; got {shorten(episode_id)}")
    values = {name: [_as_python(v)] if many is None else _for_each(name, v, len(ids)) for name, v in labels.items()}
    if wrong := [value for value in values.get(DISCARD, ()) if not isinstance(value, bool)]:
        raise UsageError(f"discard is True or False; got {shorten(wrong[0])}")
    if any(isinstance(one, str) for one in ids) and not all(name and "@" not in name for name in labels):
        raise UsageError(f"a label of an episode with a text id has a name with no '@'; got {shorten(list(labels))}")
    columns = to_stored([one for one in ids for _ in labels], list(labels) * len(ids))
    return columns | {"value": [value for row in zip(*values.values(), strict=True) for value in row]}


def _for_each(name: str, value: Any, count: int) -> list[Any]:
    if (values := _as_list(value)) is None:
        return [_as_python(value)] * count
    if len(values) != count:
        raise UsageError(f"{name!r} has {len(values)} values; give one for each of {count} episodes, or one scalar")
    return values


def _as_list(value: Any) -> list[Any] | None:
    """None for a single value."""
    if is_scalar(value) or (rows := value if isinstance(value, Sequence) else to_numpy(value)) is None:
        return None
    return list(map(_as_python, rows))


def _as_python(value: Any) -> Any:
    """Turn an array library's scalar into Python's, because a query can match `true` but not a tagged scalar."""
    array = to_numpy(value) if getattr(value, "ndim", None) == 0 else None
    return value if array is None else array.item()
