"""The course of a LeRobot export. Episodes are found from their small columns, and their frames are then streamed."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import steps, trees
from rolloutd.columns.decode import select
from rolloutd.columns.layout import RUN_ID, Array, NodePosition, Text
from rolloutd.columns.steps import AGENT, EPISODE, STEP
from rolloutd.dataset.episodes import ROW_NUMBER, require_episodes
from rolloutd.dataset.inspect import excerpts, images
from rolloutd.dataset.passes import Columns
from rolloutd.errors import UsageError
from rolloutd.export import trajectories, windows
from rolloutd.export.job import ExportSource, Job
from rolloutd.export.lerobot import naming
from rolloutd.export.lerobot.features import CameraFeature, Feature, NumberFeature, TextFeature
from rolloutd.export.lerobot.files import MAX_VIDEO_SECONDS, LeRobotFiles
from rolloutd.export.lerobot.options import LeRobotOptions
from rolloutd.export.lerobot.statistics import FeatureStatistics, sampled
from rolloutd.export.lerobot.tasks import Tasks
from rolloutd.export.target import ExportTarget
from rolloutd.names import shorten

if TYPE_CHECKING:
    from rolloutd.export.mp4 import Encoding

# These are each codec's CRF and preset. AV1 has LeRobot's own defaults, and H.264 about the same quality.
_SETTINGS: dict[str, tuple[int, int | str]] = {"av1": (30, 12), "h264": (21, "veryfast")}
# Training reads frames at random, and each read decodes from the last key frame.
_KEY_FRAME_INTERVAL = 2
_NUMBERING = {
    naming.DONE: NumberFeature((), "bool"),
    naming.TRUNCATED: NumberFeature((), "bool"),
    **{name: NumberFeature((), "float32" if name == "timestamp" else "int64") for name in naming.INDEXES},
}


@dataclass(frozen=True)
class _Clip:
    """What becomes one of LeRobot's episodes. `rows` and `tasks` have an entry a step."""

    rows: NDArray[np.int64]
    tasks: NDArray[np.int64]
    is_truncated: bool
    origin: dict[str, Any]


def write(job: Job, target: ExportTarget, options: LeRobotOptions) -> None:
    source, *others = job.sources()
    if others:
        raise UsageError(f"a LeRobot dataset has one robot's features; choose a --module from {job.dataset.modules}")
    require_episodes(source.table)
    tasks = Tasks(source, options)
    recorded = _features(job, source, naming.assign(job, source.table, options, tasks.column), options)
    features = recorded | {name: feature for name, feature in _NUMBERING.items() if name not in recorded}
    videos = [name for name, feature in recorded.items() if isinstance(feature, CameraFeature) and feature.encoding]
    clips = _clips(job, source, tasks, MAX_VIDEO_SECONDS * options.fps if videos else len(source.table))
    with ExitStack() as stack:
        files = LeRobotFiles(target, features, options, stack)
        overall = _write_episodes(job, files, _read(source, clips, recorded), features, tasks, options.fps)
        if not files.episodes:
            return
        files.finish(tasks.texts, overall.result())
    job.notes[:0] = [
        f"Episodes: {files.episodes:,}. Tasks: {len(tasks.texts):,}. Features:",
        *(f"  {name}: {feature}, from {', '.join(feature.columns)}" for name, feature in recorded.items()),
    ]
    job.notes += tasks.notes()
    if videos:
        job.notes.append("Video is lossy. --images png keeps every pixel, in much more space.")
    if flawed := overall.not_finite():
        job.notes.append(
            f"Some values of {', '.join(flawed)} are NaN or infinite. The statistics leave those out, "
            "and are NaN for an element that has no others."
        )
    if lacking := [name for name in (naming.STATE, naming.ACTION) if name not in features]:
        job.notes.append(f"Most policies need {' and '.join(lacking)}. Name the columns with --map {lacking[0]}=A,B.")
    job.note_normalized_actions(source, "LeRobot")


def _features(
    job: Job, source: ExportSource, assigned: Mapping[str, list[NodePosition]], options: LeRobotOptions
) -> dict[str, Feature]:
    features: dict[str, Feature] = {}
    for name, (first, *others) in assigned.items():
        if images.is_camera(first):
            samples = excerpts.samples(source.dataset, range(len(source.table)), first.name)
            encoding = None if images.is_depth(first) else _encoding(options)
            features[name] = CameraFeature.of(first, samples, options.fps, encoding, job.notes)
        else:
            is_text = isinstance(first.node, Text)
            features[name] = TextFeature([first.name]) if is_text else NumberFeature.of([first, *others])
            _note_pitfalls(job, name, features[name], [first, *others])
    for name, element_names in options.element_names.items():
        if not isinstance(feature := features.get(name), NumberFeature):
            known = [other for other in features if isinstance(features[other], NumberFeature)]
            raise UsageError(f"--names is for one of the features {known}; got {shorten(name)}")
        features[name] = feature.named(name, element_names)
    return features


