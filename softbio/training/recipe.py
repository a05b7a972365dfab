"""Recipes: the complete configuration of a training run."""

from bisect import bisect_right
from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal, Self, override

import numpy as np
from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from softbio.attributes import VISIBILITY_OUTPUTS, AttributeSpec
from softbio.data import read_dataset, read_sources
from softbio.data.dataset import Dataset
from softbio.data.sources import Source
from softbio.errors import RecipeError, summarise_error
from softbio.evaluation import calibrate
from softbio.imaging.preprocess import Preprocessing
from softbio.inference.loading import AnyModel
from softbio.known_attributes import get_default_specs
from softbio.models.age_network import AgeArchitecture
from softbio.models.config import TrainableArchitecture
from softbio.models.network import Architecture
from softbio.models.segmenter import SegmenterArchitecture
from softbio.models.weights import Storage
from softbio.settings import Settings, UnitInterval
from softbio.tasks import TaskName
from softbio.training.recipe_sections import (
    AgeLoss,
    Augmentation,
    CalibrationPlan,
    Curriculum,
    Distillation,
    FaceAugmentation,
    FacePreprocessingPlan,
    Loss,
    Optimizer,
    TeacherAttribute,
    Warp,
)


class BaseRecipe(Settings):
    task: TaskName
    seed: int = Field(default=0, ge=0, lt=2**32)
    epochs: PositiveInt = 20
    #: The number of images sampled per epoch; 0 for the size of the train split.
    epoch_pictures: NonNegativeInt = 0
    #: The total over all devices.
    batch_size: int = Field(default=64, ge=2)
    #: Epochs without a lower validation loss before a phase ends at its best weights; 0 disables.
    early_stopping: NonNegativeInt = 0
    pretrained: bool = True
    #: The model to initialise from. A shipped family resolves to its model with this backbone.
    start_from: str = ""
    #: "auto" is mixed precision wherever the hardware has it.
    precision: Literal["auto", "float32"] = "auto"
    storage: Storage = "float32"
    preprocessing: Preprocessing
    optimizer: Optimizer = Optimizer()

    @property
    def restart_epoch(self) -> int:
        """The epoch at which the schedule restarts, at half the learning rate."""
        return self.epochs

    @property
    def phase_ends(self) -> list[int]:
        return [self.epochs]

    def get_phase_index(self, epoch: int) -> int:
        """Return the index of the curriculum phase that contains ``epoch``."""
        return bisect_right(self.phase_ends, epoch)

    def read_data(self, source: Path, allow_missing: bool, ignore: Collection[str]) -> Dataset:
        """Read the recipe's dataset from ``source``."""
        return read_dataset(source, self.task, allow_missing=allow_missing, ignore=ignore)

    def assign_splits(self, dataset: Dataset) -> Dataset:
        """Return ``dataset`` with the splits that the run uses."""
        return dataset

    def calibrate_model(self, model: AnyModel, dataset: Dataset) -> AnyModel:
        """Calibrate ``model`` on ``dataset``, if the task has calibration."""
        return model


class MultiSourceRecipe(BaseRecipe):
    """Base of attribute and age recipes: calibration, optional sources and an optional teacher."""

    calibration: CalibrationPlan = CalibrationPlan()
    #: Multiple training datasets, instead of a single one.
    sources: tuple[Source, ...] = ()
    #: Prompts by attribute name. If set, the teacher pseudo-labels what the sources do not label.
    teacher: dict[str, TeacherAttribute] = Field(default_factory=dict)
    #: ``AttributeSpec`` fields by attribute name. Known names have defaults.
    attributes: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_sources(self) -> Self:
        if self.teacher and not self.sources:
            raise ValueError("teacher requires sources, which is empty")
        for index, source in enumerate(self.sources):
            if source.rates_from not in ("", *(other.path for other in self.sources[:index])):
                raise ValueError(f"rates_from={source.rates_from!r} names no earlier source")
        return self

    @property
    def outputs(self) -> list[str]:
        """The output names that the teacher or the sources label, with visibility outputs last.

        Empty if the first source has no label rules: the model then uses that source's names.
        """
        if self.sources and self.sources[0].labels is None:
            return []
        labelled = (name for source in self.sources for name in source.labels or ())
        names = dict.fromkeys([*self.teacher, *labelled])
        attributes = [name for name in names if name not in VISIBILITY_OUTPUTS]
        if len(attributes) < len(names):
            return [*attributes, *VISIBILITY_OUTPUTS]
        return attributes

    def resolve_specs(self, dataset: Dataset) -> dict[str, AttributeSpec]:
        """Return each attribute's spec. The recipe overrides ``dataset``, then the defaults."""
        if unknown_names := self.attributes.keys() - dataset.attributes:
            raise RecipeError(
                f"[attributes] names {min(unknown_names)!r}, which the data set lacks. "
                f"Use any of: {', '.join(dataset.attributes)}."
            )
        try:
            return {
                name: AttributeSpec.model_validate(
                    dict(default) | dataset.specs.get(name, {}) | self.attributes.get(name, {})
                )
                for name, default in get_default_specs(dataset.attributes).items()
            }
        except ValidationError as error:
            raise RecipeError(f"Invalid attribute spec: {summarise_error(error)}.") from error

    @override
    def read_data(self, source: Path, allow_missing: bool, ignore: Collection[str]) -> Dataset:
        if self.sources:
            return read_sources(source, self.sources, self.outputs, allow_missing)
        return super().read_data(source, allow_missing, ignore)

    @override
    def calibrate_model(self, model: AnyModel, dataset: Dataset) -> AnyModel:
        plan = self.calibration
        return calibrate(model.require_attributes(), dataset, plan.split, plan.rule, plan.platt)


