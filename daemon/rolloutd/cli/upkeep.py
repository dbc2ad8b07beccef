"""What `compact` and `drop` share: from a path and flags to a stream's files and settings."""

import functools
import os
import secrets
import tempfile
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click
import msgspec

from rolloutd import names
from rolloutd.cli import options
from rolloutd.cli.printing import counted, warn
from rolloutd.cli.reading import configured_options, parse_option, plain_messages
from rolloutd.config import Config, Output, redact_url
from rolloutd.config.rules import output_path
from rolloutd.errors import UsageError
from rolloutd.units import format_size

if TYPE_CHECKING:
    from rolloutd.upkeep.inventory import Inventory
    from rolloutd.upkeep.maintenance import Outcome


def stream_and_settings(*flags: str) -> Callable[[options.Command], options.Command]:
    """Add `PATH`, `--storage-option`, `--config` and these flags. The verb gets `inventory` and `output`."""

    def decorate(verb: options.Command) -> options.Command:
        @click.argument("path", callback=options.parsed(output_path))
        @click.option(
            "--storage-option", multiple=True, metavar="KEY=VALUE", help="For a URL's driver; may be repeated."
        )
        @options.settings(only=flags)
        @functools.wraps(verb)
        def with_stream(path: str, storage_option: Sequence[str], config: Config, **others: Any) -> None:
            storage_options = configured_options(config, [path]) | dict(map(parse_option, storage_option))
            with plain_messages(), tempfile.TemporaryDirectory(prefix="rolloutd-upkeep-") as scratch:
                inventory = _open(path, storage_options, config.output.timeout, scratch)
                with inventory.folders.reaching():
                    output = _settings_for(inventory, config, flags)
                    verb(
                        inventory=inventory,
                        output=msgspec.structs.replace(output, storage_options=storage_options),
                        **others,
                    )

        return with_stream

    return decorate


def _open(path: str, storage_options: dict[str, Any], timeout: float, scratch: str) -> "Inventory":
    from rolloutd.disk import Disk
    from rolloutd.output.opening import open_store
    from rolloutd.table.names import record_folder
    from rolloutd.upkeep.folders import StreamFolders
    from rolloutd.upkeep.inventory import Inventory

    # The labels and the record lie beside the folder itself, and not beside a link to it.
    url, disk = path if "://" in path else os.path.realpath(path), Disk()
    if os.path.isfile(url) or record_folder(url) != url + names.DELETED:
        whole = os.path.dirname(url) if os.path.isfile(url) else url
        raise UsageError(
            f"give the stream's own folder, {redact_url(record_folder(whole).removesuffix(names.DELETED))}"
        )
    store = open_store(record_folder(url), storage_options, timeout, secrets.token_hex(8), disk)
    return Inventory(StreamFolders(url, store, disk, scratch), warn)


def _settings_for(inventory: "Inventory", config: Config, flags: Sequence[str]) -> Output:
    """Those that a daemon would have for the stream. A flag also overrides the stream's own entry."""
    folders = inventory.folders
    if not (listing := folders.store.list(folders.url)).is_stream and not folders.record().names:
        streams = sorted(name for name in listing.folders if not name.startswith(".") and "@" not in name)
        advice = f"give one in it: {names.shorten(streams, 300)}" if streams else "it has no data files"
        raise UsageError(f"{folders.shown} is not a stream's folder; {advice}")
    roots = [output.path if "://" in output.path else os.path.realpath(output.path) for output in config.outputs()]
    under = (folders.url.removeprefix(f"{root}/") for root in roots if folders.url.startswith(f"{root}/"))
    given = click.get_current_context().params
    overrides = {flag: getattr(config.output, flag) for flag in flags if given[flag] is not None}
    return msgspec.structs.replace(config.output_for(next(under, folders.url.rpartition("/")[2])), **overrides)


def files_changed(outcome: "Outcome") -> str:
    removed = f"{counted(outcome.removed_files, 'file')} ({format_size(outcome.removed_bytes)})"
    written = f"{counted(outcome.written_files, 'file')} ({format_size(outcome.written_bytes)})"
    return f"Replaced {removed} by {written}." if outcome.written_files else f"Removed {removed}."
