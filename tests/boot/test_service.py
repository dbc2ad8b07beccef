"""The service under a booted systemd. These tests need root, and run by `make test-boot`."""

import shutil
import warnings

import pytest

from tests.boot.services import Service
from tests.support.daemons import wait_for

RELOADED = "rolloutd_config_last_reload_successful"
DROP_INS = "/etc/systemd/system/rolloutd.service.d"

# The first run builds a Debian root.
pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="session")
def earlier(container):
    """The clone that upgrades start from."""
    if container.path("/usr/src/released").exists():
        return "released"
    warnings.warn("the git history lacks the first release, so upgrades start from this tree", stacklevel=1)
    return "new"


@pytest.fixture(scope="session")
def upgraded(container, earlier):
    """The system service, upgraded to this tree while alice was recording."""
    service = Service(container)
    service.install(earlier)
    container.output("usermod", "-aG", "rolloutd", "alice")
    old = service.show("MainPID")
    with service.recording("upgraded") as recording:
        service.install("new")
        recording.flush()
    assert service.show("MainPID") not in (old, "0")
    service.stop()
    return service, recording


@pytest.fixture(scope="session")
def installed_for_bob(container, earlier):
    """A user's service. Its upgrade leaves the earlier daemon running, which the new unit must be able to reload."""
    container.output("loginctl", "enable-linger", "bob")
    wait_for(lambda: container.run("systemctl", "--user", "show-environment", user="bob").returncode == 0, "a manager")
    service = Service(container, "bob")
    service.install(earlier)
    service.install("new", "--no-start")
    with service.logs("reloaded the settings"):
        assert service.succeeds("reload")
    service.configure(metrics={"listen": service.metrics})
    return service


def running(service):
    """Starts the service, and afterwards stops it and undoes the test's changes."""
    settings = service.config.read_text()
    service.restart()
    yield service
    service.stop()
    service.config.write_text(settings)
    if service.container.path(DROP_INS).exists():
        shutil.rmtree(service.container.path(DROP_INS))
        service.systemctl("daemon-reload")
    assert "Traceback" not in service.journal()


@pytest.fixture
def system(upgraded):
    yield from running(upgraded[0])


@pytest.fixture
def user(installed_for_bob):
    yield from running(installed_for_bob)


@pytest.fixture(params=["system", "user"])
def service(request):
    return request.getfixturevalue(request.param)


def edit_unit(service, *lines):
    service.container.path(DROP_INS).mkdir()
    service.container.path(f"{DROP_INS}/test.conf").write_text("\n".join(["[Service]", *lines, ""]))
    service.systemctl("daemon-reload")


def test_an_upgrade_under_load_loses_and_doubles_nothing(upgraded):
    service, recording = upgraded
    service.assert_published_once("upgraded", recording)


def test_only_the_group_records_and_reads(system):
    with system.recording("shared"):
        pass
    run = system.container.run
    assert run("rolloutd", "publish", user="alice").returncode == 0
    assert run("rolloutd", "verify", f"{system.data}/shared", user="alice").returncode == 0
    assert run("rolloutd", "status", "--address", "/run/rolloutd/rolloutd.sock", user="bob").returncode == 1
    for user, folder in (("bob", system.data), ("alice", "/var/lib/rolloutd/spool"), ("alice", "/etc/rolloutd")):
        assert "Permission denied" in run("ls", folder, user=user).stderr


def test_rows_are_published_once_through_a_reload_a_kill_a_restart_and_a_stop(service):
    with service.recording("eventful") as recording:
        service.configure(output={"max_num_samples_per_file": 70})
        service.systemctl("reload", "rolloutd.service")
        wait_for(lambda: list(service.container.path(service.data).glob("eventful/*.parquet")), "a small file")
        recording.flush()
        service.systemctl("kill", "--signal=SIGKILL", "rolloutd.service")
        wait_for(lambda: service.show("NRestarts") == "1", "systemd to restart the daemon")
        recording.flush()
        service.restart()
        recording.flush()
    service.stop()
    assert (service.show("ActiveState"), service.show("Result")) == ("inactive", "success")
    service.assert_published_once("eventful", recording)


@pytest.mark.parametrize(
    ("output", "cause"),
    [({"fromat": "json"}, "unknown setting output.fromat"), ({"path": "/usr/rollouts"}, "cannot publish to")],
    ids=["a bad file", "a file that only the daemon can refuse"],
)
def test_a_failed_reload_fails_the_command_and_shows_in_the_metrics(service, output, cause):
    good, pid = service.config.read_text(), service.show("MainPID")
    service.configure(output=output)
    with service.logs(cause):
        assert not service.succeeds("reload")
    assert service.metric(RELOADED) == 0
    assert (service.show("ActiveState"), service.show("StatusText")) == ("active", "serving; the last reload failed")

    service.config.write_text(good)
    assert service.succeeds("reload")
    assert (service.metric(RELOADED), service.show("MainPID")) == (1, pid)


