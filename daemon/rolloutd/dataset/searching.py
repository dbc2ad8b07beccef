"""Finding what may be RLlib's files, which lie at any depth and beside anything."""

import glob
import re
from collections import deque

from rolloutd.errors import DatasetError
from rolloutd.rllib.formats.survey import SUFFIXES
from rolloutd.table import listing as streams
from rolloutd.table.location import Place

_OWN_NAME = re.compile(r"[0-9a-f]{20}(?:\.[0-9a-f]+)*-[0-9]{12,20}\.(?:parquet|json)")


def search(source: Place) -> list[Place] | None:
    """The files in the order of their writing, as far as names tell it. None where some are named as ours are."""
    with source.reaching() as fs:
        fs.invalidate_cache()
        if fs.isfile(source.path):
            return [source]
        is_pattern = glob.has_magic(source.path) and not fs.exists(source.path)
        matches = [source.at(match) for match in fs.glob(source.path)] if is_pattern else [source]
        folders = deque(match for match in matches if not is_pattern or fs.isdir(match.path))
    visited = {folder.target() for folder in folders}
    files = [match for match in matches if _may_be_data(match) and match.target() not in visited]
    if _has_ours(files):
        return None
    failure = None
    while folders:
        try:
            found, inner = folders.popleft().entries(_may_be_data)
        except DatasetError as error:
            failure = failure or error
            continue
        if _has_ours(found) or any(map(streams.is_labels, inner)):
            return None
        files += found
        for folder in inner:
            if not folder.name.startswith(".") and folder.target() not in visited:
                visited.add(folder.target())
                folders.append(folder)
    # In an output path, a folder that cannot be read is only one stream's trouble.
    if failure and files:
        raise failure
    return sorted(set(files), key=_natural)


def _may_be_data(place: Place) -> bool:
    return place.name.lower().endswith(SUFFIXES) and not place.name.startswith(".")


def _has_ours(files: list[Place]) -> bool:
    return any(_OWN_NAME.fullmatch(file.name) for file in files)


def _natural(place: Place) -> tuple[list[str], str]:
    """RLlib does not pad all of its numbers, and its tenth file comes after its second."""
    return [re.sub(r"[0-9]+", lambda digits: digits[0].zfill(24), part) for part in place.path.split("/")], place.path
