"""Attribute metadata: the label, the body parts and the role in a description."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

from pydantic import BeforeValidator, Field, PlainSerializer, field_validator

from softbio.settings import Settings


class Part(IntEnum):
    """Parts of a body, from the top down."""

    HEAD = 0
    TORSO = 1
    LEGS = 2
    FEET = 3


#: The boundaries between parts, as fractions of a pedestrian crop's height.
PART_BOUNDARIES = (0.22, 0.52, 0.82)

#: The group of the attributes that error rates are broken down by.
PERCEIVED_GROUP = "Age and gender, as perceived"

#: The names of the outputs that predict whether a person, and then each part, is visible.
PERSON = "person"
VISIBILITY_OUTPUTS = (PERSON, *(f"{part.name.lower()}_in_view" for part in Part))


def _parse_part(value: object) -> object:
    if not isinstance(value, str):
        return value
    if (name := value.strip().upper()) not in Part.__members__:
        raise ValueError(f"{value!r} is not a part of the body. Use head, torso, legs or feet")
    return Part[name]


NamedPart = Annotated[
    Part, BeforeValidator(_parse_part), PlainSerializer(lambda part: part.name.lower())
]


@dataclass(frozen=True)
class Zone:
    """The region where a heatmap should peak, as fractions of the crop.

    It is used to score heatmaps, and never modifies one.
    """

    top: float
    bottom: float
    left: float = 0.0
    right: float = 1.0


class AttributeSpec(Settings):
    """The metadata of one attribute. A model's config stores one per attribute."""

    label: str = Field(min_length=1)
    #: The label of the negative class, if that means more than the attribute's absence.
    opposite: str = ""
    group: str = "Other"
    #: The body parts that the attribute is predicted from. The default, all parts, means unknown.
    parts: tuple[NamedPart, ...] = Field(default=tuple(Part), min_length=1)
    #: The part that must be in view, if that is not the lowest of ``parts``.
    needs: NamedPart | None = None
    zone: Zone | None = None
    #: Whether it judges appearance. Only ``Model.predict`` and ``evaluate`` return those.
    judgement: bool = False
    #: Whether a description may name it. Gender, age and absences never appear in one.
    described: bool = True
    #: False if a model could not learn it. Descriptions and the page's default lists then omit it.
    shown_by_default: bool = True
    #: The slots that it occupies, such as "top". A description names one attribute per slot.
    slots: tuple[str, ...] = ()
    #: If set, the attribute states that the item in its slot has this colour.
    colour: str = ""

    @field_validator("parts")
    @classmethod
    def _sort_parts(cls, parts: tuple[Part, ...]) -> tuple[Part, ...]:
        return tuple(sorted(set(parts)))

    @property
    def required_part(self) -> Part:
        """The part that must be in view: the lowest, or the torso if its parts are unknown."""
        if self.needs is not None:
            return self.needs
        return Part.TORSO if self.parts == tuple(Part) else self.parts[-1]
