import os

import pytest

from rolloutd.config import load
from rolloutd.errors import ConfigError


@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encoding_and_line_ends_make_no_difference(loads, refusal, mark, encoding, newline):
    assert loads(f"{mark}output:{newline}  path: /données{newline}".encode(encoding)).output.path == "/données"
    assert "line 2: this is not valid YAML" in (message := refusal(f"{mark}output:{newline}\tpath: x".encode(encoding)))
    assert "not tabs" in message


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("path", ["/data", "/données"])
def test_other_encodings_are_refused_with_the_way_out(refusal, encoding, path):
    assert refusal(f"output:\n  path: {path}".encode(encoding)).endswith("save the file as UTF-8")


@pytest.mark.parametrize("text", ["workers: 3\n# données", "output:\n  path: /données"])
def test_a_stray_byte_is_refused_with_its_line(refusal, text):
    assert refusal(text.encode("latin-1")) == "c.yaml, line 2: this line is not valid UTF-8; save the file as UTF-8"


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "{}", "output:\nstreams:\nmetrics:\nlimits: {}"])
def test_an_empty_file_or_section_means_the_defaults(loads, text):
    assert loads(text) == load(None)


@pytest.mark.parametrize(
    "text",
    [
        "output:\xa0\n\xa0\xa0path:\xa0/a",
        "output:\n\xa0\xa0path: /a",
        "output:\n  path:\xa0/a\n  format: json",
        "output:\n  path:\xa0/a\n  # a comment\n  format: json",
        "output:\n  path: /a\xa0# a comment",
        "output:\n  storage_options:\n    \xa0region: eu",
        "output:\n  storage_options:\n    secret: \xa0abc",
    ],
)
def test_a_no_break_space_in_place_of_a_space_is_refused(refusal, text):
    assert "no-break spaces" in refusal(text)


def test_a_no_break_space_inside_a_value_is_kept(loads):
    assert loads("output:\n  path: /a\xa0b").output.path == "/a\xa0b"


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


@pytest.mark.slow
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
        ("# éééééééééééééééé\n\n\x01", "line 3: YAML allows no control characters"),
        (r'workers: "\UFFFFFFFF"', "single quotes around text with a backslash"),
        (r'workers: "\U00110000"', "single quotes around text with a backslash"),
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