def _note_pitfalls(job: Job, name: str, feature: Feature, leaves: list[NodePosition]) -> None:
    if not isinstance(feature, NumberFeature):
        return
    if "image" in name:
        job.notes.append(
            f"{name} is no camera, but LeRobot's tools for merging and editing take it for one by its name, and fail. "
            f"Rename it with --map NAME={leaves[0].name}."
        )
    wide = [leaf.name for leaf in leaves if isinstance(leaf.node, Array) and leaf.node.dtype in ("int64", "uint64")]
    if wide and feature.dtype.startswith("float"):
        job.notes.append(
            f"{name} joins the 64-bit integers of {', '.join(wide)} with floats, which round large ones. "
            f"If those are times or ids, use --exclude {','.join(wide)}."
        )


def _encoding(options: LeRobotOptions) -> "Encoding | None":
    if options.images not in _SETTINGS:
        return None
    from rolloutd.export.mp4 import Encoding

    crf, preset = _SETTINGS[options.images]
    return Encoding(options.images, crf if options.crf is None else options.crf, preset, _KEY_FRAME_INTERVAL)


def _clips(job: Job, source: ExportSource, tasks: Tasks, max_length: int) -> Iterator[_Clip]:
    columns = [*filter(source.table.has, (*trajectories.POSITION, RUN_ID)), *([tasks.column] if tasks.column else [])]
    if not (has_flags := any(map(source.table.has, steps.END_FLAGS))):
        job.notes.append("The data has no end flags, so every episode counts as whole, and as truncated.")
    episodes = source.dataset.episodes(columns).with_row_numbers()
    parts = windows.windows(episodes, windows.steps_a_window(source.dataset, episodes, columns))
    too_long = 0
    for _, run in trajectories.unbroken_runs(job, source, parts, lambda rows: None, has_flags):
        length = len(run[EPISODE])
        too_long += length > max_length
        count = -(-length // max_length)
        for number in range(count):
            part = select(run, slice(number * length // count, (number + 1) * length // count))
            terminated, truncated = (bool(flags[-1]) for flags in steps.ends(part, len(part[EPISODE])))
            origin = {name: steps.as_id(part[name][0]) for name in (EPISODE, AGENT, STEP, RUN_ID) if name in part}
            yield _Clip(part[ROW_NUMBER], tasks.of(part), truncated or not terminated, origin)
    if too_long:
        job.notes.append(
            f"Episodes of over {MAX_VIDEO_SECONDS:,} s: {too_long:,}. Each is split into equal episodes, since "
            "LeRobot's timestamps get too coarse to find frames in a longer video. --images png keeps them whole."
        )


def _read(
    source: ExportSource, clips: Iterable[_Clip], features: Mapping[str, Feature]
) -> Iterator[tuple[_Clip, range, dict[str, NDArray[Any]]]]:
    """A few steps of a clip at a time, with the values of the features."""
    wanted = [name for feature in features.values() for name in feature.columns]
    if source.actions.converted_runs:
        # Actions can only be converted whole.
        wanted = [*(name for name in wanted if name.partition(".")[0] != "actions"), "actions", RUN_ID]
    for clip, span, stored in windows.streamed(source.dataset, ((clip, clip.rows) for clip in clips), wanted):
        leaves = trees.leaves_with_paths(source.actions.convert(stored))
        by_name: Columns = {".".join(map(str, path)): values for path, values in leaves}
        yield clip, span, {name: feature.values(by_name) for name, feature in features.items()}


def _write_episodes(
    job: Job,
    files: LeRobotFiles,
    parts: Iterable[tuple[_Clip, range, dict[str, NDArray[Any]]]],
    features: Mapping[str, Feature],
    tasks: Tasks,
    fps: int,
) -> FeatureStatistics:
    overall, rng = FeatureStatistics(features), np.random.default_rng(0)
    advance = job.stages("Exporting", len(job.dataset))
    for clip, span, recorded in parts:
        if span.start == 0:
            own = FeatureStatistics(features)
            texts = [tasks.texts[number] for number in dict.fromkeys(clip.tasks.tolist())]
            files.begin_episode(len(clip.rows), texts, clip.origin)
        values = _numbering(clip, np.arange(span.start, span.stop), files, fps) | recorded
        files.add(values)
        samples = sampled(features, values, rng)
        own.add(len(span), samples)
        overall.add(len(span), samples)
        if span.stop == len(clip.rows):
            files.end_episode(own.result())
        advance(len(span))
    return overall


def _numbering(clip: _Clip, frames: NDArray[np.int64], files: LeRobotFiles, fps: int) -> dict[str, NDArray[Any]]:
    is_last = frames == len(clip.rows) - 1
    return {
        naming.DONE: is_last,
        naming.TRUNCATED: is_last & clip.is_truncated,
        "timestamp": (frames / fps).astype(np.float32),
        "frame_index": frames,
        "episode_index": np.full(len(frames), files.episodes, np.int64),
        "index": files.rows + np.arange(len(frames), dtype=np.int64),
        "task_index": clip.tasks[frames],
    }
