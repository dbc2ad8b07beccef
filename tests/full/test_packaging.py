"""The package as a user installs it: into a fresh virtual environment, and used outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]

pytestmark = pytest.mark.timeout(600)


def run(*argv, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(argv, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    # By way of the source distribution, so that a file missing from either one shows.
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", REPOSITORY, cwd=folder)
    (built,) = (folder / "dist").glob("*.whl")
    return built


def git_url(folder):
    return f"git+{REPOSITORY.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_a_fresh_install_runs_the_demo(tmp_path, source):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv, cwd=tmp_path)
    run(venv / "bin/pip", "install", "--no-compile", "--disable-pip-version-check", source(tmp_path), cwd=tmp_path)

    package = Path(run(venv / "bin/python", "-c", "import rolloutd; print(*rolloutd.__path__)", cwd=tmp_path).strip())
    assert package.is_relative_to(venv)
    assert (package / "py.typed").exists()
    assert "Wrote 2,000 samples" in run(venv / "bin/rolloutd", "demo", "--steps", "1000", cwd=tmp_path)
    assert list((tmp_path / "rollouts/demo/cartpole").glob("*.parquet"))
