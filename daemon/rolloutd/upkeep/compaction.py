"""Joining a stream's small files."""

from rolloutd.config import Output
from rolloutd.progress import Stages, no_progress
from rolloutd.upkeep.inventory import Inventory
from rolloutd.upkeep.lock import locked, refuse_if_held
from rolloutd.upkeep.maintenance import Outcome, carry_out
from rolloutd.upkeep.planning import plan


def compact(inventory: Inventory, output: Output, stages: Stages = no_progress) -> Outcome:
    """It also finishes any upkeep that was cut short. With nothing to do, it writes nothing."""
    folders = inventory.folders
    refuse_if_held(folders)
    inventory.refresh(stages)
    if not plan(inventory.files, folders.record().dropped, output).files:
        return Outcome()
    with locked(folders, "rolloutd compact") as lock:
        inventory.refresh(stages)
        record = folders.record()
        return carry_out(inventory, lock, record, plan(inventory.files, record.dropped, output), output, {}, stages)
