"""Detect image rotation that the EXIF data does not record.

A ``rotation`` is a number of anticlockwise quarter turns, from 0 to 3.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from softbio.detection.detector import Detection, Detector
from softbio.detection.mtcnn import Face, find_faces
from softbio.detection.settings import (
    INPUT_SIDE,
    MAX_PORTRAIT_TO_FACE_RATIO,
    MIN_CERTAIN_FACE_SCORE,
    MIN_FACE_SCORE,
    MIN_MAIN_SUBJECT_FRACTION,
    MIN_ROTATION_MARGIN,
    MIN_STANDING_COUNT,
)
from softbio.imaging.boxes import Box
from softbio.imaging.preprocess import resize_to_fit
from softbio.imaging.read import Pixels


def rotate_image(pixels: Pixels, rotation: int) -> Pixels:
    """Rotate ``pixels`` anticlockwise by ``rotation`` quarter turns."""
    return np.ascontiguousarray(np.rot90(pixels, rotation)) if rotation else pixels


def undo_rotation(points: np.ndarray, rotation: int, upright_box: Box) -> np.ndarray:
    """Map N x 2 ``points`` from the rotated image, of extent ``upright_box``, to the original."""
    width, height = upright_box.width, upright_box.height
    for _ in range(rotation):
        points = np.stack([height - points[:, 1], points[:, 0]], 1)
        width, height = height, width
    return points


def flip_detector(detector: Detector, is_inverted: bool) -> Detector:
    """Wrap ``detector`` to see a mirror image or, if ``is_inverted``, one rotated by 180 degrees.

    Its boxes stay in the coordinates of the input.
    """

    def detect_flipped(pixels: Pixels, /) -> list[Detection]:
        height, width = pixels.shape[:2]
        flipped = np.ascontiguousarray(np.flip(pixels, (0, 1) if is_inverted else 1))

        def undo_flip(box: Box) -> Box:
            y_offset = height - box.y0 - box.y1 if is_inverted else 0
            return box.shift_by(width - box.x0 - box.x1, y_offset)

        return [replace(detection, box=undo_flip(detection.box)) for detection in detector(flipped)]

    return detect_flipped


def estimate_rotation(
    pixels: Pixels, detections: Sequence[Detection], faces: Sequence[Face], detector: Detector
) -> int:
    """Return the rotation that makes ``pixels`` upright.

    The evidence must concern the full image: a portrait's face, or several people. One small face
    or one body may be rotated in an upright image, as a gymnast's is. ``detections`` and ``faces``
    come from the unrotated image.
    """
    if (standing_count := _count_standing_people(detections)) >= MIN_STANDING_COUNT:
        return 0
    thumbnail = resize_to_fit(pixels, INPUT_SIDE)
    images = {rotation: rotate_image(thumbnail, rotation) for rotation in (1, 2, 3)}
    upright_score = max((face.score for face in faces), default=MIN_FACE_SCORE)
    face_scores = {rotation: _score_portrait(image) for rotation, image in images.items()}
    rotation = max(face_scores, key=face_scores.__getitem__)
    margin = torch.tensor([upright_score, face_scores[rotation]]).logit(1e-6).diff()
    if face_scores[rotation] >= MIN_CERTAIN_FACE_SCORE and margin > MIN_ROTATION_MARGIN:
        return rotation
    people = [detection for detection in detections if detection.is_person]
    main_area = MIN_MAIN_SUBJECT_FRACTION * Box.from_image(pixels).area
    has_main_person = any(person.is_confident and person.box.area >= main_area for person in people)
    if has_main_person or 2 * standing_count >= max(len(people), 1):
        return 0
    rotations = (2,) if people and people[0].is_standing else (1, 3)
    counts = {
        rotation: _count_standing_people(detector(images[rotation])) for rotation in rotations
    }
    rotation = max(counts, key=counts.__getitem__)
    return rotation if counts[rotation] - standing_count >= MIN_STANDING_COUNT else 0


def _score_portrait(pixels: Pixels) -> float:
    """Return the highest score of a face that dominates ``pixels``, or 0 without one."""
    min_height = max(pixels.shape) / MAX_PORTRAIT_TO_FACE_RATIO
    faces = find_faces(pixels, min_height)
    return max((face.score for face in faces if face.box.height >= min_height), default=0.0)


def _count_standing_people(detections: Sequence[Detection]) -> int:
    return sum(detection.is_standing and detection.is_certain for detection in detections)
