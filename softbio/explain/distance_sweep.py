"""Predict for one person or face at a series of simulated distances."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import product, takewhile
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

from softbio.attributes import Part
from softbio.detection.settings import MIN_FACE_HEIGHT
from softbio.detection.subjects import SearchOptions
from softbio.errors import DetectorError, ModelError, PictureError, SoftbioError
from softbio.imaging.distance import (
    compute_body_height,
    compute_face_width,
    simulate_body_distance,
    simulate_distance,
)
from softbio.imaging.read import ImageLike, Pixels, read_image
from softbio.inference.age_model import AgeModel
from softbio.inference.cropping import CroppedSubject, detect_and_crop
from softbio.inference.display import create_data_frame
from softbio.inference.loading import ModelLike, load_models
from softbio.inference.model import Model
from softbio.inference.predictions import Attributes, Visibility
from softbio.inference.results import AGE_COLUMNS, AgeResult, Result

if TYPE_CHECKING:
    import pandas as pd

#: The distance that denotes the unmodified crop.
UNMODIFIED = 0
BODY_DISTANCES_M = (UNMODIFIED, 10, 20, 30, 40, 60, 80)
#: The distance paper's four distances.
FACE_DISTANCES_M = (UNMODIFIED, 4, 6, 8, 10)
#: The distances of ``DistanceSweep.from_face``.
DENSE_FACE_DISTANCES_M = range(2, 21)

type AgeSweep = DistanceSweep[AgeModel, AgeResult]
type AnySweep = DistanceSweep[Any, Any]


@dataclass(frozen=True, eq=False)
class DistanceSweep[ModelT: Model, ResultT: Result]:
    """One model's results for one crop at each simulated distance."""

    model: ModelT
    #: The result for the unmodified crop.
    original: ResultT
    #: The result at each simulated distance in metres, nearest first.
    by_distance: dict[float, ResultT]
    #: The body parts in the crop, which determine its physical height. Unused for a face.
    parts: Collection[Part] = tuple(Part)

    @staticmethod
    def from_face(model: AgeModel, face: Pixels) -> AgeSweep:
        return DistanceSweep(model, model.predict(face), {}).add_distances(DENSE_FACE_DISTANCES_M)

    @property
    def max_trained_distance_m(self: AgeSweep) -> float:
        return self.model.config.distances[-1]

    def add_distances(self, distances: Iterable[float]) -> Self:
        """Return a sweep that also has ``distances``. Only the missing ones are predicted."""
        missing = sorted(set(distances) - {UNMODIFIED, *self.by_distance})
        predictions = self.model.predict_pixels(map(self._simulate_crop, missing))
        results = dict(zip(missing, map(self._apply_original_mask, predictions), strict=True))
        return replace(self, by_distance=dict(sorted((self.by_distance | results).items())))

    def get_result(self, distance_m: float) -> ResultT:
        return self.original if distance_m == UNMODIFIED else self.by_distance[distance_m]

    def compute_pixel_count(self, distance_m: float) -> int:
        """Return the captured width of a face, or height of a body, at ``distance_m``."""
        height, width = self.original.crop.shape[:2]
        if self.original.of_face:
            return min(width, compute_face_width(distance_m))
        return min(height, compute_body_height(distance_m, self.parts))

    def find_max_distance(self, name: str) -> float | None:
        """Return the distance up to which attribute ``name`` is present at every step.

        Return None if it is absent from the unmodified crop.
        """
        present_distances = takewhile(
            lambda distance_m: self.get_result(distance_m).attributes[name].present,
            (UNMODIFIED, *self.by_distance),
        )
        return max(present_distances, default=None)

    def _simulate_crop(self, distance_m: float) -> Pixels:
        if self.original.of_face:
            return simulate_distance(self.original.crop, distance_m)
        return simulate_body_distance(self.original.crop, distance_m, self.parts)

    def _apply_original_mask(self, result: Any) -> ResultT:
        """Mask the attributes that ``original`` masks: distance does not change what is in view."""
        attributes = Attributes(
            (name, replace(result.attributes[name], hidden=attribute.hidden))
            for name, attribute in self.original.attributes.items()
        )
        return replace(result.remove_judgements(), attributes=attributes)


