"""The settings with which a policy learns stored actions, and then acts in the environment's units."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rolloutd.dataset.files import warn
from rolloutd.errors import DatasetError, UsageError
from rolloutd.export.action_scales import scales_of_files, scales_of_places
from rolloutd.names import shorten
from rolloutd.rllib import algorithms, releases
from rolloutd.rllib.algorithms import ModuleTraits
from rolloutd.rllib.formats.action_scales import ActionScale, boxes, is_stretched, scales_differ
from rolloutd.rllib.hooks import is_new_stack
from rolloutd.rllib.inputs import Input

_UNITS = {True: "a policy's own, with [-1, 1] for the bounds", False: "in the environment's units"}


def find_scale(config: Any, found: Input, space: Any, given: bool | None, kind: str) -> bool | None:
    """Whether the actions are normalized. None where the data does not say, and it makes no difference.

    Args:
        given: The caller's word for the data that does not say.
        kind: The format of the export to ask for.
    """
    scales = scales_of_files(found.files) if found.dataset is not None else scales_of_places(found.places)
    stated = {scale.is_normalized for scale in scales} - {None}
    unstated = sorted(scale for scale in scales if scale.is_normalized is None)
    _check_bounds(found, space)
    if not scales_differ(space):
        return stated.pop() if len(stated) == 1 and not unstated else None
    if len(stated) > 1:
        raise _mixed(found, kind)
    if not unstated:
        if given is not None and given not in stated:
            raise UsageError(f"the data says that its actions are {_UNITS[not given]}; leave actions_normalized out")
        return stated.pop()
    given = _said_by(config) if given is None else given
    taken = {_likeliest(config, scale) for scale in unstated} if given is None else {given}
    if len(stated | taken) > 1:
        raise _partly_stated(stated)
    is_normalized = taken.pop()
    if given is None:
        warn(
            f"{found.roots[0]} does not state the scale of all its actions, so they are taken to be "
            f"{_UNITS[is_normalized]}. Pass actions_normalized={is_normalized} to train_from if that is right, or "
            f"actions_normalized={not is_normalized} if they are {_UNITS[not is_normalized]}"
        )
    return is_normalized


def _said_by(config: Any) -> bool | None:
    """Neither setting has this value by default, so the user has chosen it."""
    return False if not config.normalize_actions else True if config.actions_in_input_normalized else None


def _likeliest(config: Any, scale: ActionScale) -> bool:
    """RLlib's own files are read as RLlib reads them, which differs between its stacks."""
    return scale is ActionScale.RLLIB and is_new_stack(config)


def _mixed(found: Input, kind: str) -> DatasetError:
    problem = f"some of the actions are {_UNITS[True]}, and others are {_UNITS[False]}"
    if found.dataset is not None and found.dataset.action_space is not None:
        return found.refusal(f"{problem}. An export converts the first kind", "--format", kind)
    return DatasetError(
        f"{problem}; train from one kind, or export the recorded streams together, which converts the first kind "
        "if they have an action space"
    )


def _partly_stated(stated: set[bool | None]) -> DatasetError:
    if not stated:
        return DatasetError(
            "the data is partly RLlib's and partly a Writer's, and neither states the scale of its actions; pass "
            f"actions_normalized=True to train_from if all are {_UNITS[True]}, or False if all are {_UNITS[False]}"
        )
    is_normalized = True in stated
    return DatasetError(
        f"some runs state that their actions are {_UNITS[is_normalized]}, and others state no scale. If theirs are so "
        f"too, pass actions_normalized={is_normalized} to train_from. Otherwise train from one kind, or write the "
        f"others again with metadata={{'actions_normalized': {not is_normalized}}}, so that an export can convert"
    )


def _check_bounds(found: Input, space: Any) -> None:
    recorded = found.dataset.action_space if found.dataset is not None else None
    if recorded is not None and recorded != space and list(boxes(recorded)):
        warn(
            f"the actions were recorded in {shorten(recorded)}, and the config's action_space is {shorten(space)}. "
            "Nothing converts between the two; leave action_space out of config.environment(...) to use the first"
        )


def apply(config: Any, space: Any, is_normalized: bool | None, traits: ModuleTraits) -> None:
    if not is_new_stack(config):
        _for_old_stack(config, space, is_normalized)
    elif traits.is_squashed or _may_be_squashed(config, space):
        _for_squashed(config, space, bool(is_normalized), traits)
    elif is_normalized:
        config.environment(normalize_actions=True).offline_data(actions_in_input_normalized=True)
    elif is_normalized is False:
        # The new stack learns actions as they are stored, and would then scale them once more.
        config.environment(normalize_actions=False, clip_actions=True)


def _may_be_squashed(config: Any, space: Any) -> bool:
    """A module of the user's may squash in a way of its own. Any policy can learn actions in [-1, 1]."""
    return algorithms.family(config) in ("IQL", "CQL") and isinstance(space, Box) and config.normalize_actions


def _for_old_stack(config: Any, space: Any, is_normalized: bool | None) -> None:
    """The old stack's reader clips to the environment's bounds, and then normalizes, if it is told to."""
    if is_normalized:
        config.environment(normalize_actions=True, clip_actions=False).offline_data(actions_in_input_normalized=True)
    elif not all(is_stretched(box) and (box.low < box.high).all() for box in boxes(space)):
        # The reader would make NaN of these actions, or fail to undo what RLlib does to them on the way out.
        config.environment(normalize_actions=False, clip_actions=True)
    elif is_normalized is False:
        config.offline_data(actions_in_input_normalized=False)
    if algorithms.family(config) == "CQL" and config.normalize_actions and scales_differ(space):
        warn(
            "the old API stack's CQL acts in [-1, 1], and draws the random actions of its penalty from "
            f"{shorten(space)}, which weakens the penalty; leave config.api_stack(...) out to use the new API stack"
        )


def _for_squashed(config: Any, space: Box, is_normalized: bool, traits: ModuleTraits) -> None:
    from rolloutd.rllib import connectors

    if not is_stretched(space):
        if traits.is_squashed:
            warn(
                f"the policy acts only in [-1, 1], which RLlib cannot map to {shorten(space)}; "
                "give config.environment(action_space=...) a float32 Box with finite bounds"
            )
        return
    config.environment(normalize_actions=True)
    to_unit = connectors.unit_actions(None if is_normalized else space)
    config.learners(learner_connector=connectors.Prepended(to_unit, releases.learner_connector(config)))
    if traits.is_squashed:
        own = releases.module_to_env_connector(config)
        config.env_runners(module_to_env_connector=connectors.Prepended(connectors.squash_for_runner, own))
    if algorithms.family(config) == "CQL" and scales_differ(space):
        # CQL draws the random actions of its penalty from its module's space.
        spec = config.rl_module_spec
        algorithms.module_spec(spec).action_space = Box(-1, 1, space.shape, np.float32)
        config.rl_module(rl_module_spec=spec)
