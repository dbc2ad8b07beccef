"""What a caller passes through to Ray."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import ray.data

from rolloutd.errors import UsageError
from rolloutd.names import shorten

# `num_samples` and the form of our batches decide these.
_OURS = ("batch_size", "batch_format", "drop_last")


@dataclass(frozen=True)
class Options:
    """Keyword arguments for `read_datasource`, `map_batches` and `iter_batches`, and a node id a shard."""

    read: Mapping[str, Any] = field(default_factory=dict)
    map: Mapping[str, Any] = field(default_factory=dict)
    iterate: Mapping[str, Any] = field(default_factory=dict)
    locality_hints: Sequence[str] | None = None


def parse(given: Any, shards: int) -> Options:
    known = [option.name for option in fields(Options)]
    if given is not True and not (isinstance(given, Mapping) and set(given) <= set(known)):
        raise UsageError(f"ray is True, or a dict with any of the keys {known}; got {shorten(given)}")
    options = Options() if given is True else Options(**given)
    for name in ("read", "map", "iterate"):
        step = getattr(options, name)
        if not isinstance(step, Mapping):
            raise UsageError(f"ray[{name!r}] is a dict of keyword arguments; got {shorten(step)}")
        if taken := [key for key in _OURS if key in step]:
            raise UsageError(f"sample() sets {taken[0]} itself; take it out of ray[{name!r}]")
    check_read(options.read)
    _check_names(options.iterate, ray.data.DataIterator.iter_batches, ("self", *_OURS))
    hints = options.locality_hints
    if hints is not None and (not isinstance(hints, list | tuple) or len(hints) != shards):
        raise UsageError(f"locality_hints is a list of {shards} node ids, one a shard; got {shorten(hints)}")
    return options


def check_read(options: Mapping[str, Any]) -> None:
    """Ray would ignore a misspelt option."""
    _check_names(options, ray.data.read_datasource, ("datasource", "read_args"))


def _check_names(options: Mapping[str, Any], function: Callable[..., Any], hidden: Collection[str]) -> None:
    known = [name for name in inspect.signature(function).parameters if name not in hidden]
    for name in options:
        if name not in known:
            raise UsageError(f"Ray's {function.__name__} has no option {shorten(name)}; it has {known}")
