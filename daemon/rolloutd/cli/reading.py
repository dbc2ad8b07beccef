"""What the verbs that read published files share: their arguments, and how their errors are shown."""

import functools
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import click

from rolloutd.cli.logs import printable
from rolloutd.cli.printing import warn
from rolloutd.errors import DatasetError, VersionError
from rolloutd.redaction import looks_secret

if TYPE_CHECKING:
    from rolloutd.config import Config

json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
union_flag = click.option("--union", is_flag=True, help="Take streams whose columns differ, by the rules of evolve.")


def paths_and_credentials(verb: Callable[..., None]) -> Callable[..., None]:
    """Add `PATH...`, `--storage-option` and `--config`. The verb gets `paths` and `storage_options`."""

    @click.argument("paths", metavar="PATH...", nargs=-1, required=True)
    @click.option("--storage-option", multiple=True, metavar="KEY=VALUE", help="For a URL's driver; may be repeated.")
    @click.option("--config", "-c", metavar="FILE", help="Take storage_options from a daemon's settings.")
    @functools.wraps(verb)
    def with_options(paths: Sequence[str], storage_option: Sequence[str], config: str | None, **others: Any) -> None:
        given = dict(map(parse_option, storage_option))
        configured = {} if config is None else configured_options(_load(config), paths)
        with plain_messages():
            verb(paths=paths, storage_options=configured | given, **others)

    return with_options


@contextmanager
def plain_messages() -> Iterator[None]:
    """Errors and warnings about data quote file names and what files hold."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(message)
        try:
            yield
        except (DatasetError, VersionError) as error:
            raise click.ClickException(printable(str(error).strip())) from error


def parse_option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        # The text is not repeated, since it may be a secret.
        raise click.BadParameter("write it as KEY=VALUE, such as anon=true", param_hint="--storage-option")
    if value.lower() in ("true", "false"):
        return key, value.lower() == "true"
    try:
        parsed = json.loads(value)
    except ValueError:
        return key, value
    # A password made of digits is still text.
    return key, value if looks_secret(key) and isinstance(parsed, int | float) else parsed


def _load(file: str) -> "Config":
    from rolloutd.config import load

    return load(file)


def configured_options(config: "Config", paths: Sequence[str]) -> dict[str, Any]:
    """The options that the daemon would use for the first URL."""
    url = next((path for path in paths if "://" in path), "").rstrip("/")
    for pattern in reversed(config.streams):
        output = config.output_for(pattern)
        root = output.path.rstrip("/")
        is_its_stream = url.startswith(root + "/") and fnmatchcase(url[len(root) + 1 :] + "/", pattern + "[/@]*")
        if is_its_stream or (output.path != config.output.path and f"{url}/".startswith(root + "/")):
            return output.storage_options
    return config.output.storage_options
