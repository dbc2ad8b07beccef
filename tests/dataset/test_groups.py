"""`groups`, and what language-model rollouts need beside it: text ids, labels as columns, and padding."""

import pickle
import threading

import numpy as np
import pytest

import rolloutd
from tests.support.samples import assert_same

pytestmark = [
    pytest.mark.filterwarnings("error::rolloutd.errors.DatasetWarning"),
    pytest.mark.filterwarnings("ignore:the loop ends with incomplete groups"),
]


def completions(*ids):
    """An id's letter is its group, and its digit is its number of tokens."""
    tokens = [np.arange(1, int(one[1:]) + 1, dtype=np.int32) for one in ids]
    return {"eps_id": list(ids), "group": [one[0] for one in ids], "tokens": tokens}


@pytest.fixture
def writer(daemon, stream):
    with daemon.writer(stream, columns={"tokens": rolloutd.Column("int32", ragged=True)}) as opened:
        yield opened


@pytest.fixture(params=["files", "live"])
def groups(request, daemon, stream, writer):
    """`groups.take(it)` gives the ids of the groups that are complete once the writer's rows can be read."""
    is_live = request.param == "live"

    def make(size=2, labels=("reward",), cursor=None, **options):
        dataset = rolloutd.Dataset(daemon.output / stream, allow_empty=True)
        return dataset.groups("group", size, labels, cursor, live=is_live and daemon.address, timeout=0, **options)

    def sync():
        (writer.flush if is_live else writer.publish)()

    make.sync, make.take = sync, lambda made: sync() or [group["eps_id"].tolist() for group in made]
    return make


def test_a_group_comes_once_when_it_has_its_rows_and_their_labels(writer, groups):
    made = groups(pad=-1)
    writer.write(completions("a1", "b1", "b2", "c1"))
    writer.label(["b1", "c1", "c0"], reward=[0.5, 1, 2])
    assert groups.take(made) == []
    assert made.waiting == [("a", 1, ["a1"]), ("b", 2, ["b2"]), ("c", 1, [])]
    writer.write(completions("c0"))
    assert groups.take(made) == [["c1", "c0"]]
    writer.label("b2", reward=0)
    groups.sync()
    (group,) = made
    expected = {
        "tokens": np.int32([[1, -1], [1, 2]]),
        "tokens_length": np.array([1, 2]),
        "tokens_is_pad": np.array([[False, True], [False, False]]),
        "reward": np.array([0.5, 0]),
    }
    assert_same({name: group[name] for name in expected}, expected)
    assert (group.id, groups.take(made), made.waiting) == ("b", [], [("a", 1, ["a1"])])


def test_a_cursor_keeps_the_groups_that_were_incomplete_or_not_yet_given(writer, groups):
    writer.write(completions("a1", "b1", "b2", "c1", "c2"))
    groups.sync()
    made = groups(labels=None, columns="eps_id")
    assert {name: values.tolist() for name, values in next(made).items()} == {"eps_id": ["b1", "b2"]}
    writer.write(completions("a2"))
    resumed = groups(labels=None, cursor=made.cursor)
    assert sorted(groups.take(resumed)) == [["a1", "a2"], ["c1", "c2"]]
    assert groups.take(groups(labels=None, cursor=resumed.cursor)) == []
    assert resumed.cursor.endswith("[0,6]}}")


def test_rows_beyond_the_size_begin_another_group(writer, groups):
    writer.write(completions("a1", "a2", "a3", "a4", "a5"))
    writer.label(["a3", "a4", "a5"], reward=1)
    assert groups.take(made := groups()) == [["a3", "a4"]]
    assert made.waiting == [("a", 2, ["a1", "a2"]), ("a", 1, [])]


def test_a_discarded_episode_leaves_its_place_to_another(writer, groups):
    made = groups()
    writer.write(completions("a1", "a2", "b1"))
    assert groups.take(made) == []
    writer.label(["a1", "b1"], discard=True)
    writer.write(completions("a3"))
    writer.label(["a2", "a3"], reward=1)
    assert (groups.take(made), made.waiting) == ([["a2", "a3"]], [])
    assert groups.take(groups()) == [["a2", "a3"]]


