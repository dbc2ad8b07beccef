"""Which arrays are images, and how to show them. Nothing declares that, so shapes and values decide. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.layout import Array, Image, Layout, NodePosition, tree_leaves
from rolloutd.columns.sparse import NEW_OBS, OBS
from rolloutd.columns.steps import holds_numbers

# MiniGrid's view, which is about the smallest thing that is looked at as a picture.
_MIN_SIDE = 7
# A smaller picture is more likely a grid of codes than a camera's, and no video would keep its values.
_MIN_CAMERA_SIDE = 32
# Bytes that all stay below this are codes, such as the kinds of a grid's cells, and would all look black.
_MAX_CODE = 32


def find(layout: Layout) -> Iterator[NodePosition]:
    """The arrays that are images."""
    return (leaf for leaf in tree_leaves(layout) if _shorter_side(leaf) >= _MIN_SIDE)


def to_show(layout: Layout) -> list[NodePosition]:
    """The images that are worth showing, the observation's first. Those of `new_obs` would only repeat them."""
    found = [leaf for leaf in find(layout) if leaf.path[0] != NEW_OBS or OBS not in layout.nodes()]
    return sorted(found, key=lambda leaf: leaf.path[0] != OBS)


def is_camera(leaf: NodePosition) -> bool:
    """Whether an array is so surely an image that it may be stored as one. A matrix of floats only looks like one."""
    if not isinstance(node := leaf.node, Array):
        return False
    if _shorter_side(leaf) < (_MIN_SIDE if isinstance(node, Image) else _MIN_CAMERA_SIDE):
        return False
    return node.dtype == "uint8" or is_depth(leaf) or (np.dtype(node.dtype).kind == "f" and len(node.shape) > 2)


def is_depth(leaf: NodePosition) -> bool:
    """Whether an image has distances: it has one channel, of 16-bit integers or else of floats that are named so."""
    if not isinstance(node := leaf.node, Array) or sum(length > 1 for length in node.shape) != 2:
        return False
    return node.dtype == "uint16" or (np.dtype(node.dtype).kind == "f" and "depth" in leaf.name.lower())


def _shorter_side(leaf: NodePosition) -> int:
    """It is 0 for what cannot be an image."""
    if not (isinstance(node := leaf.node, Array) and 2 <= len(node.shape) <= 4 and holds_numbers(node) and node.size):
        return 0
    shape = node.shape[-3:]
    return min(shape if len(shape) == 2 else shape[1:] if _has_channels_first(shape) else shape[:2])


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    first, middle, last = shape
    if min(first, last) > 4 and (first == middle) != (middle == last):
        return middle == last  # a square board with many planes
    return first < last


@dataclass(frozen=True)
class View:
    """How one column's images are shown. It is judged once from some samples, so that all of them can be compared.

    Attributes:
        low, high: The values that are black and white.
        opaque: The value of full opacity, if the fourth channel is an alpha channel; 0 if it is padding or depth.
    """

    low: float
    high: float
    opaque: int | None

    @classmethod
    def of(cls, samples: NDArray[Any]) -> "View":
        opaque = _opaque(_channels_last(samples)[:, -1])
        return cls(*_range(cls(0, 1, opaque).stacks(samples)[:, -1]), opaque)

    def stacks(self, samples: NDArray[Any]) -> NDArray[Any]:
        """The stored values as `[sample, frame, height, width, 1 or 3 channels]`, with the newest frame last."""
        samples = _channels_last(samples)
        if self.opaque is not None:
            return samples[..., :3]
        count, _, height, width, planes = samples.shape
        channels = 1 if planes % 3 else 3
        frames = np.moveaxis(samples.reshape(*samples.shape[:-1], -1, channels), -2, 2)
        return frames.reshape(count, -1, height, width, channels)

    def scaled(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """From 0 to 1."""
        with np.errstate(all="ignore"):
            scaled: NDArray[np.float64] = np.nan_to_num((values.astype(float) - self.low) / (self.high - self.low))
        return scaled.clip(0, 1)

    def as_bytes(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        """From 0 to 255."""
        if values.dtype == np.uint8 and (self.low, self.high) == (0, 255):
            return values
        return (self.scaled(values) * 255).round().astype(np.uint8)


def pictures(samples: NDArray[Any]) -> NDArray[np.float64]:
    """Images as `[sample, height, width]` or, in colour, with 3 or 4 channels last; from 0 to 1.

    Of a stack of frames it takes the newest.
    """
    view = View.of(samples)
    newest = view.scaled(view.stacks(samples)[:, -1])
    if view.opaque:
        alpha = View(0, view.opaque, None).scaled(_channels_last(samples)[:, -1, ..., 3:])
        return np.concatenate([newest, alpha], axis=-1)
    return newest[..., 0] if newest.shape[-1] == 1 else newest


def _channels_last(samples: NDArray[Any]) -> NDArray[Any]:
    """As `[sample, frame, height, width, planes]`. The planes may hold further frames."""
    if samples.ndim == 3:
        return samples[:, None, ..., None]
    samples = samples if samples.ndim == 5 else samples[:, None]
    return np.moveaxis(samples, 2, -1) if _has_channels_first(samples.shape[2:]) else samples


def _opaque(samples: NDArray[Any]) -> int | None:
    """A fourth channel may be a fourth frame instead. Opacity is often full, and a frame is like the one before."""
    if samples.shape[-1] != 4:
        return None
    full = 1 if samples.dtype.kind == "f" and not (samples > 1).any() else 255
    opaque = samples[..., 3] == full
    is_alpha = opaque.all() or (opaque.mean() > 0.05 and (samples[..., 2][opaque] == full).mean() < 0.5)
    return full if is_alpha else 0 if _is_unlike_its_colours(samples) else None


def _is_unlike_its_colours(samples: NDArray[Any]) -> bool:
    """Whether the second and third plane show the same scene, and the fourth shows nothing or something else."""
    planes = samples[:, :: max(1, samples.shape[1] // 64), :: max(1, samples.shape[2] // 64)].reshape(-1, 4)
    with np.errstate(all="ignore"):
        likeness = np.nan_to_num(np.corrcoef(planes.T.astype(float)))
    is_blank = planes[:, 3].min() == planes[:, 3].max() and planes[:, 2].min() < planes[:, 2].max()
    return bool(is_blank or likeness[2, 3] < 0.8 * max(likeness[0, 1], likeness[1, 2]) - 0.2)


def _range(samples: NDArray[Any]) -> tuple[float, float]:
    values = samples[np.isfinite(samples)]
    if samples.dtype == np.uint16:
        # A depth camera gives the largest value where it has no reading, beside which all distances would look black.
        values = values[values < np.iinfo(np.uint16).max]
    low, high = (float(values.min()), float(values.max())) if len(values) else (0, 1)
    if low >= 0 and high <= 1:
        return 0, 1
    return (0, 255) if low >= 0 and _MAX_CODE <= high <= 255 else (low, high)
