"""Processes of other users on the daemon's Unix socket."""

import grp
import os
import pwd
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from rolloutd import names
from tests.support.daemons import ROLLOUTD

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start processes of other users")

GROUP = grp.getgrnam("users").gr_gid
RECORD = [sys.executable, "-c", "import rolloutd, sys; w = rolloutd.Writer('s', sys.argv[1]); w.append({'x': 1})"]


def run_as(user, command, groups=(GROUP,)):
    """It may read everything, since the interpreter may lie in root's home."""
    entry = pwd.getpwnam(user)
    ids = [
        f"--reuid={entry.pw_uid}",
        f"--regid={entry.pw_gid}",
        f"--groups={','.join(map(str, (entry.pw_gid, *groups)))}",
    ]
    caps = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return subprocess.run(["setpriv", *ids, *caps, *command], capture_output=True, text=True, timeout=120)


def start_shared(daemon):
    os.chown(daemon.start().address, -1, GROUP)
    return daemon


def test_the_socket_and_the_spool_are_closed_to_others_whatever_the_umask(make_daemon):
    daemon = make_daemon().start(umask=0)
    assert stat.S_IMODE(os.stat(daemon.address).st_mode) == 0o660
    assert stat.S_IMODE(daemon.spool.stat().st_mode) == 0o700


@pytest.mark.slow
@needs_root
def test_a_denied_writer_is_told_which_group_to_join(make_daemon):
    daemon = start_shared(make_daemon())
    for command in ([*RECORD, daemon.address], [*ROLLOUTD, "status", "--address", daemon.address]):
        assert "`sudo usermod -aG users nobody`" in run_as("nobody", command, groups=()).stderr
    os.chmod(daemon.address, 0o600)
    assert "open to its owner alone" in run_as("nobody", [*RECORD, daemon.address]).stderr


@needs_root
def test_the_group_of_a_closed_folder_is_named_too(make_daemon):
    daemon = make_daemon().start()
    folder = Path(daemon.address).parent
    os.chown(folder, -1, GROUP)
    folder.chmod(0o750)
    script = "import os, sys; from rolloutd import addresses; os.setgroups([]); os.setgid(65534); os.setuid(65534)\n"
    script += "try: addresses.connect(['/nonexistent', sys.argv[1]], 60)\nexcept ConnectionError as error: print(error)"
    result = subprocess.run([sys.executable, "-c", script, daemon.address], capture_output=True, text=True)
    assert "join the group users" in result.stdout


@pytest.mark.slow
@needs_root
def test_users_come_from_the_kernel_and_own_their_streams(make_daemon):
    daemon = start_shared(make_daemon(output={"per_user": True}))
    for user in ("nobody", "daemon"):
        assert run_as(user, ["env", "USER=root", "LOGNAME=root", *RECORD, daemon.address]).returncode == 0
        assert [run.user for run in daemon.dataset(f"{user}/s").runs.values()] == [user]
    daemon.output.rename(daemon.root / "moved")

    def forget(user, stream):
        return run_as(user, [*ROLLOUTD, "forget", stream, "--address", daemon.address])

    assert "belongs to daemon" in forget("nobody", "daemon/s").stderr
    assert forget("nobody", "s").returncode == 0
    daemon.reload(listen={"admins": [f"@{grp.getgrgid(pwd.getpwnam('nobody').pw_gid).gr_name}"]})
    assert forget("nobody", "daemon/s").returncode == 0
    assert daemon.status().streams == []


def test_every_user_name_gives_a_folder_of_its_own():
    users = ["ana", "_apt", "apt", "svc$", "svc_", "CORP\\ana", "CORP/ana", "ana@corp", "..", "é", "ü", "\udcff"]
    streams = [names.check_stream(names.personal(user, "s")) for user in users]
    assert len(set(streams)) == len(users)
    assert {stream.count("/") for stream in streams} == {1}
    assert streams[0] == "ana/s"
