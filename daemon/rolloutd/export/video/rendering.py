"""An episode's frames, streamed through a canvas into an MP4."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import numpy as np

from rolloutd.dataset.dataset import Dataset
from rolloutd.dataset.inspect import excerpts
from rolloutd.dataset.inspect.images import View
from rolloutd.export import windows
from rolloutd.export.mp4 import Encoding, Mp4Writer
from rolloutd.export.video.canvas import Canvas
from rolloutd.export.video.choosing import Footage

# Every browser plays H.264.
_ENCODING = Encoding("h264", crf=20, preset="veryfast", key_frame_interval=60)


class Renderer:
    """Of a stack of frames it shows the newest, or with `whole_stacks` all of them, the oldest on the left."""

    def __init__(
        self, dataset: Dataset, footage: Footage, cameras: Sequence[str], whole_stacks: bool, notes: list[str]
    ) -> None:
        self._dataset, self._footage = dataset, footage
        self._shown = slice(None) if whole_stacks else slice(-1, None)
        self._views: dict[str, View] = {}
        sizes = {}
        for name in cameras:
            samples = excerpts.samples(dataset, footage.rows, name)
            view = self._views[name] = View.of(samples)
            _, frames, height, width, _ = view.stacks(samples).shape
            for number in range(frames)[self._shown]:
                sizes[name if frames == 1 else f"{name}, frame {number + 1} of {frames}"] = height, width
            if frames > 1 and not whole_stacks:
                notes.append(f"{name} is taken as a stack of {frames} frames; --whole-stacks shows the older ones too.")
            if (view.low, view.high) != (0, 255):
                notes.append(f"{name} is shown with {view.low:g} as black and {view.high:g} as white.")
        self._canvas = Canvas("all rows" if footage.episode is None else f"episode {footage.episode}", sizes)

    def write(self, path: Path, fps: Fraction, advance: Callable[[float], None]) -> None:
        canvas, figures = self._canvas, _figures(self._footage)
        with closing(Mp4Writer(path, canvas.height, canvas.width, fps, _ENCODING)) as video:
            for _, span, stored in windows.streamed(self._dataset, [(None, self._footage.rows)], list(self._views)):
                stacks = [(view, view.stacks(stored[name])[:, self._shown]) for name, view in self._views.items()]
                for row in range(len(span)):
                    pictures = [picture for view, stack in stacks for picture in view.as_bytes(stack[row])]
                    video.add(canvas.draw(pictures, next(figures)))
                advance(len(span))
            video.finish()


def _figures(footage: Footage) -> Iterator[list[str]]:
    """For each step its number, its reward, and the sum of the rewards up to and with it."""
    if footage.rewards is None:
        return ([f"step {step}"] for step in footage.steps)
    with np.errstate(all="ignore"):
        rows = zip(footage.steps, footage.rewards, np.cumsum(footage.rewards), strict=True)
    return ([f"step {step}", f"reward {reward:.4g}", f"return {total:.6g}"] for step, reward, total in rows)
