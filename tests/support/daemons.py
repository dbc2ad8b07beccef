"""Real daemons in processes of their own."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import urllib.error
import urllib.request
from pathlib import Path

import msgspec
import yaml
from prometheus_client.parser import text_string_to_metric_families

import rolloutd
from rolloutd.client import control
from rolloutd.protocol.messages import Done, Publish, Report, Status

ROLLOUTD = [sys.executable, "-m", "rolloutd"]
# Never through a proxy: every server here is our own, on loopback.
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(condition, what="the condition", timeout=60.0):
    """The first true value of `condition()`. The timeout only ends a test that has failed."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.01)
    return result


def cli(*arguments, **options):
    return subprocess.run([*ROLLOUTD, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)


def http_get(url):
    """The status and the text."""
    try:
        with _http.open(url, timeout=60) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def patched(code):
    """The command for a daemon that has run `code` first."""
    return [sys.executable, "-c", f"{textwrap.dedent(code)}\nimport rolloutd.cli; rolloutd.cli.main()"]


def _merge(base, changes):
    both = {key for key in changes if isinstance(changes[key], dict) and isinstance(base.get(key), dict)}
    return base | changes | {key: _merge(base[key], changes[key]) for key in both}


class Daemon:
    """`settings` are sections of the configuration file, as in `output={"max_num_samples_per_file": 10}`."""

    def __init__(self, root, **settings):
        self.root = Path(root)
        self.root.mkdir(parents=True, exist_ok=True)
        # A test's own folder is too deep for a socket path.
        self._sockets = tempfile.mkdtemp(prefix="rolloutd-test-", dir="/tmp")
        self.config = self.root / "rolloutd.yaml"
        self.process = None
        self.settings = {
            "listen": {"socket": os.path.join(self._sockets, "rolloutd.sock")},
            "spool": {"path": str(self.root / "spool")},
            "output": {"path": str(self.root / "output")},
            "metrics": {"listen": "127.0.0.1:0"},
        }
        self.configure(**settings)

    def configure(self, **settings):
        """For the next start."""
        self.settings = _merge(self.settings, settings)
        self.config.write_text(yaml.safe_dump(self.settings))

    @property
    def address(self):
        return self.settings["listen"]["socket"]

    @property
    def spool(self):
        return Path(self.settings["spool"]["path"])

    @property
    def output(self):
        return Path(self.settings["output"]["path"])

    @property
    def log(self):
        return (self.root / "daemon.log").read_text()

    def start(self, wait=True, command=ROLLOUTD, **popen):
        with open(self.root / "daemon.log", "a") as log:
            self.process = subprocess.Popen([*command, "serve", "--config", self.config], stderr=log, **popen)
        if wait:
            wait_for(self._answers, "the daemon to start")
        return self

    def _answers(self):
        assert self.process.poll() is None, self.log
        try:
            return self.status()
        except control.NoDaemonError:
            return None

    def stop(self, signum=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(signum)
        return self.process.wait(120)

    def reload(self, **settings):
        """Returns what the daemon has logged about it."""
        if settings:
            self.configure(**settings)
        start = len(self.log)
        self.process.send_signal(signal.SIGHUP)
        wait_for(lambda: re.search("reloaded|cannot reload", self.log[start:]), "the reload")
        return self.log[start:]

    def kill(self):
        self.stop(signal.SIGKILL)

    def close(self):
        if self.process is not None:
            self.kill()
        shutil.rmtree(self._sockets)

    def status(self):
        return control.ask([self.address], Status(), Report, 60)

    def stream(self, name):
        """One stream's status as a dict; empty if the daemon has no such stream."""
        return next((msgspec.to_builtins(s) for s in self.status().streams if s.name == name), {})

    def publish(self, stream=None):
        control.ask([self.address], Publish(stream), Done, 120)

    def scrape(self):
        with _http.open(self.status().metrics, timeout=60) as response:
            return response.read().decode()

    def metric(self, name, **labels):
        """None where there is no such series."""
        samples = (sample for family in text_string_to_metric_families(self.scrape()) for sample in family.samples)
        return next((sample.value for sample in samples if (sample.name, sample.labels) == (name, labels)), None)

    def writer(self, stream, **options):
        return rolloutd.Writer(stream, self.address, **options)

    def files(self, stream):
        return sorted(path for path in (self.output / stream).rglob("*") if path.suffix in (".parquet", ".json"))

    def dataset(self, stream, **options):
        """All that the stream has acknowledged, published first if the daemon is running."""
        if self.process.poll() is None:
            self.publish(stream)
        return rolloutd.Dataset(self.output / stream, **options)
