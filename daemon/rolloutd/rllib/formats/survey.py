"""One pass over RLlib's files, to learn what our own say in their footers: tables, layouts and row counts."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rolloutd import names
from rolloutd.columns import module_ids
from rolloutd.columns.batch import Batch
from rolloutd.columns.layout import Layout
from rolloutd.columns.module_ids import DEFAULT_POLICY
from rolloutd.errors import UsageError
from rolloutd.formats import parquet
from rolloutd.formats.footers import MAGIC
from rolloutd.rllib.formats import fitting, lines
from rolloutd.rllib.formats.entries import MALFORMED, Entry, EntryPosition, EntryReader, OtherFormatError, Problem
from rolloutd.rllib.formats.episode_parts import FileEpisodes, key_columns
from rolloutd.rllib.formats.tables import Tables
from rolloutd.rllib.formats.values import UnpackBudget

# HDF5 files are looked for only to tell the user what they are.
HDF5_SUFFIXES = (".hdf5", ".h5")
SUFFIXES = (parquet.SUFFIX, *lines.SUFFIXES, *HDF5_SUFFIXES)
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"

# A group is as large as our own row groups. Its records are bounded too, since each costs time however small it is.
_GROUP_BYTES = 4 << 20
_GROUP_ENTRIES = 1024


def refuse_hdf5(file: Any, name: str) -> None:
    file.seek(0)
    if file.read(len(_HDF5_MAGIC)) == _HDF5_MAGIC:
        raise OtherFormatError(
            f"{name} is an HDF5 file, as D4RL's and Minari's datasets are, and only JSON and Parquet are read; "
            "load its arrays with h5py or Minari, and give them to rolloutd.Writer.write"
        )


def open_source(file: Any, name: str) -> Tables | lines.Lines:
    refuse_hdf5(file, name)
    file.seek(0)
    head = file.read(len(MAGIC))
    is_parquet = name.endswith(parquet.SUFFIX) or head == MAGIC
    return Tables(file, name) if is_parquet else lines.Lines(file, name)


@dataclass(slots=True)
class Group:
    """Consecutive valid records, which are read together. `rows` are by policy."""

    start: EntryPosition
    stop: EntryPosition
    checksum: int
    rows: Counter[str] = field(default_factory=Counter)
    size: int = 0
    entries: int = 0


@dataclass
class Index:
    """What a file holds, by policy.

    Attributes:
        fingerprint: A digest of its valid records, which compression and line ends do not change.
        lines: How many of its valid records are lines.
        earlier: The survey's `fingerprints` that the file had when it was shorter.
        raw: Bytes by column.
        rows: The number of rows.
    """

    groups: list[Group] = field(default_factory=list)
    fingerprint: str = ""
    lines: int = 0
    earlier: list[str] = field(default_factory=list)
    raw: dict[str, Counter[str]] = field(default_factory=dict)
    spaces: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    rows: Counter[str] = field(default_factory=Counter)
    episodes: FileEpisodes = field(default_factory=FileEpisodes)


class FileSurvey:
    """Takes the files of one dataset, and widens each policy's layout to hold all of their records.

    Args:
        report: A function that is called for each record that is left out. It may raise.
        fixed: The layouts of tables that have files already, by table, which cannot change.
        fingerprints: The fingerprints of files that were seen before, and may have grown since.
    """

    def __init__(
        self, report: Callable[[Problem], None], fixed: Mapping[str, Layout], fingerprints: Container[str] = ()
    ) -> None:
        self.report = report
        self._fingerprints = fingerprints
        self._fixed = dict(fixed)
        self._policies: dict[str, str] = {}  # each module id, and the policy that it was made from
        self.layouts = {table or DEFAULT_POLICY: layout for table, layout in fixed.items()}
        # The files that were passed over for their format. If nothing else has samples, they are the error.
        self.other_formats: list[str] = []
        self._origins = dict.fromkeys(self.layouts, "the stream's files")

    def table(self, policy: str) -> str:
        """A policy's table, once all files are added. `default_policy` alone makes a single-agent stream."""
        is_single = names.MAIN in self._fixed or (len(self.layouts) == 1 and not self._fixed)
        return names.MAIN if policy == DEFAULT_POLICY and is_single else policy

    def add(self, source: EntryReader, reached: Callable[[float], None]) -> Index:
        """`reached` is told now and then what fraction of the file is done."""
        index, digest = Index(), hashlib.sha256(source.digest())
        group = None
        for entry, batches in self._valid_entries(source.entries(EntryPosition()), index):
            if entry is None:
                group = None
                continue
            if (
                group is None
                or group.size >= _GROUP_BYTES
                or group.entries >= _GROUP_ENTRIES
                or entry.start.member != group.start.member
            ):
                index.groups.append(group := Group(entry.start, entry.stop, source.stamp))
                reached(source.fraction(entry.start))
            _count(index, group, entry, batches)
            for line in entry.lines:
                digest.update(b"%d:%b" % (len(line), line))
                if self._fingerprints and (so_far := digest.hexdigest()[:32]) in self._fingerprints:
                    index.earlier.append(so_far)
        index.fingerprint = digest.hexdigest()[:32]
        return index

    def _valid_entries(
        self, entries: Iterable[Entry | Problem], index: Index
    ) -> Iterator[tuple[Entry | None, dict[str, Batch]]]:
        """Each valid entry with its batches, and None for each entry that is left out."""
        for entry in entries:
            found = entry if isinstance(entry, Problem) else self._take(entry, index)
            if isinstance(entry, Entry) and not isinstance(found, Problem):
                yield entry, found
            elif isinstance(entry, Entry) and entry.parts:
                yield from self._valid_entries(entry.parts(), index)
            elif isinstance(found, Problem):
                self.report(found)
                yield None, {}

    def _take(self, entry: Entry, index: Index) -> dict[str, Batch] | Problem:
        """Encode a record. A bad record changes no layout."""
        batches, layouts, budget = {}, {}, UnpackBudget()
        try:
            record = entry.decode(())
            for name, raw in record.policies.items():
                policy = module_ids.of_policy(name)
                if (first := self._policies.setdefault(policy, name)) != name:
                    raise ValueError(f"the policies {first!r} and {name!r} would share a module; rename one")
                if not raw:
                    raise ValueError("it has no columns")
                if columns := fitting.prepared(policy, raw, self.layouts.get(policy), budget):
                    layouts[policy] = self._widened(policy, fitting.layout_of(columns))
                    batches[policy] = fitting.encode(layouts[policy], columns)
            spaces = {policy: _described(record.spaces) for policy in batches if policy not in index.spaces}
        except MALFORMED as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            return Problem(entry.where, cause, is_other_format=isinstance(error, OtherFormatError))
        episodes = FileEpisodes.of_record({policy: key_columns(batch) for policy, batch in batches.items()}, index.rows)
        if len(entry.lines) > 1 and episodes.reuses_ids and episodes.has_several_agents:
            return Problem(entry.where, "only the separate lines tell which agents were in which episode")
        index.episodes.extend(episodes)
        self.layouts |= layouts
        self._origins = dict.fromkeys(layouts, entry.where) | self._origins
        index.spaces |= spaces
        return batches

    def _widened(self, policy: str, layout: Layout) -> Layout:
        if policy != DEFAULT_POLICY and names.MAIN in self._fixed:
            raise ValueError(f"it has the policy {policy!r}, and the stream's files hold single-agent data")
        if (known := self.layouts.get(policy)) is None:
            return layout
        try:
            wider = fitting.widened(known, layout)
        except ValueError as error:
            raise ValueError(f"{error} in {self._origins[policy]}; keep the two in streams of their own") from error
        if self.table(policy) not in self._fixed:
            return wider
        # The encoder takes values of a wider type where they all fit.
        if added := [name for name in wider.nodes() if name not in known.nodes()]:
            raise ValueError(f"its columns are not those of the stream's files: column {added[0]!r} is new")
        return known


def _described(spaces: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """RLlib's dicts, by role, as our files describe spaces."""
    if not spaces:
        return {}
    # These load gymnasium, which files without spaces have no use for.
    from rolloutd.columns.spaces import describe
    from rolloutd.rllib.formats.spaces_from_dicts import space_from_dict

    try:
        return {role: describe(space_from_dict({"space": space})) for role, space in spaces.items()}
    except UsageError as error:
        raise ValueError(str(error)) from error


def _count(index: Index, group: Group, entry: Entry, batches: Mapping[str, Batch]) -> None:
    group.stop, group.checksum = entry.stop, zlib.crc32(b"".join(entry.lines), group.checksum)
    group.entries += len(entry.lines) or 1
    index.lines += len(entry.lines)
    for policy, batch in batches.items():
        group.rows[policy] += batch.rows
        index.rows[policy] += batch.rows
        group.size += batch.nbytes
        sizes = {str(name): sum(map(len, buffers)) for name, buffers in batch.columns().items()}
        index.raw.setdefault(policy, Counter()).update(sizes)
