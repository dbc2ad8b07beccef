import traceback
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from rolloutd.cli.check_config import command
from rolloutd.config import describe, redact_url
from rolloutd.errors import ConfigError


def test_the_description_is_in_human_units(loads):
    shown = yaml.safe_load(describe(loads("streams: {a: {max_file_size: 5e8, max_file_age: 5400}}")))
    assert shown["listen"]["socket_mode"] == "0660"
    assert shown["spool"]["max_size"] == "10 GiB"
    assert shown["streams"] == {"a": {"max_file_size": "500 MB", "max_file_age": "1h30m"}}


def test_the_description_reads_back_to_the_same_settings(loads):
    config = loads("""
listen: {socket_mode: 600}
spool: {path: "/données/$${x}", max_size: 1234567891}
output:
  storage_options: {a: "1e5", b: "no", c: 1e20, d: [1, null, true], e: "", f: 007, "<<": x}
  max_file_age: 61.0625
  compression: off
  compress_columns: [obs, "null"]
streams:
  "*": {compress_columns: null}
  "123": {compress_columns: [], path: "s3://bucket"}
  empty:
metrics: {listen: "[::1]:0"}
""")
    assert loads(describe(config)) == config


def test_the_description_masks_secrets_at_any_depth(loads):
    text = describe(
        loads("""
output:
  path: sftp://ada:hunter2@host/data
  storage_options:
    key: hunter2
    anon: false
    token: {client_id: hunter2}
    client_kwargs: {aws_secret_access_key: hunter2, endpoint_url: "https://host/?sig=hunter2", region: eu}
streams:
  a: {path: "az://box?sig=hunter2", storage_options: {headers: [{Authorization: hunter2}]}}
""")
    )
    assert "hunter2" not in text
    assert yaml.safe_load(text)["output"]["storage_options"] == {
        "key": "***",
        "anon": False,
        "token": {"client_id": "***"},
        "client_kwargs": {
            "aws_secret_access_key": "***",
            "endpoint_url": "https://host/?***",
            "region": "eu",
        },
    }


@pytest.mark.parametrize(
    ("url", "redacted"),
    [
        ("sftp://ada:pw@host:22/data", "sftp://ada:***@host:22/data"),
        ("s3://id:a/b@c@bucket/data", "s3://id:***@bucket/data"),
        ("ftp://ada:a?b@host/data", "ftp://ada:***"),
        ("https://token@host/data?sig=x", "https://***@host/data?***"),
        ("abfs://box@account/data", "abfs://box@account/data"),
        ("hdfs://host:8020/cartpole@labels", "hdfs://host:8020/cartpole@labels"),
        ("/data/what?", "/data/what?"),
    ],
)
def test_urls_lose_their_credentials_and_nothing_else(url, redacted):
    assert redact_url(url) == redacted


@pytest.mark.parametrize(
    "text",
    [
        "output: {storage_options: secret=hunter2}",
        "output: {storage_options: {secret:hunter2}}",
        "output: {storage_options: {secret: *hunter2}}",
        "output: {storage_options: {secret: !hunter2 }}",
        "output: {storage_options: {secret: 'hunter2}}",
        "output: {storage_options: {secret: '${hunter2'}}",
        "output: {secret: hunter2}",
        "spool: {path: 'sftp://ada:hunter2@host'}",
        "output: {path: 'sftp:/ada:hunter2@host'}",
        "workers: ${S3_SECRET}",
    ],
)
def test_no_error_shows_a_secret(loads, monkeypatch, text):
    monkeypatch.setenv("S3_SECRET", "hunter2")
    with pytest.raises(ConfigError) as caught:
        loads(text)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_check_config_prints_the_effective_settings_and_creates_nothing(loads):
    config = loads("workers: 3")
    result = CliRunner().invoke(command, ["c.yaml"])
    assert (result.exit_code, result.output) == (0, describe(config))
    assert list(Path().iterdir()) == [Path("c.yaml")]


def test_check_config_raises_a_config_error_for_a_missing_file():
    assert isinstance(CliRunner().invoke(command, ["absent.yaml"]).exception, ConfigError)
