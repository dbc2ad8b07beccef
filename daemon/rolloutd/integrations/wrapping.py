"""Helps a recorder stand in for its environment, and finds the wrappers beneath it and the environment's id."""

import re
from collections.abc import Iterator
from typing import Any


class Transparent:
    """Gets and sets the public attributes of `self.env`, which gymnasium's wrappers hide.

    A subclass declares its own public attributes on the class.
    """

    def __getattr__(self, name: str) -> Any:
        # An instance that is being unpickled has no `env` yet.
        if name.startswith("_") or _inner(self) is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name == "env" or hasattr(type(self), name) or name in vars(self)
        if is_own or not hasattr(_inner(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.env, name, value)


def layers(env: Any) -> Iterator[Any]:
    """A gymnasium environment and all that it wraps."""
    while env is not None:
        yield env
        env = _inner(env)


def derives_from(env: Any, package: str, name: str | None = None) -> bool:
    """`isinstance` for a package that may not be installed. With no `name`, any of the package's classes will do."""
    return any(base.__module__.startswith(package) and name in (None, base.__name__) for base in type(env).__mro__)


def _inner(env: Any) -> Any:
    """This avoids `vars`, which makes an object's attributes slower from then on. CartPole would lose a fifth."""
    try:
        return object.__getattribute__(env, "env")
    except AttributeError:
        return None


def printed_id(printed: str) -> str | None:
    """Find the id in `printed`, which is the `str` of an environment in a worker process.

    Asking a worker for the spec itself would kill it whenever a wrapper's argument is a lambda.
    """
    found = re.search(r"<([\w:./-]+)>{2,}$", printed)
    return found[1] if found else None
