"""Which of the files that some paths stand for are ours, and which are RLlib's.

Where a path has data of ours, that is all that it has: other JSON there is passed over, and other Parquet is an error.
"""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rolloutd.dataset import files
from rolloutd.dataset.files import DataFile
from rolloutd.dataset.searching import search
from rolloutd.errors import Error
from rolloutd.table import listing
from rolloutd.table.location import Place


@dataclass
class Found:
    """The new files, and the `empty` paths. The bool of a `foreign` file says whether the caller named it."""

    own: list[DataFile] = field(default_factory=list)
    foreign: dict[Place, bool] = field(default_factory=dict)
    set_aside: list[Place] = field(default_factory=list)
    # These were set aside from folders in which a pattern matches files, and no path stands for them.
    unmatched: list[Place] = field(default_factory=list)
    empty: list[Place] = field(default_factory=list)


def find(sources: Sequence[Place], known: Mapping[Place, bool], gone: list[Place]) -> Found:
    """`known` has the files that need no second look, and whether each is ours. `probe` fills `gone`."""
    found = Found()
    direct = {source: listing.find(source) for source in sources}
    probed = files.probe((place for places in direct.values() for place in places if place not in known), gone)

    def ours(places: list[Place]) -> list[Place]:
        return [place for place in places if known.get(place) or isinstance(probed.get(place), DataFile)]

    for source, places in direct.items():
        others = None if ours(places) else search(source)
        if others is not None:
            probed |= files.probe((place for place in others if place not in known and place not in probed), gone)
            if renamed := ours(others):
                # Files further down belong to other streams.
                places += [place for place in renamed if place.parent == source or glob.has_magic(source.path)]
                others = None
        for result in (probed.get(place) for place in places if others is None):
            if isinstance(result, Error):
                raise result
            found.own += [result] if result else []
        for place in others or ():
            if place not in known:
                found.foreign[place] = found.foreign.get(place, False) or place == source
        found.empty += [] if places or others else [source]
    found.own = files.in_order(dict.fromkeys(found.own))
    folders = [source for source, places in direct.items() if places and places[0].path.startswith(f"{source.path}/")]
    aside = listing.set_aside_files([*folders, *found.empty] if known else folders)
    found.set_aside = [place for place in aside if place not in known and place not in probed]
    matched = [
        place for source, places in direct.items() if glob.has_magic(source.path) for place in places if place != source
    ]
    if beside := listing.set_aside_files({place.parent for place in matched}):
        taken = {*aside, *(place.target() for places in direct.values() for place in places)}
        found.unmatched = [place for place in beside if place not in taken]
    return found
