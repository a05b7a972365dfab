"""Find the subjects of an image: one cropped pedestrian, several people, or none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

import numpy as np

from softbio.attributes import Part
from softbio.detection import detr
from softbio.detection.detector import MAX_PEOPLE, Detection, Detector
from softbio.detection.faces import assign_faces, find_faces_in_head_regions
from softbio.detection.mtcnn import Face, find_faces, remove_duplicate_faces
from softbio.detection.orientation import (
    estimate_rotation,
    flip_detector,
    rotate_image,
    undo_rotation,
)
from softbio.detection.settings import (
    FACE_SEARCH_FRACTION,
    MAX_BODY_TO_FACE_RATIO,
    MAX_CROP_HEIGHT,
    MAX_IMAGE_TO_FACE_RATIO,
    MIN_BODY_TO_FACE_RATIO,
    MIN_CERTAIN_FACE_SCORE,
    MIN_CROP_PERSON_FRACTION,
    MIN_DETAILED_FACE_HEIGHT,
    MIN_FACE_HEIGHT,
    MIN_HEIGHT,
    MIN_MAIN_SUBJECT_FRACTION,
    MIN_STANDING_ASPECT,
    MIN_TIGHT_CROP_ASPECT,
)
from softbio.detection.tiling import TiledDetector, is_inconclusive
from softbio.detection.visibility import estimate_visible_parts
from softbio.errors import DetectorError, SoftbioError
from softbio.imaging.boxes import Box
from softbio.imaging.read import Pixels

Framing = Literal["auto", "crop", "scene"]

_ROTATION_LABELS = ("", "a quarter turn anticlockwise", "half a turn", "a quarter turn clockwise")


@dataclass(frozen=True, eq=False)
class DetectedSubject:
    """The location of one person in an image."""

    #: x0, y0, x1, y1 in image coordinates.
    box: Box
    #: The detector's confidence. None for a crop, or for a user-supplied box.
    score: float | None
    #: None if no face was detected, or the face is too small to describe.
    face: Face | None = None
    #: The parts of the body that are in view.
    parts: frozenset[Part] = frozenset(Part)
    #: Whether only the image's aspect ratio suggests a person.
    assumed: bool = False
    #: Whether a face was detected that is too small to describe.
    face_too_small: bool = False
    #: The anticlockwise rotation, in degrees, that made the image upright.
    turned: int = 0
    #: Messages for the user about the full image.
    notes: tuple[str, ...] = ()

    def with_face(self, face: Face | None) -> Self:
        is_too_small = face is not None and face.box.height < MIN_FACE_HEIGHT
        return replace(self, face=None if is_too_small else face, face_too_small=is_too_small)

    def to_original_orientation(self, upright_box: Box) -> Self:
        """Map the coordinates from the upright image, of extent ``upright_box``, to the input."""
        if not (rotation := self.turned // 90):
            return self

        def to_original_box(box: Box) -> Box:
            corners = np.sort(undo_rotation(np.reshape(box, (2, 2)), rotation, upright_box), 0)
            return Box(*corners.ravel().tolist())

        face = self.face and Face(
            to_original_box(self.face.box),
            self.face.score,
            undo_rotation(self.face.landmarks + 0.5, rotation, upright_box) - 0.5,
        )
        return replace(self, box=to_original_box(self.box), face=face)


@dataclass(frozen=True)
class SearchOptions:
    """The options of ``detect_subjects``."""

    framing: Framing = "auto"
    #: Whether a model takes faces. This adds small faces to the subjects, but changes no box.
    needs_faces: bool = True
    #: If set, its detections replace the search.
    fixed_detector: Detector | None = None
    #: Called with the completed fraction of the current step. It may raise to cancel the search.
    on_progress: Callable[[float], None] = lambda fraction: None
    #: Whether to detect and correct a rotation of the image.
    can_rotate: bool = True
    #: Replaces DETR.
    detector: Detector | None = None

    def __post_init__(self) -> None:
        if self.framing not in get_args(Framing):
            raise SoftbioError(f"{self.framing!r} is not a framing. Use auto, crop or scene.")
        if self.fixed_detector and self.framing == "crop":
            raise SoftbioError('boxes and framing="crop" exclude each other. Pass one.')
        if self.detector and (self.fixed_detector or self.framing == "crop"):
            raise SoftbioError('detector excludes boxes and framing="crop". Pass only one.')

    def is_likely_crop(self, pixels: Pixels) -> bool:
        """Return whether the framing is undecided and ``pixels`` has a pedestrian crop's size."""
        height, width = pixels.shape[:2]
        has_crop_size = MIN_STANDING_ASPECT * width < height <= MAX_CROP_HEIGHT
        return has_crop_size and self.framing == "auto" and not self.fixed_detector

    def with_inverted_detector(self) -> Self:
        """Return options whose detector sees the image upside down, as suits a gymnast."""
        detector = flip_detector(self.detector or detr.detect_objects, is_inverted=True)
        return replace(self, detector=detector, can_rotate=False)


