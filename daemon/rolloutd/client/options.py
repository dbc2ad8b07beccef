"""A writer's settings, and their checks."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from rolloutd import addresses, names
from rolloutd.columns import tagged
from rolloutd.errors import LimitError, UsageError
from rolloutd.protocol.messages import MAX_METADATA_BYTES

if TYPE_CHECKING:
    from rolloutd.client.private import PrivateOutput

_ON_FULL = ("block", "drop", "wait_then_drop")


@dataclass(frozen=True)
class WriterOptions:
    """A writer's settings, which its forked and unpickled copies inherit."""

    stream: str
    candidates: list[str]
    metadata: dict[str, Any]
    timeout: float
    drops: bool
    buffer_size: int
    linger: float
    evolve: bool = False
    # Whether calls wait, and drop only from a timeout until the daemon's next acknowledgement.
    drops_late: bool = False
    # With this, the writer has a private daemon, and no use for `candidates`.
    output: "PrivateOutput | None" = None

    @classmethod
    def parse(
        cls,
        stream: str,
        address: str | os.PathLike[str] | None,
        metadata: Mapping[str, Any] | None,
        timeout: float,
        on_full: str,
        buffer_size: int,
        linger: float,
        evolve: bool,
        output: object,
        storage_options: object,
    ) -> "WriterOptions":
        """Check the arguments of `Writer`."""
        if on_full not in _ON_FULL:
            raise UsageError(f'on_full is "block" or "drop" or "wait_then_drop"; got {names.shorten(on_full)}')
        if not isinstance(evolve, bool):
            raise UsageError(f"evolve is True or False; got {names.shorten(evolve)}")
        check_number("timeout", timeout, least=0.001)
        check_number("buffer_size", buffer_size, least=1)
        check_number("linger", linger, least=0, most=3600)
        private = _private_output(address, output, storage_options)
        return cls(
            stream=names.check_stream(stream),
            candidates=[] if private else addresses.candidates(address),
            metadata=_plain(metadata),
            timeout=timeout,
            drops=on_full == "drop",
            buffer_size=int(buffer_size),
            linger=linger,
            evolve=evolve,
            drops_late=on_full == "wait_then_drop",
            output=private,
        )

    @property
    def may_drop(self) -> bool:
        return self.drops or self.drops_late


def _private_output(address: object, output: object, storage_options: object) -> "PrivateOutput | None":
    if output is None:
        if storage_options:
            raise UsageError("storage_options goes with output=; a shared daemon has its own, in its settings")
        return None
    if address is not None:
        raise UsageError("give output= for a private daemon, or address= for a shared one, and not both")
    from rolloutd.client.private import PrivateOutput  # loaded late, so that other writers start sooner

    return PrivateOutput.parse(output, storage_options)


def check_number(name: str, value: object, least: float, most: float = float("inf")) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        bounds = f"at least {least:g}" if most == float("inf") else f"from {least:g} to {most:g}"
        raise UsageError(f"{name} is a number, {bounds}; got {names.shorten(value)}")


def _plain(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """A run's metadata as JSON. A config often holds classes and functions, and those become their repr."""
    if metadata is not None and not (isinstance(metadata, Mapping) and all(isinstance(k, str) for k in metadata)):
        raise UsageError(f"metadata is a dict with text keys; got {names.shorten(metadata)}")
    values: dict[str, Any] = tagged.to_plain(dict(metadata or {}), lambda key, value: None)
    if (size := len(msgspec.json.encode(values))) > MAX_METADATA_BYTES:
        raise LimitError(f"metadata takes {size} bytes as JSON, and the most is {MAX_METADATA_BYTES}; leave some out")
    return values
