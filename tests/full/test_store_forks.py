"""Forked `DataLoader` workers that read from GCS."""

import contextlib
import datetime
import ipaddress
import json
import os
import ssl
import subprocess
import sys

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.support.proxy import Proxy
from tests.support.samples import numbered

TRAINER = """
import json, sys
import rolloutd
from torch.utils.data import DataLoader

url, options = sys.argv[1], json.loads(sys.argv[2])
rows = []
for dataset in rolloutd.Dataset(url, options), rolloutd.Dataset(url[5:], options, filesystem="gcs"):
    batches = rolloutd.TorchDataset(dataset, 5)
    loader = DataLoader(batches, batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=60)
    rows.append(sorted(index for batch in loader for index in batch["index"].tolist()))
print(json.dumps(rows))
"""


def write_certificate(path):
    """A key, and a certificate for loopback that it has signed itself."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=loopback")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    path.write_bytes(
        certificate.public_bytes(Encoding.PEM) + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )


@pytest.mark.parametrize("kind", ["gcs"])
def test_reading_starts_no_grpc_and_forked_workers_get_every_row(daemon, server, root, tmp_path):
    """gcsfs tries gRPC only at an HTTPS endpoint, and only with the setting that the other tests turn off."""
    with daemon.writer("ten/forks") as writer:
        writer.write(numbered(0, 40))
        writer.publish()
    server.fs.pipe({f"{root}/s/{file.name}": file.read_bytes() for file in daemon.files("ten/forks")})
    write_certificate(certificate := tmp_path / "loopback.pem")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    tls.set_alpn_protocols(["http/1.1", "h2"])
    environment = os.environ | dict.fromkeys(["SSL_CERT_FILE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"], str(certificate))
    del environment["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"]

    with contextlib.closing(Proxy(server.port, tls)) as proxy:
        proxy.fault = lambda head: "outage" if "HTTP/2" in head else None
        options = server.options() | {"endpoint_url": f"https://127.0.0.1:{proxy.port}"}
        command = [sys.executable, "-c", TRAINER, f"{root}/s", json.dumps(options)]
        trainer = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150)

    assert not [head for head in proxy.requests if "HTTP/2" in head]
    assert trainer.returncode == 0, trainer.stderr
    assert json.loads(trainer.stdout) == [list(range(40))] * 2