@pytest.mark.parametrize(
    ("setting", "changes"),
    [
        ("output.path", {"output": {"path": "/tmp/rollouts"}}),
        ("spool.path", {"spool": {"path": "/var/tmp/spool"}}),
        ("streams.s.path", {"streams": {"s": {"path": "/var/lib/rolloutd/link/rollouts"}}}),
    ],
)
def test_a_path_in_the_private_tmp_is_refused_at_a_reload_and_at_a_start(system, setting, changes):
    system.container.output("ln", "-sfn", "/var/tmp", "/var/lib/rolloutd/link")
    system.configure(**changes)
    with system.logs(f"keeps its settings: {setting} ("):
        assert not system.succeeds("reload")
    assert system.metric(RELOADED) == 0
    with system.logs("is in this service's private"):
        assert not system.succeeds("restart")
    assert (system.show("ExecMainStatus"), system.show("NRestarts")) == ("78", "0")


@pytest.mark.parametrize(
    ("lines", "folder"),
    [
        (["BindPaths=/var/tmp/bound"], "/var/tmp/bound"),
        (["PrivateTmp=no", "ReadWritePaths=/var/tmp/open"], "/var/tmp/open"),
        (["ReadWritePaths=/srv/rollouts"], "/srv/rollouts"),
        (["ProtectHome=tmpfs", "BindPaths=/home/rollouts"], "/home/rollouts"),
    ],
    ids=["a bound folder", "no private tmp", "another folder", "under home"],
)
def test_an_edited_unit_may_publish_elsewhere(system, lines, folder):
    system.container.output("install", "-d", "-o", "rolloutd", "-g", "rolloutd", "-m", "0750", folder)
    edit_unit(system, *lines)
    system.configure(output={"path": folder})
    system.restart()
    assert system.succeeds("reload")
    stream = folder[1:].replace("/", "-")
    with system.recording(stream) as recording:
        pass
    system.stop()
    system.assert_published_once(stream, recording, folder)


def test_an_upgrade_stops_before_its_restart_would_empty_the_private_tmp(system):
    pid = system.show("MainPID")
    system.configure(output={"path": "/tmp/rollouts"})
    result = system.container.run("/usr/src/new/deploy/install.sh")
    assert (result.returncode, "is in this service's private /tmp" in result.stderr) == (1, True)
    assert system.show("MainPID") == pid


def test_a_release_that_does_not_start_gives_way_to_the_one_before(system):
    system.container.output("cp", "-R", "/usr/src/new", "/usr/src/broken")
    unit = system.container.path("/usr/src/broken/systemd/rolloutd.service")
    unit.write_text(unit.read_text().replace(" serve ", " serve --workers-misspelt "))
    with system.recording("rolled-back") as recording:
        result = system.container.run("/usr/src/broken/deploy/install.sh")
        assert (result.returncode, "the one before it runs again" in result.stderr) == (1, True), result.stderr
        recording.flush()
    system.stop()
    system.assert_published_once("rolled-back", recording)


def test_the_user_service_may_publish_to_tmp(user):
    user.configure(output={"path": "/var/tmp/bob"})
    assert user.succeeds("reload")
    with user.recording("s") as recording:
        pass
    user.stop()
    user.assert_published_once("s", recording, "/var/tmp/bob")


def test_files_in_shared_memory_outlast_a_stop(system):
    """`RemoveIPC` would delete them."""
    system.configure(output={"path": "/dev/shm/rollouts"})
    assert system.succeeds("reload")
    with system.recording("s") as recording:
        pass
    system.stop()
    system.container.output("cp", "-R", "/dev/shm/rollouts", "/srv/copied")
    system.assert_published_once("s", recording, "/srv/copied")


def test_the_watchdog_replaces_a_frozen_daemon(system):
    edit_unit(system, "WatchdogSec=5s")
    system.restart()
    with system.recording("frozen") as recording:
        system.systemctl("kill", "--signal=SIGSTOP", "rolloutd.service")
        wait_for(lambda: system.show("NRestarts") != "0", "the watchdog")
        recording.flush()
    system.stop()
    system.assert_published_once("frozen", recording)


def test_a_shutdown_publishes_the_open_files_and_a_boot_starts_the_service(system):
    with system.recording("rebooted") as recording:
        pass
    system.container.power_off()
    system.assert_published_once("rebooted", recording)
    system.container.boot()
    assert system.show("ActiveState") == "active"


def test_an_uninstall_publishes_the_open_files_and_keeps_them(system):
    with system.recording("uninstalled") as recording:
        pass
    system.install("new", "--uninstall")
    assert system.show("LoadState") == "not-found"
    system.assert_published_once("uninstalled", recording)
    system.install("new")
