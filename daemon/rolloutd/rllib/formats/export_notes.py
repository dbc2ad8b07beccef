"""What an export's Parquet file says of itself in its footer, where other readers pass it over."""

from collections.abc import Mapping

import msgspec

_KEY = b"rolloutd.export"


class ExportNote(msgspec.Struct, frozen=True):
    """What an export knows beyond its rows. A file with no note gets the defaults.

    Attributes:
        module: Empty for single-agent data.
        actions_normalized: None where the source did not tell.
        tagged: The columns whose text is tagged JSON, with null for `{}`.
    """

    module: str = ""
    actions_normalized: bool | None = None
    tagged: tuple[str, ...] = ()

    def to_pairs(self) -> dict[bytes, bytes]:
        return {_KEY: msgspec.json.encode(self)}


def note_in(pairs: Mapping[bytes, bytes] | None) -> ExportNote:
    """The note in a footer's metadata. A damaged note raises `ValueError`."""
    try:
        return msgspec.json.decode((pairs or {}).get(_KEY, b"{}"), type=ExportNote)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"its note of the export cannot be read ({error})") from error
