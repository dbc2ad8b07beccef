"""Which driver serves a URL.

fsspec's drivers bring the options, credentials and connections. For S3, GCS and Azure the requests are
ours, because the drivers' own `ls` and `put_file` take a missing bucket for an empty folder, leave a
cancelled upload's parts behind, or compare a checksum only once the object is visible.
"""

from importlib import import_module

import fsspec

from rolloutd.errors import ConfigError
from rolloutd.output.stores.base import Driver, DriverSettings
from rolloutd.table.storage import CLOUDS


def kind(url: str) -> str:
    """A name that is equal for URLs that take the same `storage_options`."""
    protocol = url.partition("://")[0]
    return CLOUDS[protocol].name if protocol in CLOUDS else protocol


def check_driver(url: str) -> None:
    """Import what a URL needs, without reaching its store."""
    for protocol in url.partition("://")[0].split("::"):
        try:
            if cloud := CLOUDS.get(protocol):
                # Some protocols are known to fsspec only once their package is imported.
                import_module(cloud.package)
            fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            if cloud:
                raise ConfigError(
                    f"the output needs the driver for {protocol}:// ({error}); "
                    f"run `pip install {cloud.package}`, or install rolloutd with its `{cloud.name}` extra"
                ) from error
            raise ConfigError(f"the output needs an fsspec driver for {protocol}://: {error}") from error


async def connect(settings: DriverSettings) -> Driver:
    check_driver(settings.root)
    cloud = CLOUDS.get(settings.root.partition("://")[0])
    driver: Driver = await import_module(f"{__package__}.{cloud.name if cloud else 'other'}").connect(settings)
    return driver
