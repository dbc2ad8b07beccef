"""A Debian that boots under systemd-nspawn, with no network but its own loopback."""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.daemons import wait_for

CACHE = Path(__file__).parents[2] / ".tools" / "boot"
_PACKAGES = "systemd,systemd-sysv,dbus,dbus-user-session,libpam-systemd,python3,python3-venv"
_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C.UTF-8"}
# nspawn gets a cgroup and a /run of its own, so that it needs no systemd on the host and disturbs none.
_BOOT = """
echo $$ >"$1/cgroup.procs"
exec unshare --mount sh -ec '
mount -t tmpfs tmpfs /run
mount --bind "$2" /sys/fs/cgroup
exec systemd-nspawn --boot --register=no --keep-unit --private-network --link-journal=no --resolv-conf=off \
    --console=read-only --machine=rolloutd-test --directory="$1"
' boot "$2" "$3"
"""


def _output(*argv):
    result = subprocess.run(argv, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def _cached(name, make):
    """A folder in the cache. `make` fills it under another name, so an interrupted run leaves nothing half made."""
    folder, partial = CACHE / name, CACHE / f"{name}.partial"
    if not folder.exists():
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        make(partial)
        partial.rename(folder)
    return folder


def _digest(*words):
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:8]


def debian_root():
    """This machine's own release of Debian, from the mirror that its apt uses."""
    lines = _output("apt-get", "indextargets", "--format", "$(CODENAME) $(REPO_URI)", "Label: Debian").splitlines()
    sources = [line.split() for line in lines if "-" not in line.split()[0]]
    assert sources, "apt knows no Debian mirror; these tests need a Debian machine on which `apt-get update` has run"
    suite, mirror = sources[0]
    options = ["--variant=minbase", f"--include={_PACKAGES}", suite]
    return _cached(f"{suite}-{_digest(_PACKAGES)}", lambda folder: _output("debootstrap", *options, folder, mirror))


def wheels(root, requirements):
    """What pip needs in the container, where it can reach no index."""
    version = _output("chroot", root, "python3", "--version").split()[1]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--python-version", version]
    name = f"wheels-{_digest(version, *requirements)}"
    return _cached(name, lambda folder: _output(*download, "--dest", folder, *requirements))


def _cgroup_mount():
    mounts = [mount.mountpoint for mount in psutil.disk_partitions(all=True) if mount.fstype == "cgroup2"]
    assert mounts, "these tests need a mounted cgroup2 filesystem"
    return mounts[0]


class Container:
    def __init__(self, root):
        self.root = Path(root)
        self._console = self.root.with_name("console.log")
        own = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
        self._cgroup = Path(_cgroup_mount() + own) / f"rolloutd-test-{os.getpid()}"
        self._nspawn = self._init = None

    def boot(self):
        self._cgroup.mkdir()
        environment = _ENVIRONMENT | {"SYSTEMD_NSPAWN_UNIFIED_HIERARCHY": "1"}
        with open(self._console, "w") as console:
            self._nspawn = psutil.Popen(
                ["sh", "-ec", _BOOT, "boot", self._cgroup, self.root, _cgroup_mount()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )
        self._init = wait_for(self._find_init, "systemd to start")
        wait_for(
            lambda: self.run("systemctl", "is-system-running").stdout.strip() in ("running", "degraded"), "the boot"
        )

    def _find_init(self):
        assert self._nspawn.poll() is None, self._console.read_text()
        try:
            return next((child for child in self._nspawn.children() if child.name() == "systemd"), None)
        except psutil.NoSuchProcess:
            return None  # nspawn's short-lived helper

    def power_off(self):
        """An orderly shutdown, which stops the services."""
        if self._nspawn is not None and self._nspawn.poll() is None:
            self._nspawn.send_signal(signal.SIGTERM)
            try:
                self._nspawn.wait(120)
            except psutil.TimeoutExpired:
                (self._cgroup / "cgroup.kill").write_text("1")
                self._nspawn.wait()
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            os.rmdir(folder)

    def command(self, *argv, user="root"):
        inside = ["nsenter", f"--target={self._init.pid}", "--all", "--root", "--wd"]
        if user != "root":
            inside += ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups", "--reset-env"]
            inside += ["sh", "-c", 'XDG_RUNTIME_DIR=/run/user/$(id -u) exec "$@"', "sh"]
        return [*inside, *map(str, argv)]

    def run(self, *argv, user="root"):
        command = self.command(*argv, user=user)
        return subprocess.run(command, env=_ENVIRONMENT, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    def output(self, *argv, user="root"):
        result = self.run(*argv, user=user)
        assert result.returncode == 0, result.stdout + result.stderr + self.run("journalctl", "-n", "30").stdout
        return result.stdout

    def start(self, *argv, user="root"):
        command = self.command(*argv, user=user)
        return subprocess.Popen(command, env=_ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def path(self, inside):
        """Where the host sees a file on the container's disk."""
        return self.root / inside.lstrip("/")
