"""Read the model's input crop for a labelled row, and measure its image quality."""

from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from softbio.data.digests import hash_files
from softbio.data.framing import MIN_FACE_CROP_FRACTION
from softbio.detection.detector import FixedBoxDetector
from softbio.detection.subjects import SearchOptions
from softbio.errors import PictureError
from softbio.imaging.boxes import Box
from softbio.imaging.preprocess import resize
from softbio.imaging.read import Pixels, read_image
from softbio.inference.cropping import CroppedSubject, crop_main_subject, detect_and_crop
from softbio.inference.model import Model

#: Per-image measurements by which the results are sliced.
MEASURES = ("height", "brightness", "blur")

_MEASUREMENT_SIZE = (64, 128)
_MAX_CACHED_DECISIONS = 20_000


def read_crop(path: Path, box: np.ndarray, model: Model) -> tuple[Pixels, int]:
    """Return the input crop for ``model`` and the subject's height in source pixels.

    The crop is taken from ``box`` if it is finite, and otherwise from the main subject of the image
    at ``path``.
    """
    pixels, config = read_image(path), model.config
    (height, width), face_frame = pixels.shape[:2], config.face_frame
    # A model trained on custom data received its training images uncropped.
    is_custom_trained = config.origin == "custom"
    if np.isfinite(box).all():
        cropped = _find_subject(pixels, model, SearchOptions(fixed_detector=FixedBoxDetector(box)))
    elif not face_frame:
        if is_custom_trained or (SearchOptions().is_likely_crop(pixels) and is_crop(path, box)):
            return pixels, height
        cropped = crop_main_subject(pixels)
    elif (width, height) == (face_frame.width, face_frame.height):
        return pixels, height
    elif is_custom_trained:
        cropped = _find_subject(pixels, model, SearchOptions("crop"))
        if not cropped or cropped.face_height > MIN_FACE_CROP_FRACTION * height:
            return pixels, height
    else:
        # A tight crop of a face may have no detectable person.
        cropped = _find_subject(pixels, model, SearchOptions()) or _find_subject(
            pixels, model, SearchOptions("crop")
        )
    if not cropped:
        raise PictureError("No face was found in it.")
    subject_height = cropped.face_height if face_frame else cropped.body_height
    return cropped.crops[face_frame], subject_height


def _find_subject(pixels: Pixels, model: Model, search: SearchOptions) -> CroppedSubject | None:
    """Return the most prominent subject that has an input crop for ``model``."""
    (subjects,) = detect_and_crop([pixels], [model], search)
    return next((cropped for cropped in subjects if model.config.face_frame in cropped.crops), None)


def is_crop(path: Path, box: np.ndarray) -> bool:
    """Return whether the full image at ``path`` is the person crop. False if ``box`` is finite."""
    return not np.isfinite(box).all() and _is_full_image_crop(path, *hash_files([path]))


@lru_cache(maxsize=_MAX_CACHED_DECISIONS)
def _is_full_image_crop(path: Path, _digest: str) -> bool:
    """Cached by content, since every model and gallery of an audit reads the same images."""
    (subjects,) = detect_and_crop([pixels := read_image(path)], [], SearchOptions())
    return not subjects or subjects[0].subject.box == Box.from_image(pixels)


def measure_crop(crop: Pixels, height: int) -> tuple[float, float, float]:
    """Return the values of ``MEASURES`` for ``crop``, with ``height`` passed through.

    Blur is the fraction of the gradient magnitude that remains after a 5 x 5 box filter.
    """
    grey = resize(cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY), *_MEASUREMENT_SIZE).astype(np.float32)
    gradient_sum, blurred_gradient_sum = (
        sum(float(np.abs(np.diff(image, axis=axis)).sum()) for axis in (0, 1))
        for image in (grey, cv2.blur(grey, (5, 5)))
    )
    return (
        height,
        round(float(grey.mean()), 1),
        round(blurred_gradient_sum / gradient_sum, 3) if gradient_sum else 1.0,
    )