def sweep_distances(
    models: Sequence[ModelLike] | ModelLike,
    crop: ImageLike,
    distances: Iterable[float] | None = None,
) -> "pd.DataFrame":
    """Predict for ``crop`` as a simulated 1080p camera would record it from each of ``distances``.

    Args:
        models: Body models, or age models: loaded, or sources that ``load`` accepts.
        crop: One upright person, or one aligned face: a path, a PIL image or a uint8 RGB array.
        distances: In metres, where 0 is the unmodified crop. Defaults to 0, 10, 20, 30, 40, 60
            and 80 for a body, and to 0, 4, 6, 8 and 10 for a face.

    Returns:
        A row per model, distance and attribute, with ``probability``, ``threshold`` and
        ``verdict``. An attribute that is not visible has a NaN probability. An age model adds the
        columns ``age``, ``age.low`` and ``age.high``.

    Raises:
        ModelError: ``models`` are not all body models or all age models.
        PictureError: ``crop`` is unreadable or outside the size limits.
        SoftbioError: ``distances`` is empty, or has a value that is not a number of at least 0.

    Example::

        table = softbio.sweep_distances(["people-resnet18", "people-resnet34"], "person.jpg")
        print(table.query("attribute == 'jeans'"))
    """
    return create_data_frame(iter_sweep_rows(*run_sweeps(models, crop, distances)))


def iter_sweep_rows(
    sweeps: Iterable[AnySweep], distances: Iterable[float]
) -> Iterator[dict[str, Any]]:
    """Yield the rows that ``sweep_distances`` returns."""
    for sweep, distance_m in product(sweeps, distances):
        result: Result = sweep.get_result(distance_m)
        estimates = dict(result.regression)
        if isinstance(result, AgeResult):
            estimates |= zip(AGE_COLUMNS, astuple(result.age), strict=False)
        attribute_rows: list[dict[str, Any]] = [
            {
                "attribute": name,
                "probability": attribute.probability if attribute.visible else math.nan,
                "threshold": attribute.threshold,
                "verdict": attribute.verdict,
            }
            for name, attribute in result.attributes.items()
        ]
        for row in attribute_rows or [{}]:
            yield {"model": result.model, "distance": distance_m} | row | estimates


def run_sweeps(
    models: Sequence[ModelLike] | ModelLike, crop: ImageLike, distances: Iterable[float] | None
) -> tuple[list[AnySweep], list[float]]:
    """Validate the arguments of ``sweep_distances``. Return the sweeps and the distances."""
    loaded_models = load_models(models)
    is_age = all(isinstance(model, AgeModel) for model in loaded_models)
    if not loaded_models or not (
        is_age or all(model.config.subject == "body" for model in loaded_models)
    ):
        raise ModelError(
            f"models is {[model.name for model in loaded_models]}, expected only body models or "
            "only age models. Sweep each kind in a separate call."
        )
    if distances is None:
        distances = FACE_DISTANCES_M if is_age else BODY_DISTANCES_M
    valid_distances, pixels = _validate_distances(distances), read_image(crop)
    originals = [model.predict(pixels).remove_judgements() for model in loaded_models]
    visibilities = [result.visibility for result in originals if result.visibility]
    parts = Visibility.from_mean(visibilities).parts if visibilities else frozenset(Part)
    sweeps = [
        DistanceSweep(model, original, {}, parts).add_distances(valid_distances)
        for model, original in zip(loaded_models, originals, strict=True)
    ]
    return sweeps, valid_distances


def _validate_distances(distances: Any) -> list[float]:
    values = list(distances) if isinstance(distances, Iterable) else []
    if not values or not all(
        isinstance(value, Real) and 0 <= float(value) < math.inf for value in values
    ):
        raise SoftbioError(
            f"distances is {distances!r}, expected finite numbers of at least 0, in metres, "
            "such as (10, 40)."
        )
    return list(dict.fromkeys(values))


def find_people(pixels: Pixels, model: AgeModel, search: SearchOptions) -> list[CroppedSubject]:
    """Return the people in ``pixels``, with their faces aligned for ``model``.

    If the person detector is unavailable, an image with a central face counts as one person.
    """
    try:
        (people,) = detect_and_crop([pixels], [model], search)
    except DetectorError:
        (people,) = detect_and_crop([pixels], [model], SearchOptions("crop"))
        if not any(person.subject.face for person in people):
            raise
    return people


def select_faces(people: Sequence[CroppedSubject], model: AgeModel) -> list[Pixels]:
    """Return the aligned faces of ``people``. Raise ``PictureError`` if there is none."""
    if faces := [person.crops[model.config.face_frame] for person in people if person.subject.face]:
        return faces
    has_small_face = any(person.subject.face_too_small for person in people)
    cause = "The faces are too small" if has_small_face else "No face was found"
    raise PictureError(
        f"{cause} in this picture, so no age is estimated. "
        f"Use one that shows a face from the front, at least {MIN_FACE_HEIGHT} pixels tall."
    )


def extract_faces(pixels: Pixels, model: AgeModel) -> list[Pixels]:
    """Return the aligned faces that ``analyze`` would use in ``pixels``."""
    return select_faces(find_people(pixels, model, SearchOptions()), model)
