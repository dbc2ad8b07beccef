"""A learner process of the benchmark, in any of its environments.

It takes a job as JSON, says that it is ready, waits for a line on standard input, works, and prints its figures.
"""

import json
import sys
import time

import numpy as np

BATCH = 256


def _begin():
    print("{}", flush=True)
    sys.stdin.readline()


def _draw(job, sample):
    """`sample` gives the number of rows that it has drawn. The time runs from the first batch."""
    sample()
    count, began = 0, time.monotonic()
    while time.monotonic() - began < job["seconds"]:
        count += sample()
    return count, time.monotonic() - began


def _open(job):
    import rolloutd

    return rolloutd.Dataset(job["folder"], allow_empty=True)


def rolloutd_replay(job):
    import rolloutd

    replay = rolloutd.Replay(_open(job), job["capacity"], live=job["target"])
    _begin()
    replay.wait(timeout=60)
    first = replay.ids[-1]
    count, seconds = _draw(job, lambda: len(replay.sample(BATCH)["rewards"]))
    return {"draws": count / seconds, "inserts": int(replay.ids[-1] - first) / seconds}


def reverb_replay(job):
    import reverb
    import tensorflow as tf

    rows, example = job["item_rows"], job["example"]
    dtypes = {name: tf.as_dtype(dtype) for name, (dtype, _) in example.items()}
    shapes = {name: tf.TensorShape(shape if rows == 1 else [rows, *shape]) for name, (_, shape) in example.items()}
    items, client = max(BATCH // rows, 1), reverb.Client(job["target"])
    dataset = reverb.TrajectoryDataset(job["target"], "bench", dtypes, shapes, 2 * items)
    batches = iter(dataset.batch(items))
    _begin()
    next(batches)

    def inserted():
        return client.server_info()["bench"].rate_limiter_info.insert_stats.completed * rows

    first = inserted()
    count, seconds = _draw(job, lambda: next(batches).data["rewards"].numpy().size)
    return {"draws": count / seconds, "inserts": (inserted() - first) / seconds}


def rolloutd_subscriber(job):
    follower = _open(job).follow(live=job["target"])
    _begin()
    for _ in follower:
        continue


def _delays(stamps, count):
    delays = [time.monotonic() - stamp for _, stamp in zip(range(count), stamps, strict=False)]
    return dict(zip(("p50", "p99"), np.percentile(delays[10:], [50, 99]) * 1e3, strict=True))


def rolloutd_delays(job):
    follower = _open(job).follow(live=job["target"])
    _begin()
    return _delays((stamp for batch in follower for stamp in batch["stamp"]), job["count"])


def reverb_delays(job):
    import reverb

    samples = reverb.Client(job["target"]).sample("queue", job["count"], emit_timesteps=False)
    _begin()
    return _delays((float(sample.data[0]) for sample in samples), job["count"])


def _stamp(job, send):
    _begin()
    for _ in range(job["count"]):
        time.sleep(0.005)
        send({"stamp": np.float64(time.monotonic())})
    return {}


def rolloutd_stamps(job):
    import rolloutd

    with rolloutd.Writer("bench/0", job["target"]) as writer:
        return _stamp(job, lambda row: (writer.append(row), writer.flush()))


def reverb_stamps(job):
    import reverb

    def send(row):
        writer.append(row)
        writer.create_item("queue", 1.0, {"stamp": writer.history["stamp"][-1]})
        writer.flush()

    with reverb.Client(job["target"]).trajectory_writer(1) as writer:
        return _stamp(job, send)


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    print(json.dumps(globals()[given["role"]](given)), flush=True)
