"""Files that Ray 2.61 wrote, and what its own decoders return for them."""

import base64
import json
import zlib
from pathlib import Path

import numpy as np

from rolloutd.columns import trees
from tests.support.samples import assert_same

SAMPLES = Path(__file__).parent / "samples"
NAMES = sorted(path.name for path in SAMPLES.iterdir() if path.is_dir())


def _revived(value):
    if "__tuple__" in value:
        return tuple(value["__tuple__"])
    if "__nd__" not in value:
        return value
    if "zlib_b64" in value:
        return np.frombuffer(zlib.decompress(base64.b64decode(value["zlib_b64"])), value["__nd__"]).reshape(
            value["shape"]
        )
    return np.array(value["data"], value["__nd__"]).reshape(value["shape"])


def records(name):
    return json.loads((SAMPLES / f"{name}.truth.json").read_text(), object_hook=_revived)


def lines(name):
    (file,) = (SAMPLES / name).iterdir()
    return file.read_bytes().splitlines()


def assert_true_to(dataset, name):
    found = dataset.read()
    if name.startswith("new_"):
        _assert_episodes(found, records(name))
        return
    by_policy = {}
    for record in records(name):
        for policy, columns in record.get("policy_batches", {"default_policy": record}).items():
            by_policy.setdefault(policy, []).append(columns)
    assert dataset.modules == sorted(by_policy.keys() - {"default_policy"})
    for policy, batches in by_policy.items():
        got = found[policy] if dataset.modules else found
        assert got.keys() - {"run_id", "written_at", "agent_id"} == batches[0].keys()
        for column in batches[0]:
            if column == "infos":
                assert_same(_plain(got[column].tolist()), _plain([info for batch in batches for info in batch[column]]))
            else:
                assert_same(got[column], trees.concat([_arrays(batch[column]) for batch in batches]), column)


def _plain(value):
    """Truth files have text for keys and Python's numbers for NumPy's, and Ray Data gives every info all keys."""
    if isinstance(value, dict):
        return {str(key): _plain(value[key]) for key in sorted(value, key=str) if value[key] is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _arrays(column):
    """With no policy to tell it the spaces, Ray leaves an unpacked dict as lists."""
    if isinstance(column, dict):
        return {key: tuple(map(np.array, inner)) if key == "pair" else np.array(inner) for key, inner in column.items()}
    return column


def _assert_episodes(found, episodes):
    assert len(found["rewards"]) == sum(len(episode["rewards"]) for episode in episodes)
    row = 0
    for episode in episodes:
        for t in range(steps := len(episode["rewards"])):
            expected = {name: values[t] for name, values in episode["extra"].items()} | {
                "eps_id": episode["id"],
                "obs": episode["obs"][t],
                "new_obs": episode["obs"][t + 1],
                "actions": episode["actions"][t],
                "rewards": episode["rewards"][t],
                "terminateds": episode["terminated"] and t == steps - 1,
                "truncateds": episode["truncated"] and t == steps - 1,
            }
            if "infos" in found:
                expected |= {"t": t, "infos": episode["infos"][t + 1], "reset_infos": {} if t else episode["infos"][0]}
            assert found.keys() - {"run_id", "written_at"} == expected.keys()
            for name, value in expected.items():
                _assert_row(found[name], row, value, name)
            row += 1


def _assert_row(column, row, expected, path):
    if isinstance(column, dict):
        assert list(column) == list(expected)
        for key in column:
            _assert_row(column[key], row, expected[key], f"{path}.{key}")
    elif isinstance(expected, list | tuple):
        assert isinstance(column, tuple)
        for inner, part in zip(column, expected, strict=True):
            _assert_row(inner, row, part, path)
    elif isinstance(expected, np.ndarray) or column.dtype == object:
        assert_same(_plain(column[row]), _plain(expected), path)
    else:
        assert column[row].item() == expected, path
