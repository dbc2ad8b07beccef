import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys

import numpy as np
import pytest

import rolloutd
from rolloutd.client.control import ask
from rolloutd.protocol import frames
from rolloutd.protocol.messages import Hello, Status, Welcome
from tests.support.daemons import ROLLOUTD, cli, patched, wait_for
from tests.support.samples import assert_numbered, assert_same, numbered

TOKENS = {user: f"secret-token-of-{user}" for user in ("ana", "ben", "ops")}


def certify(folder):
    folder.mkdir(exist_ok=True)
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=rolloutd"
    files = "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    subprocess.run(f"{command} {files}".split(), cwd=folder, check=True, capture_output=True)
    return {"tls_certificate": str(folder / "certificate.pem"), "tls_key": str(folder / "key.pem")}


@pytest.fixture
def start(make_daemon, tmp_path):
    """Starts a daemon whose `url(user)` is that user's address."""

    def start_daemon(tls=False, command=ROLLOUTD, **settings):
        (tmp_path / "tokens").write_text("# users\n" + "".join(f"{token} {user}\n" for user, token in TOKENS.items()))
        (tmp_path / "tokens").chmod(0o600)
        for user, token in TOKENS.items():
            (tmp_path / user).write_text(f"\ufeff{token}\r\n")
        listen = {"tcp": "127.0.0.1:0", "token_file": str(tmp_path / "tokens"), "admins": ["ops"]}
        daemon = make_daemon(listen=listen | (certify(tmp_path) if tls else {}), **settings).start(command=command)
        daemon.tcp = daemon.status().tcp
        trust = f"&ca_file={tmp_path}/certificate.pem" if tls else ""
        daemon.url = lambda user="ana": f"{daemon.tcp}?token_file={tmp_path / user}{trust}"
        return daemon

    return start_daemon


def record(address, start=0, stop=5, source=0):
    with rolloutd.Writer("s", address) as writer:
        writer.write(numbered(start, stop, source))
        writer.publish()


def dial(daemon):
    return socket.create_connection(("127.0.0.1", int(daemon.tcp.rpartition(":")[2])), 60)


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True])
def test_large_batches_arrive_once_through_a_kill(start, tls):
    daemon = start(tls, max_memory="8MiB")
    daemon.configure(listen={"tcp": daemon.tcp})
    images = np.random.default_rng(0).integers(0, 256, (600, 200, 200), np.uint8)
    with rolloutd.Writer("s", daemon.url()) as writer:
        for first in range(0, 600, 100):
            writer.write({"obs": images[first : first + 100]})
            if first == 200:
                daemon.kill()
                daemon.start(wait=False)
        writer.publish()
    dataset = daemon.dataset("s")
    assert_same(dataset.read(["obs"]), {"obs": images})
    assert [run.user for run in dataset.runs.values()] == ["ana"]
    assert daemon.tcp in cli("status", "--address", daemon.url()).stdout


@pytest.mark.slow
def test_the_files_can_be_named_in_the_environment_and_a_fork_records_too(start, tmp_path):
    daemon = start(tls=True)
    files = {"ROLLOUTD_TOKEN_FILE": str(tmp_path / "ben"), "ROLLOUTD_CA_FILE": str(tmp_path / "certificate.pem")}
    script = "import os, rolloutd; w = rolloutd.Writer('s'); w.append({'x': 0}); w.flush(); "
    script += "child = os.fork(); child and os.wait(); w.append({'x': 2 if child else 1})"
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | files | {"ROLLOUTD_ADDRESS": daemon.tcp}, check=True
    )
    assert daemon.dataset("s").read()["x"].tolist() == [0, 1, 2]


