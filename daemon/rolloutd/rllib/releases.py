"""All that ties rolloutd to a release of Ray: which ones are tested, and the settings that have no public getter."""

import sys
import warnings
from importlib.util import find_spec
from typing import Any

from rolloutd.errors import UsageError

TESTED = "2.61"


def warn_if_untested(category: type[Warning], stacklevel: int = 2) -> None:
    """Warn if the Ray in this process is not the tested release. `stacklevel` counts from the caller."""
    version = getattr(sys.modules.get("ray"), "__version__", TESTED)
    if version.split(".")[:2] != TESTED.split("."):
        warnings.warn(
            f"rolloutd is tested with RLlib {TESTED}, and this is {version}. It relies on details that RLlib may "
            f"change in any release, so check the results, or run `pip install 'ray[rllib]=={TESTED}.*'`",
            category,
            stacklevel=stacklevel + 1,
        )


def require_episode_decoder() -> None:
    """Ray does not declare this dependency, and would miss it only later, in a worker."""
    if find_spec("msgpack_numpy") is None:
        raise UsageError("RLlib needs msgpack-numpy to read episodes; run `pip install 'rolloutd[rllib]'`")


def learner_connector(config: Any) -> Any:
    """What was given to `config.learners(learner_connector=...)`, or None."""
    return _private(config, "_learner_connector")


def env_to_module_connector(config: Any) -> Any:
    """What was given to `config.env_runners(env_to_module_connector=...)`, or None."""
    return _private(config, "_env_to_module_connector")


def module_to_env_connector(config: Any) -> Any:
    """What was given to `config.env_runners(module_to_env_connector=...)`, or None."""
    return _private(config, "_module_to_env_connector")


def has_no_preprocessor(config: Any) -> bool:
    """Whether the old API stack's preprocessors are turned off."""
    return bool(_private(config, "_disable_preprocessor_api"))


def _private(config: Any, name: str) -> Any:
    if not hasattr(config, name):
        raise UsageError(
            f"this release of RLlib has no setting {name}, which rolloutd reads; "
            f"run `pip install 'ray[rllib]=={TESTED}.*'`"
        )
    return getattr(config, name)
