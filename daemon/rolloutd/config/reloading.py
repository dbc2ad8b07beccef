"""Which settings a running daemon can take from a changed file."""

from operator import attrgetter

from msgspec.structs import replace

from rolloutd.config import places
from rolloutd.config.settings import Config
from rolloutd.errors import ConfigError

_FIXED = (
    "listen.socket",
    "listen.socket_mode",
    "listen.tcp",
    "spool.path",
    "spool.max_size",
    "workers",
    "max_memory",
    "metrics.listen",
)


def reloaded(running: Config, wanted: Config) -> tuple[Config, list[str]]:
    """The settings to go on with, and the names of those that differ and need a restart."""
    pending = [name for name in _FIXED if attrgetter(name)(running) != attrgetter(name)(wanted)]
    # The token and TLS files were checked for the wanted address, and may not do for the running one.
    guards = running.listen if "listen.tcp" in pending else wanted.listen
    listen = replace(
        guards, socket=running.listen.socket, socket_mode=running.listen.socket_mode, admins=wanted.listen.admins
    )
    config = replace(
        wanted,
        listen=listen,
        spool=running.spool,
        workers=running.workers,
        max_memory=running.max_memory,
        metrics=running.metrics,
    )
    for output in config.outputs():
        if reason := places.overlap(config.spool.path, output.path):
            raise ConfigError(f"the running spool {config.spool.path} and {output.path} must be apart, but {reason}")
    return config, pending
