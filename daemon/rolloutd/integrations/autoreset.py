"""When a gymnasium vector environment resets its environments."""

from typing import Any

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from rolloutd.errors import UsageError
from rolloutd.integrations.simulators import known_mode
from rolloutd.names import shorten

_CHOICES = (
    '"NextStep" (the step after an episode\'s end is a reset), "SameStep" (the step that ends an episode returns '
    'the next one\'s first observation) or "Disabled" (you call reset)'
)


def mode_of(env: VectorEnv[Any, Any, Any], given: Any) -> AutoresetMode:
    """`given`, or else what `env` declares. There is no default: a wrong guess spoils a row of every episode."""
    mode = _declared(env) if given is None else given
    if mode is None:
        raise UsageError(
            f"{type(env.unwrapped).__name__} does not say in metadata['autoreset_mode'] when it resets; "
            f"give record() an autoreset_mode: {_CHOICES}"
        )
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise UsageError(f"autoreset_mode is {_CHOICES}; got {shorten(mode)}") from None


def _declared(env: VectorEnv[Any, Any, Any]) -> Any:
    base = env.unwrapped
    mode = env.metadata.get("autoreset_mode")
    if mode != base.metadata.get("autoreset_mode"):
        return mode  # a wrapper has changed it
    if known := known_mode(env):
        return known
    # gymnasium 1.2 and ale-py write the mode into a class's metadata, where it is that of the last one made.
    return getattr(base, "autoreset_mode", None if env.metadata is VectorEnv.metadata else mode)


def survives_reset(env: VectorEnv[Any, Any, Any]) -> bool:
    """Whether a next-step autoreset that is due still comes after a manual reset.

    gymnasium's worker processes cancel it only where they write to shared memory.
    """
    return isinstance(env.unwrapped, AsyncVectorEnv) and not env.unwrapped.shared_memory
