"""The daemon's settings: what they are, how a file and flags set them, and how they are shown."""

from rolloutd.config.describing import describe
from rolloutd.config.loading import load
from rolloutd.config.places import split_host_port
from rolloutd.config.reloading import reloaded
from rolloutd.config.settings import Config, Limits, Listen, Metrics, Output, SpoolSettings
from rolloutd.redaction import redact_url, secrets_in
from rolloutd.units import format_duration, format_size, parse_duration, parse_size

__all__ = [
    "Config",
    "Limits",
    "Listen",
    "Metrics",
    "Output",
    "SpoolSettings",
    "describe",
    "format_duration",
    "format_size",
    "load",
    "parse_duration",
    "parse_size",
    "redact_url",
    "reloaded",
    "secrets_in",
    "split_host_port",
]
