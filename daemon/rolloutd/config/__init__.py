"""The daemon's settings: what they are, how a file and flags set them, and how they are shown."""

from rolloutd.config.loading import describe, load, reloaded
from rolloutd.config.rules import split_host_port
from rolloutd.config.settings import Config, Listen, Output, SpoolSettings, secrets_in
from rolloutd.redaction import redact_url
from rolloutd.units import format_size

__all__ = [
    "Config",
    "Listen",
    "Output",
    "SpoolSettings",
    "describe",
    "format_size",
    "load",
    "redact_url",
    "reloaded",
    "secrets_in",
    "split_host_port",
]
