"""A TCP proxy on loopback that does to a store's connections what networks and servers do."""

import contextlib
import http.client
import re
import select
import socket
import ssl
import struct
import threading

_DENIAL = b"<Error><Code>AccessDenied</Code><Message>Access is denied</Message></Error>"
_FORBIDDEN = b"HTTP/1.1 403 Forbidden\r\nContent-Type: application/xml\r\nConnection: close\r\n"


class Proxy:
    """`fault` is what happens to each request from now on.

    None passes it. "outage" resets its connection, "hang" never answers, and "refusal" answers 403.
    "lost answer" passes it, and resets the connection in place of the answer. Bytes are sent as the answer.
    A function is given the request's head, and returns one of these. With `tls`, a server's context, it speaks HTTPS.
    """

    def __init__(self, upstream_port, tls=None):
        self.fault = None
        self._tls = tls
        # The head of each request, and the body of the latest POST.
        self.requests = []
        self.last_post = None
        # Connections whose clients still wait for an answer that will not come.
        self.hung = set()
        self._rules = []
        self._lock = threading.Lock()
        self._upstream = ("127.0.0.1", upstream_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def once(self, pattern, action):
        """Call `action(head)` before the next request whose head matches. It returns that request's fault.

        "flipped bit" is one more fault, in the request's body. The result is an event that tells of the call.
        """
        self._rules.append((re.compile(pattern, re.IGNORECASE | re.DOTALL), action, threading.Event()))
        return self._rules[-1][2]

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        # Closing the listener is what ends this.
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Clients here are killed and cancelled at any moment.
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            client = self._tls.wrap_socket(client, server_side=True) if self._tls else client
            with client, client.makefile("rb") as source:
                if head := _read_head(source):
                    self._handle(client, source, head)

    def _handle(self, client, source, head):
        if re.search(r"(?im)^expect:", head):
            client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        length = re.search(r"(?im)^content-length: *(\d+)", head)
        size = int(length[1]) if length else 0
        body = bytearray(source.read(size))
        if len(body) < size:
            return
        if head.startswith("POST"):
            self.last_post = bytes(body)
        fault = self._fault_for(head)
        if fault == "hang":
            self.hung.add(client)
            select.select([client], [], [])
            self.hung.remove(client)
        elif fault == "outage":
            _reset(client)
        elif fault == "refusal":
            denial = b"" if head.startswith("HEAD") else _DENIAL
            client.sendall(_FORBIDDEN + b"Content-Length: %d\r\n\r\n" % len(denial) + denial)
        elif isinstance(fault, bytes):
            client.sendall(fault)
        else:
            if fault == "flipped bit":
                body[len(body) // 2] ^= 1
            reply = self._forward(head, body)
            if fault == "lost answer":
                _reset(client)
            else:
                client.sendall(reply)

    def _fault_for(self, head):
        with self._lock:
            self.requests.append(head)
            rule = next((rule for rule in self._rules if rule[0].search(head)), None)
            if rule is None:
                return self.fault(head) if callable(self.fault) else self.fault
            self._rules.remove(rule)
            fault = rule[1](head)
            rule[2].set()
            return fault

    def _forward(self, head, body):
        """The server's answer, as the last on its connection, so that every request meets the fault of its time."""
        method = head.split()[0]
        with socket.create_connection(self._upstream) as server:
            server.sendall(re.sub(r"(?im)^expect:.*\n", "", head).encode() + b"\r\n" + body)
            with http.client.HTTPResponse(server, method=method) as reply:
                reply.begin()
                content = reply.read()
        fields = {name.lower(): value for name, value in reply.getheaders()} | {"connection": "close"}
        if method != "HEAD":
            fields.pop("transfer-encoding", None)
            fields["content-length"] = len(content)
        if "location" in fields:
            # The GCS emulator names its own port in the address of an upload.
            fields["location"] = fields["location"].replace(f":{self._upstream[1]}/", f":{self.port}/")
        lines = [f"HTTP/1.1 {reply.status} {reply.reason}", *(f"{name}: {value}" for name, value in fields.items())]
        return "\r\n".join([*lines, "", ""]).encode() + content


def answer(status, body=""):
    """An answer to give in the server's place."""
    return f"HTTP/1.1 {status} Answer\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def _read_head(source):
    lines = []
    while (line := source.readline()).strip():
        lines.append(line)
    return b"".join(lines).decode()


def _reset(client):
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
