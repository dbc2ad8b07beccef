"""Reading a stream's labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rolloutd.columns.labels import LABELS_LAYOUT
from rolloutd.columns.layout import WRITTEN_AT
from rolloutd.dataset.files import DataFile, load
from rolloutd.dataset.table import EPISODE, Table
from rolloutd.errors import DatasetError


def read_labels(data_files: Sequence[DataFile]) -> dict[int, dict[str, Any]]:
    """Each labelled episode's latest value for each name."""
    folders = dict.fromkeys(file.place.labels_folder() for file in data_files)
    files = load([place for folder in folders for place in folder.entries()[0]])
    if not files:
        return {}
    if files[0].metadata.layout != LABELS_LAYOUT:
        raise DatasetError(f"{files[0].place} is in a folder of labels and holds none; move it away")
    rows = Table(files).read()
    labels: dict[int, dict[str, Any]] = {}
    # By the writers' clocks, since the files of several daemons have no order among them.
    for row in np.argsort(rows[WRITTEN_AT], kind="stable"):
        labels.setdefault(int(rows[EPISODE][row]), {})[rows["name"][row]] = rows["value"][row]
    return labels
