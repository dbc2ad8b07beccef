"""Gymnasium's spaces: their kinds, their JSON descriptions, and flattening. Importing this loads gymnasium."""

from rolloutd.columns.spaces.describing import MAX_DEPTH, describe, kind_of
from rolloutd.columns.spaces.flattening import NUMERIC, flatten
from rolloutd.columns.spaces.rebuilding import MAX_REBUILT_BYTES, check, rebuild

__all__ = ["MAX_DEPTH", "MAX_REBUILT_BYTES", "NUMERIC", "check", "describe", "flatten", "kind_of", "rebuild"]
