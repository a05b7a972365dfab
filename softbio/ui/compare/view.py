"""The analysed image of one session on the Compare tab."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from softbio.detection.detector import FixedBoxDetector
from softbio.detection.subjects import DetectedSubject, Framing, SearchOptions
from softbio.errors import ModelError, PictureError
from softbio.explain.comparison import Comparison
from softbio.imaging.preprocess import resize_to_fit
from softbio.imaging.read import Pixels, read_image
from softbio.inference.analysis import predict_subjects
from softbio.inference.cropping import CroppedSubject, detect_and_crop
from softbio.inference.model import Model
from softbio.inference.results import Subject
from softbio.ui.compare.measurements import Measurements
from softbio.ui.registry import ModelRegistry

_PREVIEW_SIZE = 800
_CROP_SIZE = 480
# The limit on full-size crops that await prediction. People beyond it are predicted eagerly.
_MAX_PENDING_BYTES = 16_000_000
# The approximate size of one person's Grad-CAM and occlusion maps.
_HEATMAP_BYTES = 150_000


@dataclass(frozen=True)
class AnalysisOptions:
    """The options that determine the result of an analysis."""

    #: Two model names for "body", and two for "face".
    model_pairs: dict[str, list[str | None]]
    rule: str = ""
    framing: Framing = "auto"
    #: The corner coordinates of the only person to analyse, from an audit's labels.
    box: list[float] | None = None


@dataclass(frozen=True, eq=False)
class CompareView:
    """The people in an image. Each is predicted on first selection, so crowds render quickly."""

    path: Path
    options: AnalysisOptions
    #: Width and height in pixels.
    image_size: tuple[int, int]
    preview: Pixels = field(repr=False)
    #: Prediction replaces a CroppedSubject with a Subject, which holds only downscaled crops.
    people: list[CroppedSubject | Subject]
    models: list[Model] = field(repr=False)
    #: By subject type ("body" or "face"), the error that prevented its models from loading.
    load_errors: dict[str, str]
    person_index: int = 0
    #: By person index and subject type. Copies with another ``person_index`` share it.
    measurements: dict[tuple[int, str], Measurements] = field(default_factory=dict, repr=False)
    #: Ensures that sessions that share an example predict each person once.
    prediction_lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    @property
    def subjects(self) -> list[DetectedSubject]:
        return [
            person.subject if isinstance(person, CroppedSubject) else person
            for person in self.people
        ]

    @property
    def nbytes(self) -> int:
        """The maximum memory of the view's arrays, once all people are predicted."""
        crops = {
            id(crop): crop.nbytes
            for person in self.people
            for crop in (
                person.crops.values()
                if isinstance(person, CroppedSubject)
                else (result.crop for result in person.results.values())
            )
        }
        return self.preview.nbytes + sum(crops.values()) + _HEATMAP_BYTES * len(self.people)

    @property
    def subject(self) -> Subject:
        if not self.people:
            raise PictureError(
                "Nobody was found in this picture, so nothing is predicted. "
                "If it is a crop of one person, say so under Options."
            )
        return self.predict_person(self.person_index)

    def predict_person(self, index: int) -> Subject:
        """Run both model pairs on the person at ``index``, and cache the result."""
        with self.prediction_lock:
            if isinstance(person := self.people[index], CroppedSubject):
                person = self.people[index] = self._predict_and_downscale(person)
            return person

    def _predict_and_downscale(self, person: CroppedSubject) -> Subject:
        (subject,) = predict_subjects([person], self.models)
        shared_crops: dict[int, Pixels] = {}  # The two models of a pair get the same crop.
        for name, result in list(subject.results.items()):
            downscaled = result.downscale_crop(_CROP_SIZE)
            crop = shared_crops.setdefault(id(result.crop), downscaled.crop)
            subject.results[name] = replace(downscaled, crop=crop)
        return subject

    def get_default_subject_type(self) -> str:
        """Return "face" for a portrait, and otherwise "body"."""
        return (
            self.subject.primary_view if self.people and "face" not in self.load_errors else "body"
        )

    def get_measurements(self, subject_type: str) -> Measurements:
        """Return the selected person's measurements for ``subject_type``, complete or not."""
        comparison = self._create_comparison(subject_type)
        models_by_name = {model.name: model for model in self.models}
        models = [models_by_name[result.model] for result in comparison.results]
        return self.measurements.setdefault(
            (self.person_index, subject_type), Measurements(models, comparison)
        )

    def _create_comparison(self, subject_type: str) -> Comparison:
        subject = self.subject
        if subject_type in self.load_errors:
            raise ModelError(self.load_errors[subject_type])
        if subject_type == "face" and not subject.face:
            reason = (
                "This face is too small" if subject.face_too_small else "This person shows no face"
            )
            raise PictureError(f"{reason} to describe. Switch to Body.")
        comparison = Comparison(
            [subject.results[str(name)] for name in self.options.model_pairs[subject_type]]
        )
        if comparison.list_visible():
            return comparison
        if subject_type == "body":
            raise PictureError("Too little of this person's body is in view. Switch to Face.")
        raise PictureError(
            f"This face is too small for its attributes, which need {Model.min_face_height} "
            "pixels. Switch to Body, or open the picture under Distance for an age."
        )


def create_view(
    path: Path,
    options: AnalysisOptions,
    registry: ModelRegistry,
    on_progress: Callable[[float], None],
) -> CompareView:
    """Detect the people in the image at ``path``. ``on_progress`` may raise to cancel."""
    pixels, models, load_errors = read_image(path), [], {}
    for subject_type, names in options.model_pairs.items():
        try:
            models += [registry.get_model(name, options.rule) for name in dict.fromkeys(names)]
        except ModelError as error:
            load_errors[subject_type] = str(error)
    box_detector = FixedBoxDetector(options.box) if options.box else None
    (crops,) = detect_and_crop(
        [pixels], models, SearchOptions(options.framing, True, box_detector, on_progress)
    )
    image_size = pixels.shape[1], pixels.shape[0]
    view = CompareView(
        path,
        options,
        image_size,
        resize_to_fit(pixels, _PREVIEW_SIZE),
        list(crops),
        models,
        load_errors,
    )
    pending_bytes = sum(subject_crop.crops[None].nbytes for subject_crop in crops)
    for index, subject_crop in enumerate(crops):
        if pending_bytes > _MAX_PENDING_BYTES:
            on_progress(index / len(crops))
            view.predict_person(index)
        pending_bytes -= subject_crop.crops[None].nbytes
    return view
