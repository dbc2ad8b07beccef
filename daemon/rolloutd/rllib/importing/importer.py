"""An import reads its sources twice: to check all of them and decide the columns' types, and then to write."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import msgspec

from rolloutd.dataset.foreign import index_of, run_of, tell_of_other_formats
from rolloutd.dataset.searching import search
from rolloutd.errors import DatasetError, UsageError
from rolloutd.formats.metadata import RowRange, Run
from rolloutd.output.file import FileSeries, Piece
from rolloutd.progress import Stages
from rolloutd.redaction import redact_url
from rolloutd.rllib.formats.entries import Problem
from rolloutd.rllib.formats.episode_ids import Renumbering
from rolloutd.rllib.formats.reading import read_group
from rolloutd.rllib.formats.survey import FileSurvey, Group, Index, open_source
from rolloutd.rllib.importing.episodes import StreamEpisodes
from rolloutd.rllib.importing.history import History, Version
from rolloutd.rllib.importing.target import ImportTarget
from rolloutd.table.location import Place


@dataclass
class ImportOutcome:
    """`samples` were added, in `files`. `present` samples were in the stream already, or in two of the sources.

    `renumbered` episodes got a new id, since an earlier one had theirs.
    """

    sources: int = 0
    samples: int = 0
    present: int = 0
    files: int = 0
    skipped: int = 0
    torn: int = 0
    renumbered: int = 0
    modules: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _SourcePlan:
    """What is new in one source. A group comes with each policy's first row number there and the ranges to add."""

    place: Place
    version: Version
    run: Run
    groups: list[tuple[Group, dict[str, tuple[int, list[RowRange]]]]]
    renumberings: dict[str, Renumbering | None] = field(default_factory=dict)


class Importer:
    """`tell` gets a line for each record or file that is left out, and of reused ids and repeated rows."""

    def __init__(self, target: ImportTarget, skip_bad: bool, tell: Callable[[str], None], stages: Stages) -> None:
        self._target = target
        self._skip_bad = skip_bad
        self._tell = tell
        self._stages = stages
        self._outcome = ImportOutcome()

    def run(self, sources: Sequence[Place]) -> ImportOutcome:
        places = _files(sources)
        with self._target.staging() as folder:
            history = History(self._target.footers())
            history.add_removed(self._target.record())
            survey = FileSurvey(self._report, history.layouts, history.versions)
            indexes = self._survey(places, survey)
            has_samples = any(index.groups for index in indexes.values())
            tell_of_other_formats(survey, has_samples, self._tell)
            if not has_samples:
                raise DatasetError(f"there are no samples to import in {', '.join(map(str, sources[:3]))}")
            plans = [self._plan(place, index, survey, history) for place, index in indexes.items() if index.groups]
            self._keep_episodes_apart([plan for plan in plans if plan.groups], indexes, survey, history)
            with ExitStack() as stack:
                series = {}
                for number, policy in enumerate(dict.fromkeys(p for index in indexes.values() for p in index.raw)):
                    spaces = next((i.spaces[policy] for i in indexes.values() if i.spaces.get(policy)), {})
                    path = os.path.join(folder, str(number))
                    series[policy] = self._target.series(path, survey.table(policy), survey.layouts[policy], spaces)
                    stack.callback(series[policy].discard)
                self._write(plans, survey, series)
        self._outcome.modules = sorted(filter(None, map(survey.table, series)))
        return self._outcome

    def _survey(self, places: dict[Place, bool], survey: FileSurvey) -> dict[Place, Index]:
        advance = self._stages("Checking", len(places))
        indexes, shown = {}, 0.0

        def reach(files: int, fraction: float) -> None:
            nonlocal shown
            advance(files + fraction - shown)
            shown = files + fraction

        for done, (place, is_named) in enumerate(places.items()):
            if (index := index_of(place, survey, is_named, self._tell, partial(reach, done))) is not None:
                indexes[place] = index
            reach(done, 1)
        self._outcome.sources = len(indexes)
        return indexes

    def _report(self, problem: Problem) -> None:
        if problem.is_torn:
            self._outcome.torn += 1
            self._tell(f"{problem}; all before it is kept")
        elif self._skip_bad:
            self._outcome.skipped += 1
            self._tell(f"skipped {problem}")
        else:
            advice = "" if problem.is_other_format else "; --skip-bad leaves bad records out"
            raise DatasetError(f"{problem}. Nothing was imported{advice}")

    def _plan(self, place: Place, index: Index, survey: FileSurvey, history: History) -> _SourcePlan:
        version = history.admit(redact_url(str(place)).encode(errors="backslashreplace").decode(), index)
        plan = _SourcePlan(place, version, run_of(place, index, version.metadata()), [])
        rows: Counter[str] = Counter()
        for group in index.groups:
            new = {}
            for policy, count in group.rows.items():
                span = RowRange(version.log, rows[policy], rows[policy] + count)
                if missing := list(history.rows.missing(survey.table(policy), span)):
                    new[policy] = span.start, missing
                added = sum(part.stop - part.start for part in missing)
                self._outcome.samples += added
                self._outcome.present += count - added
            rows += group.rows
            plan.groups.extend([(group, new)] if new else [])
        for policy, count in rows.items():
            history.rows.add(survey.table(policy), RowRange(version.log, 0, count))
        return plan

    def _keep_episodes_apart(
        self, plans: list[_SourcePlan], indexes: dict[Place, Index], survey: FileSurvey, history: History
    ) -> None:
        if not any(indexes[plan.place].episodes.parts for plan in plans):
            return
        stored = self._target.files() if history.layouts else []
        episodes = StreamEpisodes(stored, history.sources, survey.layouts.values())
        for plan in plans:
            plan.renumberings.update(episodes.admit(plan.version, indexes[plan.place]))
        self._outcome.renumbered = len(episodes.ids.renumbered)
        for notice in episodes.ids.notices():
            self._tell(notice)

    def _write(self, plans: list[_SourcePlan], survey: FileSurvey, series: dict[str, FileSeries]) -> None:
        advance = self._stages("Importing", self._outcome.samples)
        for plan in plans:
            for policy, piece in _pieces(plan, survey) if plan.groups else ():
                series[policy].add(piece)
                advance(piece.batch.rows)
        for each in series.values():
            each.finish()
            self._outcome.files += each.files


def _files(sources: Sequence[Place]) -> dict[Place, bool]:
    """The files in these sources, and for each whether the caller named it."""
    places: dict[Place, bool] = {}
    for source in sources:
        found = search(source)
        if found is None:
            raise UsageError(f"{source} holds files of rolloutd's; give paths that hold only RLlib's")
        if not found:
            raise DatasetError(f"there is no JSON or Parquet file at {source}")
        places |= {place: place == source or places.get(place, False) for place in found}
    return places


def _pieces(plan: _SourcePlan, survey: FileSurvey) -> Iterator[tuple[str, Piece]]:
    run, name = plan.run, str(plan.place)
    entry = msgspec.json.encode(run)
    with plan.place.open() as file, plan.place.reaching():
        source = open_source(file, name)
        for group, new in plan.groups:
            batches = read_group(source, name, group, {policy: survey.layouts[policy] for policy in new})
            for policy, (first, spans) in new.items():
                if renumbering := plan.renumberings.get(policy):
                    batches[policy] = renumbering.applied(batches[policy], first)
                for span in spans:
                    batch = batches[policy].select(slice(span.start - first, span.stop - first))
                    yield policy, Piece(batch, span.log, span.start, run.id, entry, run.started_at, b"%d" % run.id)
