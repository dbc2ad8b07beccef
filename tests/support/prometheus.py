"""A real Prometheus on loopback, with the shipped configuration and rules."""

import json
import shutil
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import yaml

from tests.support.daemons import wait_for
from tests.support.stores import free_ports

SHIPPED = Path(__file__).parents[2] / "deploy" / "prometheus"
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _program(name):
    path = shutil.which(name)
    assert path, f"{name} is not on PATH; Debian and Ubuntu have it in the package `prometheus`"
    return path


def promtool(*arguments, **options):
    """What it prints, given that it succeeds."""
    done = subprocess.run([_program("promtool"), *arguments], capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


class Prometheus:
    """Scrapes `target` in place of the shipped address, and twice a second."""

    def __init__(self, folder, target):
        config = yaml.safe_load((SHIPPED / "prometheus.yml").read_text())
        config["global"] |= {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        (job,) = config["scrape_configs"]
        job["static_configs"] = [{"targets": [target]}]
        folder = shutil.copytree(SHIPPED, folder / "prometheus")
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        self._address = f"127.0.0.1:{free_ports(1)[0]}"
        self._log = folder / "log"
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={self._address}"]
        with open(self._log, "w") as log:
            self._process = subprocess.Popen([_program("prometheus"), *flags], cwd=folder, stdout=log, stderr=log)

    def wait(self):
        wait_for(self._is_ready, "Prometheus to start")

    def _is_ready(self):
        assert self._process.poll() is None, self._log.read_text()
        return "Server is ready to receive web requests" in self._log.read_text()

    def close(self):
        self._process.kill()
        self._process.wait()

    def get(self, path, parameters=()):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with _http.open(url, timeout=60) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{parameters}: {error.read().decode()}") from error

    def query(self, expression, at=""):
        """The labels and the value of each series, now or at a Unix time."""
        series = self.get("query", {"query": expression, "time": at})["result"]
        return [(one["metric"], float(one["value"][1])) for one in series]
