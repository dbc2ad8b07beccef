"""Which stream a subscriber means, and whether it may read that. The right to write gives none to read."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress

from rolloutd import names, tokens
from rolloutd.config import Config, redact_url
from rolloutd.errors import AccessError, UsageError
from rolloutd.protocol.messages import Subscribe
from rolloutd.server.feed.permissions import Credentials
from rolloutd.server.intake.access import Caller
from rolloutd.table.names import table_folder

_MAX_FOLDER_LENGTH = 4096


def folder_of(config: Config, stream: str, table: str = names.MAIN) -> str:
    return f"{config.output_for(stream).path.removesuffix('/')}/{table_folder(stream, table)}"


def find_stream(config: Config, request: Subscribe, known: Collection[str]) -> tuple[str, bool]:
    """The stream that is published to the reader's folder, and whether that is certain. This blocks.

    A reader in a container or on another host has the folder under another path, and then only names can tell.
    """
    parts = request.folder[-_MAX_FOLDER_LENGTH:].split("/")
    endings = []
    for start in range(max(len(parts) - names.MAX_LENGTH, 0), len(parts)):
        with suppress(UsageError):
            endings.append(names.check_stream("/".join(parts[start:])))
    named = [names.check_stream(request.stream)] if request.stream else []
    for name in named + endings:
        if _place(folder_of(config, name)) in (request.folder, request.folder.partition("://")[1:]):
            return name, True
    if guess := next((name for name in named or endings if name in known), None):
        return guess, False
    folder, output = names.shorten(request.folder, 300), redact_url(config.output.path)
    raise UsageError(
        f"it publishes no stream to {folder}; its output is {output}. "
        "Open the stream's folder there, or give `live` the address of this folder's daemon. If this is that folder "
        "under another path, start a writer first"
    )


def _place(folder: str) -> object:
    """A store has several protocols' names, so those do not count."""
    return redact_url(folder).partition("://")[1:] if "://" in folder else os.path.realpath(folder)


def check_token(caller: Caller) -> None:
    if caller.uid is None and not caller.may_read:
        raise AccessError(
            f"this token may only write; to follow streams live, it needs the word `{tokens.READ}` after its user's "
            "name in the daemon's listen.token_file"
        )


def check_reader(
    config: Config, caller: Caller, groups: frozenset[int], stream: str, last_files: Mapping[str, str | None]
) -> None:
    """Raise unless the caller may read these tables of the stream. This blocks."""
    check_token(caller)
    if caller.is_among(config.listen.readers):
        return
    denial = f"user {caller.user} may not follow stream {stream!r} live"
    way_out = "the daemon's operator can name this user in listen.readers"
    if caller.uid is None:
        if config.output.per_user and not stream.startswith(names.personal(caller.user, "")):
            raise AccessError(f"{denial}, since under output.per_user a token reads only its user's streams; {way_out}")
        return
    if "://" in config.output_for(stream).path:
        raise AccessError(f"{denial}, since the daemon cannot tell who may read an object store; {way_out}")
    for table, file in last_files.items():
        try:
            closed = Credentials(caller.uid, groups).first_closed(folder_of(config, stream, table), file)
        except OSError as error:
            raise AccessError(f"{denial}, since the daemon cannot tell who may read its files: {error}") from None
        if closed:
            raise AccessError(f"{denial}, having no right to read {closed}; ask for that, or {way_out}")
