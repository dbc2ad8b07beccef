"""Which arrays are images, and how to show them. Nothing declares that, so shapes and values decide. No I/O."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.layout import Array, Layout, NodePosition, tree_leaves
from rolloutd.columns.steps import holds_numbers

# MiniGrid's view, which is about the smallest thing that is looked at as a picture.
_MIN_SIDE = 7
# Bytes that all stay below this are codes, such as the kinds of a grid's cells, and would all look black.
_MAX_CODE = 32


def find(layout: Layout) -> Iterator[NodePosition]:
    """The arrays that are images."""
    for leaf in tree_leaves(layout):
        if isinstance(node := leaf.node, Array) and 2 <= len(node.shape) <= 4 and holds_numbers(node):
            shape = node.shape[-3:]
            sides = shape if len(shape) == 2 else shape[1:] if _has_channels_first(shape) else shape[:2]
            if node.size and min(sides) >= _MIN_SIDE:
                yield leaf


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    first, middle, last = shape
    if min(first, last) > 4 and (first == middle) != (middle == last):
        return middle == last  # a square board with many planes
    return first < last


def pictures(samples: NDArray[Any]) -> NDArray[np.float64]:
    """Images as `[sample, height, width]` or, in colour, with 3 or 4 channels last; from 0 to 1.

    Of a stack of frames it takes the newest.
    """
    if samples.ndim == 5:
        samples = samples[:, -1]
    if samples.ndim == 4:
        if _has_channels_first(samples.shape[1:]):
            samples = np.moveaxis(samples, 1, -1)
        if samples.shape[-1] == 4 and (alpha := _alpha(samples)) is not None:
            return np.concatenate([_scaled(samples[..., :3]), alpha[..., None]], axis=-1)
        samples = samples[..., -3:] if samples.shape[-1] % 3 == 0 else samples[..., -1]
    return _scaled(samples)


def _alpha(samples: NDArray[Any]) -> NDArray[np.float64] | None:
    """The fourth channel, unless it is a fourth frame. Opacity is often full, and a frame is like the one before."""
    full = 1 if samples.dtype.kind == "f" and not (samples > 1).any() else 255
    opaque = samples[..., 3] == full
    if opaque.all() or (opaque.mean() > 0.05 and (samples[..., 2][opaque] == full).mean() < 0.5):
        return np.asarray(np.nan_to_num(samples[..., 3].astype(float)) / full).clip(0, 1)
    return None


def _scaled(samples: NDArray[Any]) -> NDArray[np.float64]:
    """One scale for all samples, so that they can be compared."""
    values = samples.astype(float)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if len(finite) else (0, 1)
    if low >= 0 and high <= 1:
        low, high = 0, 1
    elif low >= 0 and _MAX_CODE <= high <= 255:
        low, high = 0, 255
    with np.errstate(all="ignore"):
        scaled: NDArray[np.float64] = np.clip(np.nan_to_num((values - low) / (high - low)), 0, 1)
    return scaled
