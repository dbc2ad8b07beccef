"""The picture of `rolloutd inspect --plot`. Only this file needs matplotlib."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import click
import matplotlib.style
import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from rolloutd.cli.logs import printable
from rolloutd.cli.printing import counted
from rolloutd.cli.summary import compared_value, number
from rolloutd.columns.steps import Outcomes
from rolloutd.dataset.inspect import excerpts
from rolloutd.dataset.inspect.comparison import Comparison
from rolloutd.dataset.inspect.excerpts import Strip
from rolloutd.dataset.inspect.statistics import Inspection, has_rewards, moment
from rolloutd.names import clipped
from rolloutd.units import format_size

# Beyond these a picture gets slower and harder to read, and says no more.
_FRAMES = 8
_MAX_STRIPS = 4
_MAX_MODULES = 8
_MAX_POINTS = 4000
_MAX_LEGEND = 20
# matplotlib cannot lay out an axis whose span overflows.
_MAX_VALUE = 1e300

_INCHES = 11.0
_GREY = "#5f6672"
_STYLE = {
    # Names come from files, so a `$` in one must not start a formula.
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b4b9c2",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9ebef",
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "legend.frameon": False,
    "figure.constrained_layout.w_pad": 0.07,
    "savefig.dpi": 130,
}


def formats() -> Collection[str]:
    return set(FigureCanvasBase.get_supported_filetypes()) - {"pgf"}  # which would hand our text to TeX


@contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def save(figure: Figure, path: str) -> None:
    try:
        with _styled():
            figure.savefig(path)
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror or error}; give --plot another") from error


def draw(survey: Inspection) -> Figure:
    strips: list[tuple[str, Strip]] = []
    for name, table in survey.tables.items():
        found = excerpts.strips(table, survey.episodes_by_table.get(name), _FRAMES, _MAX_STRIPS - len(strips))
        strips += [(name, strip) for strip in found]
    # A frame keeps its shape, up to twice as tall as wide, under two lines of text.
    heights = [min(s.pictures.shape[1] / s.pictures.shape[2], 2) * _INCHES / _FRAMES + 0.5 for _, s in strips]
    heights = [0.7, 4.8, *heights]
    with _styled():
        figure = Figure(figsize=(_INCHES, sum(heights)), layout="constrained")
        head, chart, *rows = figure.subfigures(len(heights), squeeze=False, height_ratios=heights, hspace=0.04).flat
        _heading(head, survey)
        if survey.episodes is not None and len(survey.episodes):
            _episodes(chart, survey, survey.episodes)
        else:
            _arrivals(chart.subplots(), survey)
        for row, (name, strip) in zip(rows, strips, strict=True):
            _strip(row, name, strip, has_rewards(survey.tables[name]))
    return figure


def draw_comparison(survey: Inspection, comparison: Comparison) -> Figure:
    """A curve for each run, over that run's own samples. Runs that share a value share a colour."""
    palette = matplotlib.colormaps["tab20"]
    with _styled():
        figure = Figure(figsize=(_INCHES, 6), layout="constrained")
        head, chart = figure.subfigures(2, squeeze=False, height_ratios=[0.7, 5.3]).flat
        _heading(head, survey)
        axes, handles = chart.subplots(), []
        for index, figures in enumerate(comparison.groups):
            # The palette has ten strong colours, each followed by a pale one.
            colour = palette(index * 2 % 20 + index // 10 % 2)
            handles.append(Line2D([], [], color=colour, label=_name(compared_value(figures.value))))
            for episodes in map(comparison.episodes.__getitem__, figures.runs):
                own, ends = episodes.comparable(), np.cumsum(episodes.rows)[episodes.is_comparable]
                _series(axes, ends, own.returns if comparison.has_rewards else own.lengths, colour, None, dots=False)
        axes.set(xlabel="Samples of the run", ylabel="Return" if comparison.has_rewards else "Episode length")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        more = f" ({_MAX_LEGEND} of {len(handles)})" if len(handles) > _MAX_LEGEND else ""
        title = _name(comparison.key) + more
        axes.legend(handles=handles[:_MAX_LEGEND], title=title, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _name(text: str) -> str:
    return clipped(printable(text), 60)


def _heading(area: Any, survey: Inspection) -> None:
    whole = survey.statistics
    facts = [counted(whole.samples, "sample")]
    if episodes := whole.episodes:
        facts.append(counted(episodes.count, "episode"))
        if episodes.unfinished:
            facts[-1] += f" ({episodes.unfinished:,} unfinished{', not drawn' * bool(episodes.finished)})"
        if episodes.with_holes:
            facts.append(f"{episodes.with_holes:,} with holes")
        if episodes.returns and episodes.returns.count:
            facts.append(f"mean return {number(episodes.returns.mean)}")
        if episodes.returns and episodes.returns.not_finite:
            facts.append(f"{episodes.returns.not_finite:,} NaN or infinite")
    facts += [counted(len(whole.runs), "run"), format_size(whole.stored_bytes)]
    area.text(0.01, 0.52, _name(", ".join(whole.streams)), size=15, weight="bold")
    area.text(0.01, 0.14, "  ·  ".join(facts), color=_GREY)


def _episodes(area: Any, survey: Inspection, whole: Outcomes) -> None:
    """The x axis counts samples and only labels the time, because on a time axis pauses would squeeze the runs."""
    samples = np.cumsum(whole.rows)
    modules = {name: episodes for name, episodes in survey.episodes_by_table.items() if name}
    rewarded = [name for name in survey.episodes_by_table if has_rewards(survey.tables[name])]
    panels = area.subplots(2, sharex=True, height_ratios=[2.2, 1]) if rewarded else [area.subplots()]
    compared = whole.comparable()
    ends = samples[whole.is_comparable]
    if len(modules) > 1 and rewarded:
        positions = {episode: position for position, episode in enumerate(whole.ids.tolist())}
        for index, name in enumerate(rewarded[:_MAX_MODULES]):
            own = modules[name].comparable()
            at = np.array([positions.get(episode, -1) for episode in own.ids.tolist()], int)
            _series(panels[0], np.sort(samples[at]), own.returns[np.argsort(at)], f"C{index}", f"{_name(name)}: ")
    elif rewarded:
        _series(panels[0], ends, compared.returns, "C0", "")
    _series(panels[-1], ends, compared.lengths, _GREY, None if rewarded else "")
    panels[0].set_ylabel("Return")
    panels[-1].set_ylabel("Episode length")
    area.align_ylabels(panels)
    if panels[0].get_legend_handles_labels()[0]:
        panels[0].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, borderaxespad=0.1)
    _time_axis(panels[-1], samples, whole.written_at)


def _series(axes: Any, x: NDArray[Any], y: NDArray[Any], colour: Any, prefix: str | None, dots: bool = True) -> None:
    """A dot an episode, and the mean of the last few. With no `prefix` it stays out of the legend."""
    drawable = np.abs(y) < _MAX_VALUE
    x, y = x[drawable], y[drawable].astype(float)
    if not len(y):
        return
    some = np.union1d(np.linspace(0, len(y) - 1, min(len(y), _MAX_POINTS)).astype(int), [y.argmin(), y.argmax()])
    size, alpha = (22, 0.7) if len(y) < 60 else (10, 0.35) if len(y) < 2000 else (6, 0.25)
    window = int(float(f"{len(y) / 30:.1g}")) if len(y) >= 150 else 5 if len(y) >= 15 else 1
    label = None if prefix is None else prefix + (f"mean of {window:,} episodes" if window > 1 else "episodes")
    if dots or len(y) == 1:
        axes.scatter(x[some], y[some], s=size, color=colour, alpha=alpha, linewidths=0)
    sums, full = np.concatenate([[0], np.cumsum(y)]), some[some >= window - 1]
    means = (sums[full + 1] - sums[full + 1 - window]) / window
    axes.plot(x[full], means, color=colour, linewidth=1.8 if window > 1 else 1, label=label)


def _time_axis(axes: Any, samples: NDArray[Any], times: NDArray[np.int64]) -> None:
    first, last = moment(times[0]), moment(times[-1])
    is_one_day = first.date() == last.date()
    count = EngFormatter(sep="")

    def tick(value: float, _: object) -> str:
        if not 0 <= value <= samples[-1]:
            return ""
        time = moment(times[np.searchsorted(samples, value)])
        return f"{count(value)}\n{time:{'%H:%M:%S' if is_one_day else '%b %d %H:%M'}}"

    axes.set_xlim(0, samples[-1] * 1.01)
    axes.locator_params(axis="x", integer=True)
    axes.xaxis.set_major_formatter(tick)
    axes.set_xlabel(f"Samples, and when they were written (UTC, {'on' if is_one_day else 'from'} {first:%Y-%m-%d})")


def _arrivals(axes: Any, survey: Inspection) -> None:
    """With no episodes, what is left to show is when the samples came."""
    times = {name: excerpts.arrivals(table, _MAX_POINTS) for name, table in list(survey.tables.items())[:_MAX_MODULES]}
    start = min((own[0] for own in times.values() if len(own)), default=0)
    for name, own in times.items():
        counts = np.linspace(0, len(survey.tables[name]), len(own) + 1)
        axes.step(np.concatenate([[0], own - start]) / 1e9, counts, where="post", label=_name(name))
    axes.set(xlabel=f"Seconds since {moment(start):%Y-%m-%d %H:%M:%S} UTC", ylabel="Samples written")
    if axes.get_legend_handles_labels()[0]:
        axes.legend()


def _strip(area: Any, module: str, strip: Strip, is_rewarded: bool) -> None:
    title = _name(f"{module}: {strip.name}" if module else strip.name)
    if (episode := strip.episode) is not None:
        title += f" in the {'best' if is_rewarded else 'longest'} episode (eps_id {_name(str(episode.ids[0]))}"
        title += f", return {number(episode.returns[0])})" if is_rewarded else ")"
    area.suptitle(title, x=0.01, ha="left", size=10)
    cells = area.subplots(1, _FRAMES)
    for axes in cells:
        axes.set_axis_off()
    for axes, picture, step in zip(cells, strip.pictures, strip.steps, strict=False):
        # Small images keep their sharp cells, and large ones lose no thin line.
        axes.imshow(picture, cmap="gray", vmin=0, vmax=1, interpolation="nearest" if len(picture) < 128 else "hanning")
        axes.set_title(f"{'sample' if episode is None else 'step'} {step:,}", size=8.5, color=_GREY, pad=3)