def test_groups_that_never_complete_are_given_up_and_told_of(writer, groups):
    made = groups(labels=None, max_bytes=20_000)
    writer.write(completions(*(f"{chr(0x100 + n)}1" for n in range(100))))
    with pytest.warns(rolloutd.DatasetWarning, match="given up, since .*max_bytes.*'Ā', has 1 of 2 rows"):
        assert groups.take(made) == []
    assert 5 < len(made.waiting) == 100 - made.abandoned < 20
    writer.write(completions("a1", "a2"))
    assert groups.take(made) == [["a1", "a2"]]
    resumed = groups(labels=None, cursor=made.cursor)
    assert (groups.take(resumed), resumed.waiting) == ([], made.waiting)


def test_age_goes_by_the_rows_that_have_come_since(writer, groups):
    made = groups(max_age=1e-9)
    writer.write(completions("a1", "a2"))
    assert groups.take(made) == []
    writer.write(completions("b1"))
    with pytest.warns(
        rolloutd.DatasetWarning, match=r"past max_age.*'a', lacks 'reward' for the episodes \['a1', 'a2'"
    ):
        groups.take(made)
    assert made.abandoned == 1


def test_the_end_of_a_loop_tells_of_incomplete_groups(writer, groups):
    writer.write(completions("a1"))
    with pytest.warns(rolloutd.DatasetWarning, match="incomplete groups.*'a', has 1 of 2 rows"):
        groups.take(groups())


def test_a_group_spans_a_change_of_columns(daemon, stream, writer, groups):
    made = groups(labels=None)
    writer.write(completions("a1"))
    assert groups.take(made) == []
    with daemon.writer(stream, evolve=True) as newer:
        newer.write(completions("a2") | {"value": [0.5]})
    groups.sync()
    assert [group["value"].tolist() for group in made] == [[None, 0.5]]


def test_a_late_label_wakes_a_learner_that_waits(daemon, stream, writer):
    writer.write(completions("a1"))
    writer.flush()
    dataset = rolloutd.Dataset(daemon.output / stream, allow_empty=True)
    with dataset.groups(by="group", size=1, labels="reward", live=daemon.address, timeout=0.01, poll=3600) as made:
        assert list(made) == []
    with dataset.groups(by="group", size=1, labels="reward", live=daemon.address, poll=3600) as made:
        threading.Timer(0.05, writer.label, ["a1"], {"reward": 3}).start()
        assert next(made)["reward"].tolist() == [3]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"by": "prompt"}, "no column 'prompt'"),
        ({"by": "tokens"}, "several values a row"),
        ({"size": 0}, "size is a whole number"),
        ({"labels": ["group"]}, "names of columns"),
        ({"labels": [1]}, "list of labels"),
        ({"pad": 0.5}, "holds int32, and cannot be padded with 0.5"),
        ({"pad": {"group": 0}}, r"ragged columns of numbers here are \['tokens'\]"),
    ],
    ids=str,
)
def test_wrong_arguments_are_refused(daemon, stream, writer, options, error):
    writer.write(completions("a1"))
    writer.publish()
    with pytest.raises(rolloutd.UsageError, match=error):
        list(daemon.dataset(stream).groups(**{"by": "group", "size": 1, "timeout": 0} | options))


def test_labels_come_as_columns_of_one_type_in_every_batch(daemon, stream, writer):
    writer.write(completions("a1", "a0", "b3"))
    writer.label(np.array(["a1", "a0", "b3"]), reward=[1, 0, 0.5], judge="model", parts=np.eye(3, 2))
    writer.label("a1", note="short")
    writer.publish()
    dataset = daemon.dataset(stream)
    columns = dataset.read("tokens", labels=["reward", "judge", "parts"], pad=0)
    assert list(columns) == ["tokens", "tokens_length", "tokens_is_pad", "reward", "judge", "parts"]
    assert_same(columns["tokens"], np.int32([[1, 0, 0], [0, 0, 0], [1, 2, 3]]))
    assert_same(columns["parts"], np.eye(3, 2))
    assert columns["judge"].tolist() == ["model"] * 3
    batches = pickle.loads(pickle.dumps(dataset.batches(2, columns="tokens", labels="reward", pad=0)))
    assert [(batch["reward"].dtype, batch["tokens"].shape) for batch in batches] == [(float, (2, 1)), (float, (1, 3))]
    with pytest.warns(rolloutd.DatasetWarning, match="2 of 3 episodes have no label 'note'"):
        assert dataset.read(labels="note")["note"].tolist() == ["short", None, None]


