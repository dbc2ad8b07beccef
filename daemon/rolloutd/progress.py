"""How long work tells of its progress."""

from collections.abc import Callable
from typing import TypeAlias

# This function starts a progress bar with a title and a total, and returns the function that advances the bar.
Stages: TypeAlias = Callable[[str, float], Callable[[float], None]]


def no_progress(title: str, total: float) -> Callable[[float], None]:
    return lambda amount: None
