import logging

import pytest

from rolloutd.cli import logs
from rolloutd.config import Config, Output, secrets_in
from rolloutd.output.stores.remote import describe_error
from rolloutd.redaction import find_secrets


def in_the_log(path, options, said):
    formatter = logs._OneLine()
    formatter.prefix, formatter.secrets = "x", secrets_in(Config(output=Output(path=path, storage_options=options)))
    return formatter.format(logging.makeLogRecord({"msg": said, "levelname": "INFO"})).removeprefix("x INFO ")


def in_a_stores_error(path, options, said):
    return describe_error(OSError(said), find_secrets(path, options))


@pytest.mark.parametrize("shown", [in_the_log, in_a_stores_error])
@pytest.mark.parametrize(
    ("path", "options", "said", "masked"),
    [
        ("s3://b", {"secret": "pw"}, "pw is not pwd", "*** is not pwd"),
        ("s3://b", {"secret": "a/b+c/d+e"}, "xa%2Fb%2Bc%2Fd%2Bex", "x***x"),
        ("sftp://me:long%40enough@host/x", {}, "long@enough failed", "*** failed"),
        ("sftp://me[1]:hunter2@host/x", {}, "hunter2 failed", "*** failed"),
        ("sftp:/me:hunter2hunter2@host/x", {}, "hunter2hunter2 failed", "*** failed"),
        ("https://ghp_123456789@host/x", {}, "bad ghp_123456789", "bad ***"),
        ("az://c?sv=2020&se=2030", {}, "bad sv=2020&se=2030", "bad ***"),
        ("az://c", {"endpoint": "https://a/?Signature=abcdefgh&x=1"}, "bad abcdefgh", "bad ***"),
        ("odbc://c", {"conn_str": "User=somebody;Password=abcdefgh"}, "somebody, abcdefgh", "somebody, ***"),
        ("az://c", {}, "GET https://a.example/c?sig=abc failed", "GET https://a.example/c?*** failed"),
        ("/data/key=1", {"region": "eu"}, "/data/key=1 in eu", "/data/key=1 in eu"),
    ],
)
def test_the_log_and_a_stores_errors_mask_the_same(shown, path, options, said, masked):
    assert shown(path, options, said) == masked
