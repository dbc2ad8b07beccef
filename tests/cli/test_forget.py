import shutil

import numpy as np
import pytest

import rolloutd
from tests.support.daemons import cli, wait_for
from tests.support.samples import numbered


def assert_refused(result, reason):
    assert result.returncode == 1
    assert reason in result.stderr
    assert "Traceback" not in result.stderr


def write(daemon, stream, columns):
    with daemon.writer(stream) as writer:
        writer.write(columns)
    wait_for(lambda: not daemon.stream(stream)["producers"], "the writer to be gone")


def assert_takes_other_columns(daemon, stream):
    write(daemon, stream, {"other": np.arange(3)})
    assert daemon.dataset(stream).read()["other"].tolist() == [0, 1, 2]


@pytest.mark.slow
def test_it_is_refused_until_writers_rows_and_files_are_gone(daemon, stream):
    def forget():
        return cli("forget", stream, "--address", daemon.address)

    with daemon.writer(stream) as writer:
        writer.write(numbered(0, 5))
        writer.flush()
        assert_refused(forget(), "still has writers")
    wait_for(lambda: not daemon.stream(stream)["producers"], "the writer to be gone")
    assert_refused(forget(), "5 rows that are not published")
    daemon.publish(stream)
    assert_refused(forget(), f"still has files in {daemon.output / stream}")
    shutil.move(daemon.output / stream, "moved")
    with pytest.raises(rolloutd.ColumnError):
        write(daemon, stream, {"other": np.arange(3)})
    wait_for(lambda: not daemon.stream(stream)["producers"], "the writer to be gone")

    assert forget().returncode == 0
    assert_takes_other_columns(daemon, stream)
    assert len(rolloutd.Dataset("moved")) == 5


@pytest.mark.slow
def test_a_forgotten_stream_stays_forgotten_after_a_restart(make_daemon):
    daemon = make_daemon().start()
    write(daemon, "walk", numbered(0, 5))
    daemon.publish()
    shutil.rmtree(daemon.output / "walk")
    assert cli("forget", "walk", "--address", daemon.address).returncode == 0
    daemon.kill()
    assert_takes_other_columns(daemon.start(), "walk")


@pytest.mark.slow
def test_with_no_daemon_it_changes_the_spool_in_the_working_folder(make_daemon, tmp_path):
    daemon = make_daemon(spool={"path": str(tmp_path / ".rolloutd")}, output={"path": str(tmp_path / "rollouts")})
    write(daemon.start(), "ALE/walk", numbered(0, 5))
    daemon.stop()
    assert_refused(cli("forget", "ALE/walk"), "still has files")
    shutil.rmtree(daemon.output / "ALE/walk")
    assert cli("forget", "ALE/walk").returncode == 0
    assert_takes_other_columns(daemon.start(), "ALE/walk")


@pytest.mark.slow
def test_in_a_killed_daemons_spool_unpublished_rows_stay_as_they_are(make_daemon):
    daemon = make_daemon().start()
    write(daemon, "walk", numbered(0, 5))
    daemon.publish()
    shutil.rmtree(daemon.output / "walk")
    write(daemon, "waiting", numbered(0, 7))
    daemon.kill()

    assert_refused(cli("forget", "waiting", "--spool", daemon.spool), "run `rolloutd drain`")
    assert cli("forget", "walk", "--config", daemon.config).returncode == 0
    assert cli("drain", "--config", daemon.config).stdout == "Published 7 samples.\n"
    assert len(daemon.dataset("waiting")) == 7


@pytest.mark.slow
def test_a_spool_in_use_is_left_to_its_daemon(daemon):
    assert_refused(cli("forget", "walk", "--config", daemon.config), "--address")


@pytest.mark.slow
def test_with_no_daemon_and_no_spool_it_says_so_and_makes_none(tmp_path):
    assert_refused(cli("forget", "walk"), f"no spool at {tmp_path / '.rolloutd'}")
    assert not list(tmp_path.iterdir())
