import pytest

from rolloutd import names
from rolloutd.columns import module_ids


@pytest.mark.parametrize(
    ("name", "policy", "agent"),
    [
        ("red", "red", "red"),
        ("red  team", "red__team-b8bb6eb4", "red_team-b8bb6eb49aa2"),
        ("_x", "x-a01e47cb", "x-a01e47cb4cec"),
        ("", "policy-e3b0c442", "agent-e3b0c44298fc"),
        ("é", "policy-4a99557e", "agent-4a99557e4033"),
        ("ppo-20240101", "ppo-20240101", "ppo-20240101"),
        ("a-0123456789ab", "a-0123456789ab", "a-0123456789ab-b5c315955f0a"),
        ("x" * 201, "x" * 191 + "-84a0678c", "x" * 187 + "-84a0678c9093"),
    ],
    ids=lambda text: text[:20],
)
def test_ids_are_those_that_version_1_stored(name, policy, agent):
    assert names.check_module(module_ids.of_policy(name)) == policy
    assert names.check_module(module_ids.of_agent(name)) == agent
