"""The first release's own code, taken from the repository's history and run in processes of its own."""

import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

FIRST_RELEASE = "5ecc53a"
REPOSITORY = Path(__file__).parents[2]


def extract(folder, *paths):
    """Put these paths of the first release in `folder`. Returns False if this is no clone that has its commit."""
    if not shutil.which("git"):
        return False
    archive = subprocess.run(["git", "archive", FIRST_RELEASE, *paths], cwd=REPOSITORY, stdout=subprocess.PIPE)
    if archive.returncode:
        return False
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return True


class Release:
    """`command` is its `rolloutd`, as `Daemon.start` takes it."""

    def __init__(self, source):
        self._python = ["env", f"PYTHONPATH={source}", sys.executable]
        self.command = [*self._python, "-m", "rolloutd"]

    def start(self, code, *arguments):
        """A process that runs `code`, with pipes for its input and output."""
        command = [*self._python, "-c", textwrap.dedent(code), *map(str, arguments)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def run(self, code, *arguments):
        """What `code` prints."""
        with self.start(code, *arguments) as process:
            output, _ = process.communicate()
        assert process.returncode == 0
        return output.strip()


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first-release")
    if not extract(folder, "daemon"):
        pytest.skip(f"this needs git, and a clone that has the commit {FIRST_RELEASE}")
    release = Release(folder / "daemon")
    assert Path(release.run("import rolloutd; print(rolloutd.__file__)")).is_relative_to(folder)
    return release
