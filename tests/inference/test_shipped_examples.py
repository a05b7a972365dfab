"""What the shipped models predict for the example images, which none of them learned from."""

import pytest
from helpers import ASSETS, PORTRAIT

import softbio
from softbio.models.catalog import AGE_MODEL, PEOPLE


def predict_first_subject(path, model_name):
    return softbio.analyze(path, model_name)[0].results[model_name]


@pytest.mark.parametrize("name", PEOPLE.models)
def test_people_models_predict_adult_woman_for_portrait(name):
    attributes = predict_first_subject(PORTRAIT, name).attributes
    assert attributes["male"].visible
    assert not attributes["male"].present
    assert not attributes["child"].present


@pytest.mark.parametrize("name", PEOPLE.models)
def test_people_models_detect_hard_hat(name):
    attributes = predict_first_subject(ASSETS / "worker.jpg", name).attributes
    assert (attributes["helmet"].verdict, attributes["hat"].verdict) == ("yes", "no")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            "celeba-resnet18", marks=pytest.mark.xfail(strict=True, reason="it gives male 0.56")
        ),
        "celeba-resnet34",
        AGE_MODEL,
    ],
)
def test_face_models_predict_adult_woman_for_portrait(name):
    result = predict_first_subject(PORTRAIT, name)
    assert result.attributes["Male"].probability < 0.5
    assert result.age is None or result.age.low >= 18
