"""A staging root, seen as / by processes in mount and network namespaces of their own."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from tests.support.daemons import wait_for

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it gives files to other users, and runs as them")

_FOLDERS = ("etc", "opt", "run", "var/lib")
_HOLD = """
import fcntl, socket, struct, subprocess, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
for folder in sys.argv[2:]:
    subprocess.run(["mount", "--no-mtab", "--bind", f"{sys.argv[1]}/{folder}", f"/{folder}"], check=True)
print("ready", flush=True)
sys.stdin.read()
"""
_ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C.UTF-8"}


class Machine:
    """The real /etc, /opt, /run and /var/lib, and all of the network but its own loopback, are out of its reach."""

    def __init__(self, root):
        self.root = Path(root)
        for folder in _FOLDERS:
            (self.root / folder).mkdir(parents=True, exist_ok=True)
        hold = ["unshare", "--mount", "--net", sys.executable, "-c", _HOLD, self.root, *_FOLDERS]
        self._holder = subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"ready\n"
        self._processes = []
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed with the machine)

    def _inside(self, argv):
        return ["nsenter", f"--target={self._holder.pid}", "--mount", "--net", *map(str, argv)]

    def run(self, *argv):
        return subprocess.run(self._inside(argv), env=_ENVIRONMENT, capture_output=True, text=True, timeout=120)

    def output(self, *argv):
        result = self.run(*argv)
        assert result.returncode == 0, result.stdout + result.stderr + self.log
        return result.stdout

    def start(self, *argv, env=None, **popen):
        process = subprocess.Popen(self._inside(argv), env=_ENVIRONMENT | (env or {}), stderr=self._log, **popen)
        self._processes.append(process)
        return process

    def wait_for(self, condition, what):
        """Fails at once if the process that was started last has ended."""

        def check():
            assert self._processes[-1].poll() is None, self.log
            return condition()

        return wait_for(check, what)

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
        self._holder.communicate()
        self._log.close()


def as_user(uid, gid, *groups):
    """What to put before a command."""
    membership = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return ["setpriv", f"--reuid={uid}", f"--regid={gid}", membership]


def quick_python(folder):
    """A `python` whose virtual environments borrow the tests' libraries, so pip has only rolloutd to install.

    Use it with `QUICK_PIP` in the environment.
    """
    site = sysconfig.get_path("purelib")
    path = folder / "python"
    path.write_text(f"""#!/bin/sh
case "$*" in *"-m venv "*) ;; *) exec /usr/bin/python3 "$@" ;; esac
for venv; do :; done
"{sys.executable}" -m venv --without-pip "$venv" || exit
echo "{site}" >"$venv/{os.path.relpath(site, sys.prefix)}/borrowed.pth"
printf '#!/bin/sh\\nexec "%s/bin/python" -m pip "$@"\\n' "$venv" >"$venv/bin/pip"
chmod +x "$venv/bin/pip"
""")
    path.chmod(0o755)
    return path


# pip takes the first two as the values of `compile` and `build_isolation`.
QUICK_PIP = {"PIP_COMPILE": "0", "PIP_NO_BUILD_ISOLATION": "0", "PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1"}


def read_unit(path):
    """Each key's values, in order. No key of ours is in two sections."""
    settings = {}
    for line in Path(path).read_text().splitlines():
        if "=" in line and not line.startswith("#"):
            key, _, value = line.partition("=")
            settings.setdefault(key, []).append(value)
    return settings
