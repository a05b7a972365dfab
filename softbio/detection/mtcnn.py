"""Find faces and their landmarks with MTCNN (Zhang et al., 2016)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from softbio.batching import map_batches
from softbio.detection.cascade import run_cascade
from softbio.detection.settings import MIN_FACE_SCORE
from softbio.imaging.boxes import Box
from softbio.imaging.preprocess import resize
from softbio.imaging.read import Pixels

# A region is resized so that its minimum face height becomes this many pixels.
_SCALED_MIN_FACE_SIZE = 24
_BATCH_SIZE = 16
_PAD_VALUE = 127


@dataclass(frozen=True, eq=False)
class Face:
    box: Box
    score: float
    #: x and y of the left eye, right eye, nose, and left and right mouth corner, in the image.
    landmarks: np.ndarray = field(repr=False)


def find_faces(pixels: Pixels, min_height: float = _SCALED_MIN_FACE_SIZE) -> list[Face]:
    """Detect faces from about ``min_height`` pixels in the full image."""
    return search_regions(pixels, [(Box.from_image(pixels), min_height)])


def search_regions(pixels: Pixels, regions: Sequence[tuple[Box, float]]) -> list[Face]:
    """Detect faces in ``regions``, which are pairs of a box and a minimum face height.

    The faces are deduplicated and sorted by descending score.
    """
    scaled_regions = sorted(
        (_ScaledRegion(pixels, *region) for region in regions), key=_ScaledRegion.get_size_bucket
    )
    detected_faces = [
        face
        for _, group in groupby(scaled_regions, _ScaledRegion.get_size_bucket)
        for faces in map_batches(_detect_batch, group, _BATCH_SIZE)
        for face in faces
    ]
    return remove_duplicate_faces(detected_faces)


def remove_duplicate_faces(faces: Sequence[Face]) -> list[Face]:
    """Sort ``faces`` by descending score, and drop those centred inside a higher-scoring one."""
    unique_faces: list[Face] = []
    for face in sorted(faces, key=lambda face: -face.score):
        if not any(other.box.contains_point(*face.box.centre) for other in unique_faces):
            unique_faces.append(face)
    return unique_faces


class _ScaledRegion:
    """A region of an image, resized for the cascade."""

    def __init__(self, pixels: Pixels, region: Box, min_height: float) -> None:
        size = np.array([region.width, region.height])
        scaled = np.rint(size * _SCALED_MIN_FACE_SIZE / min_height).clip(1).astype(int)
        self._scale, self._image_box = size / scaled, Box.from_image(pixels)
        self.border = int(scaled.min()) // 10  # MTCNN misses a face that fills the frame.
        self._origin = np.array(region[:2]) - self.border * self._scale
        self.pixels = resize(region.crop_image(pixels), *scaled.tolist())

    def get_size_bucket(self) -> int:
        """Return the batching key. Regions with equal keys are padded to one size."""
        return (max(self.pixels.shape) // 3).bit_length()

    def to_face(self, box: np.ndarray, score: float, landmarks: np.ndarray) -> Face:
        """Build a face from ``box`` and ``landmarks``, converted to image coordinates."""
        corners = (box.reshape(2, 2) * self._scale + self._origin).ravel().tolist()
        points = landmarks * self._scale + self._origin
        return Face(Box.clip(corners, *self._image_box[2:]), score, points)


def _detect_batch(regions: list[_ScaledRegion]) -> list[list[Face]]:
    size = np.max([np.add(region.pixels.shape[:2], 2 * region.border) for region in regions], 0)
    batch = np.full((len(regions), *size, 3), _PAD_VALUE, np.uint8)
    for canvas, region in zip(batch, regions, strict=True):
        content_box = Box.from_image(region.pixels).shift_by(region.border, region.border)
        content_box.crop_image(canvas)[:] = region.pixels
    outputs = run_cascade(batch, _SCALED_MIN_FACE_SIZE)
    faces: list[list[Face]] = [[] for _ in regions]
    for index, corners, score, landmarks in zip(*outputs, strict=True):
        if score >= MIN_FACE_SCORE:
            faces[index].append(regions[index].to_face(corners, float(score), landmarks))
    return faces