def test_ragged_leaves_are_padded_wherever_they_lie(daemon, stream):
    points = [np.ones((n, 2), np.float32) for n in (2, 1)]
    with daemon.writer(stream) as writer:
        writer.write(
            {"obs": {"points": points, "pair": (points, [1, 2])}, "maybe": [None, [True]], "words": [["a"], []]}
        )
    columns = daemon.dataset(stream).read(pad={"obs.points": np.nan, "obs.pair.0": 0, "maybe": False})
    assert np.isnan(columns["obs"]["points"]).all(axis=2).tolist() == columns["obs"]["points_is_pad"].tolist()
    assert columns["obs"]["pair"][0]["values_length"].tolist() == [2, 1]
    assert (columns["maybe"].tolist(), columns["maybe_length"].tolist()) == ([[False], [True]], [0, 1])
    assert columns["words"].tolist() == [["a"], []]


def test_text_ids_work_wherever_numbers_do(daemon, stream):
    with daemon.writer(stream) as writer:
        for name in ("req@1", "запрос-2", "7"):
            episode = writer.episode(name)
            episode.append({"x": 1})
            episode.write({"x": [2, 3]})
            episode.label(good=name != "7")
        writer.label("запрос-2", discard=True)
        writer.label(7, **{"odd@name": 1})
    dataset = daemon.dataset(stream)
    assert dataset.labels.keys() == {"req@1", "запрос-2", "7", 7}
    assert dataset.labels[7] == {"odd@name": 1}
    assert dataset.episode("req@1").labels == {"good": True}
    assert set(dataset.filter(label={"good": True}).read()["eps_id"]) == {"req@1"}
    assert set(rolloutd.Replay(dataset).sample(100)["eps_id"]) == {"req@1", "7"}


@pytest.mark.parametrize(
    ("ids", "labels", "error"),
    [
        ([1, 2], {"reward": [1.0]}, "'reward' has 1 values; give one for each of 2"),
        ([1, 2], {"discard": [True, 1]}, "discard is True or False"),
        ([1, 0.5], {"a": 1}, "label an episode by its 'eps_id'"),
        ("a", {"a@b": 1}, "a name with no '@'"),
    ],
)
def test_a_wrong_call_labels_nothing(writer, ids, labels, error):
    with pytest.raises(rolloutd.UsageError, match=error):
        writer.label(ids, **labels)


def test_very_many_labels_go_in_one_call(make_daemon):
    daemon = make_daemon(limits={"max_frame_size": "1MiB"}).start()
    with daemon.writer("s") as writer:
        writer.write({"eps_id": np.arange(50_000)})
        writer.label(np.arange(50_000), reward=np.arange(50_000) / 4)
        writer.label([], reward=[])
    assert_same(daemon.dataset("s").read(labels="reward")["reward"], np.arange(50_000) / 4)


def test_a_row_that_came_before_a_discard_takes_the_free_place(daemon, stream, writer):
    dataset = rolloutd.Dataset(daemon.output / stream, allow_empty=True)
    with dataset.groups("group", 2, ["reward"], live=daemon.address, timeout=0) as groups:
        writer.write(completions("a1", "a2", "a3"))
        writer.flush()
        assert list(groups) == []
        writer.label("a1", discard=True)
        writer.label(["a2", "a3"], reward=1.0)
        writer.flush()
        assert [group["eps_id"].tolist() for group in groups] == [["a2", "a3"]]
        assert groups.waiting == []


@pytest.mark.slow
@pytest.mark.parametrize("is_live", [False, True])
def test_catching_up_on_two_daemons_gives_up_no_group_that_is_whole(make_daemon, is_live):
    one = make_daemon().start()
    other = make_daemon(output={"path": str(one.output)}).start()
    with one.writer("s") as first, other.writer("s") as second:
        for group in "abcdef":
            for number, own in enumerate([first, second], 1):
                own.write({"group": [group], "number": [number]})
                own.flush()
        first.write({"group": ["z"], "number": [1]})
        for own in () if is_live else (first, second):
            own.publish()
    dataset, live = rolloutd.Dataset(one.output / "s", allow_empty=True), is_live and [one.address, other.address]
    with dataset.groups("group", 2, live=live, timeout=0, max_age=0) as groups:
        assert sorted(group.id for group in groups) == list("abcdef")


def test_a_live_loop_with_no_timeout_ends_though_rows_keep_coming(daemon, stream, writer):
    dataset = rolloutd.Dataset(daemon.output / stream, allow_empty=True)
    writer.write(completions("a1"))
    writer.flush()
    for make in (dataset.follow, lambda **options: dataset.groups("group", 1, **options)):
        with make(live=daemon.address, timeout=0) as reader:
            for count, _ in enumerate(reader):
                assert count < 100
                writer.write(completions("b1"))
                writer.flush()
