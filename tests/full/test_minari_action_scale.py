import minari
import pytest

from tests.support.dials import write_actions
from tests.support.exports import export


@pytest.mark.parametrize("is_normalized", [True, False])
def test_minari_is_told_the_scale_of_actions(daemon, stream, tmp_path, is_normalized):
    source = write_actions(daemon, stream, [0.5], metadata={"actions_normalized": is_normalized})
    printed = export(source, "--format", "minari", "--output", tmp_path)
    assert minari.MinariDataset(tmp_path / "data").storage.metadata["actions_normalized"] is is_normalized
    assert ("a policy's own actions" in printed) is is_normalized
