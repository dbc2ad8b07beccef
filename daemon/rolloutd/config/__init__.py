"""The daemon's settings: what they are, how a file and flags set them, and how they are shown."""

from rolloutd.config.loading import describe, load, reloaded
from rolloutd.config.rules import split_host_port
from rolloutd.config.settings import Config, Limits, Listen, Output, SpoolSettings, secrets_in
from rolloutd.config.settings import MetricsSettings as Metrics
from rolloutd.redaction import redact_url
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
