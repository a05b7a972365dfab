"""A result describes the image and the network that the caller passed."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CROP, PORTRAIT, make_prediction
from PIL import Image

import softbio
from softbio.explain.comparison import Comparison
from softbio.imaging.read import read_image
from softbio.inference.description import describe_attributes
from softbio.inference.overlay import compute_opacity
from softbio.inference.pooling import Timeline
from softbio.inference.predictions import Attributes

MODEL_NAME = "peta-resnet18"


@pytest.fixture(scope="module")
def model():
    return softbio.load(MODEL_NAME)


@pytest.fixture(scope="module")
def result(model):
    return model.predict(CROP)


@pytest.mark.parametrize("method", ["predict_batch", "iter_predictions", "compute_logits"])
def test_generator_may_reuse_one_buffer(model, method):
    frames = [read_image(CROP), 255 - read_image(CROP)]

    def generate_frames():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            yield buffer

    actual = [
        getattr(output, "logits", output) for output in getattr(model, method)(generate_frames())
    ]
    np.testing.assert_allclose(actual, model.compute_logits(frames), atol=1e-3)


def test_result_crop_does_not_share_caller_memory(model):
    pixels = read_image(CROP)
    (subject,) = softbio.analyze(pixels, model, framing="crop")
    for result in (model.predict(pixels), subject.results[MODEL_NAME]):
        assert not np.shares_memory(result.crop, pixels)


def test_predict_batch_bounds_forward_pass_size():
    model = softbio.wrap(
        torch.nn.Sequential(torch.nn.Conv2d(3, 1, 8, 8), torch.nn.Flatten(), torch.nn.Linear(4, 1)),
        ["hat"],
        (16, 16),
    )
    batch_sizes = []
    model.cam_layer.register_forward_hook(lambda _, __, output: batch_sizes.append(len(output)))
    assert len(model.predict_batch(np.zeros((40, 16, 16, 3), np.uint8))) == 40
    assert batch_sizes == [16, 16, 8]
    with pytest.raises(softbio.SoftbioError, match="batch_size is 0"):
        model.predict_batch([CROP], batch_size=0)


@pytest.mark.parametrize(
    "crops",
    [CROP, str(CROP), Image.new("RGB", (32, 32)), np.zeros((32, 32, 3), np.uint8)],
    ids=["path", "str", "pil", "array"],
)
def test_predict_batch_rejects_single_image(model, crops):
    with pytest.raises(softbio.PictureError, match="expected an iterable of images"):
        model.predict_batch(crops)


@pytest.mark.parametrize("name", [MODEL_NAME, "utkface-efficientnet-b3", "person-deeplabv3plus"])
def test_predict_ignores_autocast(name):
    model = softbio.load(name, device="cpu")
    with torch.autocast("cpu"):
        actual = model.predict(CROP)
        assert torch.is_autocast_enabled("cpu")
    expected = model.predict(CROP)
    np.testing.assert_array_equal(
        *(getattr(output, "logits", output) for output in (actual, expected))
    )


def test_analyze_ignores_autocast():
    with torch.autocast("cpu"):
        (actual,) = softbio.analyze(PORTRAIT, "celeba-resnet18")
    (expected,) = softbio.analyze(PORTRAIT, "celeba-resnet18")
    assert actual.to_dict() == expected.to_dict()


def test_attribute_truth_value_is_present(result):
    hat = replace(result.attributes["Hat"], threshold=0.5)
    assert replace(hat, probability=0.9)
    assert not replace(hat, probability=0.1)
    assert not replace(hat, probability=0.9, hidden="out of view")


def test_absent_attribute_keeps_overlay_opacity_and_caption(result):
    absent = min(result.attributes.values(), key=lambda attribute: attribute.probability)
    assert compute_opacity(result, absent.name) == absent.probability**0.5
    assert softbio.figure(result, absent.name).rows[0][1].caption == f"{absent.label}\nno, <1%"


def test_get_and_contains_agree_with_indexing(result):
    for text in ("hairLong", "Long hair", "LONG_HAIR"):
        assert text in result.attributes
        assert text in result.heatmaps
        assert result.attributes.get(text) is result.attributes["hairLong"]
    for key in ("wings", None):
        assert key not in result.attributes
        assert key not in result.heatmaps
        assert result.attributes.get(key, 7) == 7


def test_comparison_matches_exact_names(result):
    renamed = result.select_and_rename({"hairLong": "long_hair"})
    with pytest.raises(softbio.ModelError, match="share no attribute"):
        Comparison([renamed, result])


def test_figure_uses_the_edited_network():
    model = softbio.load(MODEL_NAME)
    stale_result = model.predict(CROP)
    with torch.no_grad():
        for parameter in list(model.network.parameters())[-2:]:  # The linear head.
            parameter.neg_()
    result = model.predict(CROP)

    def draw_panel(source, **options):
        return softbio.figure(source, "hairLong", **options).rows[0][1].pixels.astype(int)

    # HiResCAM equals Grad-CAM at the last stage of a linear head.
    expected = draw_panel(result)
    assert np.abs(draw_panel(result, method="HiResCAM") - expected).max() <= 8
    unpickled = pickle.loads(pickle.dumps(result))
    assert np.abs(draw_panel(unpickled, method="HiResCAM", models=model) - expected).max() <= 8
    for source in (stale_result, unpickled):
        with pytest.raises(softbio.ModelError, match="no longer gives this result's logits"):
            draw_panel(source, method="HiResCAM")


def test_pooled_heatmaps_match_downscaled_crop(model):
    result = model.predict(Image.open(CROP).resize((300, 600)))
    timeline = Timeline(result)
    timeline.add_frame(0, result, 1, 600)
    pooled = timeline.pool_results()
    assert pooled.heatmaps["hairLong"].shape == pooled.crop.shape[:2] == (320, 160)


def test_description_marks_untested_colour_below_its_threshold():
    colour = make_prediction("top_red", 0.6, threshold=0.8, untested=True)
    assert describe_attributes([Attributes(top_red=colour)]) == "Red top (untested)"
