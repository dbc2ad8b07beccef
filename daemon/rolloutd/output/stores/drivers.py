"""Which driver serves a URL.

fsspec's drivers bring the options, credentials and connections. For S3, GCS and Azure the requests are
ours, because the drivers' own `ls` and `put_file` take a missing bucket for an empty folder, leave a
cancelled upload's parts behind, or compare a checksum only once the object is visible.
"""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

import fsspec

from rolloutd.errors import ConfigError
from rolloutd.output.stores import azure, gcs, other, s3
from rolloutd.output.stores.base import Driver, Settings


class _Cloud(NamedTuple):
    package: str
    extra: str
    connect: Callable[[Settings], Awaitable[Driver]]


_CLOUDS = {
    **dict.fromkeys(("s3", "s3a"), _Cloud("s3fs", "s3", s3.connect)),
    **dict.fromkeys(("gs", "gcs"), _Cloud("gcsfs", "gcs", gcs.connect)),
    **dict.fromkeys(("az", "abfs", "abfss"), _Cloud("adlfs", "azure", azure.connect)),
}


def kind(url: str) -> str:
    """The same for URLs that take the same `storage_options`."""
    protocol = url.partition("://")[0]
    return _CLOUDS[protocol].extra if protocol in _CLOUDS else protocol


def check_driver(url: str) -> None:
    """Import what a URL needs, without reaching its store."""
    for protocol in url.partition("://")[0].split("::"):
        try:
            if cloud := _CLOUDS.get(protocol):
                # Some protocols are known to fsspec only once their package is imported.
                __import__(cloud.package)
            fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            if cloud:
                raise ConfigError(
                    f"output.path needs the driver for {protocol}:// ({error}); "
                    f"run `pip install {cloud.package}`, or install rolloutd with its `{cloud.extra}` extra"
                ) from error
            raise ConfigError(f"output.path needs an fsspec driver for {protocol}://: {error}") from error


async def connect(settings: Settings) -> Driver:
    check_driver(settings.root)
    cloud = _CLOUDS.get(settings.root.partition("://")[0])
    return await (cloud.connect if cloud else other.connect)(settings)
