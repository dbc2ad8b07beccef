from pathlib import Path

import pytest

from rolloutd.config import load
from rolloutd.errors import ConfigError


@pytest.fixture(autouse=True)
def _known_surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("XDG_RUNTIME_DIR", "/run/user/1000")


@pytest.fixture
def loads():
    """Loads a file `c.yaml` that holds the given text or bytes."""

    def loads(content, overrides=None):
        Path("c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load("c.yaml", overrides)

    return loads


@pytest.fixture
def refusal(loads):
    """The message with which such a file is refused."""

    def refusal(content, overrides=None):
        with pytest.raises(ConfigError) as caught:
            loads(content, overrides)
        return str(caught.value)

    return refusal
