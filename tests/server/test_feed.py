"""The daemon's side of live reading: who may subscribe, and that no subscriber costs the writers anything."""

import os
import pwd
import signal
import struct
import subprocess
import sys

import numpy as np
import psutil
import pytest

import rolloutd
from rolloutd.server.feed.permissions import Credentials
from tests.server.test_tcp import certify
from tests.server.test_users import GROUP, RECORD, needs_root, run_as, start_shared
from tests.support import raw_client as raw
from tests.support.daemons import cli, wait_for

# It asks the daemon directly, since a `Dataset` of a closed folder would fail before that.
SUBSCRIBE = [
    *(sys.executable, "-c"),
    "import sys; from rolloutd.client.subscription import Subscription, Subscribe\n"
    "print(Subscription(sys.argv[1], Subscribe(sys.argv[2])).answer.stream)",
]


def follow(daemon, stream="s", live=None, **options):
    dataset = rolloutd.Dataset(daemon.output / stream, allow_empty=True)
    return dataset.follow(live=live or daemon.address, timeout=0, **options)


def noise(start, rows=256):
    """A megabyte that does not compress."""
    return {"index": np.arange(start, start + rows), "x": np.random.default_rng(start).random((rows, 512))}


def indexes(follower):
    return [index for batch in follower for index in batch["index"].tolist()]


@pytest.mark.slow
def test_stalled_subscribers_hold_no_writer_segment_or_memory_and_catch_up_from_files(make_daemon):
    settings = {"spool": {"max_size": "32MiB"}, "max_memory": "32MiB", "output": {"max_num_samples_per_file": 1000}}
    daemon = make_daemon(**settings).start()
    stalled, prompt, given = [follow(daemon, columns="index") for _ in range(4)], follow(daemon, poll=3600), []
    with daemon.writer("s") as writer:
        for start in range(0, 100 * 256, 256):
            writer.write(noise(start))
            writer.flush()
            given += indexes(prompt)
        writer.publish()
    assert given == list(range(100 * 256))
    wait_for(lambda: not list(daemon.spool.rglob("*.seg")), "the segments to go")
    held = [os.readlink(entry) for entry in os.scandir(f"/proc/{daemon.process.pid}/fd")]
    assert not [path for path in held if ".seg" in path]
    assert psutil.Process(daemon.process.pid).memory_info().rss < 250 << 20
    assert [indexes(follower) for follower in stalled] == [given] * 4


