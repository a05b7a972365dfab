"""Derive the display titles of two compared models from their architectures."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from softbio.inference.model import Model
from softbio.models.config import ModelConfig

# The architectures whose name ends in their layer count.
_LAYER_COUNT_PATTERN = re.compile(r"(resnet|densenet|vgg)(\d+)")
_DISPLAY_NAMES = {"resnet": "ResNet", "densenet": "DenseNet", "vgg": "VGG", "siglip2": "SigLIP 2"}


class ModelTitle(NamedTuple):
    #: A card's heading, such as "Shallow: ResNet18".
    heading: str
    #: The word before "network" in a sentence, such as "shallow". It is unique within a pair.
    role: str


def format_architecture(name: str, config: ModelConfig) -> str:
    """Return the display name of the architecture in ``config``, or ``name`` if it has none."""
    if match := _LAYER_COUNT_PATTERN.fullmatch(_get_family(config)):
        return _DISPLAY_NAMES[match[1]] + match[2]
    return _DISPLAY_NAMES.get(_get_family(config), name)


def create_titles(models: Sequence[Model]) -> list[ModelTitle]:
    """Title two ``models``. Only two depths of one architecture are called shallow and deep."""
    architectures = [format_architecture(model.name, model.config) for model in models]
    if architectures[0] == architectures[1]:
        roles = ["first", "second"]
    else:
        first, second = (
            _LAYER_COUNT_PATTERN.fullmatch(_get_family(model.config)) for model in models
        )
        if not (first and second and first[1] == second[1]):
            return [ModelTitle(architecture, architecture) for architecture in architectures]
        roles = ["shallow", "deep"] if int(first[2]) < int(second[2]) else ["deep", "shallow"]
    return [
        ModelTitle(f"{role.title()}: {architecture}", role)
        for role, architecture in zip(roles, architectures, strict=True)
    ]


def _get_family(config: ModelConfig) -> str:
    return str(getattr(getattr(config, "architecture", None), "family", ""))
