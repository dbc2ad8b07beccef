"""The kinds of feature: how each is declared, made from stored columns, and put into Arrow."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutd.columns.layout import Array, NodePosition, describe
from rolloutd.dataset.inspect import images
from rolloutd.dataset.passes import Columns
from rolloutd.errors import UsageError
from rolloutd.threads import in_threads

if TYPE_CHECKING:
    from rolloutd.export.mp4 import Encoding

_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


@dataclass(frozen=True)
class NumberFeature:
    """`columns` are the dotted names of the leaves that it joins."""

    columns: Sequence[str]
    dtype: str
    shape: tuple[int, ...] = (1,)
    names: Sequence[str] | None = None

    @classmethod
    def of(cls, leaves: Sequence[NodePosition]) -> "NumberFeature":
        arrays = {leaf.name: leaf.node for leaf in leaves if isinstance(leaf.node, Array)}
        dtype = np.result_type(*(node.dtype for node in arrays.values()))
        first, *others = arrays.values()
        shape = (sum(node.size for node in arrays.values()),) if others else first.shape or (1,)
        names = [
            f"{name}.{number}" if node.shape else name for name, node in arrays.items() for number in range(node.size)
        ]
        is_vector = len(shape) == 1 and shape != (1,)
        # Few readers of Parquet know float16.
        return cls(list(arrays), "float32" if dtype == np.float16 else dtype.name, shape, names if is_vector else None)

    def named(self, feature: str, names: Sequence[str]) -> "NumberFeature":
        if self.shape != (len(names),):
            raise UsageError(f"{feature} has the shape {list(self.shape)}, and --names gives it {len(names)} names")
        return replace(self, names=names)

    def declaration(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "shape": self.shape, "names": self.names}

    def values(self, stored: Columns) -> NDArray[Any]:
        parts = [stored[name].reshape(len(stored[name]), -1) for name in self.columns]
        return np.concatenate(parts, axis=1, dtype=self.dtype).reshape(-1, *self.shape)

    def to_arrow(self, values: NDArray[Any]) -> pa.Array:
        """LeRobot takes the shape [1] as a scalar, a vector as a list of fixed size, and more axes as plain lists."""
        array = pa.array(values.reshape(-1))
        if len(self.shape) == 1:
            return array if self.shape == (1,) else pa.FixedSizeListArray.from_arrays(array, self.shape[0])
        for length in reversed(self.shape):
            array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, length, dtype=np.int32), array)
        return array

    def __str__(self) -> str:
        return describe(Array(self.dtype, self.shape))


@dataclass(frozen=True)
class TextFeature:
    columns: Sequence[str]

    def declaration(self) -> dict[str, Any]:
        return {"dtype": "string", "shape": [1], "names": None}

    def values(self, stored: Columns) -> Any:
        return stored[self.columns[0]]

    def to_arrow(self, values: NDArray[Any]) -> pa.Array:
        return pa.array(values, pa.string())

    def __str__(self) -> str:
        return "text"


@dataclass(frozen=True)
class CameraFeature:
    """It is a video if it has an `encoding`, and otherwise an image file in each row.

    Attributes:
        depth_unit: "mm" for depth in 16-bit integers, "m" for depth in floats, and None for colours.
    """

    columns: Sequence[str]
    view: images.View
    height: int
    width: int
    fps: int
    encoding: "Encoding | None"
    depth_unit: str | None

    @classmethod
    def of(
        cls, leaf: NodePosition, samples: NDArray[Any], fps: int, encoding: "Encoding | None", notes: list[str]
    ) -> "CameraFeature":
        """`samples` are some of the leaf's images, from all over the dataset."""
        view = images.View.of(samples)
        _, frames, height, width, _ = view.stacks(samples).shape
        if images.is_depth(leaf):
            unit = "m" if samples.dtype.kind == "f" else "mm"
            rounded = ", rounded to float32" if samples.dtype == np.float64 else ""
            notes.append(
                f"{leaf.name} is taken as depth in {unit}, and stored as images and not as video{rounded}. "
                f"For a policy that takes only colour, use --exclude {leaf.name}."
            )
            return cls([leaf.name], view, height, width, fps, None, unit)
        if samples.dtype == np.uint8:
            view = replace(view, low=0, high=255)
        else:
            notes.append(
                f"{leaf.name} is rounded to 8 bits, with {view.low:g} as black and {view.high:g} as white. "
                f"That range is judged from {len(samples)} frames, and values outside it are clipped."
            )
        if frames > 1:
            notes.append(f"{leaf.name} is taken as a stack of {frames} frames, and only the newest is exported.")
        if view.opaque is not None:
            notes.append(f"The fourth channel of {leaf.name} is taken as opacity, padding or depth, and left out.")
        return cls([leaf.name], view, height, width, fps, encoding, None)

    @property
    def channels(self) -> int:
        return 1 if self.depth_unit else 3

    def declaration(self) -> dict[str, Any]:
        info: dict[str, Any] = {"is_depth_map": bool(self.depth_unit)}
        if self.depth_unit:
            info["depth_unit"] = self.depth_unit
        if self.encoding:
            video = {
                "height": self.height,
                "width": self.width,
                "channels": self.channels,
                "fps": self.fps,
                "codec": self.encoding.codec,
                "pix_fmt": self.encoding.pixel_format(self.height, self.width),
                "g": self.encoding.key_frame_interval,
                "crf": self.encoding.crf,
                "preset": self.encoding.preset,
                "fast_decode": 0,
                "video_backend": "pyav",
                "extra_options": {},
            }
            info |= {f"video.{key}": value for key, value in video.items()} | {"has_audio": False}
        return {
            "dtype": "video" if self.encoding else "image",
            "shape": [self.height, self.width, self.channels],
            "names": ["height", "width", "channels"],
            "info": info,
        }

    def values(self, stored: Columns) -> NDArray[Any]:
        """`[row, height, width, channels]`. Grey becomes three equal channels, which is what policies take."""
        newest = self.view.stacks(stored[self.columns[0]])[:, -1]
        if self.depth_unit:
            return newest.astype(np.float32) if self.depth_unit == "m" else newest
        return np.broadcast_to(self.view.as_bytes(newest), (*newest.shape[:-1], 3))

    def to_arrow(self, values: NDArray[Any]) -> pa.Array:
        return pa.array([{"bytes": file, "path": None} for file in in_threads(_image_file, list(values))], _IMAGE)

    def __str__(self) -> str:
        kind = f"{self.encoding.codec} video" if self.encoding else "TIFF" if self.depth_unit == "m" else "PNG"
        return f"{self.height}x{self.width} {kind}"


def _image_file(picture: NDArray[Any]) -> bytes:
    from rolloutd.export.pillow import Image

    image, file = Image.fromarray(picture[..., 0] if picture.shape[-1] == 1 else picture), io.BytesIO()
    if picture.dtype.kind == "f":
        image.save(file, "TIFF", compression="tiff_adobe_deflate")
    else:
        # A camera's noise hardly compresses, so higher levels would only be slower.
        image.save(file, "PNG", compress_level=1)
    return file.getvalue()


Feature: TypeAlias = NumberFeature | TextFeature | CameraFeature