def test_each_mistake_in_connecting_is_named_and_no_token_is_shown(start, tmp_path):
    daemon = start(tls=True)
    (tmp_path / "wrong").write_text("a-token-that-nobody-has")
    (tmp_path / "short").write_text("hunter2")
    other = certify(tmp_path / "other")["tls_certificate"]
    mistakes = {
        daemon.tcp: "needs a token",
        daemon.url("absent"): "cannot read the token file",
        daemon.url("short"): "line 1: expected a token",
        daemon.url("wrong"): "not one of those",
        daemon.url().partition("&")[0]: "needs TLS",
        f"{daemon.url().partition('&')[0]}&ca_file={other}": "not trusted",
        f"{daemon.url().partition('&')[0]}&ca_file=absent": "cannot read certificates",
        daemon.url().replace("127.0.0.1", "localhost"): "not trusted",
    }
    for address, cause in mistakes.items():
        with pytest.raises(rolloutd.AccessError, match=cause) as raised:
            record(address)
        assert not [token for token in ("nobody-has", "hunter2", "secret-") if token in f"{raised.value}{daemon.log}"]
    assert daemon.status().streams == []
    assert daemon.metric("rolloutd_refusals_total", reason="denied") >= 2


def test_a_writer_that_expects_tls_sends_no_token_without(start, tmp_path):
    daemon = start()
    with pytest.raises(rolloutd.AccessError, match="does not speak TLS"):
        record(f"{daemon.url()}&ca_file={certify(tmp_path)['tls_certificate']}")


@pytest.mark.parametrize("address", ["tcp://host", "tcp://:1", "tcp://u:hunter2@host:1", "tcp://host:1?token=hunter2"])
def test_a_malformed_address_is_not_repeated(address):
    with pytest.raises(rolloutd.UsageError, match="tcp://HOST:PORT") as raised:
        rolloutd.Writer("s", address)
    assert "hunter2" not in str(raised.value)


def test_nothing_is_served_before_the_token(start):
    daemon = start()
    for frame in (frames.head(Status()), frames.head(Hello("s", 1)), frames.PREFIX.pack(4 << 20, 0)):
        with dial(daemon) as sock:
            sock.sendall(frames.PREAMBLE + frame)
            (reply,) = frames.ReplyParser().feed(sock.recv(4096))
            assert (reply.reason, reply.closing, sock.recv(1)) == ("denied", True, b"")


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True])
def test_silent_strangers_do_not_keep_writers_out(start, tls):
    daemon = start(tls, limits={"max_connections": 16})
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(dial(daemon)) for _ in range(40)]
        assert strangers[35].recv(1) == b""
        record(daemon.url())
        record(daemon.address, source=1)
    assert_numbered(daemon.dataset("s").read(), {0: 5, 1: 5})


def test_a_client_that_resets_before_its_handshake_leaves_the_daemon_running(start):
    always_sweeping = patched("from rolloutd.server.intake import listener; listener._SWEEP_SECONDS = 0")
    daemon = start(tls=True, command=always_sweeping)
    clients = [dial(daemon) for _ in range(10)]
    wait_for(lambda: daemon.metric("rolloutd_connections") >= 10, "the clients to be accepted")
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitpid(daemon.process.pid, os.WUNTRACED)
    for sock in clients:
        with sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            sock.sendall(b"\x16\x03\x01")
    daemon.process.send_signal(signal.SIGCONT)
    # Whether by a failed handshake or by the sweep.
    wait_for(lambda: daemon.metric("rolloutd_connections") == 0, "their connections to end")
    record(daemon.url())
    assert_numbered(daemon.dataset("s").read(), {0: 5})


def test_a_tls_client_past_the_limit_of_connections_hears_of_it(start):
    daemon = start(tls=True, limits={"max_connections": 4})
    with contextlib.ExitStack() as stack:
        for name in "abcd":
            writer = stack.enter_context(daemon.writer(name))
            writer.write(numbered(0, 1))
            writer.flush()
        wait_for(lambda: "limit of connections" in cli("status", "--address", daemon.url()).stderr, "the refusal")


@pytest.mark.slow
def test_a_reload_ends_a_revoked_token_and_its_writer_goes_on_with_a_new_one(start, tmp_path):
    daemon = start()
    with rolloutd.Writer("s", daemon.url()) as writer:
        writer.write(numbered(0, 5))
        writer.flush()
        (tmp_path / "tokens").write_text("a-new-token-for-ana ana\n")
        daemon.reload()
        wait_for(lambda: "not one of those" in daemon.log, "the writer to be turned away")
        (tmp_path / "ana").write_text("a-new-token-for-ana\n")
        writer.write(numbered(5, 10))
        wait_for(lambda: not writer.unacknowledged, "the writer to be back")
    assert_numbered(daemon.dataset("s").read(), {0: 10})


