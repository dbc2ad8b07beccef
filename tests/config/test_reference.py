"""Keeps the reference file and the page of docs true to the code."""

import re
from pathlib import Path

import msgspec
import yaml

from rolloutd.addresses import SYSTEM_SOCKET
from rolloutd.config import Config, Listen, Output, SpoolSettings, load
from rolloutd.config.settings import SETTINGS as DECLARED
from rolloutd.formats.registry import FORMATS

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "config/rolloutd.yaml"
PAGE = ROOT / "docs/configuration.md"


def dotted_keys(tree):
    names = []
    for name, value in tree.items():
        names += [f"{name}.{key}" for key in value] if value and isinstance(value, dict) else [name]
    return names


SETTINGS = dotted_keys(msgspec.to_builtins(Config()))


def test_every_setting_has_a_rule():
    assert {*DECLARED, "streams"} == set(SETTINGS)


def test_the_setting_of_the_format_offers_every_format(loads, refusal):
    assert [loads(f"output: {{format: {name}}}").output.format for name in FORMATS] == list(FORMATS)
    assert re.findall(r"\w+", re.search("must be (.*);", refusal("output: {format: x}"))[1].replace(" or", "")) == [
        *FORMATS
    ]


def test_the_reference_file_has_every_setting():
    assert dotted_keys(yaml.safe_load(REFERENCE.read_text())) == SETTINGS


def test_the_reference_file_is_the_defaults_with_a_system_services_paths():
    assert load(REFERENCE) == Config(
        listen=Listen(socket=SYSTEM_SOCKET),
        spool=SpoolSettings(path="/var/lib/rolloutd/spool"),
        output=Output(path="/var/lib/rolloutd/data"),
    )


def test_the_reference_files_example_works_once_uncommented(loads):
    text = re.sub(r"(?<=\nstreams:\n)(  # .*\n)+", lambda m: m[0].replace("# ", ""), REFERENCE.read_text())
    output = loads(text).output_for("ALE/Pong-v5")
    assert (output.new_obs, output.max_num_samples_per_file) == ("sparse", 20_000)


def test_the_docs_list_every_setting_with_its_default(loads):
    rows = re.findall(r"^\| `([a-z_.]+)` \| `(.+?)` \|", PAGE.read_text(), re.MULTILINE)
    assert [name for name, _ in rows] == SETTINGS
    for name, default in rows:
        line = ":\n  ".join(name.split(".")) + ": " + re.sub(r"\$(\w+)", r"${\1}", default)
        assert loads(line) == load(None), name


def test_the_docs_example_does_what_they_say(loads, monkeypatch):
    monkeypatch.setenv("S3_SECRET", "s")
    (example,) = re.findall(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert loads(example).output_for("ALE/Pong-v5") == Output(
        path="s3://experiments/rollouts",
        storage_options={"secret": "s"},
        new_obs="sparse",
        max_num_samples_per_file=20_000,
    )
