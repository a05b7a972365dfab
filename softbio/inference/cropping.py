"""Detect subjects in images and extract the crops that each model requires."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from softbio.attributes import Part
from softbio.detection.settings import (
    MAX_SMALL_CROP_HEIGHT,
    MIN_CERTAIN_SCORE,
    MIN_DETAILED_FACE_HEIGHT,
)
from softbio.detection.subjects import (
    DetectedSubject,
    SearchOptions,
    detect_subjects,
    has_tight_crop_aspect,
)
from softbio.errors import PictureError
from softbio.imaging.align import FaceFrame, align_face
from softbio.imaging.boxes import Box, with_margin
from softbio.imaging.colour import is_monochrome
from softbio.imaging.read import MIN_SIDE, Pixels
from softbio.inference.loading import load_models
from softbio.inference.model import Model
from softbio.inference.predictions import Visibility
from softbio.inference.results import Result
from softbio.models.catalog import PEOPLE

#: Verifies likely crops and uncertain detections, whichever models are selected.
VERIFIER_MODEL = PEOPLE.models[0]


@dataclass(frozen=True, eq=False)
class CroppedSubject:
    """One subject's crops. They are copies, so the source image can be freed."""

    subject: DetectedSubject
    #: The body crop under the key None, and an aligned face crop per ``FaceFrame``.
    crops: dict[FaceFrame | None, Pixels] = field(repr=False)
    #: The face height in pixels in the upright image, or 0 without a face.
    face_height: int
    #: Computed on the full image, since a colour image can have an entirely grey crop.
    is_monochrome_image: bool
    #: Results computed during verification, by model name.
    results: dict[str, Result] = field(default_factory=dict, repr=False)

    @property
    def body_height(self) -> int:
        """The height of the person's box in the upright image, in pixels."""
        return self.subject.box.width if self.subject.turned % 180 else self.subject.box.height


def detect_and_crop(
    images: Sequence[Pixels], models: Sequence[Model], search: SearchOptions
) -> list[list[CroppedSubject]]:
    """Return the cropped subjects of each of ``images``.

    This is the only path from an image to its people. Their boxes and order depend on the image and
    on ``search``; ``models`` select only which crops are extracted. Likely crops are verified
    in one batch before any detector runs.
    """
    face_frames = {model.config.face_frame for model in models if model.config.face_frame}
    search = replace(search, needs_faces=bool(face_frames))
    candidates = {
        index: pixels for index, pixels in enumerate(images) if search.is_likely_crop(pixels)
    }
    verifier_results = dict(zip(candidates, _run_verifier(list(candidates.values())), strict=True))
    subjects_per_image = []
    for index, pixels in enumerate(images):
        verifier_result, image_search = verifier_results.get(index), search
        if (
            verifier_result
            and verifier_result.visibility
            and _is_one_person(pixels, verifier_result.visibility)
        ):
            image_search = replace(search, framing="crop")
        unverified = _crop_subjects(pixels, image_search, face_frames)
        subjects = [cropped.subject for cropped in unverified]
        if verifier_result and [(subject.box, subject.turned) for subject in subjects] == [
            (Box.from_image(pixels), 0)
        ]:
            unverified[0].results[VERIFIER_MODEL] = verifier_result
        verified = _remove_false_positives(unverified)
        if not verified and any(subject.score for subject in subjects):
            # Someone who is upside down gets a low score, and is rejected by the verifier too.
            inverted_search = image_search.with_inverted_detector()
            verified = _remove_false_positives(_crop_subjects(pixels, inverted_search, face_frames))
        subjects_per_image.append(verified)
    if not any(model.name == VERIFIER_MODEL and model is _load_verifier() for model in models):
        # A model of that name with other weights or thresholds must compute its own results.
        for cropped in chain(*subjects_per_image):
            cropped.results.clear()
    return subjects_per_image


def crop_main_subject(pixels: Pixels) -> CroppedSubject:
    """Return the most prominent subject of ``pixels``, an image that is labelled as one person.

    Without any, an image of a crop's size is taken whole, and a larger one raises ``PictureError``.
    """
    search = SearchOptions()
    (cropped_subjects,) = detect_and_crop([pixels], [], search)
    if not cropped_subjects:
        if not (search.is_likely_crop(pixels) or max(pixels.shape) <= MAX_SMALL_CROP_HEIGHT):
            raise PictureError("Nobody was found in it.")
        (cropped_subjects,) = detect_and_crop([pixels], [], SearchOptions("crop"))
    return cropped_subjects[0]


def _is_one_person(pixels: Pixels, visibility: Visibility) -> bool:
    is_small_full_body = (
        visibility.is_person
        and len(visibility.parts) == len(Part)
        and len(pixels) <= MAX_SMALL_CROP_HEIGHT
    )
    is_full_body = is_small_full_body or visibility.fills_crop
    return is_full_body and has_tight_crop_aspect(Box.from_image(pixels))


def _crop_subjects(
    pixels: Pixels, search: SearchOptions, face_frames: set[FaceFrame]
) -> list[CroppedSubject]:
    subjects, upright_image = detect_subjects(pixels, search)
    is_monochrome_image = bool(subjects) and is_monochrome(upright_image)
    image_box, cropped_subjects = Box.from_image(upright_image), []
    for subject in subjects:
        body_box = with_margin(subject.box, image_box.width, image_box.height, MIN_SIDE)
        crops: dict[FaceFrame | None, Pixels] = {
            None: np.ascontiguousarray(body_box.crop_image(upright_image))
        }
        if face := subject.face:
            for frame in face_frames:
                crops[frame] = align_face(upright_image, face.landmarks, frame)
        source_subject = subject.to_original_orientation(image_box)
        face_height = face.box.height if face else 0
        cropped_subjects.append(
            CroppedSubject(source_subject, crops, face_height, is_monochrome_image)
        )
    return cropped_subjects


def _load_verifier() -> Model:
    return load_models(VERIFIER_MODEL)[0]


def _run_verifier(crops: Sequence[Pixels]) -> list[Result]:
    return list(_load_verifier().iter_predictions(crops)) if crops else []


def _remove_false_positives(cropped_subjects: list[CroppedSubject]) -> list[CroppedSubject]:
    """Drop the ``cropped_subjects`` in which the verifier finds no person.

    Only subjects assumed from the image shape, and low-score detections without a large face,
    are tested.
    """
    uncertain = [
        cropped
        for cropped in cropped_subjects
        if cropped.subject.assumed
        or (
            (cropped.subject.score or 1) < MIN_CERTAIN_SCORE
            and cropped.face_height < MIN_DETAILED_FACE_HEIGHT
        )
    ]
    unverified = [cropped for cropped in uncertain if VERIFIER_MODEL not in cropped.results]
    results = _run_verifier([cropped.crops[None] for cropped in unverified])
    for cropped, result in zip(unverified, results, strict=True):
        cropped.results[VERIFIER_MODEL] = result

    def is_false_positive(cropped: CroppedSubject) -> bool:
        visibility = cropped.results[VERIFIER_MODEL].visibility
        # A detection is rejected only if no body part is visible.
        return bool(
            visibility
            and not visibility.is_person
            and (cropped.subject.assumed or not visibility.parts)
        )

    false_positives = set(filter(is_false_positive, uncertain))
    return [cropped for cropped in cropped_subjects if cropped not in false_positives]
