"""A stream with an added, a left-out and a widened column, and what its readers must give."""

import numpy as np

from rolloutd.columns.decode import select
from tests.support.samples import assert_same

STEPS = 12
ROWS = 4 * STEPS
_INDEX = np.arange(ROWS)
# Episode 0 is the old writer's, before the change. Episode 1 spans the change. Episodes 2 and 3 take turns after it,
# from the old writer and the new one.
IS_NEW = ((_INDEX >= 18) & (_INDEX < 24)) | (_INDEX >= 36)


def written(start, stop, shape=(2,)):
    """Rows as their writer gives them. The new writer's observations are numbers that no float32 holds."""
    index = _INDEX[start:stop]
    episode, t = np.divmod(index, STEPS)

    def seen(step):
        values = 100 * episode + step + 0.1 * ((episode == 3) | ((episode == 1) & (step > 6)))
        cells = values.reshape(-1, *[1] * len(shape)) + np.zeros(shape)
        return cells if IS_NEW[start] else cells.astype(np.float32)

    own = {"value": index / 10} if IS_NEW[start] else {"logp": -index.astype(np.float32)}
    columns = {"obs": seen(t), "actions": index % 2, "rewards": index + 0.5, "new_obs": seen(t + 1)}
    ends = {"terminateds": t == STEPS - 1, "truncateds": t < 0}
    return columns | ends | {"eps_id": episode, "t": t, "index": index} | own


def publish_evolved(daemon, stream, shape=(2,), module_id=None, before_change=lambda: None, **options):
    """Returns the stream's folder."""
    with daemon.writer(stream, **options) as old, daemon.writer(stream, evolve=True, **options) as new:
        old.write(written(0, 18, shape), module_id=module_id)
        old.publish()
        before_change()
        for start in (18, 24, 36, 30, 42):
            writer = new if IS_NEW[start] else old
            writer.write(written(start, start + 6, shape), module_id=module_id)
            writer.flush()
        new.publish()
    return daemon.output / stream


def expected(shape=(2,)):
    """All rows in the order of `index`, as `Dataset` is to give them."""
    parts = [written(start, start + 6, shape) for start in range(0, ROWS, 6)]
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0] if name != "logp"}
    for name in ("logp", "value"):
        columns[name] = np.array([value for part in parts for value in part.get(name, [None] * 6)], object)
    return columns


def assert_rows(columns, shape=(2,)):
    """Each of these rows, in whatever order, has exactly its own values."""
    truth = select(expected(shape), columns["index"])
    assert_same({name: columns[name] for name in truth}, truth)


def assert_whole(batches, shape=(2,)):
    """The batches have every row once."""
    batches = list(batches)
    assert sorted(index for batch in batches for index in batch["index"].tolist()) == list(range(ROWS))
    for batch in batches:
        assert_rows(batch, shape)
