import json
import os
import re
import signal

import psutil
import pytest

import rolloutd
from tests.support.daemons import cli, wait_for
from tests.support.samples import numbered

ENDLESS = 10**9


@pytest.mark.slow
def test_the_demo_works_twice_in_one_folder(short_folder):
    for total in (600, 1200):
        result = cli("demo", "--steps", 300)
        assert (result.returncode, result.stderr) == (0, "")
        assert re.search(r"Wrote 600 samples in [\d.]+ s: 1 file,", result.stdout)
        assert f"now holds {total:,} samples" in result.stdout
    assert "rolloutd.Dataset('rollouts/demo/cartpole').read()" in result.stdout
    assert len(rolloutd.Dataset("rollouts/demo/cartpole").runs) == 4
    assert os.listdir() == ["rollouts"]
    assert not list(short_folder.iterdir())


@pytest.mark.slow
def test_the_demo_names_a_folder_that_holds_other_columns(make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("demo/cartpole") as writer:
        writer.write(numbered(0, 5))
        writer.publish()
    result = cli("demo", "--steps", ENDLESS, "--output", daemon.output)
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: {daemon.output}/demo/cartpole holds other data")
    assert "Traceback" not in result.stderr
    assert len(daemon.dataset("demo/cartpole")) == 5


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "kill"])
def test_a_stopped_demo_has_shown_progress_and_leaves_only_its_data(terminal, short_folder, signum):
    demo = terminal("demo", "--steps", ENDLESS)
    wait_for(lambda: re.search(rf"[1-9]\d*/{2 * ENDLESS}", demo.screen), "progress")
    children = psutil.Process(demo.process.pid).children()
    if signum == signal.SIGINT:
        demo.press_ctrl_c()
    else:
        demo.process.terminate()
    assert demo.exit_status() == 128 + signum
    wait_for(lambda: not any(map(_is_alive, children)), "the demo's processes to end")
    assert "Traceback" not in demo.screen
    assert len(rolloutd.Dataset("rollouts/demo/cartpole")) > 0
    assert not list(short_folder.iterdir())


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_bench_reports_both_ways_of_writing_and_deletes_its_files():
    result = cli("bench", "--data", "image", "--producers", 1, "--rounds", 1, "--scale", 0.002)
    assert (result.returncode, result.stderr) == (0, "")
    assert "128 samples" in result.stdout
    assert re.search(r"rolloutd +[\d,]+ samples/s .*\n +pyarrow +[\d,]+ samples/s", result.stdout)
    assert not os.listdir()


@pytest.mark.slow
def test_bench_reports_as_json():
    (figures,) = json.loads(cli("bench", "--data", "vector", "--rounds", 1, "--scale", 0.001, "--json").stdout)
    assert (figures["data"], figures["producers"], figures["samples"]) == ("vector", 2, 8000)
    assert {"samples_per_second", "pyarrow_samples_per_second", "daemon_peak_mb"} <= figures.keys()
