"""`make soak` runs these with no thinning."""

import ast
import inspect
import os
from pathlib import Path

import pytest

import rolloutd
from rolloutd.output.stores.local import LocalStore
from tests.support import outages, power_cuts
from tests.support.power_cuts import World
from tests.support.simulated_disk import Platter

pytestmark = pytest.mark.timeout(3600)

THOROUGH = bool(os.environ.get("ROLLOUTD_SOAK"))


def stride(usual):
    return 1 if THOROUGH else usual


STORIES = {
    "a power cut": lambda root, world: power_cuts.cut_power(root, world, 20 if THOROUGH else 1),
    "a power cut, with the output on another filesystem": lambda root, world: power_cuts.cut_power(
        root, world, other_filesystem=root / "spool"
    ),
    "a failed sync of the log": lambda root, world: power_cuts.fail_a_sync(
        root, world, "rolloutd.spool.log", stride(6)
    ),
    "a failed sync of a file": lambda root, world: power_cuts.fail_a_sync(
        root, world, "rolloutd.output.stores.local", stride(9)
    ),
    "a failed sync of a checkpoint": lambda root, world: power_cuts.fail_a_sync(
        root, world, "rolloutd.disk", stride(9)
    ),
    "a kill, and a power cut in the recovery": lambda root, world: power_cuts.kill_and_cut_power_in_recovery(
        root, world, stride(9)
    ),
    "a power cut, and another in the recovery": lambda root, world: power_cuts.cut_power_again_in_recovery(
        root, world, stride(30)
    ),
}


@pytest.mark.parametrize("story", STORIES)
def test_nothing_is_lost_or_doubled(tmp_path, story):
    checked = STORIES[story](tmp_path / "disk", World(Platter()))
    print(f"{story}: {checked} crashes checked")
    assert checked > 50


@pytest.mark.parametrize("seed", range(60 if THOROUGH else 8))
def test_once_the_faults_stop_everything_is_published_within_a_bounded_number_of_steps(tmp_path, seed):
    outages.tell(tmp_path / "disk", seed)


def sync_sites():
    """Every place in the source that syncs, whether through a `Disk` or around it."""
    package = Path(rolloutd.__file__).parent
    # These stories run the daemon, which writes no export and no replay's state. tests/upkeep/ covers removals.
    others = {package / "output/stores/portable.py", package / "dataset/replay/state.py"}
    removing, first = inspect.getsourcelines(LocalStore.remove)
    for path in sorted(set(package.rglob("*.py")) - others):
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            name = node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else None
            if name and module == LocalStore.__module__ and first <= node.lineno < first + len(removing):
                continue
            if name in ("sync", "sync_folder") or (name in ("fsync", "fdatasync") and module != "rolloutd.disk"):
                yield pytest.param((module, node.lineno), id=f"{module}:{node.lineno}")


@pytest.mark.parametrize("site", list(sync_sites()))
def test_without_any_one_sync_some_story_fails(tmp_path, site):
    with pytest.raises(AssertionError, match=r"after a (power cut|kill)"):  # noqa: PT012
        for story in STORIES.values():
            story(tmp_path / "disk", World(Platter(ignored_sync=site)))
