"""Simulate the capture of a face or a body at a greater camera distance."""

from collections.abc import Collection
from dataclasses import dataclass

import cv2
import numpy as np

from softbio.attributes import PART_BOUNDARIES, Part
from softbio.imaging.preprocess import resize, resize_to_fit
from softbio.imaging.read import Pixels

#: The focal length of a 1080p camera with a 90 degree field of view.
FOCAL_PIXELS = 960
#: The physical width of an aligned face crop.
FACE_METRES = 0.18
#: The physical height of a full-body crop: a person of 1.7 m, and the crop's margins.
BODY_METRES = 1.8
CAMERA = "a 1080p camera with a 90 degree view"

# Limits the memory of a sweep, which keeps an image per distance.
_MAX_BODY_SIDE = 480


@dataclass(frozen=True)
class Sensor:
    """A camera's blur, noise and compression. Every evaluation uses the defaults."""

    #: Standard deviations: ``blur`` in pixels, and ``noise`` in grey levels.
    blur: float = 0.5
    noise: float = 3.0
    jpeg_quality: int = 80

    def simulate_capture(self, pixels: Pixels, rng: np.random.Generator) -> Pixels:
        blurred = cv2.GaussianBlur(pixels.astype(np.float32), (0, 0), self.blur)
        noisy = blurred + self.noise * rng.standard_normal(pixels.shape, np.float32)
        bgr = np.rint(noisy[..., ::-1].clip(0, 255)).astype(np.uint8)
        _, jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, self.jpeg_quality])
        return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB))


def compute_face_width(metres: float) -> int:
    """Return the width in pixels of a face crop at a distance of ``metres``.

    >>> [compute_face_width(metres) for metres in (4, 6, 8, 10, 20)]
    [43, 29, 22, 17, 9]
    """
    return max(1, round(FOCAL_PIXELS * FACE_METRES / metres))


def simulate_face_capture(
    face: Pixels, metres: float, sensor: Sensor, rng: np.random.Generator
) -> Pixels:
    """Return the low-resolution image that ``sensor`` records of ``face`` at ``metres``."""
    height, width = face.shape[:2]
    captured_width = min(width, compute_face_width(metres))
    return sensor.simulate_capture(
        resize(face, captured_width, max(1, round(height * captured_width / width))), rng
    )


def simulate_distance(face: Pixels, metres: float, seed: int = 0) -> Pixels:
    """Simulate the aligned ``face`` at ``metres``, and upscale it to its original size."""
    captured = simulate_face_capture(face, metres, Sensor(), np.random.default_rng(seed))
    return resize(captured, face.shape[1], face.shape[0])


def compute_body_height(metres: float, parts: Collection[Part] = tuple(Part)) -> int:
    """Return the height in pixels, at a distance of ``metres``, of a crop that shows ``parts``.

    Empty ``parts`` count as a full body.

    >>> [compute_body_height(metres) for metres in (10, 20, 40, 80)]
    [173, 86, 43, 22]
    >>> compute_body_height(10, [Part.HEAD, Part.TORSO])
    90
    """
    edges = (0, *PART_BOUNDARIES, 1)
    fraction = edges[max(parts) + 1] - edges[min(parts)] if parts else 1
    return max(1, round(FOCAL_PIXELS * BODY_METRES * fraction / metres))


def simulate_body_distance(
    crop: Pixels, metres: float, parts: Collection[Part] = tuple(Part), seed: int = 0
) -> Pixels:
    """Simulate ``crop``, which shows an upright person's ``parts``, at ``metres``.

    The capture is upscaled to the size of ``crop``, limited to 480 pixels per side.
    """
    crop = resize_to_fit(crop, _MAX_BODY_SIDE)
    height, width = crop.shape[:2]
    captured_height = min(height, compute_body_height(metres, parts))
    downscaled = resize(crop, max(1, round(width * captured_height / height)), captured_height)
    return resize(Sensor().simulate_capture(downscaled, np.random.default_rng(seed)), width, height)
