"""`output=` with the URL of an object store."""

import pytest

import rolloutd
from tests.support.samples import assert_numbered, numbered


@pytest.fixture(autouse=True)
def _own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


@pytest.mark.filterwarnings("error::rolloutd.errors.RecordingWarning")
@pytest.mark.parametrize("kind", ["s3"])
def test_close_publishes_to_the_store(server, root, tmp_path):
    with rolloutd.Writer("s", output=root, storage_options=server.options()) as writer:
        writer.write(numbered(0, 5))
        assert list(tmp_path.glob("rolloutd/*/runs/*"))
    assert_numbered(rolloutd.Dataset(f"{root}/s", server.options()).read(), {0: 5})
    assert not list(tmp_path.glob("rolloutd/*"))


@pytest.mark.parametrize("kind", ["s3"])
def test_wrong_options_are_told_at_once(server, root):
    with pytest.raises(rolloutd.ConfigError, match="'regoin'"):
        rolloutd.Writer("s", output=root, storage_options=server.options() | {"regoin": "local"})
    with pytest.warns(rolloutd.RecordingWarning, match="samples wait in the spool") as caught:
        rolloutd.Writer("s", output=root, storage_options=server.options(secret="not-the-secret")).close()
    assert "not-the-secret" not in str(caught[0].message)
