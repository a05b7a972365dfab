"""The schema of ``config.json`` for each task."""

import operator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, override

import torch
from pydantic import Discriminator, Field, PositiveFloat, Tag, field_validator, model_validator

from softbio.attributes import PERCEIVED_GROUP, VISIBILITY_OUTPUTS, AttributeSpec
from softbio.imaging.align import FaceFrame
from softbio.imaging.preprocess import Preprocessing
from softbio.models.age_network import AgeArchitecture, AgeNetwork, AgeOutputs
from softbio.models.calibration import Calibration
from softbio.models.face_preprocessing import FacePreprocessing
from softbio.models.intervals import QuantileIntervals, TableIntervals, compute_quantile
from softbio.models.network import Architecture, AttributeNetwork, PooledNetwork
from softbio.models.redaction import redact_paths
from softbio.models.segmenter import SegmenterArchitecture, SegmenterNetwork
from softbio.models.siglip import SIGLIP, SiglipArchitecture, SiglipNetwork
from softbio.models.wrapped import ImportedArchitecture, WrappedNetwork
from softbio.settings import Settings
from softbio.tasks import TaskName

#: The current format. ``migrate_config`` upgrades older ones.
FORMAT_VERSION = 4

#: What a model was trained on: public data sets, one custom label file, several sources of which
#: some are custom, or unknown data outside softbio.
type Origin = Literal["public", "custom", "mixed", "imported"]


class DataSource(Settings):
    """The data set that a model was trained on, for its model card."""

    name: str
    #: How the copy differs from the official download, such as "WebP copy".
    variant: str = ""
    credit: str
    terms: str
    #: Whether any of it is a user's label file. Stored only if true.
    is_custom: bool = Field(default=False, exclude_if=operator.not_)

    @classmethod
    def create_custom(cls, name: str) -> Self:
        """Return the source for a user's data called ``name``."""
        return cls(name=name, credit="its owner", terms="those of its owner", is_custom=True)

    @property
    def title(self) -> str:
        return f"{self.name} ({self.variant})" if self.variant else self.name


class ParentModel(Settings):
    """A model that another's weights derive from, and whose terms apply to them too."""

    name: str
    data: DataSource
    #: Whether its backbone started from timm's weights.
    pretrained: bool
    #: The network that pseudo-labelled some of ``data``, if any.
    teacher: str = ""
    #: Empty if the child's format did not record it.
    weights_sha256: str = ""


class _BaseConfig(Settings):
    task: TaskName
    #: The Hub's name for the task.
    pipeline_tag: ClassVar[str] = "image-classification"

    format_version: Literal[4] = 4
    preprocessing: Preprocessing
    data: DataSource
    origin: Origin = "public"
    #: The training recipe, as provenance. Inference does not read it.
    recipe: dict[str, Any]
    seed: int
    weights_sha256: str
    #: By split, a short hash of each custom image that this model, or a model that it was
    #: initialised from, was trained or calibrated on.
    seen: dict[str, str] = Field(default_factory=dict)
    #: False if it was trained on custom images by a release that did not store ``seen``.
    is_seen_complete: bool = True
    #: All ancestors, nearest first.
    parents: list[ParentModel] = Field(default_factory=list)

    @field_validator("recipe")
    @classmethod
    def _redact_recipe(cls, recipe: dict[str, Any]) -> dict[str, Any]:
        return redact_paths(recipe)

    @property
    def summary_fields(self) -> dict[str, Any]:
        """The input subject and the attribute count, for model listings."""
        return {"subject": "outline", "attributes": 0}


class ModelConfig(_BaseConfig):
    """The fields common to attribute and age models."""

    attributes: list[str] = Field(min_length=1)
    #: Each attribute's spec, in display order.
    specs: dict[str, AttributeSpec]
    #: Whether the network's columns continue with ``VISIBILITY_OUTPUTS``.
    visibility: bool = False
    #: The attributes that were trained partly or entirely on a teacher's pseudo-labels.
    model_labelled: list[str] = Field(default_factory=list)
    #: The teacher's name, if the recipe ran it.
    teacher: str = ""
    #: Set for a face model. A model without it takes full-body crops.
    face_frame: FaceFrame | None = None
    calibration: Calibration

    @property
    def subject(self) -> Literal["body", "face"]:
        return "face" if self.face_frame else "body"

    @property
    @override
    def summary_fields(self) -> dict[str, Any]:
        return {"subject": self.subject, "attributes": len(self.attributes)}

    @property
    def gender_attribute(self) -> str | None:
        specs = self.specs.items()
        return next(
            (name for name, spec in specs if spec.group == PERCEIVED_GROUP and spec.opposite), None
        )

    @property
    def outputs(self) -> list[str]:
        """The names of the network's first columns, which are binary and calibrated."""
        return [*self.attributes, *(VISIBILITY_OUTPUTS if self.visibility else ())]

    def prepare_input(self, network: Any, batch: torch.Tensor) -> torch.Tensor:
        """Convert ``batch``, resized images in 0..1, to the input for training and inference."""
        return self.preprocessing.normalise_batch(batch)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        calibration = self.calibration
        if len(set(self.attributes)) < len(self.attributes):
            raise ValueError(f"an attribute is named twice in attributes={self.attributes}")
        rows = [calibration.slope, calibration.intercept, *calibration.thresholds.values()]
        if any(len(row) != len(self.outputs) for row in rows):
            raise ValueError(
                f"calibration does not have one value per attribute (expected {len(self.outputs)})"
            )
        if self.specs.keys() != set(self.attributes):
            mismatched = sorted(self.specs.keys() ^ set(self.attributes))
            raise ValueError(f"specs and attributes differ in {mismatched}")
        if calibration.rule not in calibration.thresholds:
            raise ValueError(f"calibration.thresholds has no entry for rule={calibration.rule!r}")
        return self


