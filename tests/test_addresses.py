import os
import socket
import tempfile

import pytest

from rolloutd import addresses
from rolloutd.errors import ConfigError, UsageError
from rolloutd.server.intake.sockets import bind


@pytest.fixture(autouse=True)
def folder(monkeypatch):
    """Holds both the user's socket and the system's."""
    with tempfile.TemporaryDirectory(prefix="rolloutd-test-", dir="/tmp") as path:
        monkeypatch.setenv("XDG_RUNTIME_DIR", path)
        monkeypatch.setattr(addresses, "SYSTEM_SOCKET", f"{path}/system.sock")
        monkeypatch.delenv("ROLLOUTD_ADDRESS")
        yield path


def reached():
    sock, address = addresses.connect(addresses.candidates(None), timeout=60)
    sock.close()
    return address


def test_an_argument_wins_over_the_variable_and_either_is_the_only_candidate(monkeypatch, folder):
    monkeypatch.setenv("ROLLOUTD_ADDRESS", f"{folder}/variable")
    assert addresses.candidates(None) == [f"{folder}/variable"]
    assert addresses.candidates(f"{folder}/argument") == [f"{folder}/argument"]


def test_an_empty_variable_counts_as_unset(monkeypatch):
    monkeypatch.setenv("ROLLOUTD_ADDRESS", "")
    assert addresses.candidates(None) == [addresses.user_socket(), addresses.SYSTEM_SOCKET]


def test_a_relative_address_is_made_absolute(monkeypatch, folder):
    monkeypatch.chdir(folder)
    assert addresses.candidates("here.sock") == [os.path.join(os.getcwd(), "here.sock")]


def test_the_users_socket_does_not_follow_tmpdir(monkeypatch, folder):
    monkeypatch.delenv("XDG_RUNTIME_DIR")
    monkeypatch.setenv("TMPDIR", folder)
    assert addresses.user_socket() == f"/tmp/rolloutd-{os.getuid()}/rolloutd.sock"


def test_the_longest_path_that_is_accepted_can_be_bound(folder):
    longest = f"{folder}/".ljust(addresses.MAX_SOCKET_PATH, "s")
    with socket.socket(socket.AF_UNIX) as sock:
        sock.bind(*addresses.candidates(longest))
    with pytest.raises(UsageError, match="107 bytes"):
        addresses.candidates(longest + "s")


def test_a_url_is_refused():
    with pytest.raises(UsageError, match="no other URL"):
        addresses.candidates("http://example.invalid")


def test_the_users_daemon_comes_before_the_systems():
    with bind(addresses.SYSTEM_SOCKET, 0o600):
        assert reached() == addresses.SYSTEM_SOCKET
        with bind(addresses.user_socket(), 0o600):
            assert reached() == addresses.user_socket()


def test_with_no_daemon_each_address_is_named():
    with pytest.raises(ConnectionError, match=r"rolloutd\.sock \(No such file.* or .*system\.sock \(No such file"):
        reached()


def test_a_users_socket_in_a_folder_that_anyone_can_write_to_is_neither_used_nor_served():
    path = addresses.user_socket()
    with bind(path, 0o600):
        os.chmod(os.path.dirname(path), 0o777)
        with pytest.raises(ConnectionError, match="not private"):
            reached()
    with pytest.raises(ConfigError, match="not private"), bind(path, 0o600):
        pass
