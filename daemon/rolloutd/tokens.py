"""Token files, which the daemon and its clients over TCP both read."""

from typing import NamedTuple

from rolloutd.errors import AccessError

DEFAULT_USER = "remote"
# After the user's name, this word lets a token subscribe too.
READ = "read"

_MIN_LENGTH = 16
_MAX_LENGTH = 1024
_MAX_FILE_SIZE = 1 << 20
_HOW_TO_MAKE = "make one with `openssl rand -hex 32`"


class Grant(NamedTuple):
    user: str
    may_read: bool


def read(path: str) -> dict[str, Grant]:
    """What each token stands for, in the file's order. No message shows what the file holds."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_SIZE + 1)
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is no UTF-8 text; save it as UTF-8"
        raise AccessError(f"cannot read the token file {path}: {cause}") from None
    if len(text) > _MAX_FILE_SIZE:
        raise AccessError(f"{path} is too large to be a token file")
    users: dict[str, Grant] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not (words := line.split()) or words[0].startswith("#"):
            continue
        if words[2:] not in ([], [READ]) or not _MIN_LENGTH <= len(words[0]) <= _MAX_LENGTH:
            raise AccessError(
                f"{path}, line {number}: expected a token of {_MIN_LENGTH} to {_MAX_LENGTH} characters, "
                f"and at most a user's name after it, and then the word {READ}; {_HOW_TO_MAKE}"
            )
        if words[0] in users:
            raise AccessError(f"{path}, line {number}: this token is on an earlier line too; {_HOW_TO_MAKE}")
        users[words[0]] = Grant(words[1] if words[1:] else DEFAULT_USER, may_read=bool(words[2:]))
    if not users:
        raise AccessError(f"the token file {path} holds no token; {_HOW_TO_MAKE}")
    return users
