"""Finding a layout for a caller's columns and agreeing it with the daemon: at first, and when they stop fitting."""

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from rolloutd import names
from rolloutd.client.producer import Producer
from rolloutd.columns import images
from rolloutd.columns.checking import MAX_NESTING, check_layout
from rolloutd.columns.declared import Column, is_space
from rolloutd.columns.encode import TableEncoder
from rolloutd.columns.evolving import fitting_hint, needed_layout
from rolloutd.columns.infer import infer
from rolloutd.columns.layout import Layout
from rolloutd.errors import ColumnError, LimitError, UnavailableError, UsageError
from rolloutd.names import shorten

_ROLES = {"observation": ("obs", "new_obs"), "action": ("actions",)}


class Negotiation:
    """One call's search for an encoder. `spaces` and their `descriptions` are the table's, by role."""

    def __init__(self, producer: Producer, table: str, spaces: Mapping[str, Any], descriptions: dict[str, Any]) -> None:
        self._producer = producer
        self._table = table
        self._spaces = {name: space for role, space in spaces.items() for name in _ROLES[role]}
        self._descriptions = descriptions
        self._make_lenient = partial(producer.make_encoder, is_lenient=True)

    def begin(self, columns: Mapping[str, Any]) -> TableEncoder | None:
        """Agree the table's layout at its first batch. An empty batch fixes none, and gives None."""
        producer = self._producer
        if columns and all(isinstance(values, list) and not values for values in columns.values()):
            return None
        was_lenient = producer.is_lenient
        for name in producer.codecs.keys() & producer.declared.keys() - columns.keys():
            if name.partition(".")[0] in columns:
                raise UsageError(
                    f"columns[{name!r}] has more than a codec, which a dotted name cannot; "
                    'nest it, as in {"obs": {"top": Column("uint8", codec="png")}}'
                )
        try:
            proposal = self._propose(columns, was_lenient, producer.declared)
            # A batch that is wrong in itself must fix no layout.
            if not producer.make_encoder(proposal).batch(columns).rows:
                return None
        except ColumnError as error:
            # The batch may be too vague to infer a layout from, and still fit the one that the table already has.
            with contextlib.suppress(UnavailableError):
                if not producer.codecs and (encoder := producer.agree(self._table, None, self._descriptions)):
                    return encoder
            if was_lenient:
                raise
            if producer.is_lenient:
                return self.begin(columns)  # the daemon has just told of `output.evolve`
            try:
                self._make_lenient(self._propose(columns, True, producer.declared)).batch(columns)
            except ColumnError:
                raise error from None
            raise self._needs_evolve(error) from None
        self._check_names(proposal, was_lenient)
        return self._warned_of_codecs(producer.agree(self._table, proposal, self._descriptions))

    def _check_names(self, proposal: Layout, is_lenient: bool) -> None:
        """Another module may have the leaf that a codec names, and a writer that evolves may bring it later."""
        if unmatched := images.unmatched(proposal, self._producer.codecs):
            if not (is_lenient or names.is_module(self._table)):
                raise ColumnError(images.unmatched_message(proposal, unmatched))
            if images.plain_images(proposal):
                self._producer.warn_once(images.unmatched_message(proposal, unmatched))

    def _warned_of_codecs(self, encoder: TableEncoder | None) -> TableEncoder | None:
        """The daemon has not been asked for the codec of a column that was not proposed."""
        for name in self._producer.codecs.keys() & images.plain_images(encoder.layout) if encoder else ():
            self._producer.warn_once(f"the stream has {name!r} without a codec, so this writer's frames get none")
        return encoder

    def evolve(self, encoder: TableEncoder, columns: Mapping[str, Any], error: ColumnError) -> TableEncoder:
        """Return an encoder that takes `columns`, which `encoder` has refused with `error`, or else raise."""
        producer = self._producer
        while True:
            try:
                needed = needed_layout(encoder.layout, columns, self._propose_new, self._make_lenient)
                check_layout(needed, MAX_NESTING, max_columns=1 << 30)
            except (ColumnError, LimitError) as beyond:
                raise (beyond if producer.is_lenient else error) from None
            if needed == encoder.layout and producer.is_lenient:
                return producer.use_layout(self._table, needed)
            if not producer.is_lenient:
                raise self._needs_evolve(error) from None
            # Another writer may have evolved the table first, and then the values must fit what that has made of it.
            agreed = producer.agree(self._table, needed, self._descriptions, is_change=True)
            if agreed is None or agreed.layout == encoder.layout:
                raise error if producer.outbox.evolves else self._needs_evolve(error)
            encoder = self._warned_of_codecs(agreed) or agreed

    def _needs_evolve(self, error: ColumnError) -> ColumnError:
        if self._producer.options.evolve:
            return ColumnError(f"{error}. The daemon is too old for evolve=True; upgrade it")
        return ColumnError(f"{error}. With evolve=True, or the daemon's output.evolve, the stream would take this")

    def _propose_new(self, new: Mapping[str, Any]) -> Layout:
        declared = {name: hint for name, hint in self._producer.declared.items() if name in new}
        return self._propose(new, True, declared)

    def _propose(self, columns: Mapping[str, Any], is_lenient: bool, declared: Mapping[str, Any]) -> Layout:
        hints = {name: space for name, space in self._spaces.items() if name in columns} | dict(declared)
        if is_lenient:
            # A declared column that is absent would be refused as missing, unless it may be None.
            hints = {name: hint for name, hint in hints.items() if name in columns or getattr(hint, "optional", False)}
            hints |= {name: self._loosened(name, columns[name], hints[name]) for name in hints if name in columns}
        shown = dict(columns)
        for name in columns.keys() & self._spaces.keys():
            if isinstance(hint := hints[name], Column) and hint.round and hint.is_unspecified():
                hints[name], shown[name] = self._spaces[name], []  # the space alone gives the dtype to round to
        proposal = images.with_codecs(infer(shown, hints), self._producer.codecs)
        check_layout(proposal, MAX_NESTING, max_columns=1 << 30)
        return proposal

    def _loosened(self, name: str, values: Any, hint: Any) -> Any:
        fitting = fitting_hint(name, values, hint, self._make_lenient)
        if fitting is not hint and is_space(hint) and self._producer.is_lenient:
            self._producer.warn_once(
                f"{name!r} disagrees with its space, {shorten(hint, 200)}, and is stored as it came"
            )
        return fitting
