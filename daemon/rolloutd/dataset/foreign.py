"""RLlib's files as a dataset's, each with the footer that it would have if it were ours."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rolloutd.columns.layout import fingerprint
from rolloutd.dataset.files import DataFile, warn
from rolloutd.errors import DatasetError
from rolloutd.formats.metadata import FileMetadata, RowRange, Run, version_for
from rolloutd.rllib.formats.entries import OtherFormatError, Problem
from rolloutd.rllib.formats.episode_ids import EpisodeIds, SourceFile, renumbering
from rolloutd.rllib.formats.lines import Lines
from rolloutd.rllib.formats.reading import Share
from rolloutd.rllib.formats.survey import FileSurvey, Index, open_source
from rolloutd.table.location import Place

# No real stream can have this name.
_STREAM = "(RLlib's files)"


def index_of(
    place: Place,
    survey: FileSurvey,
    is_named: bool,
    on_skip: Callable[[str], None],
    progress: Callable[[float], None] = lambda fraction: None,
) -> Index | None:
    """Unless the file `is_named` by the caller, it may be something else that lies there, and `on_skip` is told."""
    name = str(place)
    with place.open() as file, place.reaching():
        try:
            source = open_source(file, name)
        except DatasetError as error:
            is_other = isinstance(error, OtherFormatError)
            if is_other and not is_named:
                survey.other_formats.append(str(error))
            else:
                survey.report(Problem(name, f"it{str(error).removeprefix(name)}", is_other_format=is_other))
            return None
        if not is_named and isinstance(source, Lines) and source.is_unrelated():
            on_skip(f"{name} holds none of RLlib's records, and is left out")
            return None
        return survey.add(source, progress)


def tell_of_other_formats(survey: FileSurvey, has_samples: bool, on_skip: Callable[[str], None]) -> None:
    """A file in another format is left out beside samples, and is the error where there are none."""
    for problem in survey.other_formats:
        if not has_samples:
            raise DatasetError(problem)
        on_skip(f"{problem}. It is left out")


def run_of(place: Place, index: Index, metadata: Mapping[str, Any]) -> Run:
    """A file is a run, whose time is that of the file's last change, where the store keeps one."""
    changed = 0
    with place.reaching() as fs, suppress(NotImplementedError):
        changed = int(fs.modified(place.path).timestamp() * 1e6) * 1000
    return Run(int(index.fingerprint[:16], 16) >> 1, changed, "", "", 0, dict(metadata))


def load(places: Mapping[Place, bool], known: Sequence[DataFile], episode_ids: EpisodeIds) -> list[DataFile]:
    """A data file for each table of each place. `places` has whether the caller named it.

    `episode_ids` has the episodes of the `known` files, and takes in the new ones.
    """
    survey = FileSurvey(_report, {file.metadata.table: file.metadata.layout for file in reversed(known)})
    indexes = {place: index_of(place, survey, is_named, warn) for place, is_named in places.items()}
    files: list[DataFile] = []
    digests = {file.metadata.digest for file in known}
    for place, index in indexes.items():
        if index is None or not index.groups:
            continue
        number, ids = len(known) + len(files), [part.id for part in index.episodes.parts]
        # A copy of a file has the same episodes, and its rows count once.
        if index.fingerprint not in digests:
            ids = episode_ids.assign(index.episodes, SourceFile.named(str(place), number), survey.layouts.values(), {})
        digests.add(index.fingerprint)
        files += _shares(place, index, survey, number, ids)
    for notice in episode_ids.notices():
        warn(notice)
    tell_of_other_formats(survey, bool(files or known), warn)
    return files


def _shares(place: Place, index: Index, survey: FileSurvey, number: int, ids: list[Any]) -> list[DataFile]:
    run = run_of(place, index, {"source": str(place)})
    with place.reaching() as fs:
        size = int(fs.size(place.path) or 0)
    files = []
    for policy, count in index.rows.items():
        groups = [group for group in index.groups if group.rows[policy]]
        own_size = max(1, size * count // index.rows.total())
        share = Share(policy, groups, own_size, index.raw[policy], renumbering(index.episodes, ids, policy))
        layout = survey.layouts[policy]
        # The file's fingerprint is its log, so a copy counts once. Followers take files in the order of `cut_at`.
        metadata = FileMetadata(
            version=version_for(layout),
            stream=_STREAM,
            table=survey.table(policy),
            layout=layout,
            layout_hash=fingerprint(layout),
            sparse=False,
            spaces=index.spaces[policy],
            runs=[run],
            ranges=[RowRange(index.fingerprint, 0, count)],
            previous=None,
            cut_at=number,
            digest=index.fingerprint,
        )
        files.append(DataFile(place, metadata, [group.rows[policy] for group in groups], share))
    return files


def _report(problem: Problem) -> None:
    if problem.is_other_format:
        raise DatasetError(str(problem))
    if not problem.is_torn:
        raise DatasetError(f"{problem}. `rolloutd import --skip-bad` keeps the sound records")
    warn(f"{problem}; all before it is kept")
