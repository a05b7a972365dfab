"""The detector protocol, and adapters for user-supplied boxes and detectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from softbio.detection.settings import (
    MIN_CERTAIN_SCORE,
    MIN_CONFIDENT_SCORE,
    MIN_STANDING_ASPECT,
)
from softbio.errors import SoftbioError, summarise_error
from softbio.imaging.boxes import Box
from softbio.imaging.read import Pixels

#: The maximum number of people reported per image.
MAX_PEOPLE = 500

PERSON = "person"
_CORNERS_HINT = "Pass N x 4 corners in pixels: x0, y0, x1, y1."
_ANIMALS = frozenset(
    ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe")
) | {"teddy bear"}


@dataclass(frozen=True)
class Detection:
    box: Box
    score: float
    #: One of COCO's class names.
    class_name: str = PERSON

    @property
    def is_person(self) -> bool:
        return self.class_name == PERSON

    @property
    def is_animal(self) -> bool:
        return self.class_name in _ANIMALS

    @property
    def is_confident(self) -> bool:
        return self.score >= MIN_CONFIDENT_SCORE

    @property
    def is_certain(self) -> bool:
        return self.score >= MIN_CERTAIN_SCORE

    @property
    def is_standing(self) -> bool:
        return self.is_person and self.box.height >= MIN_STANDING_ASPECT * self.box.width


class Detector(Protocol):
    def __call__(self, pixels: Pixels, /) -> list[Detection]:
        """Return the detections in ``pixels`` by descending score, including low-scoring ones."""


#: A user's detector. It returns ``Detection`` objects, or N x 4 corners of people.
type CustomDetector = Callable[[Pixels], Sequence[Detection] | ArrayLike]


def wrap_detector(detector: CustomDetector) -> Detector:
    """Return a ``Detector`` that validates, clips and sorts the output of ``detector``."""
    if not callable(detector):
        raise SoftbioError(
            f"detector has type {type(detector).__name__}, expected a function of an RGB array."
        )

    def detect_people(pixels: Pixels, /) -> list[Detection]:
        # The copy is contiguous, as OpenCV requires, and protects the image from modification.
        output: Any = detector(pixels.copy())
        has_scores = isinstance(output, Sequence) and all(
            isinstance(row, Detection) for row in output
        )
        corners = _parse_corners(
            [detection.box for detection in output] if has_scores else output,
            "The output of detector",
        )
        if not (np.isfinite(corners).all() and (corners[:, 2:] >= corners[:, :2]).all()):
            raise SoftbioError(f"detector returned a non-finite or inverted box. {_CORNERS_HINT}")
        if corners.size and corners.max() <= 1:
            raise SoftbioError(f"detector returned fractions of the image. {_CORNERS_HINT}")
        boxes = [Box.clip(row, pixels.shape[1], pixels.shape[0]) for row in corners.tolist()]
        detections = [
            replace(output[index], box=box) if has_scores else Detection(box, 1.0)
            for index, box in enumerate(boxes)
        ]
        return sorted(detections, key=lambda detection: -detection.score)

    return detect_people


def _parse_corners(boxes: ArrayLike, name: str) -> np.ndarray:
    """Return ``boxes`` as an N x 4 array. ``name`` identifies them in error messages."""
    try:
        corners = np.array(boxes.tolist() if hasattr(boxes, "tolist") else boxes, float)
    except (TypeError, ValueError) as error:
        raise SoftbioError(
            f"{name} has values that are not numbers ({summarise_error(error)}). {_CORNERS_HINT}"
        ) from None
    if corners.size and (corners.ndim > 2 or corners.shape[-1:] != (4,)):
        raise SoftbioError(f"{name} has shape {corners.shape}, expected (N, 4). {_CORNERS_HINT}")
    return corners.reshape(-1, 4)


class FixedBoxDetector:
    """Returns user-supplied person boxes as detections, in their input order."""

    def __init__(self, boxes: ArrayLike) -> None:
        self._corners = _parse_corners(boxes, "boxes")
        if len(self._corners) > MAX_PEOPLE:
            raise SoftbioError(
                f"boxes has {len(self._corners):,} rows, over the limit of {MAX_PEOPLE}. "
                "Pass them in several calls."
            )

    def __call__(self, pixels: Pixels, /) -> list[Detection]:
        height, width = pixels.shape[:2]
        for number, corners in enumerate(self._corners, 1):
            visible_size = np.minimum(corners[2:], (width, height)) - np.maximum(corners[:2], 0)
            if not (np.isfinite(corners).all() and (visible_size > 1).all()):
                raise SoftbioError(
                    f"Box {number}, {corners.tolist()}, covers nothing of this {width} x {height} "
                    "image. Pass corners in pixels, x0, y0, x1, y1, not sizes or shares."
                )
        return [
            Detection(Box.clip(corners.tolist(), width, height), 1.0) for corners in self._corners
        ]
