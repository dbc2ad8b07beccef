"""An `eps_id` of its own for each episode in a series of RLlib's files.

The first episode with an id keeps it, and the n-th gets one that follows from that id and n. A later import can
therefore find all episodes that once had an id among those of a stream, and needs no other record of them.
"""

import hashlib
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from operator import ne
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.batch import Batch
from rolloutd.columns.decode import objects
from rolloutd.columns.layout import Array, Layout, Node, Text, narrow
from rolloutd.columns.steps import AGENT, EPISODE, STEP
from rolloutd.names import shorten
from rolloutd.rllib.formats import fitting
from rolloutd.rllib.formats.episode_parts import MAX_CANDIDATES, EpisodePart, FileEpisodes

# `JsonWriter` names a file after its worker, and counts each worker's files from 0.
_ROTATED = re.compile(r"_worker-(\d{1,9})_(\d{1,9})\.")
# A new id is exact as a float, since many tools read JSON's numbers so.
_MAX_ID_BITS = 53
_ROW_BITS = 48


class SourceFile(NamedTuple):
    """`order` is its place among the files. `worker` and `rotation` are None unless its name tells them."""

    name: str
    order: int
    worker: int | None
    rotation: int | None

    @classmethod
    def named(cls, name: str, order: int) -> "SourceFile":
        found = _ROTATED.search(posixpath.basename(name))
        return cls(name, order, int(found[1]), int(found[2])) if found else cls(name, order, None, None)


class _Episode(NamedTuple):
    """All of an episode's steps so far, and the last file that has some."""

    steps: EpisodePart
    file: SourceFile


@dataclass(frozen=True)
class Renumbering:
    """The ids of one policy's rows in a file: `numbers` has, for each row, its episode's place in `ids`."""

    numbers: NDArray[np.int32]
    ids: NDArray[np.object_]

    def applied(self, batch: Batch, first_row: int) -> Batch:
        if (node := batch.layout.nodes().get(EPISODE)) is None:
            return batch
        ids = self.ids[self.numbers[first_row : first_row + batch.rows]]
        column = ids.astype(node.dtype).reshape(batch.rows, *node.shape) if isinstance(node, Array) else ids.tolist()
        new = fitting.encode(narrow(batch.layout, frozenset([EPISODE])), {EPISODE: column})
        return Batch.from_columns(batch.layout, batch.rows, batch.columns() | new.columns())


def renumbering(episodes: FileEpisodes, ids: list[Any], policy: str) -> Renumbering | None:
    """None if the file's own ids are `ids`."""
    if all(part.id == given for part, given in zip(episodes.parts, ids, strict=True)):
        return None
    return Renumbering(episodes.numbers(policy), objects(ids, len(ids)))


