"""Camera frames for tests and benchmarks: a ray-traced table with balls on it, and a sensor's noise."""

import numpy as np

# The standard deviation of the noise, in levels of 255. Each channel of each pixel gets its own.
NOISE = 2.0
CAMERAS = {"top": (0.0, 1.5, -1.5), "wrist": (0.7, 0.55, -0.8)}

_LIGHT = np.array([0.35, 0.85, -0.39], np.float32)
_COLOURS = np.array([(0.85, 0.15, 0.1), (0.1, 0.35, 0.85), (0.9, 0.75, 0.15), (0.15, 0.65, 0.3)], np.float32)
_RADII = (0.16, 0.2, 0.11, 0.13)


def balls(step):
    """Where the balls are, as one row of x, y and z for each."""
    angles = step / 30 * np.array([1.0, -0.6, 1.7, 0.3]) + np.arange(4) * 1.6
    reach = np.array([0.25, 0.65, 0.45, 0.9])
    return np.stack([reach * np.cos(angles), _RADII, 0.6 * reach * np.sin(angles)], axis=1).astype(np.float32)


def render(step, camera="top", height=480, width=640):
    """The exact picture, from 0 to 255, and each pixel's distance in metres. The wrist camera sways."""
    eye = np.array(CAMERAS[camera], np.float32)
    eye[0] += 0.25 * np.sin(step / 20) * (camera == "wrist")
    rays = _rays(eye, height, width)
    distance = np.minimum(eye[1] / np.maximum(-rays[..., 1], 1e-3), 6)
    points = eye + rays * distance[..., None]
    x, z = points[..., 0], points[..., 2]
    grain = 0.07 * np.sin(70 * z + 4 * np.sin(5 * x) + np.sin(23 * x)) + 0.12 * (np.floor(2.5 * z) % 2)
    colour = (0.62 + grain - 0.3 * (np.abs(2.5 * z - np.round(2.5 * z)) < 0.015))[..., None] * np.float32([1, 0.8, 0.6])
    for centre, radius in zip(balls(step), _RADII, strict=True):
        colour[np.isfinite(_hit(points, _LIGHT, centre, radius))] *= 0.55
    for centre, radius, paint in zip(balls(step), _RADII, _COLOURS, strict=True):
        own = _hit(eye, rays, centre, radius)
        seen = own < distance
        distance[seen] = own[seen]
        lit = np.maximum((eye + rays[seen] * own[seen, None] - centre) / radius @ _LIGHT, 0)[:, None]
        colour[seen] = paint * (0.3 + 0.7 * lit) + 0.5 * lit**60
    return 255 * colour.clip(0, 1), distance


def noisy(picture, rng):
    return (picture + NOISE * rng.standard_normal(picture.shape, np.float32)).round().clip(0, 255).astype(np.uint8)


def frame(step, camera="top", height=480, width=640):
    """The same arguments give the same frame."""
    return noisy(render(step, camera, height, width)[0], np.random.default_rng([step, list(CAMERAS).index(camera)]))


def depth(step, camera="top", height=480, width=640):
    """Millimetres, in 16 bits."""
    return (1000 * render(step, camera, height, width)[1]).astype(np.uint16)


def _rays(eye, height, width):
    ahead = -eye / np.linalg.norm(eye)
    right = np.cross([0, 1, 0], ahead)
    right /= np.linalg.norm(right)
    down, across = np.mgrid[:height, :width]
    sideways = (across - width / 2)[..., None] * right - (down - height / 2)[..., None] * np.cross(ahead, right)
    rays = (ahead + sideways / width).astype(np.float32)
    return rays / np.linalg.norm(rays, axis=-1, keepdims=True)


def _hit(origins, directions, centre, radius):
    """How far each ray goes to the ball, or infinity."""
    towards = centre - origins
    along = np.einsum("...i,...i", towards, directions)
    inside = radius**2 - np.einsum("...i,...i", towards, towards) + along**2
    return np.where((inside > 0) & (along > 0), along - np.sqrt(np.abs(inside)), np.inf)