def detect_subjects(pixels: Pixels, options: SearchOptions) -> tuple[list[DetectedSubject], Pixels]:
    """Detect the people in ``pixels``, most prominent first.

    Also returns the upright image that their boxes refer to: ``pixels``, unless it was rotated.
    ``inference.cropping.detect_and_crop`` is the entry point, and verifies these subjects.
    """
    if options.fixed_detector:
        boxes = [detection.box for detection in options.fixed_detector(pixels)]
        regions = boxes if options.needs_faces else []
        faces = assign_faces(boxes, find_faces_in_head_regions(pixels, regions, MIN_FACE_HEIGHT))
        return [
            _build_subject(*pair, None, len(pixels)) for pair in zip(boxes, faces, strict=True)
        ], pixels
    if options.framing == "crop":
        subjects = [DetectedSubject(Box.from_image(pixels), None)]
    else:
        subjects, pixels = _detect_upright_subjects(pixels, options)
    return _add_missing_faces(pixels, subjects) if options.needs_faces else subjects, pixels


def _detect_upright_subjects(
    pixels: Pixels, options: SearchOptions
) -> tuple[list[DetectedSubject], Pixels]:
    subjects, rotation = _detect_in_image(pixels, options)
    notes = []
    if rotation:
        upright = rotate_image(pixels, rotation)
        if rotated_subjects := _detect_in_image(upright, replace(options, can_rotate=False))[0]:
            subjects = [replace(subject, turned=90 * rotation) for subject in rotated_subjects]
            pixels = upright
            notes.append(f"The picture was given {_ROTATION_LABELS[rotation]}, to make it upright.")
    if len(subjects) > MAX_PEOPLE:
        notes.append(
            f"{len(subjects):,} people were found, over the limit of {MAX_PEOPLE} for a picture. "
            "The smallest are left out; cut the picture into parts to get them."
        )
    return [replace(subject, notes=tuple(notes)) for subject in subjects[:MAX_PEOPLE]], pixels


def _detect_in_image(pixels: Pixels, options: SearchOptions) -> tuple[list[DetectedSubject], int]:
    """Return the subjects of ``pixels`` and, if ``options.can_rotate``, the rotation to upright."""
    image_box, detector = Box.from_image(pixels), options.detector or detr.detect_objects
    is_narrow = options.framing == "auto" and has_tight_crop_aspect(image_box)
    crop = _build_crop_subject(pixels) if options.is_likely_crop(pixels) else None
    if crop and not (options.detector or detr.is_detector_cached()):
        return [crop], 0  # A crop never waits for the download.
    try:
        detections = TiledDetector(detector, options.on_progress)(pixels)
    except DetectorError:
        if crop := crop or (_build_crop_subject(pixels) if is_narrow else None):
            return [crop], 0
        raise
    if crop:
        tall_people = [
            person
            for person in _select_people(detections, image_box)
            if person.box.height >= MIN_CROP_PERSON_FRACTION * image_box.height
        ]
        if tall_people and (is_narrow or sum(person.is_certain for person in tall_people) < 2):
            return [replace(crop, assumed=False)], 0
        if is_inconclusive(detections, image_box):
            return [crop], 0
    describable = [detection for detection in detections if detection.box.height >= MIN_HEIGHT]
    if describable and is_inconclusive(describable, image_box):
        detections = _detect_in_flipped_images(pixels, detector) or detections
    faces = _find_all_faces(pixels, detections)
    rotation = estimate_rotation(pixels, detections, faces, detector) if options.can_rotate else 0
    return _build_subjects(detections, faces, image_box), rotation


def _detect_in_flipped_images(pixels: Pixels, detector: Detector) -> list[Detection]:
    """Return the detections in mirrored or else inverted ``pixels``, if one is a confident person.

    The score of an unusual pose varies widely between these views.
    """
    for is_inverted in (False, True):
        detections = flip_detector(detector, is_inverted)(pixels)
        if any(detection.is_person and detection.is_confident for detection in detections):
            return detections
    return []


def has_tight_crop_aspect(image_box: Box) -> bool:
    return image_box.height >= MIN_TIGHT_CROP_ASPECT * image_box.width


def _build_crop_subject(pixels: Pixels) -> DetectedSubject | None:
    """Return all of ``pixels`` as one subject, or None if its face is too large for a full body."""
    box = Box.from_image(pixels)
    faces = find_faces_in_head_regions(pixels, [box], MIN_DETAILED_FACE_HEIGHT)
    (face,) = assign_faces([box], faces)
    if (
        face
        and face.box.height >= MIN_DETAILED_FACE_HEIGHT
        and Part.FEET not in estimate_visible_parts(box, face.box, box.height)
    ):
        return None
    return DetectedSubject(box, None, assumed=face is None).with_face(face)


