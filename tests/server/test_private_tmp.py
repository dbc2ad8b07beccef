"""Paths in a service's private /tmp. These mounts imitate systemd's, and tests/boot has the real ones."""

import os
import subprocess

import pytest

from tests.support.daemons import ROLLOUTD
from tests.support.samples import assert_numbered, numbered

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="it mounts folders")

REFUSAL = "is in this service's private /var/tmp (PrivateTmp)"
PRIVATE = 'mount --bind "$0/systemd-private-0123-rolloutd.service-AbCdEf/tmp" /var/tmp'


@pytest.fixture
def mounted(tmp_path):
    """Gives the `rolloutd` command in a mount namespace of its own, after a shell script has run there."""
    (tmp_path / "systemd-private-0123-rolloutd.service-AbCdEf/tmp/kept").mkdir(parents=True)
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("/var/tmp/absent")
    return lambda script: ["unshare", "--mount", "sh", "-ec", f'{script}; exec "$@"', tmp_path, *ROLLOUTD]


def run(*argv):
    return subprocess.run(argv, capture_output=True, text=True, timeout=120)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "path", "is_refused"),
    [
        (PRIVATE, "/var/tmp", True),
        (PRIVATE, "{folder}/link/data", True),
        (PRIVATE, "simplecache::file:///var/tmp/data", True),
        (PRIVATE, "/var/tmpfiles", False),
        (PRIVATE, "s3://bucket/var/tmp", False),
        (f'{PRIVATE}; mount --bind "$0/real" /var/tmp/kept', "/var/tmp/kept/data", False),
        (f'{PRIVATE}; mount --bind "$0/real" /var/tmp', "/var/tmp/data", False),
        (f'{PRIVATE}; ln -s "$0/real" /var/tmp/out', "/var/tmp/out/data", False),
        ("mount -t tmpfs -o mode=0700 tmpfs /var/tmp", "/var/tmp/data", True),
        ("mount -t tmpfs -o mode=1777 tmpfs /var/tmp", "/var/tmp/data", False),
    ],
    ids=[
        *("the folder itself", "a link into it", "a chain of drivers", "a longer name", "a bucket", "BindPaths"),
        *("a mount over it", "a link out of it", "disconnected", "a shared tmpfs"),
    ],
)
def test_check_config_goes_by_the_mounts(make_daemon, mounted, tmp_path, script, path, is_refused):
    daemon = make_daemon(output={"path": path.format(folder=tmp_path)})
    result = run(*mounted(script), "check-config", daemon.config)
    assert (result.returncode, REFUSAL in result.stderr) == ((78, True) if is_refused else (0, False)), result.stderr


SETTINGS = {
    "output.path": {"output": {"path": "/var/tmp/data"}},
    "spool.path": {"spool": {"path": "/var/tmp/spool"}},
    "streams.ALE/*.path": {"streams": {"ALE/*": {"path": "/var/tmp/data"}}},
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_start_is_refused_with_the_reason_and_the_way_out(make_daemon, mounted, setting):
    daemon = make_daemon(**SETTINGS[setting]).start(wait=False, command=mounted(PRIVATE))
    assert daemon.process.wait(60) == 78
    assert [text for text in (f"{setting} (/var/tmp/", REFUSAL, "BindPaths=") if text not in daemon.log] == []


def test_a_reload_is_refused_and_the_old_path_stays(make_daemon, mounted):
    daemon = make_daemon().start(command=mounted(PRIVATE))
    good = daemon.settings
    for setting, changes in SETTINGS.items():
        said = daemon.reload(**changes)
        assert f"as they were: {setting} (/var/tmp/" in said
        daemon.settings = good
    assert daemon.metric("rolloutd_config_last_reload_successful") == 0
    with daemon.writer("s") as writer:
        writer.write(numbered(0, 5))
    assert_numbered(daemon.dataset("s").read(), {0: 5})


def test_run_only_warns(mounted, tmp_path):
    result = run(*mounted(PRIVATE), "run", "--spool", tmp_path / "spool", "--output", "/var/tmp/data", "--", "true")
    assert (result.returncode, result.stderr.count(REFUSAL)) == (0, 1), result.stderr
