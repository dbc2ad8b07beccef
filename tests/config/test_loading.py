import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from rolloutd.config import Config, Output, SpoolSettings, load
from rolloutd.errors import ConfigError


def test_no_file_gives_the_defaults_with_absolute_paths(tmp_path):
    config = load(None)
    assert config.listen.socket == "/run/user/1000/rolloutd/rolloutd.sock"
    assert config == Config(
        spool=SpoolSettings(path=f"{tmp_path}/.rolloutd"), output=Output(path=f"{tmp_path}/rollouts")
    )


def test_relative_paths_start_at_the_working_directory(tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/c.yaml").write_text("output: {path: data}\nstreams: {a: {path: other}}")
    config = load("etc/c.yaml")
    assert (config.output.path, config.output_for("a").path) == (f"{tmp_path}/data", f"{tmp_path}/other")


def test_flags_win_over_the_file_and_leave_the_rest(loads):
    config = loads(
        "output: {path: /a, max_file_age: 1h, new_obs: sparse}\nmetrics: false",
        {"output.path": "/${b}", "output.max_file_age": "30s", "metrics.listen": "0", "workers": 3},
    )
    assert config.output == Output(path="/${b}", max_file_age=30.0, new_obs="sparse")
    assert (config.metrics.listen, config.workers) == ("127.0.0.1:0", 3)


def test_a_bad_flag_names_its_setting(refusal):
    assert refusal("", {"output.max_file_size": "1"}) == (
        "the command line: output.max_file_size must be at least 1 KiB; got '1'"
    )


def test_a_default_socket_that_is_too_long_is_refused(monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", "/" + "x" * 100)
    with pytest.raises(ConfigError, match=r"listen\.socket must fit in the 107 bytes"):
        load(None)
    assert load(None, {"listen.socket": "/" + "x" * 106}).listen.socket == "/" + "x" * 106


@pytest.mark.parametrize("text", ["metrics: false", "metrics: off", "metrics: null"])
def test_the_metrics_section_can_be_switched_off_whole(loads, text):
    assert loads(text).metrics.listen is None


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("ouput: {}", "unknown setting ouput; did you mean output?"),
        ("output: {max_filesize: 1}", "output.max_filesize; did you mean output.max_file_size?"),
        ("output: {Max-File-Age: 1}", "did you mean output.max_file_age?"),
        ("compression: lz4", "did you mean output.compression?"),
        ("path: data", "did you mean spool.path or output.path?"),
        ("limits: {max_memory: 1GiB}", "did you mean max_memory, at the top level?"),
        ("output.path: data", "write it as path, indented under output"),
        ("spool: {colour: red}", "spool has path, max_size"),
        ("streams: {a: {newobs: full}}", "did you mean output.new_obs?"),
        ("streams: {new_obs: sparse}", "put it under a stream's name"),
        ("streams: {my stream: {}}", "no stream can match"),
    ],
)
def test_an_unknown_key_comes_with_the_nearest_name(refusal, text, advice):
    message = refusal(f"# first\n{text}")
    assert message.startswith("c.yaml, line 2: ")
    assert advice in message


def test_globs_apply_in_order_and_the_exact_name_last(loads):
    config = loads("""
output: {max_file_age: 1}
streams:
  ALE/Pong-v5: {compression: none}
  "*": {compression: lz4, timeout: 2}
  "ALE/*": {compression: zstd, new_obs: Sparse}
""")
    everyone = replace(config.output, compression="lz4", timeout=2.0)
    atari = replace(everyone, compression="zstd", new_obs="sparse")
    assert config.output_for("ale/Pong-v5") == everyone
    assert config.output_for("ALE/Breakout-v5") == atari
    assert config.output_for("ALE/Pong-v5") == replace(atari, compression="none")


def test_a_bad_override_names_its_stream(refusal):
    assert "line 3: streams.a.timeout must be a duration" in refusal("streams:\n  a:\n    timeout: soon")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("spool: {path: a}\noutput: {path: ./a/}", "the same folder"),
        ("spool: {path: a}\noutput: {path: link}", "the same folder"),
        ("spool: {path: a}\noutput: {path: a/.b}", "inside the spool"),
        ("spool: {path: a/b/.spool}\noutput: {path: a}", "a stream's folder"),
        ("streams: {s: {path: .rolloutd/s}}", "streams.s.path"),
    ],
)
def test_a_spool_and_an_output_that_overlap_are_refused(refusal, text, reason):
    os.symlink("a", "link")
    assert reason in refusal(text)


def test_a_hidden_spool_may_lie_in_the_output_and_a_shared_prefix_is_no_overlap(loads, tmp_path):
    assert loads("output: {path: .}").output.path == str(tmp_path)
    assert loads("spool: {path: /a/data-spool}\noutput: {path: /a/data}").output.path == "/a/data"


def test_a_path_that_the_locale_cannot_name_is_refused(tmp_path):
    file = tmp_path / "rolloutd.yaml"
    file.write_text("output: {path: /données}", encoding="utf-8")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "rolloutd", "check-config", file]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == os.EX_CONFIG
    assert "output.path must fit the locale's encoding, ascii, unless you set PYTHONUTF8=1" in result.stderr


def test_loading_imports_none_of_the_heavy_libraries():
    code = "import sys, rolloutd.config; print(sorted({'numpy', 'pyarrow', 'fsspec'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
