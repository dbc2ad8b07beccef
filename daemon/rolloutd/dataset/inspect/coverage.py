"""What a verification covers: the files that some paths stand for, and what lies with them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rolloutd.dataset.records import dropped_from
from rolloutd.dataset.searching import search
from rolloutd.errors import DatasetError
from rolloutd.rllib.formats.survey import HDF5_SUFFIXES, refuse_hdf5
from rolloutd.table import listing
from rolloutd.table.location import Place
from rolloutd.table.names import is_module_folder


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
    # These streams have no file left, and this many rows were removed from them on purpose.
    emptied: dict[Place, int] = field(default_factory=dict)


def cover(sources: Sequence[Place]) -> Coverage:
    coverage = Coverage()
    for source in sources:
        if source.expand()[1] == [source]:
            has_data = _add_tree(coverage, source)
        else:
            found = listing.find(source)
            coverage.files |= dict.fromkeys(found, "")
            coverage.lone_file = source if found == list(sources) else None
            for labels in dict.fromkeys(listing.labels_folder(file.parent) for file in found):
                _add_folder(coverage, labels, "")
            has_data = bool(found)
        if not has_data:
            raise _why_empty(source)
    return coverage


def _why_empty(source: Place) -> DatasetError:
    """Other programs' data has no checksums or row numbers to verify, so the error says what it is."""
    if not (others := search(source)):
        return source.why_empty()
    for place in others:
        if place.name.lower().endswith(HDF5_SUFFIXES):
            with place.open() as file, place.reaching():
                refuse_hdf5(file, str(place))
    return DatasetError(
        f"{source.why_empty()}. Only rolloutd's own files are verified; if {others[0]} is RLlib's, "
        "`rolloutd inspect` checks each of its records"
    )


def _add_tree(coverage: Coverage, root: Place) -> bool:
    if is_stream := root.listing().is_stream:
        _add_folder(coverage, root, "")
        if not listing.is_labels(root):
            _add_folder(coverage, listing.labels_folder(root), "")
            for file in listing.set_aside_files([root]):
                _add_folder(coverage, file.parent, "")
    below = listing.streams_below(root, coverage.unreadable.__setitem__)
    for name, folder in below:
        _add_folder(coverage, folder, name.partition("@")[0])
    for folder in () if is_stream else [root, *map(root.child, root.listing().folders)]:
        is_candidate = "@" not in folder.name and folder not in coverage.extras and folder not in coverage.unreadable
        if is_candidate and (count := dropped_from(folder)):
            coverage.emptied[folder] = count
    return is_stream or bool(below) or bool(coverage.emptied) or bool(coverage.unreadable)


def _add_folder(coverage: Coverage, folder: Place, dataset: str) -> None:
    if folder in coverage.extras:
        return
    try:
        entries = folder.listing()
    except DatasetError as error:
        coverage.unreadable[folder] = error
        return
    modules = [] if is_module_folder(folder.name) else entries.module_folders
    others = {*entries.files, *entries.folders}.difference(entries.data_files, modules)
    coverage.extras[folder] = [folder.child(name) for name in sorted(others)]
    for name in entries.data_files:
        coverage.files.setdefault(folder.child(name), dataset)
    for name in modules:
        _add_folder(coverage, folder.child(name), dataset)