def _get_architecture_tag(architecture: Any) -> str:
    fields = dict(architecture) if isinstance(architecture, dict | Settings) else {}
    if "library" in fields:
        return "imported"
    return "siglip" if fields.get("backbone") == SIGLIP else "trained"


#: What ``softbio train`` can build for an attribute model.
type TrainableArchitecture = Annotated[
    Annotated[Architecture, Tag("trained")] | Annotated[SiglipArchitecture, Tag("siglip")],
    Discriminator(_get_architecture_tag),
]


class AttributeConfig(ModelConfig):
    task: Literal["attributes"] = "attributes"
    architecture: Annotated[
        Annotated[Architecture, Tag("trained")]
        | Annotated[SiglipArchitecture, Tag("siglip")]
        | Annotated[ImportedArchitecture, Tag("imported")],
        Discriminator(_get_architecture_tag),
    ]

    @property
    def input_shape(self) -> tuple[int, int]:
        return self.preprocessing.height, self.preprocessing.width

    def build(self, pretrained: bool = False) -> PooledNetwork:
        architecture = self.architecture
        output_count = len(self.outputs)
        shape = self.input_shape
        if isinstance(architecture, ImportedArchitecture):
            return WrappedNetwork(
                architecture.create_module(output_count, shape),
                output_count,
                shape,
                architecture.layer,
                validate_layer=False,
            )
        if isinstance(architecture, SiglipArchitecture):
            return SiglipNetwork(architecture, output_count)
        return AttributeNetwork(architecture, output_count, shape, pretrained)


class AgeEstimates(NamedTuple):
    """An age network's decoded outputs, with one row per face."""

    years: Any
    low: Any
    high: Any
    #: The probability of each year from 0. It has no columns for a scalar age head.
    distribution: Any
    #: The probability of each distance class. ``metres`` is the expected distance.
    distance: Any
    metres: Any
    #: For each extra head, the probability of each class.
    categories: list[Any]


class AgeConfig(ModelConfig):
    task: Literal["age"] = "age"
    architecture: AgeArchitecture
    stages: FacePreprocessing
    face_frame: FaceFrame
    #: The mean and standard deviation of the training ages, which standardise the age output.
    age_mean: float
    age_deviation: PositiveFloat
    #: The distance classes in metres, nearest first.
    distances: list[PositiveFloat] = Field(min_length=1)
    #: If true, the nearest class includes every face that is closer or was not degraded.
    simulated: bool
    #: The classes of each extra head.
    categories: dict[str, list[str]]
    intervals: QuantileIntervals | TableIntervals

    def build(self, pretrained: bool = False) -> AgeNetwork:
        category_sizes = [len(classes) for classes in self.categories.values()]
        age_scale = (self.age_mean, self.age_deviation)
        return AgeNetwork(
            self.architecture,
            self.stages,
            len(self.distances),
            category_sizes,
            age_scale,
            pretrained,
        )

    @override
    def prepare_input(self, network: Any, batch: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            return self.preprocessing.normalise_batch(network.stages(batch))

    def decode_outputs(self, heads: AgeOutputs) -> AgeEstimates:
        """Convert ``heads`` to years, intervals and probabilities, as tensors."""
        distance, *categories = (
            logits.softmax(-1) for logits in (heads.distance, *heads.categories)
        )
        years, distribution = heads.age * self.age_deviation + self.age_mean, heads.years
        if self.architecture.distribution:
            distribution = distribution.softmax(-1)
            years = compute_quantile(distribution, 0.5)
        years = years.clamp_min(0)
        low, high = self.intervals.compute_bounds(years, distribution, distance)
        metres = (distance * distance.new_tensor(self.distances)).sum(-1)
        return AgeEstimates(
            years, low.clamp_min(0), high, distribution, distance, metres, categories
        )

    @model_validator(mode="after")
    def _check_intervals(self) -> Self:
        if isinstance(self.intervals, QuantileIntervals) != self.architecture.distribution:
            raise ValueError(
                f"intervals of type {type(self.intervals).__name__} do not match "
                f"architecture.distribution={self.architecture.distribution}"
            )
        if len(self.intervals) != len(self.distances):
            raise ValueError(
                f"intervals has {len(self.intervals)} rows, "
                f"expected one per distance class ({len(self.distances)})"
            )
        return self


class SegmenterConfig(_BaseConfig):
    pipeline_tag: ClassVar[str] = "image-segmentation"

    task: Literal["segmentation"] = "segmentation"
    architecture: SegmenterArchitecture

    def build(self, pretrained: bool = False) -> SegmenterNetwork:
        return SegmenterNetwork(self.architecture, pretrained)


type Config = AttributeConfig | AgeConfig | SegmenterConfig

CONFIG_TYPES: dict[str, type[AttributeConfig] | type[AgeConfig] | type[SegmenterConfig]] = {
    "attributes": AttributeConfig,
    "age": AgeConfig,
    "segmentation": SegmenterConfig,
}