def _select_people(detections: Sequence[Detection], image_box: Box) -> list[Detection]:
    """Return the confident people or, without any, the top detection if it is a large person.

    An unusual pose lowers the score, but the person remains the image's top detection.
    """
    people = [detection for detection in detections if detection.is_person]
    return [person for person in people if person.is_confident] or [
        person
        for person in detections[:1]
        if person.is_person and person.box.area >= MIN_MAIN_SUBJECT_FRACTION * image_box.area
    ]


def _add_missing_faces(pixels: Pixels, subjects: list[DetectedSubject]) -> list[DetectedSubject]:
    """Search the faceless ``subjects`` for faces from ``MIN_FACE_HEIGHT``."""
    # The earlier search of a larger detection already had the scale that this one would have.
    max_side = MAX_BODY_TO_FACE_RATIO * FACE_SEARCH_FRACTION * MIN_DETAILED_FACE_HEIGHT
    faceless = [
        subject
        for subject in subjects
        if not subject.face
        and (subject.score is None or max(subject.box.width, subject.box.height) < max_side)
    ]
    boxes = [subject.box for subject in faceless]
    assigned_boxes = [subject.face.box for subject in subjects if subject.face]
    faces = [
        face
        for face in find_faces_in_head_regions(pixels, boxes, MIN_FACE_HEIGHT)
        if not any(box.contains_point(*face.box.centre) for box in assigned_boxes)
    ]
    updates = {
        subject: subject.with_face(face)
        for subject, face in zip(faceless, assign_faces(boxes, faces), strict=True)
        # A large face exempts a detection from verification, so the earlier search decides those.
        if face and (subject.score is None or face.box.height < MIN_DETAILED_FACE_HEIGHT)
    }
    return [updates.get(subject, subject) for subject in subjects]


def _find_all_faces(pixels: Pixels, detections: Sequence[Detection]) -> list[Face]:
    """Search each head region, then the full image for faces that ``detections`` missed."""
    boxes = [detection.box for detection in detections if detection.is_person]
    faces = find_faces_in_head_regions(pixels, boxes, MIN_DETAILED_FACE_HEIGHT)
    distant_face_height = max(pixels.shape) / MAX_IMAGE_TO_FACE_RATIO
    is_distant = is_inconclusive(detections, Box.from_image(pixels)) or any(
        detection.is_person
        and detection.is_confident
        and detection.box.height < MIN_BODY_TO_FACE_RATIO * distant_face_height
        for detection in detections
    )
    min_height = max(
        FACE_SEARCH_FRACTION * MIN_DETAILED_FACE_HEIGHT,
        distant_face_height if is_distant else max(pixels.shape) / MAX_BODY_TO_FACE_RATIO,
    )
    return remove_duplicate_faces([*faces, *find_faces(pixels, min_height)])


def _build_subject(
    box: Box, face: Face | None, score: float | None, image_height: int
) -> DetectedSubject:
    face_box = face.box if face and face.box.height >= MIN_FACE_HEIGHT else None
    parts = estimate_visible_parts(box, face_box, image_height)
    return DetectedSubject(box, score, parts=parts).with_face(face)


def _build_subjects(
    detections: list[Detection], faces: list[Face], image_box: Box
) -> list[DetectedSubject]:
    image_height = image_box.height
    detections = [detection for detection in detections if detection.box.height >= MIN_HEIGHT]
    confident = _select_people(detections, image_box)
    assigned_faces = assign_faces([person.box for person in confident], faces)
    subjects = [
        _build_subject(person.box, face, person.score, image_height)
        for person, face in zip(confident, assigned_faces, strict=True)
    ]

    # A high-scoring face is a subject too, as in a close-up that the person detector scores low or
    # misses.
    animals = [
        detection.box for detection in detections if detection.is_animal and detection.is_confident
    ]
    uncertain = [detection for detection in detections if detection.is_person][len(confident) :]
    for face in faces:
        x, y = face.box.centre
        is_standalone = (
            face.score >= MIN_CERTAIN_FACE_SCORE and face.box.height >= MIN_DETAILED_FACE_HEIGHT
        )
        if (
            face in assigned_faces
            or not is_standalone
            or any(animal.contains_point(x, y) for animal in animals)
        ):
            continue
        if body := next((person for person in uncertain if person.box.contains_point(x, y)), None):
            uncertain.remove(body)
            subjects.append(_build_subject(body.box, face, body.score, image_height))
        else:
            subjects.append(DetectedSubject(face.box, face.score, face, frozenset()))
    return sorted(subjects, key=lambda subject: -subject.box.area)
