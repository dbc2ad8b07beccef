"""What an export says of itself where other readers pass it over: in a Parquet footer, or in a file beside JSON."""

from collections.abc import Collection, Mapping

import msgspec

from rolloutd.rllib.formats.action_scales import ActionScale

_KEY = b"rolloutd.export"
# Ray and pyarrow skip a name that starts so, and no glob for data matches it.
FILE_NAME = "_rolloutd_export"


class ExportNote(msgspec.Struct, frozen=True):
    """What an export knows beyond its rows. A file with no note gets the defaults.

    Attributes:
        module: Empty for single-agent data.
        actions_normalized: None unless all actions are on one stated scale. Version 1 has only this.
        tagged: The columns whose text is tagged JSON, with null for `{}`.
        action_scales: All that the actions are on.
    """

    module: str = ""
    actions_normalized: bool | None = None
    tagged: tuple[str, ...] = ()
    action_scales: tuple[ActionScale, ...] = ()

    @classmethod
    def of(cls, scales: Collection[ActionScale], module: str = "", tagged: tuple[str, ...] = ()) -> "ExportNote":
        stated = {scale.is_normalized for scale in scales}
        return cls(module, stated.pop() if len(stated) == 1 else None, tagged, tuple(sorted(scales)))

    @property
    def scales(self) -> tuple[ActionScale, ...]:
        return self.action_scales or (ActionScale.of(self.actions_normalized),)

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    def to_pairs(self) -> dict[bytes, bytes]:
        return {_KEY: self.encode()}


def note_in(pairs: Mapping[bytes, bytes] | None) -> ExportNote:
    """The note in a footer's metadata. A damaged note raises `ValueError`."""
    return parse((pairs or {}).get(_KEY, b"{}"))


def parse(text: bytes) -> ExportNote:
    try:
        return msgspec.json.decode(text, type=ExportNote)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"its note of the export cannot be read ({error})") from error
