"""The first release's writers and `Dataset`, with today's daemon."""

import zlib

import gymnasium as gym
import numpy as np
import pytest

import rolloutd
from tests.support.samples import assert_numbered, numbered

pytestmark = pytest.mark.slow

# It writes one row for each line of its input, which has the value of `x`.
WRITE = """
    import sys, numpy as np, rolloutd
    with rolloutd.Writer(sys.argv[2], sys.argv[1]) as writer:
        for line in sys.stdin:
            writer.append({"x": np.float32(line), "kept": 1})
            writer.flush()
            print("stored", flush=True)
"""
RECORD = """
    import sys, gymnasium as gym, rolloutd
    with rolloutd.record(gym.make("CartPole-v1"), sys.argv[2], address=sys.argv[1]) as env:
        env.reset(seed=0)
        print([env.step(step % 2)[0].tolist() for step in range(5)])
"""


def write(process, x):
    print(x, file=process.stdin, flush=True)
    assert process.stdout.readline() == "stored\n"


def test_an_old_client_writes_labels_and_asks_for_the_status(first_release, daemon, stream):
    code = """
        import sys, rolloutd
        from rolloutd.cli import main
        from tests.support.samples import numbered
        with rolloutd.Writer(sys.argv[2], sys.argv[1]) as writer:
            # These batches are sparse, and the second is compressed.
            for start, stop in [(0, 5), (5, 2000)]:
                writer.write(numbered(start, stop, shape=(128,)) | {"eps_id": [7] * (stop - start)})
            writer.label(7, score=0.5)
            writer.publish()
        sys.argv[1:] = ["status", "--address", sys.argv[1]]
        main()
    """
    assert stream in first_release.run(code, daemon.address, stream)
    dataset = rolloutd.Dataset(daemon.output / stream)
    assert_numbered(dataset.read(), {0: 2000}, (128,))
    assert dataset.labels == {7: {"score": 0.5}}


@pytest.mark.parametrize("added", [5, "text", [1, 2], {"k": 1}, rolloutd.Column("json")], ids=repr)
def test_old_writers_go_on_beside_one_that_evolves(first_release, make_daemon, added):
    columns, added = ({"added": added}, {"k": [1]}) if isinstance(added, rolloutd.Column) else ({}, added)
    daemon = make_daemon().start()
    with first_release.start(WRITE, daemon.address, "s") as early:
        write(early, 1)
        with daemon.writer("s", evolve=True, columns=columns) as new:
            new.append({"x": 0.1, "added": added, "infos": {"k": 1}})
        write(early, 2)
        with first_release.start(WRITE, daemon.address, "s") as late:
            write(late, 3)
            daemon.kill()
            daemon.start()
            write(early, 4), write(late, 5)
    rows = daemon.dataset("s").read()
    assert rows["x"].tolist() == [1, 0.1, 2, 3, 4, 5]
    assert rows["kept"].tolist() == [1, None, 1, 1, 1, 1]
    assert [value is None for value in rows["added"]] == [True, False, True, True, True, True]
    assert len(daemon.files("s")) == 2


def test_the_setting_lets_an_old_writer_change_a_table(first_release, make_daemon):
    daemon = make_daemon(output={"evolve": True}).start()
    with daemon.writer("s") as new:
        new.append({"x": np.uint8(255), "other": 2})
        new.flush()
        with first_release.start(WRITE, daemon.address, "s") as old:
            write(old, 0.5)
        new.append({"x": np.uint8(3), "other": 4})
    rows = daemon.dataset("s").read(["x", "kept", "other"])
    assert {name: column.tolist() for name, column in rows.items()} == {
        "x": [255, 0.5, 3],
        "kept": [None, 1, None],
        "other": [2, None, 4],
    }


def test_an_old_recorder_records_into_a_stream_that_has_evolved(first_release, daemon, stream):
    with rolloutd.record(gym.make("CartPole-v1"), stream, address=daemon.address) as env:
        env.reset(seed=0), env.step(0)
    with daemon.writer(stream, evolve=True) as new:
        new.append({"obs": np.full(4, 0.1), "new_obs": np.full(4, 0.1), "value": 1.0})
    seen = first_release.run(RECORD, daemon.address, stream)
    assert str([obs.tolist() for obs in daemon.dataset(stream).read()["new_obs"][2:]]) == seen


@pytest.mark.parametrize("kind", ["ten", "sparse", "json"])
def test_the_old_dataset_reads_what_uses_nothing_new(first_release, daemon, stream, kind):
    with daemon.writer(f"{kind}/{stream}", action_space=gym.spaces.Discrete(3), metadata={"seed": 1}) as writer:
        writer.write(numbered(0, 25) | {"eps_id": [7] * 25, "actions": [2] * 25})
        writer.label(7, score=0.5)
        writer.publish()
    code = """
        import sys, rolloutd
        from tests.support.samples import assert_numbered
        dataset = rolloutd.Dataset(sys.argv[1])
        assert_numbered(dataset.read(), {0: 25})
        print(dataset.labels, dataset.action_space, [run.metadata for run in dataset.runs.values()])
    """
    assert first_release.run(code, daemon.output / kind / stream) == "{7: {'score': 0.5}} Discrete(3) [{'seed': 1}]"


def test_the_old_dataset_reads_each_file_of_an_evolved_stream_and_refuses_the_mix(first_release, daemon, stream):
    with daemon.writer(stream, evolve=True) as writer:
        for sample in ({"x": np.float32(0.5)}, {"x": 0.1, "value": 1}):
            writer.append(sample), writer.publish()
    code = """
        import sys, pytest, rolloutd
        with pytest.raises(rolloutd.DatasetError, match="columns"):
            rolloutd.Dataset(sys.argv[1]).read()
        print([rolloutd.Dataset(path).read()["x"].item() for path in sys.argv[2:]])
    """
    assert first_release.run(code, daemon.output / stream, *daemon.files(stream)) == "[0.5, 0.1]"


FRAME = """
    import sys, numpy as np, rolloutd
    try:
        with rolloutd.Writer(sys.argv[2], sys.argv[1]) as writer:
            writer.append({"top": np.full((40, 40, 3), 9, np.uint8)})
        print("stored")
    except rolloutd.ColumnError as error:
        print(error)
"""


@pytest.mark.parametrize(("codec", "answer", "greys"), [("png", "stored", [7, 9]), ("jpeg", "as JPEG (lossy", [7])])
def test_an_old_writer_joins_a_stream_whose_codec_loses_nothing(first_release, daemon, stream, codec, answer, greys):
    with daemon.writer(stream, columns={"top": rolloutd.Column(codec=codec)}) as writer:
        writer.append({"top": np.full((40, 40, 3), 7, np.uint8)})
    assert answer in first_release.run(FRAME, daemon.address, stream)
    assert daemon.dataset(stream).read()["top"][:, 0, 0, 0].tolist() == greys
    code = """
        import sys, rolloutd
        try:
            rolloutd.Dataset(sys.argv[1])
        except rolloutd.VersionError as error:
            print(error)
    """
    assert "has format version 2" in first_release.run(code, daemon.output / stream)


def test_the_old_dataset_reads_frames_that_have_a_page_each(first_release, daemon, stream):
    frames = np.random.default_rng(0).integers(0, 256, (5, 300, 300, 3), np.uint8)
    with daemon.writer(stream) as writer:
        writer.write({"top": frames}), writer.publish()
    code = "import sys, zlib, rolloutd; print(zlib.crc32(rolloutd.Dataset(sys.argv[1]).read()['top']))"
    assert int(first_release.run(code, daemon.output / stream)) == zlib.crc32(frames)
