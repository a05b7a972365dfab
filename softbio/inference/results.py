"""Result types for predictions on crops and photos."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Literal, Self, override

import numpy as np
from PIL import Image

from softbio.attributes import Part
from softbio.detection.settings import MIN_DETAILED_FACE_HEIGHT
from softbio.detection.subjects import DetectedSubject
from softbio.imaging.preprocess import resize_to_fit
from softbio.imaging.read import Pixels
from softbio.inference import display
from softbio.inference.description import describe_attributes
from softbio.inference.overlay import draw_overlay
from softbio.inference.predictions import Attribute, Attributes, Visibility, format_probability
from softbio.known_attributes import get_default_spec, resolve_name
from softbio.models.gradcam import Heatmaps

if TYPE_CHECKING:
    import pandas as pd

    from softbio.inference.model import Model

#: The name of an age model's second heatmap.
AGE = "age"
AGE_COLUMNS = (AGE, "age.low", "age.high", "distance_m")
#: In years. An age with a wider interval is displayed without its point estimate.
MAX_AGE_INTERVAL_WIDTH = 30


@dataclass(frozen=True)
class Age:
    """An age estimate with a 90% prediction interval.

    Attributes:
        years: The point estimate.
        low: The interval's lower bound, in years.
        high: The interval's upper bound, in years.

    Example::

        age = softbio.load("utkface-efficientnet-b3").predict("aligned-face.png").age
        print(age.years, age.low, age.high)
    """

    years: float
    low: float
    high: float

    @property
    def has_wide_interval(self) -> bool:
        """Whether the interval is too wide for the point estimate to be meaningful."""
        return self.high - self.low > MAX_AGE_INTERVAL_WIDTH

    @property
    def summary(self) -> str:
        if self.has_wide_interval:
            return f"{self.low:.0f} to {self.high:.0f} years"
        return f"{self.years:.0f} years ({self.low:.0f} to {self.high:.0f})"


@dataclass(frozen=True, eq=False)
class Result:
    """One model's predictions for one crop.

    Attributes:
        model: The model's name.
        attributes: An ``Attribute`` by name or label.
        heatmaps: A Grad-CAM map by name: float32, crop height x width, from 0 to 1.
        crop: The pixels that the heatmaps cover.
        logits: The network's output before calibration.
        display_order: The attribute names, sorted by group.
        visibility: The predicted person and body-part visibility, if the model has those outputs.
        age: None, except in an age model's ``AgeResult``.
        of_face: Whether the crop is an aligned face.
        regression: From a wrapped model: each numeric output, which also has a heatmap.
        source_model: The model that produced the result, for other CAM methods. Not pickled.
        is_downscaled: Whether ``crop`` is smaller than the crop that was passed to the model.

    Example::

        result = softbio.load("people-resnet34").predict("person.jpg")
        print(result.description, result.attributes["long_hair"].probability)
    """

    model: str
    attributes: Attributes = field(repr=False)
    heatmaps: Heatmaps = field(repr=False)
    crop: Pixels = field(repr=False)
    logits: np.ndarray = field(repr=False)
    display_order: tuple[str, ...] = field(repr=False)
    visibility: Visibility | None = None
    age: Age | None = None
    of_face: bool = field(default=False, repr=False)
    regression: dict[str, float] = field(default_factory=dict)
    source_model: "Model | None" = field(default=None, repr=False)
    is_downscaled: bool = field(default=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"source_model": None}

    def __repr__(self) -> str:
        regression_texts = (f"{name} {self.format_prediction(name)}" for name in self.regression)
        text = "; ".join(filter(None, [self.description, *regression_texts])) or "nothing sure"
        return f"<{type(self).__name__} of {self.model}: {text}>"

    def _repr_html_(self) -> str:
        return display.render_result(self)

    def overlay(self, attribute: str, size: int = 480, against: bool = False) -> Image.Image:
        """Draw the heatmap of ``attribute`` over the crop, ``size`` pixels on its longer side."""
        name = resolve_name(attribute, {name: self.get_label(name) for name in self.heatmaps})
        result = replace(self, heatmaps=self.heatmaps.against) if against else self
        return Image.fromarray(draw_overlay(result, name, size))

    def to_frame(self) -> "pd.DataFrame":
        """Return a row per attribute."""
        return display.create_data_frame(display.build_result_rows(self))

    @property
    def description(self) -> str:
        """A summary of confident predictions, such as "Red top, blue jeans, long hair"."""
        return describe_attributes([self.attributes])

    def get_label(self, name: str) -> str:
        """Return the display label of the output ``name``."""
        return (get_default_spec(name) if name in self.regression else self.attributes[name]).label

    def format_prediction(self, name: str) -> str:
        """Format the prediction for the output ``name`` as display text."""
        if name in self.regression:
            return f"{self.regression[name]:.4g}"
        return self.attributes[name].summary

    def list_positive_names(self) -> list[str]:
        """Return the heatmap names of present attributes and of non-attribute outputs."""
        return [
            name
            for name in self.heatmaps
            if name not in self.attributes or self.attributes[name].present
        ]

    def format_estimates(self) -> dict[str, str]:
        """Format the non-attribute outputs as display text, keyed by label."""
        return {self.get_label(name): self.format_prediction(name) for name in self.regression}

    def format_cells(self) -> dict[str, str]:
        """Format the values as table cells, keyed by the names from ``Model.get_columns``."""
        cells = {
            name: f"{attribute.probability:.4f}"
            for name, attribute in self.attributes.items()
            if attribute.visible
        }
        cells |= {name: f"{value:.6g}" for name, value in self.regression.items()}
        return cells | {
            f"{name}.verdict": attribute.verdict for name, attribute in self.attributes.items()
        }

    def select_and_rename(self, names: Mapping[str, str]) -> Self:
        """Keep the outputs in ``names``, which maps each old name to its new name."""
        attributes = Attributes(
            (names[name], replace(attribute, name=names[name]))
            for name, attribute in self.attributes.items()
            if name in names
        )
        order = tuple(names[name] for name in self.display_order if name in names)
        regression = {
            names[name]: value for name, value in self.regression.items() if name in names
        }
        return replace(
            self,
            attributes=attributes,
            heatmaps=self.heatmaps.select_and_rename(names),
            display_order=order,
            regression=regression,
        )

    def downscale_crop(self, max_side: int) -> Self:
        """Return a result with a copy of the crop that fits ``max_side``, and matching heatmaps."""
        crop = resize_to_fit(self.crop, max_side).copy()
        return replace(
            self,
            crop=crop,
            heatmaps=replace(self.heatmaps, crop_shape=(crop.shape[0], crop.shape[1])),
            is_downscaled=self.is_downscaled or crop.shape != self.crop.shape,
        )

    def remove_judgements(self) -> Self:
        judgement_names = {
            name for name, attribute in self.attributes.items() if attribute.spec.judgement
        }
        judgement_names |= {name for name in self.regression if get_default_spec(name).judgement}
        retained_names = {name: name for name in self.heatmaps if name not in judgement_names}
        return self.select_and_rename(retained_names) if judgement_names else self

    def to_dict(self) -> dict[str, Any]:
        attributes = {name: attribute.to_dict() for name, attribute in self.attributes.items()}
        regression = {"regression": self.regression} if self.regression else {}
        return {"description": self.description, "attributes": attributes} | regression


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class AgeResult(Result):
    """An age model's predictions for one face.

    Attributes:
        age: The estimate and its interval. It also has a heatmap, named "age".
        distance_m: The estimated distance in metres, for the model's training camera.
        age_distribution: The probability of each year from 0, if the model has that output.
        categories: For each categorical head, the probability of each class.
    """

    age: Age = field()
    distance_m: float
    age_distribution: np.ndarray | None
    categories: dict[str, dict[str, float]]

    @property
    def male(self) -> Attribute:
        """The gender prediction, which is an age model's only attribute."""
        return next(iter(self.attributes.values()))

    def get_top_classes(self) -> dict[str, tuple[str, float]]:
        """Return the most probable class of each categorical head, with its probability."""
        return {
            name: max(probabilities.items(), key=itemgetter(1))
            for name, probabilities in self.categories.items()
        }

    @override
    def get_label(self, name: str) -> str:
        return "Age" if name == AGE else super().get_label(name)

    @override
    def format_prediction(self, name: str) -> str:
        return self.age.summary if name == AGE else super().format_prediction(name)

    @override
    def format_estimates(self) -> dict[str, str]:
        top_classes = self.get_top_classes().items()
        return {
            "Age (90% interval)": self.age.summary,
            "Distance, for its training camera": f"{self.distance_m:.0f} m",
            **{
                name: f"{label}, {format_probability(probability)}"
                for name, (label, probability) in top_classes
            },
        }

    @override
    def format_cells(self) -> dict[str, str]:
        values = self.age.years, self.age.low, self.age.high, self.distance_m
        cells = super().format_cells() | {
            name: f"{value:.2f}" for name, value in zip(AGE_COLUMNS, values, strict=True)
        }
        for name, (label, probability) in self.get_top_classes().items():
            cells |= {name: label, f"{name}.probability": f"{probability:.4f}"}
        return cells

    @override
    def to_dict(self) -> dict[str, Any]:
        estimates = {"age": asdict(self.age), "distance_m": self.distance_m}
        return super().to_dict() | estimates | {"categories": self.categories}


