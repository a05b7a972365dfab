"""The model card's line on how training influenced the heatmaps."""

import pytest
from helpers import ROOT

from softbio.models.model_io import read_config
from softbio.reporting.attributes import describe_heatmap_training


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ({}, "trained elsewhere"),
        ({"augmentation": {"splice": [0, 0, 0]}, "loss": {"localisation": 0}}, "did not steer"),
        ({"augmentation": {"splice": [0, 0.2, 0]}}, "through splicing"),
        ({"loss": {"localisation": 0.02}}, "through a zone loss"),
        ({"loss": {"outside_part": 0.1}}, "through a penalty on heat outside"),
        ({"teacher": {"hat": {}}}, "through a teacher network's labels."),
        (
            {"teacher": {"hat": {}}, "distillation": {"model": "people-siglip2"}},
            "through copying a teacher network's answers.",
        ),
    ],
)
def test_heatmap_line_follows_recipe(recipe, expected):
    config = read_config(ROOT / "weights/peta-resnet18")
    origin = "public" if recipe else "imported"
    config = config.model_copy(update={"recipe": recipe, "origin": origin, "teacher": "siglip"})
    assert expected in describe_heatmap_training(config)
