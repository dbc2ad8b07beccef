"""deploy/install.sh under staging roots, and in a temporary home with a stand-in for systemctl."""

import contextlib
import os
import shlex
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from rolloutd.config import load
from tests.support.machines import QUICK_PIP, Machine, as_user, needs_root, quick_python, read_unit

REPOSITORY = Path(__file__).parents[2]
UNITS = "usr/local/lib/systemd/system"
PYTHON = "/opt/rolloutd/current/venv/bin/python"
WRITE = """
import numpy, rolloutd
with rolloutd.Writer("s") as writer:
    writer.write({"x": numpy.arange(5)})
    writer.publish()
print(rolloutd.Dataset("/var/lib/rolloutd/data/s").read()["x"].tolist())
"""

pytestmark = pytest.mark.timeout(600)


class Installer:
    """A copy of the clone, which a test may change."""

    def __init__(self, folder, *options, **environment):
        self.clone = folder / "a clone"
        for name in ("config", "daemon", "deploy", "docs", "systemd"):
            shutil.copytree(REPOSITORY / name, self.clone / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(REPOSITORY / name, self.clone)
        self.options = options
        self.environment = os.environ | environment

    def run(self, *options, status=0, **environment):
        command = [self.clone / "deploy/install.sh", *self.options, *options]
        # A strict umask, as sudo passes on, must not close the install to its users.
        result = subprocess.run(
            command, env=self.environment | environment, umask=0o077, capture_output=True, text=True
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    def edit(self, name, old, new):
        text = (self.clone / name).read_text()
        assert old in text
        (self.clone / name).write_text(text.replace(old, new))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def activate(machine):
    """Start the service as its units say: their socket, command, user and umask."""
    service, socket = (read_unit(machine.root / UNITS / f"rolloutd.{kind}") for kind in ("service", "socket"))
    (path,), (user,), (group,) = socket["ListenStream"], service["User"], service["Group"]
    machine.output("install", "-d", os.path.dirname(path))
    daemon = machine.start(
        *("systemd-socket-activate", "--listen", path),
        *("setpriv", f"--reuid={user}", f"--regid={group}", "--init-groups", "--no-new-privs"),
        *shlex.split(service["ExecStart"][0]),
        umask=int(service["UMask"][0], 8),
    )
    machine.wait_for((machine.root / path[1:]).exists, "the socket")
    machine.output("chown", f"{socket['SocketUser'][0]}:{socket['SocketGroup'][0]}", path)
    machine.output("chmod", socket["SocketMode"][0], path)
    return daemon


def reload(machine, daemon):
    service = read_unit(machine.root / UNITS / "rolloutd.service")
    for line in service["ExecReload"]:
        argv = shlex.split(line.replace("$MAINPID", str(daemon.pid)))
        result = machine.run("setpriv", "--reuid=rolloutd", "--regid=rolloutd", "--init-groups", *argv)
        assert (result.returncode, result.stderr) == (0, "")


def assert_the_group_records_and_reads_and_no_more(machine):
    member, outsider = as_user(4001, 4001, "rolloutd"), as_user(4002, 4002)
    assert machine.output(*member, PYTHON, "-c", WRITE) == "[0, 1, 2, 3, 4]\n"
    for user, command in [
        (member, "ls /var/lib/rolloutd/spool"),
        (member, "cat /etc/rolloutd/rolloutd.yaml"),
        (member, "cat /etc/rolloutd/environment"),
        (member, "touch /var/lib/rolloutd/data/s/mine"),
        (outsider, "ls /var/lib/rolloutd/data"),
    ]:
        assert "Permission denied" in machine.run(*user, *command.split()).stderr, command
    assert machine.run(*outsider, "test", "-w", "/run/rolloutd/rolloutd.sock").returncode == 1


@needs_root
def test_a_system_service_from_install_to_uninstall(tmp_path):
    root = tmp_path / "root"
    installer = Installer(tmp_path, "--root", root)
    installer.run(PIP_COMPILE="0")
    enabled = sorted(path.name for path in root.glob("etc/systemd/system/*.wants/*"))
    assert enabled == ["rolloutd.service", "rolloutd.socket"]
    verify = ["systemd-analyze", "verify", "--recursive-errors=no", f"--root={root}", "rolloutd.socket"]
    assert subprocess.run(verify).returncode == 0

    config = root / "etc/rolloutd/rolloutd.yaml"
    with contextlib.closing(Machine(root)) as machine:
        daemon = activate(machine)
        assert_the_group_records_and_reads_and_no_more(machine)
        config.write_text(edited := config.read_text().replace("per_file: 100000", "per_file: 2"))
        reload(machine, daemon)
        machine.wait_for(lambda: "reloaded" in machine.log, "the reload")

        first = (root / "opt/rolloutd/current").resolve()
        installer.run("--python", quick_python(tmp_path), **QUICK_PIP)
        assert (root / "opt/rolloutd/current").resolve() != first
        assert config.read_text() == edited
        # The running daemon still has its own release to import from.
        machine.output(Path("/", first.relative_to(root), "venv/bin/python"), "-c", WRITE)
        daemon.terminate()
        assert daemon.wait(60) == 0
        assert "Traceback" not in machine.log
    assert len(list(root.glob("var/lib/rolloutd/data/s/*.parquet"))) == 1 + 3

    kept = contents(root / "var") | contents(root / "etc/rolloutd")
    installer.run("--uninstall")
    assert contents(root / "var") | contents(root / "etc/rolloutd") == kept
    assert [path for top in ("opt", "usr", "etc/systemd") for path in (root / top).rglob("*rolloutd*")] == []
    assert "not installed" in installer.run("--uninstall")


@needs_root
def test_a_python_that_the_sandbox_hides_is_refused(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\ncase "$2" in *base_prefix*) echo /home/someone/conda ;; esac\n')
    python.chmod(0o755)
    output = Installer(tmp_path, "--root", tmp_path / "root").run("--python", python, status=1)
    assert "hides the Python in /home/someone/conda" in output


class Home(Installer):
    """Its systemctl only takes notes, and fails to start a release whose unit says `Broken`."""

    def __init__(self, folder):
        home, tools = folder / "a home", folder / "bin"
        self.prefix, self.config = home / ".local/lib/rolloutd", home / ".config/rolloutd/rolloutd.yaml"
        self.unit, self.launcher = home / ".config/systemd/user/rolloutd.service", home / ".local/bin/rolloutd"
        self.python, self._calls = quick_python(folder), folder / "calls"
        tools.mkdir()
        (tools / "systemctl").write_text(f"""#!/bin/sh
echo "$*" >>"{self._calls}"
case $2 in is-failed) exit 1 ;; restart) ! grep -q Broken "{self.unit}" ;; esac
""")
        (tools / "systemctl").chmod(0o755)
        places = {"HOME": str(home), "XDG_CONFIG_HOME": "", "PATH": f"{tools}:{os.environ['PATH']}"}
        super().__init__(folder, "--user", **places, **QUICK_PIP)

    @property
    def release(self):
        return (self.prefix / "current").resolve()

    @property
    def releases(self):
        return set(self.prefix.glob("releases/*"))

    def calls(self):
        """What systemctl was told to change, since the last look."""
        lines = self._calls.read_text().splitlines()
        self._calls.unlink()
        assert all(line.startswith("--user ") for line in lines)
        calls = [line.removeprefix("--user ").removeprefix("--quiet ") for line in lines]
        return [call for call in calls if not call.startswith(("show-", "is-"))]


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)


def test_a_user_service_from_install_to_uninstall(home, monkeypatch):
    started = ["daemon-reload", "enable rolloutd.service", "restart rolloutd.service"]
    home.run("--python", home.python, "--extras", "s3")
    assert home.calls() == started
    assert stat.S_IMODE(home.config.parent.stat().st_mode) == 0o700
    assert subprocess.run([home.launcher, "check-config", "--quiet", home.config]).returncode == 0
    monkeypatch.setenv("HOME", "/a/home")
    assert load(str(home.config)).output.path == "/a/home/rollouts"

    # A file that nobody has edited follows the release, and the options are remembered.
    home.edit("deploy/config/user.yaml", "~/rollouts", "~/second")
    home.run()
    assert home.calls() == started
    assert "~/second" in home.config.read_text()
    assert (home.release / "options/extras").read_text() == "s3\n"
    second = home.release

    home.config.write_text(edited := "output: {path: '${PLACE}'}\n")
    home.config.with_name("environment").write_text('# Mine.\n PLACE = "/srv/$(not run)" \n')
    home.edit("deploy/config/user.yaml", "~/second", "~/third")
    assert "Kept your" in home.run()
    assert home.config.read_text() == edited
    assert "~/third" in home.config.with_name("rolloutd.yaml.new").read_text()
    assert home.releases == {second, home.release}

    home.calls()
    home.run("--uninstall")
    assert home.calls() == ["stop rolloutd.socket rolloutd.service", "disable rolloutd.service", "daemon-reload"]
    assert not any(map(os.path.lexists, (home.prefix, home.unit, home.launcher)))
    assert home.config.read_text() == edited


def test_a_failed_upgrade_leaves_the_old_release_running(home):
    home.run("--python", home.python)
    release, default = home.release, home.config.read_text()
    home.calls()

    home.config.write_text("wokers: 2\n")
    assert "wokers" in home.run(status=1)
    assert (home.releases, home.calls()) == ({release}, [])
    home.config.write_text(default)

    home.edit("systemd/user/rolloutd.service", "Description=", "Description=Broken ")
    home.edit("deploy/config/user.yaml", "~/rollouts", "~/newer")
    assert "the one before it runs again" in home.run(status=1)
    assert home.calls()[-3:] == ["restart rolloutd.service", "daemon-reload", "restart rolloutd.service"]
    assert (home.release, home.config.read_text()) == (release, default)

    releases = home.releases
    home.edit("pyproject.toml", '"hatchling.build"', '"missing.build"')
    assert "pip could not install" in home.run(status=1)
    assert (home.release, home.releases, home.calls()) == (release, releases, [])


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--extras", "s3,s4"], 2, "no extra 's4'; choose from s3, gcs, azure"),
        (["--python", "/bin/false"], 1, "/bin/false is not Python 3.11"),
        (["--root", ""], 2, "--root needs a folder"),
        (["--root=", "--uninstall"], 2, "--root needs a folder"),
        (["--unistall"], 2, "unknown option --unistall"),
    ],
)
def test_a_bad_option_installs_nothing(home, options, status, message):
    assert message in home.run(*options, status=status)
    assert not home.prefix.exists()


def test_a_command_from_another_install_is_not_replaced(home):
    home.launcher.parent.mkdir(parents=True)
    home.launcher.write_text("pip's")
    assert "belongs to another install" in home.run(status=1)
    assert home.launcher.read_text() == "pip's"


def test_the_scripts_pass_shellcheck():
    assert subprocess.run(["shellcheck", "deploy/install.sh", ".ci/run"], cwd=REPOSITORY).returncode == 0
