"""Finding what may be RLlib's files, which lie at any depth and beside anything."""

import re

from rolloutd.errors import DatasetError
from rolloutd.rllib.formats.survey import SUFFIXES
from rolloutd.table.listing import is_labels, walk
from rolloutd.table.location import Place
from rolloutd.table.names import FileName


def search(source: Place) -> list[Place] | None:
    """The files in the order of their writing, as far as names tell it. None if rolloutd's own files are there."""
    files, folders = source.expand()
    if files == [source]:
        return files
    if any(FileName.parse(file.name) for file in files):
        return None
    failures: list[DatasetError] = []
    for folder, listing in walk(folders, lambda _, error: failures.append(error), skip=lambda _: False):
        if any(map(FileName.parse, listing.files)) or any(is_labels(folder.child(name)) for name in listing.folders):
            return None
        files += map(folder.child, listing.files)
    files = [file for file in files if file.name.lower().endswith(SUFFIXES) and not file.name.startswith(".")]
    # In an output path, a folder that cannot be read is only one stream's trouble.
    if failures and files:
        raise failures[0]
    return sorted(set(files), key=_natural)


def _natural(place: Place) -> tuple[list[str], str]:
    """RLlib does not pad all of its numbers, and its tenth file comes after its second."""
    return [re.sub(r"[0-9]+", lambda digits: digits[0].zfill(24), part) for part in place.path.split("/")], place.path
