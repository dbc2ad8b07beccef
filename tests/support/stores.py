"""Real object stores on loopback, from the programs that `make test-full` installs."""

import base64
import contextlib
import json
import os
import socket
import subprocess
import threading
from pathlib import Path

import fsspec

from tests.support.daemons import wait_for

TOOLS = Path(__file__).parents[2] / ".tools"
BUCKET = "rollouts"
SECRET = base64.b64encode(b"a secret for tests on loopback").decode()
WRONG_SECRET = base64.b64encode(b"not the secret of any account!").decode()

# Whatever options a driver is given, it sends no telemetry and asks no metadata address.
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    # Without this, gcsfs asks the metadata address what kind of machine it is on, even when it has credentials.
    "DO_NOT_TRACK": "1",
    "NO_GCE_CHECK": "true",
    # With this on, gcsfs asks over gRPC what kind a bucket is, and the emulator speaks only HTTP.
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def store_threads():
    return {thread for thread in threading.enumerate() if thread.name == "rolloutd-store"}


def _tool(path):
    assert (TOOLS / path).exists(), f"{TOOLS / path} is missing; `make test-full` installs it"
    return TOOLS / path


class Server:
    """A running store with one bucket. `fs` is another's view of it, through the plain fsspec driver."""

    protocol: str
    # Matches the head of a request that carries bytes of a file, and of the one that makes a small file visible.
    data_request: str
    last_request: str

    def __init__(self, folder):
        (self.port,) = free_ports(1)
        self._log = folder / "server.log"
        with open(self._log, "w") as log:
            command, environment = self._command(folder)
            self._process = subprocess.Popen(command, cwd=folder, env=os.environ | environment, stdout=log, stderr=log)

    def wait(self):
        wait_for(self._listens, f"the {self.protocol} server to start")
        self.fs = fsspec.filesystem(self.protocol, **self.options(), use_listings_cache=False, skip_instance_cache=True)
        self._make_bucket()

    def _listens(self):
        assert self._process.poll() is None, self._log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _make_bucket(self):
        self.fs.mkdir(BUCKET)

    def close(self):
        self._process.kill()
        self._process.wait()


class SeaweedFS(Server):
    protocol = "s3"
    data_request = last_request = r"^PUT \S+\.parquet"

    def _command(self, folder):
        keys = [{"accessKey": "tester", "secretKey": SECRET}]
        user = {"name": "tester", "credentials": keys, "actions": ["Admin", "Read", "List", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        services = ["master.port", "volume.port", "filer.port"]
        services += [f"{name}.grpc" for name in (*services, "s3.port")]
        ports = [port for port in free_ports(len(services) + 1) if port != self.port]
        self._ports = [self.port, *ports]
        flags = dict(zip(services, ports, strict=False)) | {
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 64,
            "volume.minFreeSpace": "100MiB",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.ip.bind": "127.0.0.1",
            "s3.port": self.port,
            "s3.port.iceberg": 0,
        }
        command = [_tool("seaweedfs/bin/weed"), "server", *(f"-{name}={value}" for name, value in flags.items())]
        return command, {}

    def _make_bucket(self):
        super()._make_bucket()
        # It holds one of its first writes for about 15 s while it makes volumes, which a test would take for a hang.
        for number in range(4):
            self.fs.pipe_file(f"{BUCKET}/first-{number}", bytes(4096))

    def options(self, port=None, secret=SECRET):
        endpoint = f"http://127.0.0.1:{port or self.port}"
        return {"key": "tester", "secret": secret, "endpoint_url": endpoint, "client_kwargs": {"region_name": "local"}}

    def close(self):
        super().close()
        # It puts these in /tmp, whatever its folder.
        for port in self._ports:
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()


class Azurite(Server):
    protocol = "az"
    data_request = r"^PUT \S+comp=block&"
    last_request = r"^PUT \S+comp=blocklist"

    def _command(self, folder):
        flags = ["--blobHost", "127.0.0.1", "--blobPort", str(self.port), "--inMemoryPersistence", "--silent"]
        flags += ["--disableTelemetry", "--skipApiVersionCheck"]
        return [_tool("azurite/node_modules/.bin/azurite-blob"), *flags], {"AZURITE_ACCOUNTS": f"tester:{SECRET}"}

    def options(self, port=None, secret=SECRET):
        endpoint = f"http://127.0.0.1:{port or self.port}/tester"
        fields = f"DefaultEndpointsProtocol=http;AccountName=tester;AccountKey={secret};BlobEndpoint={endpoint}"
        return {"connection_string": fields}


class GcsEmulator(Server):
    """It checks neither credentials nor preconditions."""

    protocol = "gs"
    data_request = last_request = r"^PUT \S+upload_id="

    def _command(self, folder):
        flags = ["--host", "127.0.0.1", "--port", str(self.port), "--default-bucket", BUCKET, "--no-store-on-disk"]
        return [_tool("gcs/bin/gcp-storage-emulator"), "start", "--quiet", *flags], {}

    def options(self, port=None):
        return {"project": "tester", "token": "anon", "endpoint_url": f"http://127.0.0.1:{port or self.port}"}

    def _make_bucket(self):
        """Its command line has."""


SERVERS = {"s3": SeaweedFS, "azure": Azurite, "gcs": GcsEmulator}
