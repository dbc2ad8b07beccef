"""What a verification covers: the files that some paths stand for, and what lies with them."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass, field

from rolloutd import names
from rolloutd.errors import DatasetError
from rolloutd.table import listing as streams
from rolloutd.table.location import Place


@dataclass
class Coverage:
    """`files` gives each data file the name of its dataset. Rows are followed from file to file within one.

    What is named directly is one dataset, as it is to `Dataset`, and each stream under an output path is another.
    `extras` has what else lies in each folder that is covered whole.
    """

    files: dict[Place, str] = field(default_factory=dict)
    extras: dict[Place, list[Place]] = field(default_factory=dict)
    unreadable: dict[Place, DatasetError] = field(default_factory=dict)
    # A file that is named alone has been taken out of its chain on purpose.
    lone_file: Place | None = None


def cover(sources: Sequence[Place]) -> Coverage:
    coverage = Coverage()
    for source in sources:
        with source.reaching() as fs:
            is_file, is_there = fs.isfile(source.path), fs.exists(source.path)
        if is_file or (glob.has_magic(source.path) and not is_there):
            found = source.find()
            coverage.files |= dict.fromkeys(found, "")
            coverage.lone_file = source if is_file and len(sources) == 1 else None
            for labels in dict.fromkeys(file.labels_folder() for file in found):
                _add_folder(coverage, labels, "")
            has_data = bool(found)
        else:
            has_data = _add_tree(coverage, source)
        if not has_data:
            raise source.why_empty()
    return coverage


def _add_tree(coverage: Coverage, root: Place) -> bool:
    files, folders = root.entries()
    is_stream = bool(files) or any(map(streams.is_module_folder, folders))
    if is_stream:
        _add_folder(coverage, root, "")
        stream = streams.stream_folder(root)
        if not streams.is_labels(stream):
            _add_folder(coverage, stream.at(streams.home(stream).path + names.LABELS), "")
            for other in streams.relatives(root) if root == streams.home(stream) else ():
                _add_folder(coverage, other, "")
    below = list(streams.streams_below(root, coverage.unreadable.__setitem__))
    for name, folder in below:
        _add_folder(coverage, folder, name.partition("@")[0])
    return is_stream or bool(below) or bool(coverage.unreadable)


def _add_folder(coverage: Coverage, folder: Place, dataset: str) -> None:
    if folder in coverage.extras:
        return
    try:
        with folder.reaching() as fs:
            listed = fs.ls(folder.path, detail=False) if fs.isdir(folder.path) else []
    except DatasetError as error:
        coverage.unreadable[folder] = error
        return
    extras = coverage.extras[folder] = []
    # Some stores list a folder among its own entries.
    for entry in (entry for entry in map(folder.at, sorted(listed)) if entry != folder):
        if entry.is_data:
            coverage.files.setdefault(entry, dataset)
        elif streams.is_module_folder(entry) and not streams.is_module_folder(folder) and _is_folder(entry):
            _add_folder(coverage, entry, dataset)
        else:
            extras.append(entry)


def _is_folder(place: Place) -> bool:
    with place.reaching() as fs:
        return bool(fs.isdir(place.path))
