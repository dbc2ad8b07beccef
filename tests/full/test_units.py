"""The units, as far as systemd's tools can judge them with no systemd running."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from rolloutd import addresses
from rolloutd.config import load
from tests.support.daemons import cli
from tests.support.machines import read_unit

REPOSITORY = Path(__file__).parents[2]
FOLDERS = {"system": REPOSITORY / "systemd", "user": REPOSITORY / "systemd/user"}


@pytest.fixture(params=FOLDERS)
def scope(request):
    return request.param


@pytest.fixture
def units(scope, tmp_path):
    """Copies of the service and the socket, with a program where `verify` looks for one."""
    program = tmp_path / ".local/lib/rolloutd/current/rolloutd"
    program.parent.mkdir(parents=True)
    shutil.copy("/bin/true", program)
    copies = [tmp_path / "rolloutd.service", tmp_path / "rolloutd.socket"]
    for copy in copies:
        text = (FOLDERS[scope] / copy.name).read_text()
        copy.write_text(text.replace("/opt/rolloutd/current/rolloutd", str(program)))
    return copies


def verify(scope, units):
    command = ["systemd-analyze", f"--{scope}", "verify", "--recursive-errors=no", *units]
    # A test's own folder is too deep for a socket path.
    with tempfile.TemporaryDirectory(dir="/tmp") as runtime:
        environment = {"PATH": os.environ["PATH"], "HOME": str(units[0].parent), "XDG_RUNTIME_DIR": runtime}
        return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_units_verify(scope, units):
    result = verify(scope, units)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(("index", "key"), [(0, "NoNewPrivileges"), (1, "SocketMode")])
def test_a_misspelt_key_does_not_verify(scope, units, index, key):
    units[index].write_text(units[index].read_text().replace(key, key[:-1]))
    result = verify(scope, units)
    assert result.returncode != 0
    assert key[:-1] in result.stderr


def exposure(unit, *options):
    command = ["systemd-analyze", "security", "--offline=true", *options, unit]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_exposure_is_at_most_two(tmp_path):
    service = FOLDERS["system"] / "rolloutd.service"
    result = exposure(service, "--threshold=20")
    assert result.returncode == 0, result.stdout + result.stderr

    weaker = tmp_path / service.name
    weaker.write_text(service.read_text().replace("CapabilityBoundingSet=\n", ""))
    assert exposure(weaker, "--threshold=20").returncode != 0


def test_the_sandbox_leaves_the_daemon_other_users_and_the_network():
    findings = json.loads(exposure(FOLDERS["system"] / "rolloutd.service", "--json=short").stdout)
    applied = {finding["json_field"]: finding["set"] for finding in findings}
    assert [applied[name] for name in ("PrivateUsers", "PrivateNetwork", "ProcSubset")] == [False] * 3


def test_the_sockets_are_where_writers_look(monkeypatch):
    system = read_unit(FOLDERS["system"] / "rolloutd.socket")
    listen = load(str(REPOSITORY / "config/rolloutd.yaml")).listen
    assert system["ListenStream"] == [addresses.SYSTEM_SOCKET] == [listen.socket]
    assert system["SocketMode"] == [f"{listen.socket_mode:04o}"]

    monkeypatch.setenv("XDG_RUNTIME_DIR", "%t")
    assert read_unit(FOLDERS["user"] / "rolloutd.socket")["ListenStream"] == [addresses.user_socket()]


def test_a_configuration_error_is_not_retried(scope, tmp_path):
    (tmp_path / "bad.yaml").write_text("wokers: 2\n")
    status = cli("serve", "--config", tmp_path / "bad.yaml").returncode
    assert read_unit(FOLDERS[scope] / "rolloutd.service")["RestartPreventExitStatus"] == [str(status)]
