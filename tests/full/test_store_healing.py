"""Credentials that arrive late, and what replaced drivers and stores leave behind."""

import asyncio
import gc
import json
import os
import weakref
from pathlib import Path

import psutil
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

import rolloutd
from rolloutd.errors import StoreError
from rolloutd.output.stores import driver_thread, drivers
from rolloutd.output.stores.base import DriverSettings
from tests.full.test_store_daemons import record, says
from tests.output.test_contract import Place
from tests.support.daemons import patched, wait_for
from tests.support.proxy import answer
from tests.support.samples import assert_numbered
from tests.support.stores import ENVIRONMENT, SECRET, WRONG_SECRET, store_threads

NO_PAUSE = patched("from rolloutd.output.stores import driver_thread; driver_thread._MIN_DRIVER_SECONDS = 0")


@pytest.fixture
def no_pause(monkeypatch):
    monkeypatch.setattr(driver_thread, "_MIN_DRIVER_SECONDS", 0)


def assert_published_unasked(daemon, server, root, rows):
    wait_for(lambda: daemon.stream("s")["published_samples"] == rows, "the rows to be published")
    assert_numbered(rolloutd.Dataset(f"{root}/s", server.options()).read(), {0: rows})
    assert daemon.stop() == 0
    assert "Unclosed" not in daemon.log


def alone(home, **variables):
    """An environment with no credentials of the person who runs the tests."""
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    return kept | ENVIRONMENT | {"HOME": str(home)} | variables


def connections(server, process=None):
    established = (each for each in psutil.Process(process).net_connections() if each.raddr)
    return {each.laddr for each in established if each.raddr.port == server.port}


@pytest.mark.parametrize("kind", ["s3"])
@pytest.mark.parametrize("at_start", ["missing", "wrong"])
def test_s3_credentials_that_come_after_the_start_are_used(make_daemon, server, root, tmp_path, at_start):
    file = tmp_path / "credentials"
    profile = "[default]\naws_access_key_id = tester\naws_secret_access_key = {}\n"
    if at_start == "wrong":
        file.write_text(profile.format(WRONG_SECRET))
    options = {name: value for name, value in server.options().items() if name not in ("key", "secret")}
    daemon = make_daemon(output={"path": root, "storage_options": options, "max_num_samples_per_file": 10})
    daemon.start(command=NO_PAUSE, env=alone(tmp_path, AWS_SHARED_CREDENTIALS_FILE=str(file)))
    record(daemon, 0, 20)
    says(daemon, "Unable to locate credentials" if at_start == "missing" else "SignatureDoesNotMatch")

    file.write_text(profile.format(SECRET))
    assert_published_unasked(daemon, server, root, 20)


@pytest.mark.parametrize("kind", ["gcs"])
def test_gcs_does_not_stay_anonymous(make_daemon, server, proxy, root, tmp_path):
    """The emulator checks no credentials, so the proxy gives out a token and asks for it."""

    def check(head):
        if head.startswith("POST /token"):
            return answer(200, json.dumps({"access_token": "granted", "expires_in": 3600}))
        return None if "Bearer granted" in head else answer(401, "Anonymous caller")

    proxy.fault, file = check, tmp_path / "account.json"
    options = server.options(proxy.port) | {"token": None}
    daemon = make_daemon(output={"path": root, "storage_options": options, "max_num_samples_per_file": 10})
    daemon.start(command=NO_PAUSE, env=alone(tmp_path, GOOGLE_APPLICATION_CREDENTIALS=str(file)))
    record(daemon, 0, 20)
    says(daemon, "Anonymous caller")

    key = rsa.generate_private_key(65537, 2048).private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    account = {"type": "service_account", "project_id": "tester", "client_email": "tester@example.org"}
    account |= {"private_key": key.decode(), "token_uri": f"http://127.0.0.1:{proxy.port}/token"}
    file.write_text(json.dumps(account))
    assert_published_unasked(daemon, server, root, 20)


@pytest.mark.parametrize("kind", ["azure"])
def test_azure_looks_for_credentials_again(no_pause, server, root, monkeypatch):
    store = Place(root, {}, server.fs).store()
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", server.options(secret=WRONG_SECRET)["connection_string"])
    with pytest.raises(StoreError, match="authenticate"):
        store.list(root)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", server.options()["connection_string"])
    assert store.list(root) == ([], [])


def test_azure_takes_the_machines_identity_where_adlfs_would_go_anonymous(monkeypatch):
    """The variable gives adlfs the default of its older releases. No request is made, and no token is asked for."""
    monkeypatch.setenv("AZURE_STORAGE_ANON", "true")

    async def credential():
        options = {"account_name": "tester", "account_host": "127.0.0.1:1"}
        driver = await drivers.connect(DriverSettings("az://rollouts", options, 60, "owner"))
        try:
            return driver._fs.service_client.credential
        finally:
            await driver.close()

    assert type(asyncio.run(credential())).__name__ == "DefaultAzureCredential"


def test_replaced_drivers_and_dropped_stores_leave_nothing_behind(no_pause, server, root, monkeypatch, recwarn, caplog):
    filesystems, connect = [], drivers.connect

    async def watched(settings):
        driver = await connect(settings)
        filesystems.append(weakref.ref(driver._fs))
        return driver

    monkeypatch.setattr(drivers, "connect", watched)
    threads, others = store_threads(), connections(server)
    absent = f"{server.protocol}://absent/output"
    store = Place(absent, server.options(), server.fs).store()
    for _ in range(3):
        with pytest.raises(StoreError):
            store.list(absent)
    del store

    wait_for(lambda: (gc.collect(), store_threads() <= threads)[1], "the store's thread to end")
    assert connections(server) <= others
    gc.collect()
    assert [filesystem() for filesystem in filesystems] == [None] * 3
    assert "Unclosed" not in caplog.text + "".join(str(warning.message) for warning in recwarn)


def test_reloads_close_the_stores_that_they_replace(make_daemon, server, proxy, root):
    daemon = make_daemon(output={"path": f"{root}/0", "storage_options": server.options()}).start()

    def event_loops():
        folder = Path(f"/proc/{daemon.process.pid}/fd")
        return sum(os.path.realpath(link).endswith("[eventpoll]") for link in folder.iterdir())

    record(daemon, 0, 5)
    daemon.publish()
    loops = event_loops()
    for number in range(1, 3):
        # A store that is replaced has often just failed.
        proxy.fault = "refusal"
        daemon.reload(output={"path": f"{root}/{number}", "storage_options": server.options(proxy.port)})
        daemon.reload(output={"max_num_samples_per_file": 5})
        record(daemon, 0, 5)
        says(daemon, r"(?i)denied|forbidden")
        daemon.reload(output={"storage_options": server.options()})
        daemon.publish()
        assert_numbered(rolloutd.Dataset(f"{root}/{number}/s", server.options()).read(), {0: 5})
    wait_for(lambda: event_loops() == loops, "the old stores' loops to close", timeout=20)
    assert len(connections(server, daemon.process.pid)) <= 1
    assert daemon.stop() == 0
    assert "Unclosed" not in daemon.log
