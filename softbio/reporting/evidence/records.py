"""Schemas of the JSON files that studies write. Metrics are fractions in 0..1, or years."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from softbio.attributes import AttributeSpec
from softbio.errors import DataError, summarise_error
from softbio.evaluation.uncertainty import Estimate
from softbio.models.report import AgeScores, AttributeReport, Scores
from softbio.reporting.evidence.metrics import Metric
from softbio.settings import Settings

OVERALL = "Overall"
OCCLUSION_OUTSIDE = "occlusion outside"

MetricKey = Annotated[str, AfterValidator(lambda key: Metric.from_key(key).key)]


class DepthRow(Settings):
    #: The number of cases that the measure was computed on.
    cases: int
    #: One for each network, shallowest first.
    networks: list[Estimate]
    #: For each network but the shallowest, its value minus the shallowest's on the same resamples.
    gains: list[Estimate]


class Randomisation(Settings):
    """The similarity of a network's heatmaps before and after some weights are reinitialised."""

    #: The fraction of heatmaps that are empty, and so have no correlation.
    empty: float
    #: The mean absolute rank correlation of the non-empty heatmaps with the original ones.
    correlation: Estimate
    #: The same between an original heatmap and that of another attribute in another image.
    control: Estimate
    #: ``correlation`` minus ``control``, paired by case.
    excess: Estimate


class DepthGroup(Settings):
    """Networks that differ only in depth."""

    models: list[str]
    epochs: int
    #: By measure, then by attribute or OVERALL.
    measures: dict[str, dict[str, DepthRow]]
    #: By reset scope, one result per network. None if every heatmap was empty.
    randomised: dict[str, list[Randomisation | None]] = Field(default_factory=dict)
    #: ``OCCLUSION_OUTSIDE`` overall, for the shallowest network and a second seed of it.
    control: DepthRow | None = None
    #: Attribute specs, in display order.
    specs: dict[str, AttributeSpec]

    @model_validator(mode="after")
    def _validate_gains(self) -> Self:
        rows = (row for by_attribute in self.measures.values() for row in by_attribute.values())
        if any(len(row.gains) != len(self.models) - 1 for row in rows):
            raise ValueError(f"expected {len(self.models) - 1} gains per row for {self.models}")
        return self


class Seeds(Settings):
    """Runs that differ only in their seed, which estimate each measure's seed variance."""

    recipe: str
    changes: list[str]
    #: By measure, each run's overall value.
    values: dict[str, list[float]]


class Depth(Settings):
    data: str
    pictures: int
    people: int
    most_cases: int
    shipped: DepthGroup
    seeds: Seeds | None = None


class Replication(Settings):
    """Plain networks, trained and scored under the depth paper's protocol."""

    data: str
    #: The split that the networks were scored on: "test" or "validation".
    split: str
    changes: list[str]
    #: The recipe of the first run, in full.
    recipe: dict[str, Any]
    #: The threshold rule of the main metrics, and the only one with per-attribute scores.
    rule: str
    #: By backbone, shallowest first.
    networks: dict[str, AttributeReport]
    most_cases: int
    #: On unseen people. None for a single network.
    depth: DepthGroup | None


class Measurement(Settings):
    """One metric of one model."""

    estimate: Estimate
    #: The number of images or cases that it was computed on.
    cases: int


class PhotoScores(Settings):
    """Scores of body models on held-out photos that resemble user uploads."""

    #: By metric, then by model. A model that lacks a metric's outputs is left out.
    metrics: dict[str, dict[str, Measurement]]
    #: For each garment on CCP and each model: its AUC, and its fraction of peaks on the garment.
    garments: dict[str, dict[str, tuple[float | None, float | None]]]
    most_cases: int
    depth: DepthGroup


class Variant(Settings):
    changes: list[str]
    metrics: dict[MetricKey, float | None]
    #: The reason that the variant was skipped, in which case ``metrics`` is empty.
    not_run: str | None = None


class Ablation(Settings):
    data: str
    recipe: str
    budget: list[str]
    #: The image count of each split that was subsampled.
    sampled: dict[str, int] = Field(default_factory=dict)
    variants: dict[str, Variant]

    @property
    def baselines(self) -> list[Variant]:
        """The runs that change nothing but the seed."""
        return [
            variant
            for variant in self.variants.values()
            if all(change.startswith("seed=") for change in variant.changes)
        ]

    @property
    def metrics(self) -> list[Metric]:
        keys = (key for variant in self.variants.values() for key in variant.metrics)
        return list(map(Metric.from_key, dict.fromkeys(keys)))

    def get_baseline_values(self, metric: Metric) -> list[float]:
        values = (variant.metrics.get(metric.key) for variant in self.baselines)
        return [value for value in values if value is not None]


class PairedTest(Settings):
    """The value at the farthest distance minus that at the nearest, paired by fold."""

    change: Estimate
    p_value: float | None


class Folds(Settings):
    data: str
    recipe: str
    changes: list[str]
    #: The size of the random sample of faces. None if all were used.
    faces: int | None = None
    #: By metric, then by distance.
    values: dict[str, dict[str, list[float]]]
    means: dict[MetricKey, dict[str, Estimate]]
    near: str
    far: str
    tests: dict[str, PairedTest]


class Bin(Settings):
    """One point of a reliability diagram."""

    count: int
    predicted: float
    observed: float


class Histogram(Settings):
    """Counts of positive and negative images in 100 equal probability bins."""

    positives: list[int]
    negatives: list[int]
    threshold: float


class AttributeCurves(Settings):
    """Curves on test images of unseen people. ``Scores`` omit the per-attribute values."""

    #: Before and after Platt scaling, over all attributes together.
    reliability: dict[str, list[Bin]]
    histograms: dict[str, Histogram]
    #: For "all" test images too, since PETA's unseen people have hardly any small crops.
    by_height: dict[str, dict[str, Scores]]
    by_group: dict[str, Scores]
    #: Attribute specs, in display order.
    specs: dict[str, AttributeSpec]


class AgeCurves(Settings):
    reliability: dict[str, list[Bin]]
    by_distance: dict[str, AgeScores]
    trained_metres: float


class Curves(Settings):
    attribute_models: dict[str, AttributeCurves]
    age_models: dict[str, AgeCurves]


def read_record[Record: Settings](path: Path, record_type: type[Record]) -> Record | None:
    """Parse ``path`` as ``record_type``. Return None if the file does not exist."""
    if not path.exists():
        return None
    try:
        return record_type.model_validate_json(path.read_bytes())
    except ValueError as error:
        raise DataError(
            f"{path} is not valid ({summarise_error(error)}). Run its study again."
        ) from error
