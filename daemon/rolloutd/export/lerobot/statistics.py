"""The statistics by which LeRobot's policies normalize, in the shapes that it expects."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.layout import Array
from rolloutd.dataset.stats import Tally
from rolloutd.export.lerobot.features import CameraFeature, Feature, NumberFeature

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_PIXELS_A_FRAME = 1024


class FeatureStatistics:
    """Of an episode or of a dataset. An array has a figure for each place on its last axis, and a camera by channel."""

    def __init__(self, features: Mapping[str, Feature]) -> None:
        self._features = features
        self._tallies: dict[str, Tally] = {}
        self._rows = 0

    def add(self, rows: int, samples: Mapping[str, NDArray[Any]]) -> None:
        """`samples` come from `sampled`."""
        self._rows += rows
        for name, values in samples.items():
            if name not in self._tallies:
                self._tallies[name] = Tally(Array(values.dtype.name, values.shape[1:]))
            self._tallies[name].add(np.ascontiguousarray(values).reshape(-1).view(np.uint8))

    def not_finite(self) -> list[str]:
        """The features in which some values are NaN or infinite, and so do not count."""
        return [name for name, tally in self._tallies.items() if (tally.counts < tally.rows).any()]

    def result(self) -> dict[str, dict[str, list[Any]]]:
        result = {}
        for name, tally in self._tallies.items():
            found = tally.result(list(_QUANTILES.values()))
            figures = {key: found[key] for key in ("min", "max", "mean", "std")}
            figures |= {key: found["quantiles"][quantile] for key, quantile in _QUANTILES.items()}
            if isinstance(camera := self._features[name], CameraFeature):
                scale = 1 if camera.depth_unit else 255
                figures = {key: values.reshape(-1, 1, 1) / scale for key, values in figures.items()}
            result[name] = {key: values.astype(float).tolist() for key, values in figures.items()}
            result[name]["count"] = [self._rows]
        return result


def sampled(
    features: Mapping[str, Feature], values: Mapping[str, NDArray[Any]], rng: np.random.Generator
) -> dict[str, NDArray[Any]]:
    """The values that count: all numbers, and some pixels of each frame."""
    samples = {}
    for name, feature in features.items():
        if isinstance(feature, NumberFeature):
            samples[name] = values[name].reshape(-1, feature.shape[-1])
        elif isinstance(feature, CameraFeature):
            pixels = rng.integers(values[name].shape[:3], size=(len(values[name]) * _PIXELS_A_FRAME, 3))
            samples[name] = values[name][tuple(pixels.T)]
    return samples
