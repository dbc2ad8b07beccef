"""Where the classes and functions that version 1 pickled are now.

A pickle names each class by its module, and users keep pickled datasets, iterators and writers in their checkpoints.
When you move or rename such a class, add it to `_MOVED`. A module that is gone needs nothing more. A module that still
exists needs `__getattr__ = moved.resolver(__name__)`. The pickles in tests/released/v1_pickles check both.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    "rolloutd.columns.extra_spaces.Described": "rolloutd.columns.spaces.extra.Described",
    "rolloutd.columns.extra_spaces.FlexDict": "rolloutd.columns.spaces.extra.FlexDict",
    "rolloutd.columns.extra_spaces.Repeated": "rolloutd.columns.spaces.extra.Repeated",
    "rolloutd.columns.extra_spaces.Simplex": "rolloutd.columns.spaces.extra.Simplex",
    "rolloutd.dataset.files.Seen": "rolloutd.table.rows.RowSet",
    "rolloutd.dataset.places.Filesystem": "rolloutd.table.location.Filesystem",
    "rolloutd.dataset.places.Place": "rolloutd.table.location.Place",
    "rolloutd.dataset.replay.links._LooseEnds": "rolloutd.dataset.joining._LooseEnds",
    "rolloutd.formats.rllib.entries.Position": "rolloutd.rllib.formats.entries.EntryPosition",
    "rolloutd.formats.rllib.reading.Share": "rolloutd.rllib.formats.reading.Share",
    "rolloutd.formats.rllib.survey.Group": "rolloutd.rllib.formats.survey.Group",
    "rolloutd.integrations.pettingzoo.ledger.Ledger": "rolloutd.integrations.pettingzoo.tracker.MoveTracker",
    "rolloutd.integrations.pettingzoo.ledger._Account": "rolloutd.integrations.pettingzoo.tracker.AgentState",
    "rolloutd.rllib.old_stack.BatchOutput": "rolloutd.rllib.recording.old_stack.BatchOutput",
    "rolloutd.rllib.recorder.Target": "rolloutd.rllib.recording.options.HookOptions",
}


def resolver(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for `module` that finds the names which have left it."""

    def resolve(name: str) -> Any:
        if f"{module}.{name}" not in _MOVED:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        new_module, _, new_name = _MOVED[f"{module}.{name}"].rpartition(".")
        return getattr(import_module(new_module), new_name)

    return resolve


class _GoneModules:
    """An import hook. Python asks it last, so it sees only the modules that have no file."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_known = any(old.startswith(f"{name}.") for old in _MOVED)
        return ModuleSpec(name, self, is_package=True) if is_known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = resolver(module.__name__)


def install() -> None:
    sys.meta_path.append(_GoneModules())
