"""The first release's daemon, with today's writers, and on spools and folders that today's daemon has left."""

import shutil
import signal

import gymnasium as gym
import numpy as np
import pytest

import rolloutd
from tests.support import cameras
from tests.support.daemons import cli
from tests.support.samples import IMAGE, assert_numbered, numbered

pytestmark = pytest.mark.slow


@pytest.fixture
def old_daemon(first_release, make_daemon):
    return make_daemon().start(command=first_release.command)


def stored_bytes(spool):
    return {path: path.read_bytes() for path in spool.rglob("*") if path.is_file() and path.name != "lock"}


def test_todays_writers_work_with_the_old_daemon(old_daemon):
    with old_daemon.writer("s") as writer:
        for start, stop in [(0, 5), (5, 2000)]:
            writer.write(numbered(start, stop, shape=(128,)) | {"eps_id": [7] * (stop - start)})
        writer.label(7, score=0.25), writer.label(7, score=0.5)
        writer.publish()
    dataset = rolloutd.Dataset(old_daemon.output / "s")
    assert_numbered(dataset.read(), {0: 2000}, (128,))
    assert dataset.labels == {7: {"score": 0.5}}
    with rolloutd.record(gym.make("CartPole-v1"), "env", address=old_daemon.address) as env:
        env.reset(seed=0)
        seen = [env.step(step % 2)[0].tolist() for step in range(5)]
    assert old_daemon.dataset("env").read()["new_obs"].tolist() == seen


@pytest.mark.parametrize("is_first_call", [False, True])
def test_a_change_that_the_old_daemon_cannot_make_says_so_and_costs_no_other_row(old_daemon, is_first_call):
    with old_daemon.writer("s", evolve=True) as first, old_daemon.writer("s", evolve=True) as second:
        first.append({"x": np.float32(1)}), first.flush()
        writer = second if is_first_call else first
        for change in ({"x": 0.1}, {"x": np.float32(2), "value": 1}):
            with pytest.raises(rolloutd.ColumnError, match="too old for evolve=True; upgrade it"):
                writer.append(change)
        writer.append({"x": np.float32(3)})
    assert old_daemon.dataset("s").read()["x"].tolist() == [1, 3]


def test_a_writer_evolves_once_its_daemon_is_upgraded(old_daemon):
    with old_daemon.writer("s", evolve=True) as writer:
        writer.append({"x": np.float32(1)}), writer.flush()
        old_daemon.kill()
        old_daemon.start()
        writer.append({"x": 0.1, "value": 2})
    assert old_daemon.dataset("s").read()["x"].tolist() == [1, 0.1]


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
def test_a_writer_outlasts_a_downgrade_and_an_upgrade_of_a_spool_that_never_evolved(first_release, make_daemon, signum):
    daemon = make_daemon(output={"max_num_samples_per_file": 10}).start()
    with daemon.writer("s") as writer:
        for start, command in [(0, {"command": first_release.command}), (25, {})]:
            writer.write(numbered(start, start + 25) | {"eps_id": [start] * 25})
            writer.label(start, score=1), writer.label(start, score=2)
            writer.flush()
            daemon.stop(signum)
            dataset = daemon.start(**command).dataset("s")
            assert_numbered(dataset.read(), {0: start + 25})
            assert dataset.labels[start] == {"score": 2}
    assert "ERROR" not in daemon.log


def test_the_old_daemon_refuses_an_evolved_spool_unharmed_and_starts_once_that_is_drained(first_release, make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("s", evolve=True) as writer:
        writer.append({"x": np.float32(1)})
        writer.append({"x": 0.1, "value": 2})
    daemon.kill()
    before = stored_bytes(daemon.spool)
    assert daemon.start(wait=False, command=first_release.command).process.wait(60) != 0
    assert f"the spool {daemon.spool} has format version 2, and this rolloutd knows up to 1" in daemon.log
    assert stored_bytes(daemon.spool) == before

    # These are the steps of a downgrade in docs/operations.md.
    assert daemon.start().stop() == 0
    assert cli("drain", "--config", daemon.config).returncode == 0
    shutil.rmtree(daemon.spool)
    with daemon.start(command=first_release.command).writer("s") as writer:
        writer.append({"x": np.float32(3)})
    assert daemon.dataset("s").read()["x"].tolist() == [1, 0.1, 3]


def test_compressed_pages_go_to_whichever_daemon_is_there(first_release, make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("s") as writer:
        writer.write(numbered(0, 1, shape=IMAGE)), writer.flush()
        assert daemon.stop() == 0
        # These are compressed and packed for today's daemon, which never gets them.
        for start in range(1, 201, 25):
            writer.write(numbered(start, start + 25, shape=IMAGE))
        daemon.start(command=first_release.command)
        writer.write(numbered(201, 250, shape=IMAGE)), writer.flush()
        daemon.kill()
        daemon.start()
        writer.write(numbered(250, 300, shape=IMAGE))
    daemon.kill()
    # The first release would take the pages in this spool for damage.
    assert daemon.start(wait=False, command=first_release.command).process.wait(60) != 0
    assert "has format version 2" in daemon.log
    assert_numbered(daemon.start().dataset("s").read(), {0: 300}, IMAGE)


def test_close_has_the_old_daemon_publish(old_daemon):
    writer = old_daemon.writer("s")
    writer.write(numbered(0, 5))
    writer.close(publish=True)
    assert_numbered(rolloutd.Dataset(old_daemon.output / "s").read(), {0: 5})


def test_following_the_old_daemon_live_says_that_it_is_too_old(old_daemon):
    with pytest.raises(rolloutd.VersionError, match="too old to be followed live"):
        rolloutd.Dataset(old_daemon.output / "s", allow_empty=True).follow(live=old_daemon.address)


def test_the_old_daemon_takes_many_labels_and_text_ids(old_daemon):
    with old_daemon.writer("s") as writer:
        writer.write({"eps_id": ["a", "b"]})
        writer.label(["a", "b"], reward=[1, 2])
    assert old_daemon.dataset("s").read(labels="reward")["reward"].tolist() == [1, 2]


def test_a_codec_says_that_the_daemon_is_too_old_and_stores_nothing(old_daemon):
    with pytest.raises(rolloutd.VersionError, match="too old for columns with a codec; upgrade it"):
        cameras.record(old_daemon, "s", 1)
    assert not old_daemon.stream("s").get("samples")


def test_the_old_daemon_refuses_a_spool_with_frames(first_release, make_daemon):
    daemon = make_daemon().start()
    cameras.record(daemon, "s", 3)
    daemon.kill()
    assert daemon.start(wait=False, command=first_release.command).process.wait(60) != 0
    assert "has format version 2" in daemon.log
