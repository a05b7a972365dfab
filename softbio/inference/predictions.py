"""Per-attribute predictions and body-part visibility."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal

import numpy as np

from softbio.attributes import AttributeSpec, Part
from softbio.known_attributes import find_name, resolve_name
from softbio.models.report import AttributeScores

#: A probability is "unsure" within this distance of its threshold, in log odds:
#: 38% to 62% around a threshold of 50%, and 13% to 29% around one of 20%.
UNSURE_MARGIN = 0.5
# The fraction of the crop height, at the top and the bottom, that must contain the head and feet.
_END_FRACTION = 0.25

type HiddenReason = Literal["out of view", "no colour", "face too small"]
type Verdict = Literal["yes", "no", "unsure"] | HiddenReason


def format_probability(probability: float) -> str:
    """Format ``probability`` as a percentage, never rounded to 0% or 100%."""
    return (
        "<1%" if probability < 0.005 else ">99%" if probability >= 0.995 else f"{probability:.0%}"
    )


def _to_log_odds(probability: float) -> float:
    clipped = min(max(probability, 1e-12), 1 - 1e-12)
    return math.log(clipped / (1 - clipped))


@dataclass(frozen=True)
class Attribute:
    """One model's prediction for one attribute.

    Attributes:
        name: The attribute's name in the model's config.
        probability: Calibrated probability: about 80% of the images scored 0.8 are positive.
        threshold: The minimum ``probability`` at which the attribute is ``present``.
        spec: The attribute's metadata, from the model's config.
        reliability: Test scores on unseen identities, or None if not measured.
        untested: True if trained on pseudo-labels, with too few human labels for evaluation.
        calibrated: False for a wrapped or imported model, whose probability is the raw output.
        hidden: The reason that the attribute is not visible in the image, or None.

    Example::

        hat = softbio.load("people-resnet34").predict("person.jpg").attributes["hat"]
        print(hat.label, hat.verdict, hat.probability)
    """

    name: str
    probability: float
    threshold: float
    spec: AttributeSpec = field(repr=False)
    reliability: AttributeScores | None = field(default=None, repr=False)
    untested: bool = False
    calibrated: bool = True
    hidden: HiddenReason | None = None

    def __bool__(self) -> bool:
        """Return ``present``, so that ``if attributes["hat"]`` tests the prediction."""
        return self.present

    @property
    def label(self) -> str:
        return self.spec.label

    @property
    def visible(self) -> bool:
        return self.hidden is None

    @property
    def present(self) -> bool:
        return self.visible and self.probability >= self.threshold

    @property
    def margin(self) -> float:
        """``probability`` minus ``threshold``, in log odds."""
        return _to_log_odds(self.probability) - _to_log_odds(self.threshold)

    @property
    def unsure(self) -> bool:
        return self.visible and abs(self.margin) < UNSURE_MARGIN

    @property
    def near_chance(self) -> bool:
        return not self.untested and self.reliability is not None and self.reliability.near_chance

    @property
    def precision(self) -> float | None:
        """The test precision on unseen identities, or None if not measured."""
        return self.reliability.precision if self.reliability and not self.untested else None

    @property
    def verdict(self) -> Verdict:
        return self.hidden or ("unsure" if self.unsure else "yes" if self.present else "no")

    @property
    def summary(self) -> str:
        """The verdict with its probability and threshold, as in "no, 9% (threshold 48%)"."""
        if not self.visible:
            return self.verdict
        probability, threshold = map(format_probability, (self.probability, self.threshold))
        notes = [f"threshold {threshold}"]
        if self.untested:
            notes.append("untested")
        if not self.calibrated:
            notes.append("uncalibrated")
        if self.present and self.precision is not None:
            notes.append(f"a yes is right {format_probability(self.precision)} of the time")
        return f"{self.verdict}, {probability} ({', '.join(notes)})"

    def to_dict(self) -> dict[str, Any]:
        return {
            "label": self.label,
            "probability": self.probability if self.visible else None,
            "threshold": self.threshold,
            "present": self.present,
            "verdict": self.verdict,
            "near_chance": self.near_chance,
            "precision": self.precision,
            "untested": self.untested,
            "calibrated": self.calibrated,
        }


class Attributes(dict[str, Attribute]):
    """Predictions keyed by the model's attribute names, in output column order."""

    def __missing__(self, key: str) -> Attribute:
        """Resolve ``key`` as a label or an alternative spelling."""
        return self[resolve_name(key, self._get_labels())]

    def __contains__(self, key: object) -> bool:
        """Return whether ``self[key]`` succeeds. ``keys()`` holds the exact names."""
        return super().__contains__(key) or (
            isinstance(key, str) and find_name(key, self._get_labels()) is not None
        )

    def get(self, key: str, default: Any = None, /) -> Any:
        return self[key] if key in self else default

    def _get_labels(self) -> dict[str, str]:
        return {name: attribute.label for name, attribute in self.items()}

    def mask_invisible(self, parts: frozenset[Part], has_colour: bool) -> "Attributes":
        """Mask attributes of body parts not in ``parts``, and colours unless ``has_colour``."""

        def apply_mask(attribute: Attribute) -> Attribute:
            reason: HiddenReason | None = (
                "no colour" if attribute.spec.colour and not has_colour else None
            )
            reason = reason if attribute.spec.required_part in parts else "out of view"
            return attribute if reason == attribute.hidden else replace(attribute, hidden=reason)

        return Attributes((name, apply_mask(attribute)) for name, attribute in self.items())

    def mask_all(self, reason: HiddenReason) -> "Attributes":
        return Attributes(
            (name, replace(attribute, hidden=reason)) for name, attribute in self.items()
        )


@dataclass(frozen=True)
class Visibility:
    """A model's prediction of whether a crop contains a person, and which body parts."""

    #: For each of ``VISIBILITY_OUTPUTS``, its probability minus its threshold, in log odds.
    margins: tuple[float, ...]
    #: Whether a full body is predicted confidently, head at the top and feet at the bottom.
    fills_crop: bool = False

    @classmethod
    def from_outputs(
        cls, probabilities: Sequence[float], thresholds: Sequence[float], cams: np.ndarray
    ) -> "Visibility":
        """Build from the visibility ``probabilities``, ``thresholds`` and the peaks of ``cams``."""
        pairs = zip(probabilities, thresholds, strict=True)
        margins = tuple(
            _to_log_odds(probability) - _to_log_odds(threshold) for probability, threshold in pairs
        )
        peaks = (cams.max(2).argmax(1)[1:] + 0.5) / cams.shape[1]
        spans_height = peaks[Part.HEAD] < _END_FRACTION and peaks[Part.FEET] > 1 - _END_FRACTION
        return cls(margins, bool(spans_height and min(margins) >= UNSURE_MARGIN))

    @classmethod
    def from_mean(cls, visibilities: Sequence["Visibility"]) -> "Visibility":
        """Average the margins of ``visibilities``."""
        margins = [visibility.margins for visibility in visibilities]
        return cls(tuple(map(fmean, zip(*margins, strict=True))))

    @property
    def is_person(self) -> bool:
        return self.margins[0] >= 0

    @property
    def parts(self) -> frozenset[Part]:
        return frozenset(part for part in Part if self.margins[1 + part] >= 0)
