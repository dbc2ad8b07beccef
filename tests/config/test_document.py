import os

import pytest

from rolloutd.config import load
from rolloutd.errors import ConfigError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encoding_and_line_ends_make_no_difference(loads, encoding, newline):
    assert loads(f"output:{newline}  path: /données{newline}".encode(encoding)).output.path == "/données"


def test_a_stray_byte_is_harmless_in_a_comment_and_refused_in_a_value(loads, refusal):
    assert loads("# données\nworkers: 3".encode("latin-1")).workers == 3
    assert "line 2: this line is not valid UTF-8" in refusal("output:\n  path: /données".encode("latin-1"))


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "{}", "output:\nstreams:\nmetrics:\nlimits: {}"])
def test_an_empty_file_or_section_means_the_defaults(loads, text):
    assert loads(text) == load(None)


def test_no_break_spaces_from_a_web_page_count_as_spaces_outside_values(loads):
    assert loads("output:\xa0\n\xa0\xa0path:\xa0/a\xa0b").output.path == "/a\xa0b"


def test_variables_are_replaced_once_and_never_parsed(loads, monkeypatch):
    monkeypatch.setenv("ODD", "a: ${HOME} #b")
    monkeypatch.delenv("UNSET", raising=False)
    assert loads("output:\n  path: /${ODD}/${UNSET:-c}/$${d}").output.path == "/a: ${HOME} #b/c/${d}"


def test_an_unset_variable_is_named(refusal, monkeypatch):
    monkeypatch.delenv("DATA", raising=False)
    assert refusal("output:\n  path: ${DATA}/x") == (
        "c.yaml, line 2: output.path uses the environment variable DATA, which is not set"
    )


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later(loads):
    config = loads("""
streams:
  a: &a {compression: lz4, new_obs: sparse}
  b: &b {compression: zstd, timeout: 5}
  c: {new_obs: full, <<: [*a, *b]}
  d: *a
""")
    assert config.streams["c"] == {"compression": "lz4", "new_obs": "full", "timeout": 5.0}
    assert config.streams["d"] == {"compression": "lz4", "new_obs": "sparse"}


def test_an_alias_bomb_is_refused(refusal):
    levels = [f"l{n + 1}: &l{n + 1} [{', '.join([f'*l{n}'] * 9)}]" for n in range(12)]
    assert "too many values" in refusal("\n".join(["l0: &l0 x", *levels]))


def test_nothing_is_executed(refusal):
    assert "tags are not supported" in refusal("workers: !!python/object/apply:os.mkdir [made]")
    assert not os.path.exists("made")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("workers: 2\n\nworkers: 3", "line 3: workers is set twice, here and on line 1"),
        ("output: &o\n  storage_options: *o", "line 2: an alias refers to a value that contains it"),
        ("output: &o\n  <<: *o", "line 2: an alias refers to a value that contains it"),
        ("output:\n  <<: 3", "line 2: << must be followed by a mapping"),
        ("workers: " + "[" * 40 + "]" * 40, "nested more than 32 deep"),
        ("workers: " + "[" * 2000, "nested more than 32 deep"),
        ("workers: 2\n---\nworkers: 3", "line 3: a second YAML document"),
        ("output:\n\tpath: x", "use spaces, not tabs"),
        ("streams:\n  *-v5: {}", "put quotes around"),
        ("metrics:\n  listen: [::1]:9733", "put quotes around"),
        ('output:\n  path: "x\n\nworkers: 2\n', "line 2: this is not valid YAML"),
        ("output:\n  path: \u201cdata\u201d", "line 2: YAML does not know curly quotes"),
        ("output:\n  path: ${DATA/x", "line 2: output.path has a ${"),
        ("output: {path:data}", "path must be followed by a colon and a space"),
        ("workers: 2\n\x01", "line 2: YAML allows no control characters"),
        ("```yaml\nworkers: 2\n```", "remove the Markdown fence"),
        ("- workers: 2", "not a list"),
        ("output: data", "output must hold lines of the form `path: ...`"),
    ],
    ids=lambda text: text[:30],
)
def test_a_malformed_file_is_refused_with_the_cause(refusal, text, message):
    assert message in refusal(text)


def test_a_huge_file_is_refused(refusal):
    assert "larger than 1 MiB" in refusal("#" * (2 << 20))


@pytest.mark.parametrize(("path", "reason"), [("absent.yaml", "No such file"), (".", "Is a directory")])
def test_a_file_that_cannot_be_read_is_a_config_error(path, reason):
    with pytest.raises(ConfigError, match=f"cannot read the configuration file {path}: {reason}"):
        load(path)
