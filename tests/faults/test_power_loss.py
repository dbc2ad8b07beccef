"""tests/full has the stories with two crashes, and the proof that each sync is needed."""

import pytest

from tests.support.power_cuts import World, cut_power
from tests.support.simulated_disk import Platter


@pytest.mark.slow
def test_a_power_cut_at_any_step_loses_and_doubles_nothing(tmp_path):
    assert cut_power(tmp_path / "disk", World(Platter())) > 100