@pytest.mark.slow
def test_status_and_metrics_show_subscribers_and_their_lag(make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("s") as writer, follow(daemon) as follower:
        for start in range(0, 32 * 256, 256):
            writer.write(noise(start))
            writer.flush()
        assert daemon.metric("rolloutd_subscribers", stream="s") == daemon.stream("s")["subscribers"] == 1
        assert 0 < daemon.metric("rolloutd_subscriber_lag_samples", stream="s") <= 32 * 256
        assert "s: 1 subscriber, at most " in cli("status", "--address", daemon.address).stdout
        writer.publish()
        wait_for(lambda: not list(daemon.spool.rglob("*.seg")), "the segments to go")
        assert len(indexes(follower)) == 32 * 256
        assert daemon.stream("s")["subscriber_lag"] == 0
        assert daemon.metric("rolloutd_subscriber_overruns_total", stream="s") == 1
    wait_for(lambda: daemon.stream("s")["subscribers"] == 0, "the subscriber to be gone")


@pytest.mark.slow
def test_a_stalled_subscriber_does_not_delay_a_shutdown(make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("s") as writer, follow(daemon) as follower:
        writer.write(noise(0, 8192))
        writer.close()
        assert daemon.stop(signal.SIGTERM) == 0
        with pytest.warns(rolloutd.DatasetWarning, match="no daemon answers"):
            assert indexes(follower) == list(range(8192))


def test_a_subscriber_makes_no_stream(daemon, stream):
    with follow(daemon, stream) as follower:
        assert (list(follower), daemon.stream(stream)) == ([], {})


@pytest.mark.slow
def test_a_damaged_batch_is_told_of_and_the_rest_come(make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("s") as writer:
        for start in (0, 256, 512):
            writer.write(noise(start))
            writer.flush()
    (segment,) = daemon.spool.rglob("*.seg")
    with segment.open("r+b") as file:
        file.seek(segment.stat().st_size // 2)
        file.write(b"damage")
    with pytest.warns(rolloutd.DatasetWarning, match="256 rows of stream 's' are damaged"):
        assert indexes(follow(daemon)) == [*range(256), *range(512, 768)]


@pytest.mark.parametrize(
    "requests",
    [
        [{"type": "catchup"}],
        [{"type": "subscribe", "folder": "/\0"}],
        [{"type": "subscribe", "folder": "/", "stream": "../x"}],
        [{"type": "subscribe", "folder": "{folder}", "table": "../x"}],
        [{"type": "subscribe", "folder": "{folder}", "have": {"a": [1, "b"]}}],
        [{"type": "subscribe", "folder": "{folder}"}] * 2,
        [{"type": "subscribe", "folder": "{folder}"}, {"type": "hello", "stream": "s", "producer": 1}],
    ],
    ids=str,
)
def test_wrong_requests_end_the_connection_with_a_refusal(daemon, stream, requests):
    folder = str(daemon.output / stream)
    frames = [raw.frame({k: folder if v == "{folder}" else v for k, v in request.items()}) for request in requests]
    with raw.RawClient(daemon.address) as client:
        client.send(b"".join(frames))
        last = list(iter(client.receive, None))[-1]
    assert (last["type"], last["closing"]) == ("refused", True)


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_over_tcp_it_takes_a_token_that_is_marked_for_reading(make_daemon, tmp_path, tls):
    grants = {"writes": "ana", "named-read": "read", "reads": "ana read", "other": "ben read", "all": "ops read"}
    for name in grants:
        (tmp_path / name).write_text(f"secret-token-that-{name}")
    (tokens := tmp_path / "tokens").write_text("".join(f"secret-token-that-{n} {g}\n" for n, g in grants.items()))
    listen = {"tcp": "127.0.0.1:0", "token_file": str(tokens), "admins": ["ana", "ben"], "readers": ["ops", "read"]}
    daemon = make_daemon(listen=listen | (certify(tmp_path) if tls else {}), output={"per_user": True}).start()
    trust = f"&ca_file={tmp_path}/certificate.pem" if tls else ""
    urls = {name: f"{daemon.status().tcp}?token_file={tmp_path / name}{trust}" for name in grants}
    with rolloutd.Writer("s", urls["writes"]) as writer:
        writer.write(noise(0, 2000))
    for name, reason in [("writes", "may only write"), ("named-read", "may only write"), ("other", "per_user")]:
        with pytest.raises(rolloutd.AccessError, match=reason):
            follow(daemon, "ana/s", urls[name])
    reader = follow(daemon, "ana/s", urls["reads"])
    assert indexes(reader) == indexes(follow(daemon, "ana/s", urls["all"])) == list(range(2000))

    tokens.write_text("secret-token-that-reads ana\n")
    daemon.reload()
    wait_for(lambda: not daemon.stream("ana/s")["subscribers"], "the subscriber to be dropped")
    with pytest.raises(rolloutd.AccessError, match="may only write"):
        list(reader)


@pytest.fixture
def open_folder(tmp_path_factory):
    """pytest's own folders are closed to other users."""
    folder = subprocess.check_output(["mktemp", "-d", "/tmp/rolloutd-test-XXXXXX"], text=True).strip()
    os.chmod(folder, 0o755)
    yield folder
    subprocess.run(["rm", "-r", folder], check=True)


@pytest.mark.slow
@needs_root
def test_on_the_socket_a_user_may_subscribe_only_where_they_may_read_the_files(make_daemon, open_folder):
    daemon = start_shared(make_daemon(output={"path": open_folder, "per_user": True}, listen={"admins": ["daemon"]}))

    def subscribe(user, groups=(GROUP,)):
        done = run_as(user, [*SUBSCRIBE, daemon.address, f"{open_folder}/nobody/s"], groups)
        return done.stdout.strip() or done.stderr.splitlines()[-1]

    assert run_as("nobody", [*RECORD, daemon.address]).returncode == 0
    assert subscribe("daemon") == "nobody/s"
    daemon.publish()
    os.chown(f"{open_folder}/nobody", pwd.getpwnam("nobody").pw_uid, 4321)
    os.chmod(f"{open_folder}/nobody", 0o750)
    assert f"AccessError: the daemon at {daemon.address} gives no live rows: user daemon may not" in subscribe("daemon")
    assert subscribe("nobody") == subscribe("daemon", (GROUP, 4321)) == "nobody/s"
    daemon.files("nobody/s")[0].chmod(0o600)
    assert "no right to read the files in" in subscribe("nobody")
    daemon.reload(listen={"readers": ["nobody"]})
    assert subscribe("nobody") == "nobody/s"


@pytest.mark.slow
@needs_root
def test_a_private_umask_closes_a_stream_before_it_has_a_file(make_daemon, open_folder):
    daemon = make_daemon(output={"path": open_folder}).start(umask=0o077)
    os.chown(daemon.address, -1, GROUP)
    assert "no right to read" in run_as("nobody", [*SUBSCRIBE, daemon.address, f"{open_folder}/s"]).stderr


@pytest.mark.slow
@needs_root
def test_an_object_stores_readers_must_be_named(make_daemon):
    daemon = start_shared(make_daemon(output={"path": "memory://bucket"}))
    assert "listen.readers" in run_as("nobody", [*SUBSCRIBE, daemon.address, "memory://bucket/s"]).stderr
    daemon.reload(listen={"readers": ["@nogroup"]})
    assert run_as("nobody", [*SUBSCRIBE, daemon.address, "memory://bucket/s"]).stdout == "s\n"


@needs_root
def test_the_verdict_on_modes_and_acls_is_the_kernels(open_folder):
    os.mkdir(folder := f"{open_folder}/s")
    open(file := f"{folder}/f", "w").close()
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(150):
        for path in (open_folder, folder, file):
            owner, user, group, named, mask, other = rng.choice([7, 7, 7, 5, 4, 1, 0], 6).tolist()
            os.chown(path, *rng.choice([0, 1001, 1002], 2).tolist())
            extended = [(2, user, rng.choice([1001, 1002])), (8, named, rng.choice([1001, 1002])), (16, mask, 0)]
            entries = sorted([(1, owner, 0), (4, group, 0), (32, other, 0), *extended * int(rng.integers(2))])
            acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
            os.setxattr(path, "system.posix_acl_access", acl)
        command = ["sh", "-c", 'ls "$1" && cat "$2"', "-", folder, file]
        can = subprocess.run(command, user=1001, group=1001, extra_groups=[], capture_output=True).returncode == 0
        verdicts.append(can)
        assert (Credentials(1001, frozenset([1001])).first_closed(folder, "f") is None) == can
    assert 10 < sum(verdicts) < 140


def test_a_writer_goes_on_when_a_subscriber_is_killed_in_mid_batch(daemon, stream):
    with daemon.writer(stream) as writer:
        follower = follow(daemon, stream)
        writer.write(noise(0, 4096))
        writer.flush()
        follower.close()
        writer.write(noise(4096, 1))
    wait_for(lambda: not daemon.stream(stream)["subscribers"], "the subscriber to be gone")
    assert indexes(follower) == list(range(4097))
