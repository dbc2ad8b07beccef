"""Each way in which stored rows can differ from the environment's steps, with what the user can do about it."""

from typing import NamedTuple

# This metadata key lists the settings whose alterations a run's rows have.
ALTERED_BY = "altered_by"

_RECORD_ENV = "To store the environment's own, wrap it in rolloutd.record"


class Alteration(NamedTuple):
    """One that loses nothing has no `warning`, and is only noted in the run's metadata."""

    setting: str
    warning: str | None = None


def reshaped_observations(setting: str, is_lossless: bool) -> Alteration:
    text = f"observations are stored as {setting} has reshaped and changed them. {_RECORD_ENV}"
    return Alteration(setting, None if is_lossless else text)


def unseen(setting: str) -> Alteration:
    return Alteration(
        setting,
        f"observations and rewards are stored with any changes that {setting} makes, since the hook sees them only "
        "afterwards. To store the environment's own, install the hook with rolloutd.rllib.record(config, stream), "
        "after config.callbacks",
    )


CLIPPED_ACTIONS = Alteration(
    "clip_actions", f"actions are stored as the policy chose them, before clip_actions has clipped them. {_RECORD_ENV}"
)
ACTION_CONNECTOR = Alteration(
    "module_to_env_connector",
    f"actions are stored without any changes that module_to_env_connector makes in 'actions_for_env'. {_RECORD_ENV}",
)
FLATTENED_ACTIONS = Alteration(
    "_disable_action_flattening",
    "the parts of an action are stored as one flat array, with no space. To keep them apart, set "
    "config.experimental(_disable_action_flattening=True)",
)
ATARI_WRAPPERS = Alteration(
    "preprocessor_pref",
    'with preprocessor_pref="deepmind", RLlib wraps an Atari game so that frames are shrunk and stacked and a lost '
    "life ends an episode, and the steps are stored so. To store the game's own, set preprocessor_pref=None",
)
OTHER_INPUT = Alteration(
    "input_", 'rows that come from input_ are stored as RLlib has postprocessed them. Only "sampler" gives true steps'
)
ADDED_ROWS = Alteration(
    "postprocessing",
    "postprocessing or a callback has added rows, or changed their eps_id, agent_index or t. Those rows are stored as "
    f"they are, and may not be steps that were made. {_RECORD_ENV}",
)
REMOVED_ROWS = Alteration(
    "postprocessing", f"postprocessing has removed steps from a batch, and they are not stored. {_RECORD_ENV}"
)
TRAINING_DISABLED = Alteration(
    "training_enabled",
    f"RLlib leaves out the steps whose info has training_enabled=False, and they are not stored. {_RECORD_ENV}",
)
MADE_UP_OBSERVATION = Alteration(
    "last observation",
    "an episode has ended with no last observation for an agent, so its last row repeats obs as new_obs, and counts as "
    "terminated. To avoid that, have the environment return an observation for each agent that ends",
)
LOST_MOVE = Alteration(
    "rollout_fragment_length",
    "an agent has ended with no last observation just after a fragment's end, so RLlib has dropped its last move, "
    "which is not stored. Install the hook with rolloutd.rllib.record(config, stream), or set "
    'batch_mode="complete_episodes"',
)
EDITED_EPISODES = Alteration(
    "callbacks", f"a callback has changed the length of an episode, which is stored as it is now. {_RECORD_ENV}"
)
SHARED_EPISODES = Alteration(
    "evaluation_interval",
    "evaluate() has gone on with the episodes that training had begun, so those lack the steps that it made, and its "
    "own episodes are partial. To give it a runner of its own, set evaluation_interval",
)
CUSTOM_EVALUATION = Alteration(
    "custom_evaluation_function",
    "there are no evaluation runners, so what custom_evaluation_function samples on remote runners is stored as "
    "training. Set evaluation_interval, and sample on the evaluation runners",
)
