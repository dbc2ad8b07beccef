"""What `train_from` knows of RLlib's algorithms and of the module that a config will build."""

from dataclasses import dataclass
from typing import Any

from gymnasium.spaces import Box

from rolloutd.dataset.files import warn
from rolloutd.errors import UsageError
from rolloutd.rllib import releases
from rolloutd.rllib.hooks import is_new_stack

# The tests judge each of these by what its policy has learnt.
RUN_ON_NEW_STACK = ("BC", "MARWIL", "IQL", "CQL")
RUN_ON_OLD_STACK = ("BC", "MARWIL", "CQL")

_DEFAULT_MODULE = "default_policy"


def family(config: Any) -> str | None:
    """The offline algorithm that a config is for, or derives from. BC and IQL themselves derive from MARWIL."""
    bases = (base.__name__.removesuffix("Config") for base in type(config).__mro__)
    return next((name for name in bases if name in RUN_ON_NEW_STACK), None)


def check(config: Any) -> None:
    """Refuse an algorithm that would not train from the data, and warn of one that the tests have not run."""
    is_new = is_new_stack(config)
    stack, run = ("new", RUN_ON_NEW_STACK) if is_new else ("old", RUN_ON_OLD_STACK)
    name = getattr(config.algo_class, "__name__", type(config).__name__)
    is_rllibs = _is_rllibs(config.algo_class)
    choices = f"{', '.join(run[:-1])} or {run[-1]}"
    if is_new and is_rllibs and name not in run:
        raise UsageError(
            f"on RLlib's new API stack, {name} samples its environment and ignores offline data; use {choices}"
        )
    if not is_new and family(config) == "IQL":
        raise UsageError("RLlib has IQL only on its new API stack; leave config.api_stack(...) out")
    if not (is_rllibs and name in run):
        warn(
            f"train_from has not been run with {name} on RLlib's {stack} API stack; check that it learns from the "
            f"data and acts in the environment's units, or use {choices}"
        )
    elif config.framework_str != "torch":
        warn(f"train_from has not been run with {config.framework_str!r}; check the result, or use framework('torch')")
    if is_new and family(config) == "CQL" and config.n_step != 1:
        warn(f"RLlib's new API stack has no n-step returns for CQL, and n_step is {config.n_step}; set n_step=1")


def _is_rllibs(cls: type | None) -> bool:
    return cls is not None and cls.__module__.startswith("ray.rllib.algorithms.")


def module_spec(spec: Any) -> Any:
    """The one `RLModuleSpec` that offline training uses, of a config's `rl_module_spec`."""
    specs = getattr(spec, "rl_module_specs", {_DEFAULT_MODULE: spec})
    return specs.get(_DEFAULT_MODULE) or next(iter(specs.values()))


def _differs_from_default(config: Any, part: str) -> bool:
    specs = config.rl_module_spec, config.get_default_rl_module_spec()
    chosen, default = (getattr(module_spec(spec), part) for spec in specs)
    return chosen is not default


def has_own_preprocessing(config: Any) -> bool:
    if not is_new_stack(config):
        return releases.has_no_preprocessor(config)
    return releases.learner_connector(config) is not None or _differs_from_default(config, "module_class")


@dataclass(frozen=True)
class ModuleTraits:
    """`is_squashed` means that the policy is a tanh of a Gaussian, and so acts only in [-1, 1]."""

    is_recurrent: bool
    is_squashed: bool


def module_traits(config: Any, observation_space: Any, action_space: Any) -> ModuleTraits:
    is_squashed = family(config) in ("IQL", "CQL") and isinstance(action_space, Box)
    if not is_new_stack(config):
        is_recurrent = bool(config.model.get("use_lstm") or config.model.get("use_attention"))
        return ModuleTraits(is_recurrent, is_squashed)
    own = module_spec(config.rl_module_spec).model_config or {}
    model = config.model_config | (own if isinstance(own, dict) else vars(own))
    usual = ModuleTraits(bool(model.get("use_lstm")), is_squashed)
    is_own = _differs_from_default(config, "module_class") or _differs_from_default(config, "catalog_class")
    if not is_own or observation_space is None or action_space is None:
        return usual
    try:
        return _traits_when_built(config, observation_space, action_space)
    except Exception as error:  # noqa: BLE001
        # The algorithm may yet build it, with spaces from its env runners.
        warn(
            f"train_from cannot build the RLModule ({error!r}), and takes it for {usual}; "
            "give its RLModuleSpec the spaces that it needs"
        )
        return usual


def check_recurrence(config: Any, traits: ModuleTraits) -> None:
    if traits.is_recurrent and not (is_new_stack(config) and family(config) in ("BC", "MARWIL")):
        warn(
            "train_from has been run with a recurrent module only for BC and MARWIL on RLlib's new API stack; "
            "use one of those, or check that the module gets sequences"
        )


def _traits_when_built(config: Any, observation_space: Any, action_space: Any) -> ModuleTraits:
    from ray.rllib.core.distribution.torch.torch_distribution import TorchSquashedGaussian

    connectors = config.build_learner_connector(observation_space, action_space)
    spaces = {_DEFAULT_MODULE: (connectors.observation_space, connectors.action_space)}
    module = module_spec(config.copy(copy_frozen=False).get_multi_rl_module_spec(spaces=spaces)).build()
    return ModuleTraits(module.is_stateful(), module.get_train_action_dist_cls() is TorchSquashedGaussian)
