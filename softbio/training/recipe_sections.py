"""The sections of a recipe."""

from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from softbio.data.sources import Names
from softbio.errors import SoftbioError
from softbio.models.calibration import CalibrationSplit, parse_rule
from softbio.models.catalog import SEGMENTER
from softbio.sensitive import find_sensitive_topic
from softbio.settings import Settings, UnitInterval


class Optimizer(Settings):
    name: Literal["adamw", "adam", "sgd"] = "adamw"
    learning_rate: PositiveFloat = 1.5e-3
    weight_decay: float = Field(default=0.05, ge=0)
    #: SGD's Nesterov momentum.
    momentum: float = Field(default=0.9, gt=0, lt=1)
    schedule: Literal["cosine", "steps", "plateau"] = "cosine"
    #: The fraction of all steps over which the learning rate rises from zero.
    warmup: UnitInterval = 0.05
    #: With the "steps" schedule, the rate drops tenfold after each of these epochs.
    drops: tuple[PositiveInt, ...] = ()
    #: With "plateau", the rate halves after this many epochs without a lower validation loss.
    patience: PositiveInt = 2


class Warp(Settings):
    """Each value is a maximum. The change per image is sampled uniformly."""

    flip: bool = True
    scale: float = Field(default=0.1, ge=0, lt=1)
    aspect: float = Field(default=0.0, ge=0, lt=1)
    shift: UnitInterval = 0.04
    rotation: float = Field(default=0.0, ge=0, le=180)
    colour: UnitInterval = 0.2
    #: The fill outside the image: the mean colour, the edge pixels, or a reflection.
    padding: Literal["zeros", "border", "reflection"] = "zeros"


class Augmentation(Warp):
    #: The maximum fraction of the width that is masked at the sides.
    narrow: UnitInterval = 0.0
    #: The probabilities of splicing in another person below the neck, the waist and the ankles.
    splice: tuple[UnitInterval, UnitInterval, UnitInterval] = (0.0, 0.0, 0.0)
    #: The probability that an upright person is truncated between the shoulders and the shins.
    truncate: UnitInterval = 0.0
    #: The probability that an upright person is replaced by a background corner, as a negative.
    background: UnitInterval = 0.0
    #: The probabilities of greyscale, of low light with noise, and of low resolution.
    grey: UnitInterval = 0.0
    dark: UnitInterval = 0.0
    blur: UnitInterval = 0.0
    #: The attributes whose labels stay valid for a transplanted face. See ``Source.transplant``.
    transplanted: Names = ()


class FaceAugmentation(Settings):
    flip: bool = True
    scale: float = Field(default=0.08, ge=0, lt=1)
    shift: UnitInterval = 0.04
    rotation: float = Field(default=10.0, ge=0, le=180)
    brightness: UnitInterval = 0.2
    colour: float = Field(default=0.2, ge=0, le=0.5)
    #: The probability that a rectangle occludes part of the face.
    occlusion: UnitInterval = 0.25
    #: Motion blur probability and maximum noise sigma at 7 m and beyond; scaled down when nearer.
    motion_blur: UnitInterval = 0.2
    noise: NonNegativeFloat = 6.0
    #: The probabilities of a synthetic mask, scarf or sunglasses, and of simulated yaw.
    covering: UnitInterval = 0.0
    turn: UnitInterval = 0.0
    grey: UnitInterval = 0.0
    dark: UnitInterval = 0.0
    #: The probability that a patch of another face is pasted in. Each region has a separate loss.
    cutmix: UnitInterval = 0.0
    #: The fraction of the nearest distance class that is undegraded, to match uploaded images.
    undegraded: UnitInterval = 0.5


