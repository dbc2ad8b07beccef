import json

import pytest

from tests.support.daemons import cli
from tests.support.samples import numbered


def test_status_shows_a_streams_counts_as_text_and_as_json(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write(numbered(0, 1200))
        writer.publish()
        writer.write(numbered(1200, 1205))
        writer.flush()
        text = cli("status", "--address", daemon.address).stdout
        report = json.loads(cli("status", "--address", daemon.address, "--json").stdout)

    rows = {words[0]: words[1:] for line in text.splitlines() if (words := line.split())}
    assert rows["socket"] == [daemon.address]
    assert rows["STREAM"][:5] == ["WRITERS", "SAMPLES", "PUBLISHED", "WAITING", "FILES"]
    assert rows[stream][:5] == ["1", "1,205", "1,200", "5", "1"]
    assert rows[stream][-1] == str(daemon.output / stream)
    assert (report["pid"], report["spool"]) == (daemon.process.pid, str(daemon.spool))
    (entry,) = (entry for entry in report["streams"] if entry["name"] == stream)
    expected = {"producers": 1, "samples": 1205, "published_samples": 1200, "unpublished": 5, "error": None}
    assert expected.items() <= entry.items()


@pytest.mark.parametrize("verb", [["status"], ["publish"], ["forget", "walk"]], ids=lambda verb: verb[0])
def test_with_no_daemon_the_address_and_the_way_to_start_one_are_named(short_folder, verb):
    result = cli(*verb, "--address", short_folder / "none.sock")
    assert (result.returncode, result.stdout) == (1, "")
    assert f"no daemon answers at {short_folder / 'none.sock'}" in result.stderr
    assert "rolloutd serve" in result.stderr


def test_publish_cuts_one_stream_or_all(make_daemon, monkeypatch):
    daemon = make_daemon().start()
    monkeypatch.setenv("ROLLOUTD_ADDRESS", daemon.address)
    for name in ("one", "other"):
        with daemon.writer(name) as writer:
            writer.write(numbered(0, 5))
    assert cli("publish", "one").returncode == 0
    assert (len(daemon.files("one")), len(daemon.files("other"))) == (1, 0)
    assert cli("publish").returncode == 0
    assert (len(daemon.files("one")), len(daemon.files("other"))) == (1, 1)


def test_publish_names_an_unknown_stream(daemon):
    result = cli("publish", "unheard-of", "--address", daemon.address)
    assert result.returncode == 1
    assert "no stream 'unheard-of'" in result.stderr


def test_publish_names_a_bad_timeout():
    result = cli("publish", "--timeout", "soon")
    assert result.returncode == 2
    assert "Invalid value for '--timeout': 'soon' must be" in result.stderr
