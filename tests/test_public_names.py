import inspect
import subprocess
import sys

import pytest

import rolloutd
from rolloutd import errors


def test_the_public_names():
    assert sorted(rolloutd.__all__) == [
        "AccessError",
        "AsyncWriter",
        *("Column", "ColumnError", "ConfigError", "Dataset", "DatasetError", "DatasetWarning", "Episode", "Error"),
        *(
            "InDoubtError",
            "LimitError",
            "ProtocolError",
            "RecordingWarning",
            "RefusedError",
            "Replay",
            "UnavailableError",
            "UsageError",
        ),
        *("VersionError", "Writer", "record"),
    ]
    assert all(getattr(rolloutd, name).__name__ == name for name in rolloutd.__all__)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("use", "extra"),
    [("rolloutd.TorchDataset", "torch"), ("dataset.to_ray()", "ray"), ("dataset.sample(1, ray=True)", "ray")],
)
def test_a_missing_extra_is_named_with_the_way_to_install_it(daemon, stream, use, extra):
    with daemon.writer(stream) as writer:
        writer.append({"x": 1})
    script = f"""
import sys
sys.modules["torch"] = sys.modules["ray"] = None
from rolloutd import *
import rolloutd
dataset = Dataset({daemon.dataset(stream).files!r})
try:
    {use}
except Error as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert f"pip install 'rolloutd[{extra}]'" in result.stdout


def test_every_error_derives_from_ours():
    classes = [kind for _, kind in inspect.getmembers(errors, inspect.isclass) if not issubclass(kind, Warning)]
    assert classes
    assert all(issubclass(kind, rolloutd.Error) for kind in classes)


def test_a_plain_writer_loads_nothing_heavy(daemon, stream):
    script = f"""
import sys, rolloutd
with rolloutd.Writer({stream!r}, {daemon.address!r}) as writer:
    writer.append({{"x": 1.5, "infos": {{"a": 1}}}})
print(*sys.modules)
"""
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    heavy = {"pyarrow", "pandas", "ray", "torch", "jax", "gymnasium", "fsspec", "anyio", "prometheus_client"}
    assert not heavy & {name.partition(".")[0] for name in loaded}
    assert not [name for name in loaded if name.startswith(("rolloutd.server", "rolloutd.spool", "rolloutd.output"))]
    assert len(daemon.dataset(stream)) == 1


def test_rllibs_names_need_no_import_of_their_own_and_no_ray():
    script = """
import sys
sys.modules["ray"] = None
import rolloutd
assert "rolloutd.rllib" not in sys.modules and "numpy" not in sys.modules
print(*(getattr(rolloutd.rllib, name).__name__ for name in rolloutd.rllib.__all__))
"""
    assert subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split() == [
        *("RecordingCallback", "check_if_args_kwargs_serializable", "compression_supported"),
        *("convert_numpy_to_python_primitives", "deserialize_type", "from_json", "gym_space_from_dict"),
        *("gym_space_to_dict", "is_compressed", "output", "pack", "pack_if_needed", "record", "serialize_type"),
        *("space_from_dict", "space_to_dict", "train_from", "unpack", "unpack_if_needed"),
    ]
