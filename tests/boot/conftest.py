import os
import shutil
import subprocess
import tomllib

import pytest

from tests.boot.container import Container, debian_root, wheels
from tests.support.releases import REPOSITORY, extract

_INSTALLED = ("config", "daemon", "deploy", "docs", "systemd", "pyproject.toml", "README.md")


def _copy_clones(folder):
    """This tree as `new`, and as `released` the first release if the history holds it."""
    (folder / "new").mkdir(parents=True)
    subprocess.run(["cp", "-R", *_INSTALLED, folder / "new"], cwd=REPOSITORY, check=True)
    extract(folder / "released", *_INSTALLED)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)


def _requirements(clones):
    projects = [tomllib.loads(path.read_text()) for path in clones.glob("*/pyproject.toml")]
    return sorted(
        {line for one in projects for line in one["project"]["dependencies"] + one["build-system"]["requires"]}
    )


@pytest.fixture(scope="session")
def container(tmp_path_factory):
    """A booted machine with the clones in /usr/src, the users alice and bob, and no rolloutd installed."""
    assert os.geteuid() == 0, "booting a container needs root"
    for program, package in (("debootstrap", "debootstrap"), ("systemd-nspawn", "systemd-container")):
        assert shutil.which(program), f"{program} is not on PATH; Debian has it in the package `{package}`"
    container = Container(tmp_path_factory.mktemp("boot") / "root")
    subprocess.run(["cp", "-a", "--reflink=auto", debian_root(), container.root], check=True)
    try:
        clones = container.path("/usr/src")
        _copy_clones(clones)
        shutil.copytree(wheels(container.root, _requirements(clones)), container.path("/usr/share/wheels"))
        container.path("/etc/pip.conf").write_text(
            "[global]\nno-index = yes\nfind-links = /usr/share/wheels\ncompile = no\n"
        )
        container.boot()
        for user in ("alice", "bob"):
            container.output("useradd", "--create-home", user)
        yield container
    finally:
        container.power_off()
        shutil.rmtree(container.root)
