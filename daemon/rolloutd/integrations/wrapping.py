"""Standing in for an environment: its attributes, the wrappers beneath, and what it is called."""

import re
from collections.abc import Iterator, Mapping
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


def _inner(env: Any) -> Any:
    """Not through `vars`: an object whose dict has been asked for has slower attributes. CartPole loses a fifth."""
    try:
        return object.__getattribute__(env, "env")
    except AttributeError:
        return None


def with_env_id(options: Mapping[str, Any], printed: str) -> Mapping[str, Any]:
    """`options` with the id that `printed`, the `str` of an environment in a worker process, shows.

    Asking a worker for the spec itself would kill it whenever a wrapper's argument is a lambda.
    """
    found = re.search(r"<([\w:./-]+)>{2,}$", printed)
    return {**options, "metadata": {"env_id": found[1], **(options.get("metadata") or {})}} if found else options
