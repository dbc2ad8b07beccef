"""One frame as a PNG or JPEG file, and back. The libraries are optional, and release the GIL."""

from functools import cache
from importlib import import_module
from typing import Any

from numpy.typing import NDArray

from rolloutd.columns.layout import Image
from rolloutd.errors import ColumnError, DatasetError

_LIBRARIES = {"jpeg": "simplejpeg", "png": "imagecodecs", "digest": "xxhash"}


class MissingLibraryError(DatasetError):
    pass


@cache
def _library(purpose: str) -> Any:
    try:
        return import_module(_LIBRARIES[purpose])
    except ImportError as error:
        raise MissingLibraryError(
            f"columns with a codec need the package {_LIBRARIES[purpose]} ({error}); "
            "run `pip install 'rolloutd[images]'`"
        ) from error


def require(node: Image) -> None:
    """Raise `MissingLibraryError` unless such frames can be encoded here."""
    _library(node.codec)
    _library("digest")


def digest(pixels: NDArray[Any]) -> bytes:
    """128 bits that tell frames apart, at a thirtieth of the cost of encoding one."""
    result: bytes = _library("digest").xxh3_128_digest(pixels)
    return result


def encode(node: Image, pixels: NDArray[Any]) -> bytes:
    """`pixels` are the frame's bytes."""
    library = _library(node.codec)
    frame = pixels.view(node.dtype).reshape(*node.shape[:2], -1)
    if node.codec == "png":
        # On camera frames, these take half the time of zlib's fastest level and give a smaller file.
        options = {"level": 1, "strategy": library.PNG.STRATEGY.RLE, "filter": library.PNG.FILTER.SUB}
        return bytes(library.png_encode(frame, **options))
    return bytes(library.encode_jpeg(frame, node.quality, _colours(node), colorsubsampling="420", fastdct=False))


def decode(node: Image, data: bytes, target: NDArray[Any]) -> None:
    """Fill `target` with the frame's bytes. A file of another shape is refused from its header, whatever it claims."""
    library = _library(node.codec)
    try:
        if node.codec == "png":
            library.png_decode(data, out=target.view(node.dtype).reshape(node.shape))
        elif (size := library.decode_jpeg_header(data)[:2]) != node.shape[:2]:
            raise ValueError(f"it has the size {size}, and its column has {node.shape[:2]}")
        else:
            library.decode_jpeg(data, _colours(node), buffer=target, strict=True)
    except (ValueError, RuntimeError, LookupError) as error:
        raise ColumnError(f"a {node.codec.upper()} frame cannot be decoded: {error}") from error


def _colours(node: Image) -> str:
    return "RGB" if node.shape[2:] == (3,) else "GRAY"
