"""The schema of ``metrics.json``. Rates are fractions in 0..1, and None where undefined."""

import re
from statistics import fmean
from typing import Literal, Self

from pydantic import Field

from softbio.models.config import ModelConfig
from softbio.settings import Settings

#: Below this balanced accuracy, predictions are little better than chance, which is 0.5.
NEAR_CHANCE = 0.6
#: With fewer positive test labels, a pseudo-labelled attribute is "untested".
MIN_POSITIVES = 5
#: The name of the condition without simulated distance.
UNDEGRADED = "Undegraded"
# The titles of the data sets whose published figures are averaged per image.
_BENCHMARK_TITLE = re.compile(r"(PETA|PA-100K|CelebA)( \(.*\))?")


def format_metres(distance: float) -> str:
    """Return the key of ``distance`` in ``AgeReport.by_distance``."""
    return f"{distance:g} m"


def parse_metres(key: str) -> float:
    """Invert ``format_metres``. ``UNDEGRADED`` is 0."""
    return 0 if key == UNDEGRADED else float(key.removesuffix(" m"))


class AttributeScores(Settings):
    """The metrics of one attribute."""

    positives: int
    #: The mean of the true-positive and true-negative rates: this attribute's term in mA.
    balanced_accuracy: float | None
    accuracy: float | None
    precision: float | None
    recall: float | None
    f1: float | None
    auc: float | None
    ece: float | None
    peak_in_zone: float | None = None

    @property
    def near_chance(self) -> bool:
        return self.balanced_accuracy is not None and self.balanced_accuracy < NEAR_CHANCE

    @property
    def specificity(self) -> float | None:
        """The true-negative rate."""
        if self.balanced_accuracy is None or self.recall is None:
            return None
        return 2 * self.balanced_accuracy - self.recall

    @property
    def has_too_few_positives(self) -> bool:
        return self.positives < MIN_POSITIVES


def is_untested(config: ModelConfig, name: str, scores: AttributeScores | None) -> bool:
    """Return whether ``name`` was pseudo-labelled, and ``scores`` has too few positives."""
    return name in config.model_labelled and (scores is None or scores.has_too_few_positives)


class Scores(Settings):
    """A model's metrics on one set of images under one threshold rule."""

    pictures: int
    mean_accuracy: float | None
    #: How accuracy, precision, recall, F1 and AUC are averaged. "samples" is the benchmarks' way:
    #: per image, with AUC over all labels together. "macro" is per attribute.
    average: Literal["samples", "macro"] = "samples"
    accuracy: float | None
    precision: float | None
    recall: float | None
    f1: float | None
    #: The fraction of all binary predictions that are correct, which CelebA papers report.
    plain_accuracy: float
    auc: float | None
    ece: float
    peak_in_zone: float | None
    attributes: dict[str, AttributeScores]

    @property
    def headline_metrics(self) -> tuple[float, float]:
        """mA and F1, each 0 if it is undefined."""
        return self.mean_accuracy or 0.0, self.f1 or 0.0

    def to_macro_average(self) -> Self:
        """Return macro averages, each over the attributes for which the metric is defined.

        Per image, a correct all-negative prediction scores 0. Over all labels together, AUC
        rewards a model that only knows how common each attribute is.
        """
        averages = {}
        for metric in ("accuracy", "precision", "recall", "f1", "auc"):
            values = [getattr(scores, metric) for scores in self.attributes.values()]
            defined = [value for value in values if value is not None]
            averages[metric] = fmean(defined) if defined else None
        return self.model_copy(update={"average": "macro", **averages})


class GroupScores(Settings):
    """A face model's metrics on one demographic group of a test set."""

    faces: int
    gender_accuracy: float
    #: The fraction of estimated ages that lie in the labelled band.
    band_accuracy: float | None = None


class AttributeReport(Settings):
    """Scores by threshold rule, on all images of a split and on those of unseen people."""

    data: str
    split: str
    all: dict[str, Scores]
    #: Empty if every person in the split also appears in the training split.
    unseen: dict[str, Scores]
    #: For a model of several data sets: each one's scores, under the default rule.
    by_source: dict[str, Scores] = Field(default_factory=dict)
    #: For a model with visibility outputs: their scores.
    visibility: dict[str, AttributeScores] = Field(default_factory=dict)
    #: For a face model, by group column and then by group: the scores on its further sources.
    by_group: dict[str, dict[str, GroupScores]] = Field(default_factory=dict)

    def reliability(self, rule: str) -> dict[str, AttributeScores]:
        """Return each attribute's scores under ``rule`` on unseen people, if there were any."""
        return self.unseen[rule].attributes if rule in self.unseen else {}

    def apply_averaging(self) -> Self:
        """Return the report with macro averages everywhere but in a benchmark's main scores."""
        names = ["by_source"]
        if not _BENCHMARK_TITLE.fullmatch(self.data):
            names += ["all", "unseen"]
        averaged = {
            name: {key: scores.to_macro_average() for key, scores in getattr(self, name).items()}
            for name in names
        }
        return self.model_copy(update=averaged)


class AgeScores(Settings):
    """An age model's metrics on one set of faces."""

    faces: int
    gender: AttributeScores
    #: The mean absolute error, the mean signed error and the interval's mean width, in years.
    mae: float | None
    bias: float | None
    width: float | None
    #: The fraction of true ages inside the interval.
    coverage: float | None
    distance_accuracy: float
    #: The accuracy of each extra head.
    categories: dict[str, float | None]


class AgeReport(Settings):
    """Scores by distance, nearest first, under the default threshold rule."""

    data: str
    split: str
    simulated: bool
    by_distance: dict[str, AgeScores]
    #: By slicing variable ("Age"), then by group ("0-12"), then by distance.
    slices: dict[str, dict[str, dict[str, AgeScores]]]
    #: On the same faces, undegraded, with occluders that are held out of training.
    covered: AgeScores | None = None
    #: For a model of several data sets: the other sets' scores, without simulated distance.
    by_source: dict[str, AgeScores] = Field(default_factory=dict)
    #: Their scores by group column, then by group.
    by_group: dict[str, dict[str, GroupScores]] = Field(default_factory=dict)

    def reliability(self, rule: str) -> dict[str, AttributeScores]:
        """Return no scores, since gender's reliability depends on the distance."""
        return {}


class MaskScores(Settings):
    pictures: int
    #: Per image, then averaged.
    iou: float


class SegmenterReport(Settings):
    data: str
    split: str
    by_source: dict[str, MaskScores]


type AnyReport = AttributeReport | AgeReport | SegmenterReport

REPORT_TYPES: dict[str, type[AttributeReport] | type[AgeReport] | type[SegmenterReport]] = {
    "attributes": AttributeReport,
    "age": AgeReport,
    "segmentation": SegmenterReport,
}
