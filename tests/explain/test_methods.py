"""CAM methods, negated scores and heatmap checks."""

from dataclasses import replace

import numpy as np
import pytest
import pytorch_grad_cam
from helpers import make_prediction
from PIL import Image

import softbio
from softbio.data import read_dataset
from softbio.explain import checks
from softbio.explain.context import measure_context
from softbio.explain.methods import LAYERS, POSITIVE_ONLY_METHODS, CamOptions, compute_cam
from softbio.models.cam_methods import CAM_CLASSES
from softbio.models.gradcam import Heatmaps
from softbio.ui.compare.overlay_panel import OverlayPanel

HAT = "accessoryHat"


@pytest.fixture(scope="module")
def model_and_result(trained_directory, toy_data):
    """The toy network, and its result for a toy person with a hat."""
    model, table = softbio.load(trained_directory, device="cpu"), read_dataset(toy_data)
    path = table.paths[np.flatnonzero(table.labels[:, 0])[0]]
    return model, model.predict(Image.open(path).resize((32, 64)))


@pytest.mark.parametrize("against", [False, True])
@pytest.mark.parametrize("layer", LAYERS[:2])
@pytest.mark.parametrize("method", CAM_CLASSES)
def test_cam_matches_pytorch_grad_cam(model_and_result, method, layer, against):
    model, result = model_and_result
    if against and method in POSITIVE_ONLY_METHODS:
        with pytest.raises(softbio.SoftbioError, match="cannot show evidence against"):
            CamOptions(method, layer, against)
        return
    progress = []
    actual = compute_cam(
        CamOptions(method, layer, against), model, result, HAT, progress.append
    ).heatmaps[HAT]
    assert not any(module._forward_hooks for module in model.network.modules())
    module = model.cam_layer if layer == LAYERS[0] else model.network.backbone.layer3
    with getattr(pytorch_grad_cam, CAM_CLASSES[method])(model.network, [module]) as reference:
        expected = reference(
            model.preprocess(result.crop)[None], [lambda y: -y[0] if against else y[0]]
        )
    np.testing.assert_allclose(actual, expected[0], atol=2e-3)
    if method == "Score-CAM":
        assert progress == sorted(progress)
        assert progress[0] < 0.1 < progress[-1] == 1


def test_cam_options_reject_unknown_method():
    with pytest.raises(softbio.SoftbioError, match="method is '__class__', expected one of"):
        CamOptions("__class__")


def test_occluding_hot_region_lowers_probability(model_and_result):
    model, result = model_and_result
    context = measure_context(model, result.crop, HAT, result.heatmaps[HAT])
    assert context.without_region < result.attributes[HAT].probability - 0.2


@pytest.mark.parametrize(
    ("row", "probability", "expected"),
    [(0, 0.9, None), (7, 0.9, "at the height of the feet"), (7, 0.1, None)],
)
def test_misplaced_peak_is_reported_only_for_positives(
    model_and_result, row, probability, expected
):
    model, result = model_and_result
    cam = np.zeros((8, 4), np.float32)
    cam[row, 2] = 1
    attributes = {HAT: make_prediction(HAT, probability)}
    heatmaps = Heatmaps({HAT: cam}, model.config.preprocessing, (64, 32))
    assert (
        checks.describe_misplaced_peak(
            model, replace(result, heatmaps=heatmaps, attributes=attributes), HAT
        )
        == expected
    )


@pytest.mark.parametrize(
    ("method", "expected_text"), [("Grad-CAM", "context"), ("Score-CAM", "doing")]
)
def test_misplaced_peak_note_depends_on_cam_method(model_and_result, method, expected_text):
    model, result = model_and_result
    feet_cam = np.eye(8, 4, -7, np.float32)
    result = replace(
        result,
        heatmaps=Heatmaps({HAT: feet_cam}, model.config.preprocessing, (64, 32)),
        attributes={HAT: make_prediction(HAT, 0.9)},
    )
    assert (
        OverlayPanel([model] * 2, [result] * 2, HAT, CamOptions(method))
        .render_html()
        .count(expected_text)
        == 2
    )
