"""The installed service in a container, as its operator and its writers use it."""

import contextlib
import re

import yaml

import rolloutd
from tests.support.daemons import wait_for

_SCRAPE = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read().decode())"
# It writes numbered rows without a pause. For each line that it reads, it prints how many are acknowledged.
_RECORD = """
import select, sys, numpy, rolloutd
with rolloutd.Writer(sys.argv[1], timeout=600) as writer:
    rows = 0
    while True:
        writer.write({"index": numpy.arange(rows, rows + 10)})
        rows += 10
        if select.select([sys.stdin], [], [], 0.02)[0]:
            writer.flush()
            print(rows, flush=True)
            if not sys.stdin.readline():
                break
"""


class Recording:
    def __init__(self, process):
        self._process = process
        self.acknowledged = 0

    def flush(self):
        """Wait until the daemon that runs now has acknowledged more rows."""
        print(file=self._process.stdin, flush=True)
        self.acknowledged = int(self._process.stdout.readline())

    def finish(self):
        self.acknowledged = int(self._process.communicate(timeout=120)[0])
        assert self._process.returncode == 0


class Service:
    """The system's service, or else that of one user."""

    def __init__(self, container, owner="root"):
        self.container, self.owner = container, owner
        if owner == "root":
            self._scope, self.writer, self.data = [], "alice", "/var/lib/rolloutd/data"
            self._release, self.config = "/opt/rolloutd/current", container.path("/etc/rolloutd/rolloutd.yaml")
            self.metrics = "127.0.0.1:9733"
        else:
            home = f"/home/{owner}"
            self._scope, self.writer, self.data = ["--user"], owner, f"{home}/rollouts"
            self._release = f"{home}/.local/lib/rolloutd/current"
            self.config = container.path(f"{home}/.config/rolloutd/rolloutd.yaml")
            self.metrics = "127.0.0.1:9734"

    def install(self, clone, *options):
        return self.container.output(f"/usr/src/{clone}/deploy/install.sh", *self._scope, *options, user=self.owner)

    def systemctl(self, *arguments):
        return self.container.output("systemctl", *self._scope, *arguments, user=self.owner)

    def succeeds(self, verb):
        return self.container.run("systemctl", *self._scope, verb, "rolloutd.service", user=self.owner).returncode == 0

    def show(self, name):
        return self.systemctl("show", "--value", "--property", name, "rolloutd.service").strip()

    def stop(self):
        self.systemctl("stop", "rolloutd.socket", "rolloutd.service")

    def restart(self):
        """Also after a failure, and without counting towards systemd's limit on starts."""
        self.systemctl("reset-failed")
        self.systemctl("restart", "rolloutd.service")

    def configure(self, **sections):
        settings = yaml.safe_load(self.config.read_text())
        for name, changes in sections.items():
            settings[name] = (settings.get(name) or {}) | changes
        self.config.write_text(yaml.safe_dump(settings))

    def journal(self, *options):
        return self.container.output("journalctl", "--output=cat", "--identifier=rolloutd", *options)

    @contextlib.contextmanager
    def logs(self, text):
        """The block must bring `text` into the journal."""
        before = self.journal().count(text)
        yield
        wait_for(lambda: self.journal().count(text) > before, f"{text!r} in the journal")

    def metric(self, name):
        scrape = self.container.output("python3", "-c", _SCRAPE, f"http://{self.metrics}/metrics")
        return float(re.search(rf"^{name} (\S+)$", scrape, re.MULTILINE)[1])

    @contextlib.contextmanager
    def recording(self, stream):
        process = self.container.start(f"{self._release}/venv/bin/python", "-c", _RECORD, stream, user=self.writer)
        recording = Recording(process)
        try:
            recording.flush()
            yield recording
            recording.finish()
        finally:
            process.stdin.close()

    def assert_published_once(self, stream, recording, data=None):
        rows = rolloutd.Dataset(self.container.path(data or self.data) / stream).read()["index"]
        assert rows.tolist() == list(range(recording.acknowledged))
