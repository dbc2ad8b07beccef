"""A caller's transform: finding it, building it, and telling whether two are the same."""

import pkgutil
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any

from rolloutd.errors import UsageError
from rolloutd.names import shorten


def find_transform(transform: Any) -> Any:
    """The function or class that a caller gave, perhaps by its dotted path; None for none."""
    if isinstance(transform, str):
        try:
            transform = pkgutil.resolve_name(transform)
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(f"cannot find the transform {shorten(transform)}: {error}") from error
    if transform is not None and not callable(transform):
        raise UsageError(f"transform is a function, a class or the dotted path of one; got {shorten(transform)}")
    return transform


def build_transform(transform: Any) -> Callable[[Any], Any]:
    """A function as it is, a class's instance, or either of these by its dotted path."""
    transform = find_transform(transform) if isinstance(transform, str) else transform
    built: Callable[[Any], Any] = transform() if isinstance(transform, type) else transform
    if not callable(built):
        raise UsageError(f"transform is a function, a callable class or the dotted path of one; got {shorten(built)}")
    return built


def transform_identity(transform: Any, materialize: bool | str) -> Any:
    """A lambda that is written in a training loop is a new object at each call, and goes on with the same pass.

    Batches that are kept transformed are given again only for a transform that is certainly the same.
    """
    if isinstance(transform, str | type):
        return transform
    code = getattr(transform, "__code__", None)
    if materialize != "transformed":
        return code or type(transform)
    # No id is used again while it is in a key, since the sampler's plan keeps its first transform alive.
    if isinstance(transform, partial):
        return transform_identity(transform.func, materialize), _bound(transform.args, transform.keywords)
    if code is None or hasattr(transform, "__self__"):
        return transform if isinstance(transform, Hashable) else id(transform)
    return code, _bound([*(transform.__closure__ or ()), *(transform.__defaults__ or ())], transform.__kwdefaults__)


def _bound(values: Iterable[Any], named: Mapping[str, Any] | None) -> tuple[Any, ...]:
    pairs = [*enumerate(values), *(named or {}).items()]
    return tuple((key, repr(value) if type(value) in (int, float, str) else id(value)) for key, value in pairs)
