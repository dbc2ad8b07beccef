import os
from operator import attrgetter

import pytest

from rolloutd.config import split_host_port


def file_with(setting, text):
    section, _, key = setting.rpartition(".")
    return f"{section}:\n  {key}: {text}\n" if section else f"\n{key}: {text}\n"


@pytest.mark.parametrize(
    ("setting", "spellings", "value"),
    [
        ("output.max_num_samples_per_file", ["200_000", "2e5", "2.0E+5", "200,000", "200k"], 200_000),
        ("limits.max_nesting", ["010", '"10"', "10.0", "!!int 10"], 10),
        ("listen.socket_mode", ["0640", "640", "0o640", '"640"'], 0o640),
        ("listen.socket", ["/run/r.sock", "unix:///run/r.sock"], "/run/r.sock"),
        ("output.format", ["Parquet"], "parquet"),
        ("output.compression", ["null", "no", "Off", "false", "None", "~"], "none"),
        ("output.compression", ["ZSTD"], "zstd"),
        ("output.compress_columns", ["[obs, on]", "obs, on", "\n  - obs\n  - on"], ("obs", "on")),
        ("output.compress_columns", ["null"], None),
        ("output.compress_columns", ["[]"], ()),
        ("output.max_file_age", ["90", "1m30s", "1.5 minutes"], 90.0),
        ("output.path", ["~/data", "${HOME}/data/", "file:///home/ada/data"], "/home/ada/data"),
        ("output.path", ["~"], "/home/ada"),
        ("output.path", ["s3://bucket/Data/", "S3://bucket/Data"], "s3://bucket/Data"),
        ("output.path", ["memory://"], "memory://"),
        ("metrics.listen", ["9100", ":9100", "127.0.0.1:9100"], "127.0.0.1:9100"),
        ("metrics.listen", ["0"], "127.0.0.1:0"),
        ("metrics.listen", ['"[::1]:9100"'], "[::1]:9100"),
        ("metrics.listen", ["null", "off", "false"], None),
        ("workers", ["1"], 1),
    ],
)
def test_values_are_read_as_people_type_them(loads, setting, spellings, value):
    for text in spellings:
        found = attrgetter(setting)(loads(file_with(setting, text)))
        assert (found, type(found)) == (value, type(value)), text


@pytest.mark.parametrize(
    ("setting", "text", "rule"),
    [
        ("spool.max_size", "10", "at least 1 MiB"),
        ("output.max_file_size", "1023", "at least 1 KiB"),
        ("max_memory", "256", "at least 1 MiB"),
        ("limits.max_frame_size", "2GiB", "at most 1 GiB"),
        ("limits.max_nesting", "25", "at most 24"),
        ("output.max_num_samples_per_file", "0", "at least 1"),
        ("output.max_num_samples_per_file", "1.5", "whole number"),
        ("output.max_num_samples_per_file", "100.000", "whole number"),
        ("output.max_num_samples_per_file", "true", "whole number"),
        ("output.max_file_age", "0s", "positive"),
        ("output.max_file_age", "1:30", "a duration"),
        ("output.max_file_age", "null", "a duration"),
        ("output.format", "csv", "must be parquet or json"),
        ("output.compression", "zstdd", "did you mean zstd?"),
        ("output.compress_columns", "all", "null for every column"),
        ("output.path", "s3:/bucket", "a URL such as"),
        ("output.path", "$HOME/data", "${HOME}"),
        ("output.path", "~no-such-user/data", "a user who exists"),
        ("spool.path", "s3://bucket", "on this machine"),
        ("listen.socket", "/" + "é" * 54, "107 bytes"),
        ("listen.socket_mode", "0680", "octal"),
        ("listen.socket_mode", "432", "octal"),
        ("metrics.listen", "localhost", "host:port"),
        ("metrics.listen", "localhost:65536", "65535"),
        ("workers", "0", "auto or a whole number"),
    ],
)
def test_a_bad_value_is_refused_with_its_line_setting_and_rule(refusal, setting, text, rule):
    message = refusal(file_with(setting, text))
    assert message.startswith(f"c.yaml, line 2: {setting} ")
    assert rule in message
    assert message.endswith(f"got {text!r}")


@pytest.mark.parametrize("text", ["", "null", '""', "[a]", '"a\\0b"'])
def test_what_is_no_path_does_not_become_a_folder(refusal, text):
    assert "line 2: output.path must be a" in refusal(file_with("output.path", text))


@pytest.mark.parametrize(("cpus", "workers"), [(1, 2), (6, 6), (128, 16)])
def test_auto_workers_follow_the_cpus_that_the_process_may_use(loads, monkeypatch, cpus, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cpus)))
    assert loads("workers: Auto").workers == loads("").workers == workers


def test_an_address_splits_into_what_a_socket_binds():
    found = [split_host_port(text) for text in ("node-1:80", "[::]:0", ":9733")]
    assert found == [("node-1", 80), ("::", 0), ("127.0.0.1", 9733)]


def test_storage_options_get_the_types_that_drivers_expect(loads, monkeypatch):
    monkeypatch.setenv("ANON", "false")
    config = loads("""
output:
  storage_options:
    anon: ${ANON}
    secret: 12345
    account: 0123
    version: "2"
    profile: null
    config_kwargs: {read_timeout: 2.5, retries: {max_attempts: 3}, hosts: [a, b]}
""")
    assert config.output.storage_options == {
        "anon": False,
        "secret": "12345",
        "account": "0123",
        "version": "2",
        "profile": None,
        "config_kwargs": {"read_timeout": 2.5, "retries": {"max_attempts": 3}, "hosts": ["a", "b"]},
    }
