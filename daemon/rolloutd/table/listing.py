"""Finding the streams under an output path, and the folders that belong to one."""

import os
import posixpath
from collections.abc import Callable, Iterator

from rolloutd import names
from rolloutd.errors import DatasetError
from rolloutd.table.location import Place


def is_module_folder(folder: Place) -> bool:
    return folder.name.startswith(names.MODULE_PREFIX)


def parent(place: Place) -> Place:
    return Place(place.filesystem, posixpath.dirname(place.path))


def stream_folder(table_folder: Place) -> Place:
    return parent(table_folder) if is_module_folder(table_folder) else table_folder


def home(folder: Place) -> Place:
    """The stream's own folder, for that one and for those that lie beside it."""
    return folder.at(names.own_folder(folder.path))


def relatives(folder: Place) -> list[Place]:
    """The other folders that hold samples of this folder's stream."""
    try:
        neighbours = parent(folder).entries()[1]
    except DatasetError:
        return []  # access is often granted to one stream alone
    own = home(folder)
    return [other for other in neighbours if home(other) == own and other != folder and not is_labels(other)]


def is_labels(folder: Place) -> bool:
    return folder.name.endswith(names.LABELS)


def streams_below(root: Place, unreadable: Callable[[Place, DatasetError], None]) -> Iterator[tuple[str, Place]]:
    """Each folder below `root` that holds data files or modules, with its path from there."""
    visited = {_identity(root)}

    def search(folders: list[Place]) -> Iterator[tuple[str, Place]]:
        for folder in folders:
            if folder.name.startswith(".") or is_module_folder(folder) or _identity(folder) in visited:
                continue
            visited.add(_identity(folder))
            try:
                files, inner = folder.entries()
            except DatasetError as error:
                unreadable(folder, error)
                continue
            if files or any(map(is_module_folder, inner)):
                yield folder.path.removeprefix(root.path).lstrip("/"), folder
            yield from search(inner)

    return search(root.entries()[1])


def _identity(folder: Place) -> str:
    """Links can lead in a circle."""
    return os.path.realpath(folder.path) if folder.filesystem.is_local else folder.path
