"""Recorders with `output=`, which need no daemon beforehand."""

import pytest

import rolloutd
from tests.integrations.test_on_error import KINDS, play

pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.RecordingWarning")


@pytest.mark.slow
def test_each_kind_of_recorder_publishes_when_it_is_closed(tmp_path):
    # They are all open at once, so that one private daemon serves them.
    envs = {
        name: rolloutd.record(kind.make(), name, output=tmp_path, on_error="warn", **kind.options)
        for name, kind in KINDS.items()
    }
    for name, kind in KINDS.items():
        with envs[name] as env:
            env.reset()
            play(env, kind, 3)
        assert len(rolloutd.Dataset(tmp_path / name)) == 3 * kind.rows_a_step
