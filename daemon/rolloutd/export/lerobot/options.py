"""What the user can choose for a LeRobot dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class LeRobotOptions:
    """Each field is the flag of that name. `mapped` has columns by feature, and `element_names` names by feature."""

    fps: int
    mapped: Mapping[str, Sequence[str]]
    excluded: Sequence[str]
    element_names: Mapping[str, Sequence[str]]
    task: str | None
    task_from: str | None
    images: str
    crf: int | None
    robot_type: str | None
