"""One frame of a video: pictures side by side, each under its name, below two lines of text."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from rolloutd.export.pillow import Image, ImageDraw, ImageFont

# Small pictures are enlarged by a whole factor to at least the first height, and large ones shrunk to the second.
_MIN_HEIGHT, _MAX_HEIGHT = 320, 1080
# The text needs the first width. Pictures that would pass the second go into a further row.
_MIN_WIDTH, _MAX_WIDTH = 480, 2600
_GAP = 4
_BACKGROUND, _TEXT, _CAPTION = (24, 24, 24), (255, 255, 255), (170, 170, 170)


class Canvas:
    """`sizes` has each picture's height and width, by its caption. All are scaled to one height."""

    def __init__(self, title: str, sizes: Mapping[str, tuple[int, int]]) -> None:
        tallest = max(height for height, _ in sizes.values())
        common = min(tallest * math.ceil(_MIN_HEIGHT / tallest), _MAX_HEIGHT)
        self._font = ImageFont.load_default(size := max(16, common // 26))
        self._line = line = size * 3 // 2
        self._boxes: list[tuple[int, int, int, int]] = []
        left, top = 0, 3 * line
        for height, width in sizes.values():
            scale = min(common / height, _MAX_WIDTH / width)
            height, width = max(1, round(height * scale)), max(1, round(width * scale))
            if left + width > _MAX_WIDTH:
                left, top = 0, top + common + line
            self._boxes.append((left, top, width, height))
            left += width + _GAP
        right = max(_MIN_WIDTH, *(left + width for left, _, width, _ in self._boxes))
        # Browsers play H.264 only with colours at half the resolution, which takes even sides.
        self.width, self.height = (side + side % 2 for side in (right, top + common))
        self._blank = Image.new("RGB", (self.width, self.height), _BACKGROUND)
        self._write(self._blank, 0, 0, title, _CAPTION)
        for caption, (left, top, _, _) in zip(sizes, self._boxes, strict=True):
            # This covers the end of the caption before it, should that be wider than its picture.
            self._blank.paste(_BACKGROUND, (left, top - line, self.width, top))
            self._write(self._blank, left, top - line, caption, _CAPTION)

    def draw(self, pictures: Sequence[NDArray[np.uint8]], figures: Sequence[str]) -> NDArray[np.uint8]:
        """A picture is `[height, width, 1 or 3]`. Each figure has a place of its own, so that none jumps about."""
        frame = self._blank.copy()
        for picture, (left, top, width, height) in zip(pictures, self._boxes, strict=True):
            image = Image.fromarray(picture[..., 0] if picture.shape[-1] == 1 else picture)
            method = Image.Resampling.NEAREST if height >= 2 * image.height else Image.Resampling.BILINEAR
            frame.paste(image.resize((width, height), method), (left, top))
        for number, figure in enumerate(figures):
            self._write(frame, number * min(7 * self._line, self.width // len(figures)), self._line, figure, _TEXT)
        return np.asarray(frame)

    def _write(self, image: Image.Image, left: int, top: int, text: str, colour: tuple[int, int, int]) -> None:
        ImageDraw.Draw(image).text((left + _GAP, top + _GAP // 2), " ".join(text.split()), colour, self._font)
