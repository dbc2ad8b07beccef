import json
import os
import re
import subprocess

import pytest

from rolloutd.config import Config, Output, secrets_in
from tests.support.daemons import ROLLOUTD, cli, patched, wait_for
from tests.support.samples import numbered

# Publishing fails as a careless driver might: a warning, a library's own log line, and an error with the secret.
LEAKY = patched("""
    import logging, threading, warnings
    from rolloutd.output.stores import local

    only_once = threading.Lock()

    def put(*arguments):
        only_once.acquire()
        warnings.warn("first\\nsecond")
        logging.getLogger("driver").warning("key hunter2hunter2\\n<0>forged")
        raise RuntimeError("denied for hunter2hunter2\\n<0>forged \\x1b[2J")

    local.LocalStore.put = put
""")


def leak(make_daemon, form):
    daemon = make_daemon(log={"format": form}, output={"storage_options": {"secret": "hunter2hunter2"}})
    with daemon.start(command=LEAKY).writer("s") as writer:
        writer.write(numbered(0, 1))
    daemon.process.terminate()
    wait_for(lambda: "trying again" in daemon.log, "the failure")
    daemon.kill()
    lines = daemon.log.splitlines()
    (daemon.root / "daemon.log").write_text("")  # its traceback is expected
    assert not [line for line in lines if "hunter2" in line or "\x1b" in line]
    assert len(lines) == 5
    return lines


@pytest.mark.slow
def test_text_lines_start_with_the_time(make_daemon):
    levels = [re.match(r"\d{4}-\d\d-\d\dT[\d:]{8}[+-]\d{4} (\w+) ", line)[1] for line in leak(make_daemon, "text")]
    assert levels == ["INFO", "INFO", "WARNING", "WARNING", "ERROR"]


@pytest.mark.slow
def test_journal_lines_start_with_their_priority(make_daemon):
    assert [line[:3] for line in leak(make_daemon, "journal")] == ["<6>", "<6>", "<4>", "<4>", "<3>"]


@pytest.mark.slow
def test_json_lines_keep_their_text(make_daemon):
    event = json.loads(leak(make_daemon, "json")[3])
    assert event | {"time": ""} == {"time": "", "level": "warning", "logger": "driver", "message": "key ***\n<0>forged"}


@pytest.mark.parametrize(("is_ours", "start"), [(True, "<2>"), (False, "Error: ")])
def test_a_configuration_error_has_a_priority_only_where_standard_error_is_the_journal(tmp_path, is_ours, start):
    with open(tmp_path / "journal", "w+") as journal:
        found = os.fstat(journal.fileno())
        environment = os.environ | {"JOURNAL_STREAM": f"{found.st_dev}:{found.st_ino + (not is_ours)}"}
        assert subprocess.run([*ROLLOUTD, "serve", "--format", "csv"], stderr=journal, env=environment).returncode == 78
    assert (tmp_path / "journal").read_text().startswith(start)


def test_a_configuration_error_is_json_on_request():
    result = cli("serve", "--log-format", "JSON", "--config", "absent.yaml")
    assert (result.returncode, json.loads(result.stderr)["level"]) == (78, "critical")


@pytest.mark.slow
def test_the_level_hides_what_is_below_it(make_daemon):
    daemon = make_daemon(log={"level": "WARN"}).start()
    assert (daemon.stop(), daemon.log) == (0, "")


def test_secrets_are_found_wherever_settings_hold_them():
    options = {
        "connection_string": "AccountName=experiments;AccountKey=a/b+c/d+e==",
        "region": "eu-central-1",
    }
    config = Config(output=Output(path="ftp://me:in-the-url@host/x"), streams={"s": {"storage_options": options}})
    found = secrets_in(config)
    assert {"in-the-url", "a/b+c/d+e==", "a%2Fb%2Bc%2Fd%2Be%3D%3D"} <= found
    assert not {"experiments", "eu-central-1"} & found