class EpisodeIds:
    """Takes files in the order of their writing.

    Attributes:
        renumbered: The id and file of each episode that got a new id.
        guessed: The same of each episode that was continued in that file with neither `t` nor the names to go by.
        repeated: By file, how many rows repeat the last ones of an agent that has left.
    """

    def __init__(self) -> None:
        self._episodes: dict[Any, _Episode] = {}
        # For each id that has been reused, how many episodes have had it and the new ids of the latest.
        self._reused: dict[Any, tuple[int, tuple[Any, ...]]] = {}
        self.renumbered: list[tuple[Any, str]] = []
        self.guessed: list[tuple[Any, str]] = []
        self.repeated: Counter[str] = Counter()

    def fork(self) -> "EpisodeIds":
        """A copy to take more files, which has nothing to tell yet."""
        other = EpisodeIds()
        other._episodes, other._reused = dict(self._episodes), dict(self._reused)
        return other

    def remember(self, episode_id: Any, part: EpisodePart, file: SourceFile) -> None:
        """Note steps that have their id already."""
        part = part.copy(file.order << _ROW_BITS)
        if known := self._episodes.get(episode_id):
            whole = known.steps.copy()
            whole.add(part)
            part, file = whole, max(known.file, file, key=lambda each: each.order)
        self._episodes[episode_id] = _Episode(part, file)

    def assign(
        self, episodes: FileEpisodes, file: SourceFile, layouts: Iterable[Layout], settled: Mapping[int, Any]
    ) -> list[Any]:
        """An id for each of the file's episodes. `settled` has, by their place, those that are stored in part."""
        self.repeated[file.name] += episodes.repeated_rows
        if not (bits := id_bits(layouts)):
            return [part.id for part in episodes.parts]
        ids, seen = [], set()
        # These files are of other runs, since this one has used one of their ids again.
        rivals: set[SourceFile] = set()
        for number, part in enumerate(episodes.parts):
            count, latest = self._with_id(part.id, bits)
            if number in settled:
                given = settled[number]
            elif (given := self._continued(part, file, latest, part.id not in seen, rivals)) is None:
                given = _nth_id(part.id, count, bits)
                self.renumbered += [(part.id, file.name)] if count else []
            else:
                self.repeated[file.name] += self._episodes[given].steps.repeated_rows(part)
            if not episodes.reuses_ids:
                rivals.update(self._episodes[other].file for other in takewhile(partial(ne, given), latest))
            self.remember(given, part, file)
            seen.add(part.id)
            ids.append(given)
        return ids

    def _with_id(self, source_id: Any, bits: int) -> tuple[int, tuple[Any, ...]]:
        count, latest = self._reused.get(source_id, (0, ()))
        while (given := _nth_id(source_id, count, bits)) in self._episodes:
            count, latest = count + 1, (*latest[1 - MAX_CANDIDATES :], given)
        if count > 1:
            self._reused[source_id] = count, latest
        return count, latest

    def _continued(
        self, part: EpisodePart, file: SourceFile, candidates: tuple[Any, ...], is_first: bool, rivals: set[SourceFile]
    ) -> Any:
        """The id of the episode of another file that this part goes on with, if any.

        `is_first` says whether no earlier part of the file has the same id.
        """
        if not candidates or not (is_first or part.is_resumed):
            return None
        part, ranked = part.copy(file.order << _ROW_BITS), []
        for at, given in enumerate(candidates):
            steps, last = self._episodes[given]
            are_rotated = last.rotation is not None and file.rotation is not None
            is_other_worker = are_rotated and last.worker != file.worker
            if last.order == file.order or is_other_worker or not steps.may_go_on_with(part):
                continue
            distance = (file.rotation or 0) - (last.rotation or 0) if are_rotated else None
            leads = steps.leads_to(part)
            is_in_order = distance is None or distance > 0 or (distance < 0 and part.leads_to(steps))
            if leads or (is_first and last not in rivals and is_in_order):
                is_beside = posixpath.dirname(last.name) == posixpath.dirname(file.name)
                ranked.append((leads, is_beside, distance == 1, at))
        if not ranked:
            return None
        _, is_beside, is_next, at = max(ranked)
        if not (is_beside and is_next) and not any(track.is_numbered for track in part.tracks.values()):
            self.guessed.append((part.id, file.name))
        return candidates[at]

    def notices(self) -> Iterator[str]:
        """What to tell the user. While no id is seen to repeat, there is no cause to doubt that an id is an episode."""
        if files := list(+self.repeated):
            yield (
                f"RLlib's old API stack wrote the last steps of an agent that had left again in later batches. Rows "
                f"that repeat so: {self.repeated.total():,}, the first in {files[0]}. They are kept, and count again "
                f"in returns and draws; take one row for each {EPISODE!r}, {AGENT!r} and {STEP!r}, or record with "
                "rolloutd.rllib.record, which stores them once"
            )
        if not self.renumbered:
            return
        text = (
            f"episodes that reuse an earlier one's {EPISODE!r} are kept apart under new ids: {_some(self.renumbered)}"
        )
        if self.guessed:
            text += (
                f". Others have no 't', and are taken to continue an unfinished episode of another file: "
                f"{_some(self.guessed)}; if that file is of another run, open or import each run by itself"
            )
        yield text


def _some(episodes: list[tuple[Any, str]]) -> str:
    return f"{shorten(episodes[0][0])} in {episodes[0][1]}" + (
        f" and {len(episodes) - 1:,} more" if episodes[1:] else ""
    )


def id_bits(layouts: Iterable[Layout]) -> int:
    """How many bits a new id may have in all tables; 0 if one of them has no room for new ids."""
    return min((_room(layout.nodes()[EPISODE]) for layout in layouts if EPISODE in layout.nodes()), default=0)


def _room(node: Node) -> int:
    if isinstance(node, Array) and node.size == 1 and np.dtype(node.dtype).kind in "iu" and node.nbytes >= 4:
        return min(8 * node.nbytes - 1, _MAX_ID_BITS)
    return _MAX_ID_BITS if isinstance(node, Text) else 0


def _nth_id(source_id: Any, count: int, bits: int) -> Any:
    """Streams hold these ids, and later imports look for them, so they must never change."""
    if not count:
        return source_id
    if isinstance(source_id, str):
        return f"{source_id}~{count + 1}"
    return int.from_bytes(hashlib.sha256(f"{source_id}~{count + 1}".encode()).digest()[:8]) >> (64 - bits)