@pytest.mark.slow
def test_only_its_owner_or_an_administrator_forgets_a_stream(start):
    daemon = start()
    for allowed in ("ana", "ops"):
        record(daemon.url("ana"))
        record(daemon.url("ben"), source=1)
        daemon.configure(listen={"tcp": daemon.tcp})
        daemon.kill()
        daemon.start()
        (daemon.output / "s").rename(daemon.root / allowed)
        assert "belongs to ana" in cli("forget", "s", "--address", daemon.url("ben")).stderr
        assert cli("forget", "s", "--address", daemon.url(allowed)).returncode == 0


@pytest.mark.slow
def test_per_user_keeps_users_apart_and_overrides_match_either_name(start):
    streams = {"s": {"max_num_samples_per_file": 2}, "ben/*": {"format": "json"}}
    daemon = start(output={"per_user": True}, streams=streams)
    record(daemon.url("ana"))
    record(daemon.url("ben"), stop=3, source=1)
    assert [path.suffix for path in daemon.files("ana/s") + daemon.files("ben/s")] == [".parquet"] * 3 + [".json"] * 2
    assert_numbered(daemon.dataset("ana/s").read(), {0: 5})
    assert_numbered(daemon.dataset("ben/s").read(), {1: 3})

    (daemon.output / "ben/s").rename(daemon.root / "moved")
    assert cli("publish", "s", "--address", daemon.url("ben")).returncode == 0
    assert cli("forget", "s", "--address", daemon.url("ben")).returncode == 0
    assert [(stream.name, stream.owner) for stream in daemon.status().streams] == [("ana/s", "ana")]


@pytest.mark.slow
@pytest.mark.parametrize(("before", "name"), [(False, "s"), (True, "ana/s")])
def test_a_writer_stays_with_its_stream_when_per_user_changes(start, before, name):
    daemon = start(output={"per_user": before})
    with rolloutd.Writer("s", daemon.url()) as writer:
        writer.write(numbered(0, 5))
        writer.flush()
        daemon.kill()
        daemon.configure(output={"per_user": not before}, listen={"tcp": daemon.tcp})
        daemon.start()
        writer.write(numbered(5, 10))
        writer.publish()
    assert_numbered(rolloutd.Dataset(daemon.output / name).read(), {0: 10})


def test_nobody_can_speak_as_another_users_producer(start):
    daemon = start()
    with rolloutd.Writer("s", daemon.url("ana")) as writer:
        writer.write(numbered(0, 5))
        writer.flush()
        with pytest.raises(rolloutd.AccessError, match="another user's"):
            ask([daemon.url("ben")], Hello("s", writer.run_id, acknowledged=100), Welcome, 60)
        writer.write(numbered(5, 10))
    assert_numbered(daemon.dataset("s").read(), {0: 10})


@pytest.mark.parametrize(
    ("listen", "cause"),
    [
        ({"tcp": "9734"}, "needs listen.token_file"),
        ({"tcp": "0.0.0.0:9734", "token_file": "t"}, "not on loopback"),
        ({"tcp": "example.com:9734", "token_file": "t"}, "not on loopback"),
        ({"tls_key": "k"}, "go together"),
    ],
)
def test_an_unguarded_listener_is_a_configuration_error(make_daemon, listen, cause):
    result = cli("check-config", make_daemon(listen=listen).config)
    assert (result.returncode, cause in result.stderr, ", line " in result.stderr) == (78, True, True)


@pytest.mark.slow
def test_unusable_token_and_key_files_exit_78(make_daemon, tmp_path):
    (tmp_path / "tokens").write_text(TOKENS["ana"])
    crossed = certify(tmp_path) | {"tls_key": certify(tmp_path / "other")["tls_key"]}
    for listen, cause in (({"token_file": "/dev/null"}, "holds no token"), (crossed, "the certificate's own")):
        daemon = make_daemon(listen={"tcp": "127.0.0.1:0", "token_file": str(tmp_path / "tokens")} | listen)
        assert daemon.start(wait=False).process.wait(60) == 78
        assert cause in daemon.log