class AttributeRecipe(MultiSourceRecipe):
    task: Literal["attributes"] = "attributes"
    #: How many of the backbone's first stages keep their pretrained weights.
    frozen_stages: int = Field(default=0, ge=0)
    #: An image of a person with n images is sampled with weight n ** -person_balance.
    person_balance: UnitInterval = 0.0
    #: The final fraction of the epochs, which sample every image once instead.
    even_share: float = Field(default=0.0, ge=0, lt=0.5)
    #: Train on the validation images too, as published benchmark results do.
    train_on_validation: bool = False
    architecture: TrainableArchitecture = Architecture()
    augmentation: Augmentation = Augmentation()
    loss: Loss = Loss()
    distillation: Distillation = Distillation()
    #: An image with an attribute of a lower rate r is sampled sqrt(rare_rate / r) times as often.
    rare_rate: UnitInterval = 0.0
    #: The input scale in equal parts of the run. Smaller images make early epochs cheaper.
    input_scales: tuple[Annotated[float, Field(gt=0, le=1)], ...] = Field(
        default=(1,), min_length=1
    )

    @model_validator(mode="after")
    def _validate_held_out_split(self) -> Self:
        uses_validation_loss = self.early_stopping or self.optimizer.schedule == "plateau"
        if self.train_on_validation and (
            uses_validation_loss or self.calibration.split == "validation"
        ):
            raise ValueError(
                "train_on_validation=true leaves no held-out images for early_stopping, "
                "optimizer.schedule=plateau or calibration.split=validation"
            )
        return self

    @override
    def assign_splits(self, dataset: Dataset) -> Dataset:
        if not self.train_on_validation:
            return dataset
        rows = np.flatnonzero(dataset.splits == "validation")
        extended = dataset.select_rows(np.concatenate([np.arange(len(dataset)), rows]))
        return replace(extended, splits=np.append(dataset.splits, ["train"] * len(rows)))

    def get_input_scale(self, epoch: int) -> float:
        """Return the input scale for ``epoch``. The last epoch always uses the last scale."""
        return self.input_scales[
            -1 - (self.epochs - 1 - epoch) * len(self.input_scales) // self.epochs
        ]

    @property
    @override
    def restart_epoch(self) -> int:
        return self.epochs - round(self.even_share * self.epochs)


class _UncroppedRecipe(BaseRecipe):
    @model_validator(mode="after")
    def _validate_no_crop(self) -> Self:
        if self.preprocessing.crop != 1:
            raise ValueError(
                f"preprocessing.crop={self.preprocessing.crop} is supported only by attribute "
                "models, expected 1"
            )
        return self


class AgeRecipe(_UncroppedRecipe, MultiSourceRecipe):
    task: Literal["age"] = "age"
    #: The simulated distances in metres. The first class also contains undegraded faces.
    distances: tuple[PositiveFloat, ...] = Field(default=(2, 4, 6, 8, 10), min_length=1)
    #: The relative sampling weight of each distance; uniform if empty.
    distance_shares: tuple[PositiveFloat, ...] = ()
    #: A face whose gender and age bin has n faces is sampled with weight n ** -oversampling.
    oversampling: UnitInterval = 0.0
    architecture: AgeArchitecture = AgeArchitecture()
    stages: FacePreprocessingPlan = FacePreprocessingPlan()
    curriculum: Curriculum = Curriculum()
    augmentation: FaceAugmentation = FaceAugmentation()
    loss: AgeLoss = AgeLoss()
    calibration: CalibrationPlan = CalibrationPlan(rule="0.5")

    @field_validator("distances")
    @classmethod
    def _sort_distances(cls, distances: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted(set(distances)))

    @model_validator(mode="after")
    def _validate_distance_shares(self) -> Self:
        if len(self.distance_shares) not in (0, len(self.distances)):
            raise ValueError(
                f"distance_shares has {len(self.distance_shares)} values, expected one for each "
                f"of the {len(self.distances)} distances"
            )
        return self

    @property
    @override
    def phase_ends(self) -> list[int]:
        """The epoch at which each phase ends. With too few epochs, early phases are empty."""
        *cumulative_weights, total = accumulate(self.curriculum.shares)
        return [
            min(round(self.epochs * cumulative / total), self.epochs - 1)
            for cumulative in cumulative_weights
        ] + [self.epochs]


class SegmenterRecipe(_UncroppedRecipe):
    task: Literal["segmentation"] = "segmentation"
    #: An image from a source with n images is sampled with weight n ** -source_balance.
    source_balance: UnitInterval = 0.5
    #: The probability that a face is cropped tightly, and possibly degraded by simulated distance.
    close_up: UnitInterval = 0.35
    architecture: SegmenterArchitecture = SegmenterArchitecture()
    augmentation: Warp = Warp()


type Recipe = AttributeRecipe | AgeRecipe | SegmenterRecipe

RECIPE_TYPES: dict[str, type[AttributeRecipe] | type[AgeRecipe] | type[SegmenterRecipe]] = {
    "attributes": AttributeRecipe,
    "age": AgeRecipe,
    "segmentation": SegmenterRecipe,
}
