"""Detect the people in an image and run models on their crops."""

from collections.abc import Sequence
from dataclasses import replace

from numpy.typing import ArrayLike

from softbio.detection.detector import CustomDetector, FixedBoxDetector, wrap_detector
from softbio.detection.subjects import Framing, SearchOptions
from softbio.imaging.colour import is_dark
from softbio.imaging.read import ImageLike, read_image
from softbio.inference.cropping import CroppedSubject, detect_and_crop
from softbio.inference.loading import ModelLike, load_models
from softbio.inference.model import Model
from softbio.inference.predictions import Visibility
from softbio.inference.results import Result, Subject, Subjects
from softbio.models.catalog import DEFAULT_MODELS


def analyze(
    photo: ImageLike,
    models: Sequence[ModelLike] | ModelLike = DEFAULT_MODELS,
    *,
    framing: Framing = "auto",
    boxes: ArrayLike | None = None,
    detector: CustomDetector | None = None,
    thresholds: str | None = None,
) -> Subjects:
    """Detect the people in ``photo`` and run ``models`` on each of them.

    Args:
        photo: A path, a PIL image or a uint8 RGB array.
        models: Loaded models, or sources that ``load`` accepts, which are cached between calls.
        framing: "crop" treats the full image as one person, "scene" runs person detection, and
            "auto" selects between them.
        boxes: N x 4 pixel coordinates (x0, y0, x1, y1) from an external detector. Each box gives
            one subject, in input order, and person detection is skipped.
        detector: A function that replaces DETR. It takes an H x W x 3 uint8 RGB array, which may be
            a tile of ``photo``, and returns N x 4 pixel coordinates of the people in it, or a list
            of ``softbio.detection.detector.Detection``.
        thresholds: A stored threshold rule that overrides each model's default.

    Returns:
        A ``Subject`` per person, the most prominent first, or an empty list. Appearance
        judgements, such as CelebA's "Attractive", are omitted.

    Raises:
        PictureError: ``photo`` is unreadable or outside the size limits.
        ModelError: A model cannot be loaded.
        DetectorError: The person detector is required and cannot be downloaded.
        SoftbioError: ``boxes``, or the output of ``detector``, are not valid coordinates.

    Example::

        for subject in softbio.analyze("street.jpg"):
            print(subject.box, subject.description)
    """
    search = SearchOptions(
        framing,
        fixed_detector=None if boxes is None else FixedBoxDetector(boxes),
        detector=None if detector is None else wrap_detector(detector),
    )
    pixels, loaded_models = read_image(photo), load_models(models, thresholds)
    (cropped_subjects,) = detect_and_crop([pixels], loaded_models, search)
    return Subjects(predict_subjects(cropped_subjects, loaded_models))


def predict_subjects(
    cropped_subjects: Sequence[CroppedSubject], models: Sequence[Model]
) -> list[Subject]:
    """Run each of ``models`` on the applicable ``cropped_subjects``, from any number of images."""
    results: dict[CroppedSubject, dict[str, Result]] = {cropped: {} for cropped in cropped_subjects}
    for model in models:
        face_frame = model.config.face_frame
        eligible = [cropped for cropped in cropped_subjects if face_frame in cropped.crops]
        new_results = model.predict_pixels(
            cropped.crops[face_frame] for cropped in eligible if model.name not in cropped.results
        )
        for cropped in eligible:
            results[cropped][model.name] = cropped.results.get(model.name) or next(new_results)
    return [_build_subject(cropped, results[cropped], models) for cropped in cropped_subjects]


def _build_subject(
    cropped: CroppedSubject, results: dict[str, Result], models: Sequence[Model]
) -> Subject:
    """Build a ``Subject`` from ``results``, masking the attributes that are not visible.

    The mean output of the models that predict visibility applies to all ``models``.
    """
    visibilities = [result.visibility for result in results.values() if result.visibility]
    parts = Visibility.from_mean(visibilities).parts if visibilities else cropped.subject.parts
    has_colour = not (cropped.is_monochrome_image or is_dark(cropped.crops[None]))
    for model in (candidate for candidate in models if candidate.name in results):
        result = results[model.name]
        if not model.config.face_frame:
            result = replace(result, attributes=result.attributes.mask_invisible(parts, has_colour))
        elif cropped.face_height < model.min_face_height:
            result = replace(result, attributes=result.attributes.mask_all("face too small"))
        results[model.name] = result.remove_judgements()
    return Subject(**vars(replace(cropped.subject, parts=parts)), results=results)
