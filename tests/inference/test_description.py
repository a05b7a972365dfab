import re

import pytest
from helpers import make_prediction
from hypothesis import given
from hypothesis import strategies as st

from softbio.inference.description import describe_attributes
from softbio.inference.predictions import Attributes
from softbio.training.recipe_file import read_recipe

NAMES = read_recipe("people").outputs[:-5]


def create_attributes(**probabilities):
    names = [*NAMES, *(name for name in probabilities if name not in NAMES)]
    return Attributes(
        (name, make_prediction(name, probabilities.get(name, 0.05))) for name in names
    )


@pytest.mark.parametrize(
    ("positive_names", "expected"),
    [
        (
            "top_red bottom_blue jeans long_hair backpack",
            "Red top, blue jeans, long hair, backpack",
        ),
        ("t_shirt top_white top_black bottom_grey", "Black and white T-shirt, grey legwear"),
        ("jacket t_shirt short_sleeves top_green", "Green jacket"),
        ("dress skirt top_pink bottom_pink hat", "Pink dress, hat"),
        ("male child Attractive is_woman age_over_60 carryingNothing", ""),
        ("hi_vis_vest", "Hi vis vest"),
    ],
)
def test_description_lists_confident_attributes(positive_names, expected):
    assert (
        describe_attributes([create_attributes(**dict.fromkeys(positive_names.split(), 0.9))])
        == expected
    )


def test_description_requires_confidence_visibility_and_agreement():
    attributes = create_attributes(hat=0.95, bag=0.55, scarf=0.99, jeans=0.9)
    attributes["jeans"] = make_prediction("jeans", 0.9, hidden="out of view")
    assert describe_attributes([attributes]) == "Hat, scarf"
    assert (
        describe_attributes(
            [attributes, create_attributes(hat=0.8, bag=0.55, scarf=0.45, jeans=0.9)]
        )
        == "Hat"
    )


def test_only_top_colour_uses_lower_threshold():
    assert (
        describe_attributes([create_attributes(top_red=0.6, top_pink=0.55, bottom_blue=0.45)])
        == "Red top"
    )


def test_description_marks_untested_attribute():
    attributes = create_attributes()
    attributes["helmet"] = make_prediction("helmet", 0.9, untested=True)
    assert describe_attributes([attributes]) == "Helmet (untested)"


@given(st.lists(st.floats(0, 1), min_size=len(NAMES), max_size=len(NAMES)))
def test_description_has_no_conflicting_attributes(probabilities):
    text = describe_attributes(
        [create_attributes(**dict(zip(NAMES, probabilities, strict=True)))]
    ).lower()
    for exclusive_pattern in (
        "jeans|trousers|shorts|skirt|dress|legwear",
        "shirt|sweater|jacket|coat|suit|dress|top",
        "jacket|coat|suit|short sleeves",
        "sneakers|boots|sandals|heels",
        "hat|helmet",
        "glasses",
    ):
        assert len(re.findall(exclusive_pattern, text)) <= 1, text
    assert not re.search("male|child", text)
