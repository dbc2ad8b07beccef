import json
import re
import signal

import pytest
from gymnasium.spaces import Discrete

import rolloutd
from tests.support.daemons import cli, wait_for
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
    assert rows["STREAM"][:7] == ["WRITERS", "SAMPLES", "SAMPLES/S", "PUBLISHED", "WAITING", "OLDEST", "FILES"]
    assert re.fullmatch(r"1 1,205 [\d,]+ 1,200 5 \d+s 1", " ".join(rows[stream][:7]))
    assert rows[stream][-1] == str(daemon.output / stream)
    assert (report["pid"], report["spool"]) == (daemon.process.pid, str(daemon.spool))
    (entry,) = (entry for entry in report["streams"] if entry["name"] == stream)
    expected = {"producers": 1, "samples": 1205, "published_samples": 1200, "unpublished": 5, "error": None}
    assert expected.items() <= entry.items()
    assert entry["unpublished_age"] > 0


def test_status_keeps_a_streams_last_error_after_it_is_over(daemon, stream):
    with daemon.writer(stream, action_space=Discrete(2)) as writer:
        writer.append({"actions": 1})
    with pytest.raises(rolloutd.ColumnError), daemon.writer(stream, action_space=Discrete(3)) as writer:
        writer.append({"actions": 1})
    text = cli("status", "--address", daemon.address).stdout
    assert re.search(rf"{stream}: last error, \d+s ago: refused process \d+: .* has the action space", text)


@pytest.mark.slow
def test_watching_goes_on_through_a_restart(make_daemon, spawn):
    daemon = make_daemon().start()
    watcher = spawn("status", "--address", daemon.address, "--watch", "--json", "--interval", "20ms")
    looks = map(json.loads, watcher.stdout)
    with daemon.writer("s") as writer:
        writer.write(numbered(0, 50))
    assert next(s for look in looks for s in look["streams"] if s["samples"])["rate"] > 0
    daemon.stop()
    assert "daemon" in next(look for look in looks if "error" in look)["error"]
    daemon.start()
    assert next(look for look in looks if "pid" in look)["pid"] == daemon.process.pid
    watcher.send_signal(signal.SIGINT)
    watcher.communicate(timeout=60)
    assert watcher.returncode == 130


def test_watching_redraws_a_terminal(daemon, terminal):
    shown = terminal("status", "--address", daemon.address, "--watch", "--interval", "20ms")
    wait_for(lambda: shown.screen.count("\x1b[2J\x1b[1;1Hrolloutd") > 1, "a second look")


@pytest.mark.parametrize("verb", [["status"], ["publish"], ["forget", "walk"]], ids=lambda verb: verb[0])
def test_with_no_daemon_the_address_and_the_way_to_start_one_are_named(short_folder, verb):
    result = cli(*verb, "--address", short_folder / "none.sock")
    assert (result.returncode, result.stdout) == (1, "")
    assert f"no daemon answers at {short_folder / 'none.sock'}" in result.stderr
    assert "rolloutd serve" in result.stderr


@pytest.mark.slow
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
