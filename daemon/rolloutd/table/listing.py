"""Finding the files that a path stands for, the folders that belong to a stream, and the streams under a path."""

import glob
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress

from rolloutd import names
from rolloutd.errors import DatasetError
from rolloutd.formats.registry import SUFFIXES
from rolloutd.table.location import Place
from rolloutd.table.names import is_data_file, is_module_folder, own_folder
from rolloutd.table.storage import Listing, data_files


def find(source: Place) -> list[Place]:
    """The data files that a file, a folder or a pattern stands for now. A pattern passes over labels."""
    files, folders = source.expand()
    if files == [source]:
        return files
    found = [file for file in files if is_data_file(file.name)]
    for folder in folders:
        with folder.reaching():
            found += map(folder.at, data_files(folder.filesystem, folder.path))
    return found if folders == [source] else [file for file in found if not is_labels(file.parent)]


def walk(
    roots: Iterable[Place], unreadable: Callable[[Place, DatasetError], None], skip: Callable[[str], bool]
) -> Iterator[tuple[Place, Listing]]:
    """The roots and the folders below them, nearest first, without hidden folders and those whose names are skipped."""
    waiting = deque(roots)
    visited = {root.target() for root in waiting}  # links can lead in a circle
    while waiting:
        folder = waiting.popleft()
        try:
            listing = folder.listing()
        except DatasetError as error:
            unreadable(folder, error)
            continue
        yield folder, listing
        for inner in map(folder.child, sorted(listing.folders)):
            if not inner.name.startswith(".") and not skip(inner.name) and inner.target() not in visited:
                visited.add(inner.target())
                waiting.append(inner)


def streams_below(root: Place, unreadable: Callable[[Place, DatasetError], None]) -> list[tuple[str, Place]]:
    """Each folder below `root` that holds data files or modules, with its path from there."""
    root.listing()  # an unreadable root is the caller's error
    found = [folder for folder, listing in walk([root], unreadable, is_module_folder) if listing.is_stream]
    found.sort(key=lambda folder: folder.path.split("/"))
    return [(folder.path.removeprefix(root.path).lstrip("/"), folder) for folder in found if folder != root]


def may_be_folder(source: Place) -> bool:
    return not (source.name.endswith(SUFFIXES) or glob.has_magic(source.path))


def is_labels(folder: Place) -> bool:
    return folder.name.endswith(names.LABELS)


def stream_folder(table_folder: Place) -> Place:
    return table_folder.parent if is_module_folder(table_folder.name) else table_folder


def home(folder: Place) -> Place:
    """The stream's or the module's own folder, given that one, one that is set aside, or the folder of labels."""
    return folder.at(own_folder(folder.path))


def labels_folder(table_folder: Place) -> Place:
    """The labels lie beside the stream's folder, whatever that is called by now."""
    return table_folder.at(home(stream_folder(table_folder)).path + names.LABELS)


def module_of(source: Place) -> str | None:
    """The id of the one module in whose folder a path lies, if there is one."""
    for folder in (source, source.parent) if source.name.endswith(("*", *SUFFIXES)) else (source,):
        if is_module_folder(folder.name) and not glob.has_magic(folder.name):
            return folder.name.removeprefix(names.MODULE_PREFIX)
    return None


def sample_folders(folders: Collection[Place]) -> list[Place]:
    """Every folder that holds samples of these folders' streams: the streams' own, and those that are set aside."""
    homes = {home(stream_folder(folder)) for folder in folders}
    prefixes = tuple(f"{folder.name}@" for folder in homes)
    neighbours: set[Place] = set()
    for outer in {folder.parent for folder in homes}:
        with suppress(DatasetError):  # access is often granted to one stream alone
            neighbours.update(outer.child(name) for name in outer.listing().folders if name.startswith(prefixes))
    return sorted(homes | {other for other in neighbours if home(other) in homes and not is_labels(other)}, key=str)


def set_aside_files(folders: Collection[Place]) -> list[Place]:
    """The files that were meant for these folders of streams or modules, and that a daemon has put beside them."""
    own = {folder.target() for folder in folders}
    files = [file for other in sample_folders(own) if other != home(other) for file in find(other)]
    return [file for file in files if own & {home(file.parent), home(stream_folder(file.parent))}]
