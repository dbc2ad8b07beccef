"""Reaching a daemon: on its Unix socket, or over TCP with a token and, off loopback, TLS."""

import contextlib
import errno
import ipaddress
import os
import select
import socket

from rolloutd import addresses, tokens
from rolloutd.addresses import TcpAddress
from rolloutd.client.channel import Channel, wait_until_ready
from rolloutd.client.clock import Deadline
from rolloutd.errors import AccessError
from rolloutd.protocol.messages import Authenticate

# This is long enough for a lost packet or two to be sent again.
_TCP_SECONDS = 5.0


def connect(candidates: list[str], timeout: float) -> tuple[Channel, str]:
    """Connect to the first address that answers. Raises `ConnectionError` if waiting may help, else an `Error`."""
    address = candidates[0]
    if not address.startswith(addresses.TCP):
        # A Unix socket is connected or refused at once, so there is no wait for a suspension to cut short.
        sock, address = addresses.connect(candidates, min(timeout, 1.0))
        return Channel(sock), address
    target = TcpAddress.parse(address)
    token = _token(target)
    try:
        return _open(target, token, min(timeout, _TCP_SECONDS)), address
    except OSError as error:
        raise ConnectionError(f"no daemon answers at {address} ({error.strerror or error})") from None


def _token(target: TcpAddress) -> str:
    path = target.token_file or os.environ.get(addresses.TOKEN_VARIABLE)
    if not path:
        raise AccessError(
            f"{target} needs a token; name its file in ${addresses.TOKEN_VARIABLE}, or add ?token_file=PATH"
        )
    return next(iter(tokens.read(path)))


def _open(target: TcpAddress, token: str, timeout: float) -> Channel:
    with contextlib.ExitStack() as on_failure:
        sock = on_failure.enter_context(_dial(target, timeout))
        deadline = Deadline(timeout)
        addresses.tune_tcp(sock)
        ca_file = target.ca_file or os.environ.get(addresses.CA_VARIABLE) or None
        # The address that was reached decides, not the host's name, so no token crosses a network unencrypted.
        is_plain = ca_file is None and ipaddress.ip_address(sock.getpeername()[0]).is_loopback
        channel = Channel(sock) if is_plain else _encrypted(sock, target, ca_file, deadline)
        if channel.ask(Authenticate(token), deadline) is None:
            raise TimeoutError("timed out")
        on_failure.pop_all()
        return channel


def _dial(target: TcpAddress, timeout: float) -> socket.socket:
    """`socket.create_connection` by our own clock. Each of the host's addresses gets the whole timeout."""
    failure = OSError("the host has no address")
    for family, kind, protocol, _, address in socket.getaddrinfo(target.host, target.port, type=socket.SOCK_STREAM):
        try:
            with contextlib.ExitStack() as on_failure:
                sock = on_failure.enter_context(socket.socket(family, kind, protocol))
                sock.setblocking(False)
                if (code := sock.connect_ex(address)) == errno.EINPROGRESS:
                    wait_until_ready(sock, select.POLLOUT, Deadline(timeout))
                    code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                if code:
                    raise OSError(code, os.strerror(code))
                sock.setblocking(True)
                on_failure.pop_all()
                return sock
        except OSError as error:
            failure = error
    raise failure


def _encrypted(sock: socket.socket, target: TcpAddress, ca_file: str | None, deadline: Deadline) -> Channel:
    import ssl

    from rolloutd.client.tls import TlsChannel

    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise AccessError(f"cannot read certificates from {ca_file}: {error.strerror}") from None
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        return TlsChannel(sock, context, target.host, deadline)
    except ssl.SSLCertVerificationError as error:
        raise AccessError(
            f"the certificate of {target} is not trusted ({error.verify_message}); use a host name that it lists, "
            f"and name it or its issuer's in ${addresses.CA_VARIABLE} or with ?ca_file=PATH"
        ) from None
    except ssl.SSLError as error:
        raise AccessError(
            f"{target} does not speak TLS ({error.reason}); give its daemon listen.tls_certificate, or on loopback "
            f"leave out ca_file and ${addresses.CA_VARIABLE}. If it has one, it is at its limit of connections"
        ) from None