class AgeLoss(Settings):
    gender: NonNegativeFloat = 0.3
    age: NonNegativeFloat = 0.4
    #: Divided equally among a manifest's category heads.
    categories: NonNegativeFloat = 0.3
    distance: NonNegativeFloat = 0.1
    #: The cross-entropy of the distribution over years, for a network that has one.
    distribution: NonNegativeFloat = 0.3
    #: -log of that distribution's probability inside a labelled age band, or above ``youngest``.
    band: NonNegativeFloat = 0.5
    #: The gender loss per heatmap cell, against the face whose pixels the cell covers.
    cells: NonNegativeFloat = 0.0
    age_error: Literal["squared", "absolute"] = "squared"
    #: Balance the classes of gender and of each category head.
    class_weights: bool = True


class Curriculum(Settings):
    """Each phase adds distances, and may unfreeze blocks."""

    order: Literal["progressive", "reversed", "mixed", "sharp"] = "progressive"
    #: The relative number of epochs in each phase.
    shares: tuple[PositiveFloat, ...] = Field(default=(1, 1, 1, 1), min_length=1)
    #: For each phase, how many of the backbone's first blocks keep their weights.
    frozen_blocks: tuple[NonNegativeInt, ...] = (5, 4, 3, 2)

    @model_validator(mode="after")
    def _validate_frozen_blocks(self) -> Self:
        descending = tuple(sorted(self.frozen_blocks, reverse=True))
        if len(self.frozen_blocks) != len(self.shares) or self.frozen_blocks != descending:
            raise ValueError(
                f"frozen_blocks={list(self.frozen_blocks)} must be non-increasing and have "
                f"{len(self.shares)} values, one for each of shares"
            )
        return self


class FacePreprocessingPlan(Settings):
    equalise: bool = True
    #: The background segmenter's name or directory. "" disables the blur.
    background_blur: str = SEGMENTER


class Loss(Settings):
    sample_weights: Literal["none", "deepmar"] = "none"
    sigma: PositiveFloat = 1.0
    #: Targets move from 0 and 1 toward each other by half of this.
    label_smoothing: UnitInterval = 0.0
    #: Relative weights by attribute name; the others get 1.
    attribute_weights: dict[str, PositiveFloat] = Field(default_factory=dict)
    #: For bodies, the weight of an L1 penalty on a heatmap outside the attribute's body parts.
    outside_part: NonNegativeFloat = 0.0
    #: For faces, the weight of the loss on heatmap mass outside an attribute's zone.
    localisation: NonNegativeFloat = 0.0
    #: The final fraction of the epochs, in which that loss spreads the heatmap over the zone.
    spread_share: UnitInterval = 0.0


class Distillation(Settings):
    """A SigLIP 2 model labels each augmented view, in place of the teacher's stored labels."""

    #: The model's name or directory. "" turns distillation off.
    model: str = ""
    #: The weights of the squared errors to its pooled embedding and to its tokens.
    embedding_weight: NonNegativeFloat = 0.0
    token_weight: NonNegativeFloat = 0.0
    #: The probability that a non-upright image is truncated. Its dataset labels are dropped.
    truncate: UnitInterval = 0.0
    #: The probability that a rectangle of another image is pasted in. Dataset labels are dropped.
    cutmix: UnitInterval = 0.0


class TeacherAttribute(Settings):
    """The teacher's prompts for one attribute."""

    prompts: Names = Field(min_length=1)
    #: Negative prompts. A colour is contrasted with the other colours of its slot.
    against: Names = ("a photo of a person",)
    #: Overrides a source's nonzero ``words_share``. With 1, every source uses only the prompts.
    words_share: UnitInterval | None = None

    @field_validator("prompts", "against")
    @classmethod
    def _reject_sensitive_prompts(cls, prompts: tuple[str, ...]) -> tuple[str, ...]:
        for prompt in prompts:
            if topic := find_sensitive_topic(prompt):
                raise ValueError(f"prompt {prompt!r} is about {topic}, which softbio never learns")
        return prompts


class CalibrationPlan(Settings):
    rule: str = "f1"
    split: CalibrationSplit = "validation"
    platt: bool = True

    @field_validator("rule")
    @classmethod
    def _validate_rule(cls, rule: str) -> str:
        try:
            return parse_rule(rule)
        except SoftbioError as error:
            raise ValueError(str(error).rstrip(".")) from error
