"""Each contender at its fastest. A function does its imports and gives a context manager, which yields `write`."""

import contextlib
import itertools
import os

import numpy as np


def rolloutd(job):
    from rolloutd import Writer

    @contextlib.contextmanager
    def opened():
        with Writer(job["stream"], job["target"], metadata={"seed": job["seed"]}, timeout=600) as writer:
            yield writer.append if job["data"] == "steps" else writer.write

    return opened


def json_writer(job):
    from ray.rllib.offline import JsonWriter
    from ray.rllib.policy.sample_batch import SampleBatch

    @contextlib.contextmanager
    def opened():
        writer = JsonWriter(_own_folder(job), compress_columns=["obs", "new_obs"])
        yield lambda columns: writer.write(SampleBatch(columns))
        writer.cur_file.close()

    return opened


def pyarrow(job):
    import pyarrow as pa
    import pyarrow.parquet as pq

    from rolloutd.cli.workloads import tensor_table

    pa.array(np.zeros(1))  # imports pandas

    @contextlib.contextmanager
    def opened():
        with pq.ParquetWriter(f"{_own_folder(job)}/data.parquet", tensor_table(job["example"]).schema) as writer:
            yield lambda columns: writer.write_table(tensor_table(columns))

    return opened


def minari(job):
    """A batch is an episode. Minari keeps no `new_obs`, only one more observation."""
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    from tests.bench.rollouts import DATA, make_env

    env = make_env(DATA[job["data"]].env)

    @contextlib.contextmanager
    def opened():
        spaces = env.observation_space, env.action_space
        storage = MinariStorage.new(_own_folder(job), *spaces, data_format="hdf5", jpeg_encoding=False)
        numbers = itertools.count()

        def write(columns):
            episode = EpisodeBuffer(
                id=next(numbers),
                observations=np.concatenate([columns["obs"], columns["new_obs"][-1:]]),
                actions=columns["actions"],
                rewards=columns["rewards"],
                terminations=columns["terminateds"],
                truncations=columns["truncateds"],
            )
            storage.update_episodes([episode])

        yield write

    return opened


def reverb(job):
    """One item a call, with up to 40 on their way. From 50 on it logs a warning for each."""
    from reverb import Client

    @contextlib.contextmanager
    def opened():
        with Client(job["target"]).trajectory_writer(num_keep_alive_refs=1) as writer:

            def write(columns):
                writer.append(columns)
                writer.create_item("bench", 1.0, {name: column[-1] for name, column in writer.history.items()})
                writer.flush(block_until_num_items=40)

            yield write
            writer.flush()

    return opened


def reverb_steps(job):
    """An item a row, so that rows can be drawn one by one. Reverb tunes the length of its chunks itself."""
    from reverb import Client

    @contextlib.contextmanager
    def opened():
        rows = len(job["example"]["rewards"])
        with Client(job["target"]).trajectory_writer(num_keep_alive_refs=rows) as writer:

            def write(columns):
                for number, row in enumerate(zip(*columns.values(), strict=True)):
                    writer.append(dict(zip(columns, row, strict=True)))
                    writer.create_item("bench", 1.0, {name: column[-1] for name, column in writer.history.items()})
                    if number % 8 == 0:
                        writer.flush(block_until_num_items=40)

            yield write
            writer.flush()

    return opened


def _own_folder(job):
    os.makedirs(folder := f"{job['target']}/{os.getpid()}")
    return folder
