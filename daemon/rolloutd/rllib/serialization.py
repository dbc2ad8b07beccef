"""RLlib's helpers for types and arguments that are to leave the process."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle

from rolloutd.errors import UsageError


def serialize_type(type_: type | str) -> str:
    """The dotted name of a class or function. Text is taken to be one already."""
    if isinstance(type_, str):
        return type_
    if not hasattr(type_, "__qualname__"):
        raise UsageError(f"serialize_type takes a class, a function or a name, not this {type(type_).__name__}")
    return f"{type_.__module__}.{type_.__qualname__}"


def deserialize_type(module: str | type, error: bool = False) -> Any:
    """What a dotted name stands for. A name that is not found comes back as it is, or raises with `error`.

    This imports the module, and so runs its code: never pass a name that came from a file or a socket.
    """
    if isinstance(module, type):
        return module
    if not isinstance(module, str):
        raise UsageError(f"deserialize_type takes a class or its dotted name, not this {type(module).__name__}")
    try:
        if "." not in module or not all(part.isidentifier() for part in module.split(".")):
            raise ImportError("it is not of the form module.Name")
        return pkgutil.resolve_name(module)
    except (ImportError, AttributeError) as cause:
        if error:
            raise UsageError(f"cannot find {module!r} ({cause}): install its package, or mend the name") from cause
        return module


def check_if_args_kwargs_serializable(args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise `UsageError` for the first argument that cannot be sent to another process, and name it."""
    for index, value in enumerate(args):
        _check_sendable(f"args[{index}]", value)
    for name, value in kwargs.items():
        _check_sendable(f"the keyword argument {name!r}", value)


def _check_sendable(name: str, value: object) -> None:
    try:
        # Ray sends with cloudpickle too, so lambdas and local classes pass. The callback spares arrays a copy.
        cloudpickle.dumps(value, protocol=5, buffer_callback=lambda buffer: None)
    except Exception as cause:
        raise UsageError(
            f"{name}, a {type(value).__name__}, cannot be sent to another process ({cause}): "
            "pass what is needed to make it there instead"
        ) from cause
