import json

import numpy as np
import pytest

from tests.support.samples import assert_same, numbered

pytestmark = pytest.mark.no_cluster


def transitions():
    rng = np.random.default_rng(0)
    return numbered(0, 25) | {
        "actions": rng.integers(0, 2, 25),
        "rewards": rng.random(25),
        "terminateds": np.arange(25) == 24,
        "eps_id": np.full(25, 2**62 + 1),
        "infos": [{"lives": n} for n in range(25)],
    }


def read_with_ray(files):
    from ray.rllib.offline import JsonReader

    return list(JsonReader(list(map(str, files))).read_all_files())


def assert_holds(batches, columns):
    assert [len(batch) for batch in batches] == [10, 10, 5]
    assert set(batches[0]) == {*columns, "run_id", "written_at"}
    for name, values in columns.items():
        got = np.concatenate([batch[name] for batch in batches])
        assert_same(got.tolist() if name == "infos" else got, values, name)


def test_rays_reader_and_unpack_read_our_json(daemon, stream):
    from ray.rllib.utils.compression import unpack

    with daemon.writer(f"json/{stream}") as writer:
        writer.write(transitions())
        writer.publish()
    files = daemon.files(f"json/{stream}")
    assert_holds(read_with_ray(files), transitions())
    assert_same(unpack(json.loads(files[0].read_text())["obs"]), transitions()["obs"][:10])


def test_rays_reader_takes_a_module_as_a_multi_agent_batch(daemon, stream):
    with daemon.writer(f"json/{stream}") as writer:
        writer.write(transitions() | {"env_t": np.arange(25) // 2}, module_id="prey")
        writer.publish()
    batches = read_with_ray(daemon.files(f"json/{stream}"))
    assert [batch.env_steps() for batch in batches] == [5, 5, 3]
    assert_holds([batch["prey"] for batch in batches], transitions() | {"env_t": np.arange(25) // 2})