@dataclass(frozen=True, eq=False)
class Subject(DetectedSubject):
    """One person in a photo, with each model's result.

    Attributes:
        box: x0, y0, x1, y1 in the photo, after EXIF rotation.
        score: The detector's confidence. None for a crop or a caller-supplied box.
        face: The face's box, score and landmarks. None if it is undetected or too small.
        face_too_small: Whether a face was detected below the minimum size for prediction.
        turned: The anticlockwise rotation in degrees that was applied to make the crops upright.
        notes: Image-level messages, such as that the photo was rotated.
        parts: The visible body parts.
        results: A ``Result`` by model name. Face models have one only if there is a face.

    Example::

        for subject in softbio.analyze("street.jpg"):
            print(subject.box, subject.description)
    """

    results: dict[str, Result] = field(default_factory=dict, repr=False)

    def _repr_html_(self) -> str:
        return display.render_subject(self)

    def to_frame(self) -> "pd.DataFrame":
        """Return a row per model and attribute."""
        return display.create_data_frame(
            row for result in self.results.values() for row in display.build_result_rows(result)
        )

    @property
    def description(self) -> str:
        """The confident predictions of the first model and of others with the same attributes."""
        groups: dict[tuple[str, ...], list[Attributes]] = {}
        for result in self.results.values():
            groups.setdefault(tuple(result.attributes), []).append(result.attributes)
        return next(filter(None, map(describe_attributes, groups.values())), "")

    @property
    def primary_view(self) -> Literal["body", "face"]:
        """The model type to display first: "face" for a portrait, otherwise "body"."""
        return "face" if self.has_detailed_face and Part.LEGS not in self.parts else "body"

    @property
    def has_detailed_face(self) -> bool:
        """Whether the face is large enough for attributes besides age and gender."""
        if not self.face:
            return False
        return (
            self.face.box.width if self.turned % 180 else self.face.box.height
        ) >= MIN_DETAILED_FACE_HEIGHT

    @property
    def missing_face_reason(self) -> str:
        """The verdict of a face model that has no result."""
        return "face too small" if self.face_too_small else "no face"

    def to_dict(self) -> dict[str, Any]:
        return {
            "box": list(self.box),
            "score": self.score,
            "face_box": list(self.face.box) if self.face else None,
            "face_too_small": self.face_too_small,
            "turned": self.turned,
            "notes": list(self.notes),
            "description": self.description,
            "results": {name: result.to_dict() for name, result in self.results.items()},
        }


class Subjects(list[Subject]):
    """The subjects of one photo, as a list with an HTML representation for notebooks."""

    def _repr_html_(self) -> str:
        return display.render_subjects(self)

    def to_frame(self) -> "pd.DataFrame":
        """Return a row per person, model and attribute."""
        return display.create_data_frame(
            {"person": number, **row}
            for number, subject in enumerate(self, 1)
            for result in subject.results.values()
            for row in display.build_result_rows(result)
        )
