"""Identifies clients: by the kernel's credentials on a Unix socket, and by their token over TCP."""

import grp
import hashlib
import os
import pwd
import ssl
import stat
from collections.abc import Collection
from dataclasses import dataclass, field
from logging import getLogger

from rolloutd import tokens
from rolloutd.config import Listen
from rolloutd.errors import AccessError, ConfigError

logger = getLogger(__name__)


@dataclass(frozen=True)
class Caller:
    """A client's user. A local caller has a `uid`, which is also its `user` if the system knows no name for it."""

    user: str
    uid: int | None = None
    # Whether the caller's token is marked for reading.
    may_read: bool = False

    @classmethod
    def local(cls, uid: int) -> "Caller":
        """This blocks, since names may come from a directory on the network."""
        try:
            return cls(pwd.getpwuid(uid).pw_name, uid)
        except KeyError:
            return cls(str(uid), uid)

    @property
    def identity(self) -> str:
        """The owner of the caller's producers. Unlike `user`, it stays the same when name lookups fail."""
        return f"token:{self.user}" if self.uid is None else f"uid:{self.uid}"

    def is_among(self, named: Collection[str]) -> bool:
        """Whether this is root, the daemon's user, or one of the users and `@groups` that are named. This blocks."""
        if self.uid in (0, os.geteuid()):
            return True
        return any(self._is_in(name[1:]) if name.startswith("@") else name == self.user for name in named)

    def _is_in(self, group: str) -> bool:
        if self.uid is None:
            return False
        try:
            return grp.getgrnam(group).gr_gid in os.getgrouplist(self.user, pwd.getpwuid(self.uid).pw_gid)
        except KeyError:
            return False


@dataclass(frozen=True)
class Guard:
    """What the TCP listener asks of its clients. `secrets` are the tokens, which no log may show."""

    tls: ssl.SSLContext | None = None
    secrets: tuple[str, ...] = field(default=(), repr=False)
    # The keys are the tokens' hashes, so that the time of a lookup reveals nothing about a token.
    _grants: dict[bytes, tokens.Grant] = field(default_factory=dict, repr=False)

    @classmethod
    def load(cls, listen: Listen) -> "Guard":
        """Read the token file and the certificate. This blocks."""
        if listen.tcp is None or listen.token_file is None:
            return cls()
        try:
            users = tokens.read(listen.token_file)
        except AccessError as error:
            raise ConfigError(f"listen.token_file: {error}") from None
        if os.stat(listen.token_file).st_mode & stat.S_IROTH:
            logger.warning("every user of this machine can read %s; run `chmod o-r` on it", listen.token_file)
        return cls(_tls(listen), tuple(users), {_digest(token): grant for token, grant in users.items()})

    def caller(self, token: str) -> Caller | None:
        grant = self._grants.get(_digest(token))
        return None if grant is None else Caller(grant.user, may_read=grant.may_read)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _tls(listen: Listen) -> ssl.SSLContext | None:
    if listen.tls_certificate is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    try:
        # Without a password, OpenSSL would ask the terminal for that of an encrypted key.
        context.load_cert_chain(listen.tls_certificate, listen.tls_key, password="")
    except OSError as error:
        raise ConfigError(
            f"cannot use listen.tls_certificate ({listen.tls_certificate}) with listen.tls_key ({listen.tls_key}): "
            f"{error.strerror}; they must be readable PEM files, and the key unencrypted and the certificate's own"
        ) from error
    return context
