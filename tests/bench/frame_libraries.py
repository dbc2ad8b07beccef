"""The libraries that could encode frames, each at its fastest settings, on one core and on two."""

import io
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import imagecodecs
import numpy as np
import simplejpeg
from PIL import Image

from tests.bench.camera_episodes import frames

_PNG = {"level": 1, "strategy": imagecodecs.PNG.STRATEGY.RLE, "filter": imagecodecs.PNG.FILTER.SUB}


def _pillow(**options):
    def encode(frame):
        Image.fromarray(frame).save(file := io.BytesIO(), **options)
        return file.getvalue()

    return encode, lambda data: np.asarray(Image.open(io.BytesIO(data)))


def _opencv(suffix, *options):
    def encode(frame):
        return cv2.imencode(suffix, cv2.cvtColor(frame, cv2.COLOR_RGB2BGR), options)[1]

    return encode, lambda data: cv2.imdecode(data, cv2.IMREAD_COLOR_RGB)


LIBRARIES = {
    "JPEG, simplejpeg": (
        lambda frame: simplejpeg.encode_jpeg(frame, 95, colorsubsampling="420", fastdct=False),
        simplejpeg.decode_jpeg,
    ),
    "JPEG, imagecodecs": (lambda frame: imagecodecs.jpeg8_encode(frame, 95), imagecodecs.jpeg8_decode),
    "JPEG, Pillow": _pillow(format="JPEG", quality=95),
    "JPEG, OpenCV": _opencv(".jpg", cv2.IMWRITE_JPEG_QUALITY, 95),
    "PNG, imagecodecs": (lambda frame: imagecodecs.png_encode(frame, **_PNG), imagecodecs.png_decode),
    "PNG, Pillow": _pillow(format="PNG", compress_level=1, compress_type=3),
    "PNG, OpenCV": _opencv(".png"),
}


def _milliseconds(work, items, threads, count):
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(count):
            began = time.perf_counter()
            for _ in pool.map(lambda item: len(work(item)), items):
                continue
            times.append((time.perf_counter() - began) / len(items) * 1e3)
    return statistics.median(times)


def main(count):
    cv2.setNumThreads(1)
    seen = list(frames()[::20].reshape(-1, 480, 640, 3))
    for name, (encode, decode) in LIBRARIES.items():
        alone, paired = (_milliseconds(encode, seen, threads, count) for threads in (1, 2))
        decoding = _milliseconds(decode, list(map(encode, seen)), 1, count)
        print(f"{name}: encodes in {alone:.2f} ms, {paired:.2f} in two threads; decodes in {decoding:.2f}", flush=True)
