import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CROP, make_prediction
from PIL import Image
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

import softbio
from softbio.inference.overlay import draw_overlay, draw_overlay_difference, resize_crop
from softbio.models.catalog import SEGMENTER, SHIPPED_MODELS
from softbio.models.fusion import Runner, fuse_conv_bn
from softbio.models.network import Architecture, AttributeNetwork


def assert_equals_reference(model):
    preprocessing, names = model.config.preprocessing, model.heatmap_names
    crop = Image.open(CROP).resize((preprocessing.width, preprocessing.height))
    result = model.predict(crop)
    batch = model.preprocess(crop)[None].repeat(len(names), 1, 1, 1)
    with GradCAM(model.network, [model.cam_layer]) as reference:
        expected = reference(batch, [ClassifierOutputTarget(index) for index in range(len(names))])
    assert expected.max() > 0.99
    np.testing.assert_allclose([result.heatmaps[name] for name in names], expected, atol=1e-3)
    np.testing.assert_allclose(result.logits, model.network(batch[:1])[0].detach(), atol=1e-4)


@pytest.mark.parametrize("name", [name for name in SHIPPED_MODELS if name != SEGMENTER])
def test_shipped_heatmaps_equal_pytorch_grad_cam(name):
    assert_equals_reference(softbio.load(name, device="cpu"))


@pytest.mark.parametrize(
    ("backbone", "last_stride", "head"),
    [
        ("resnet18", 2, "dense"),
        ("resnet50", 1, "linear"),
        ("convnext_atto", 2, "linear"),
        ("mobilenetv2_050", 1, "dense"),
        ("test_vit", 2, "linear"),
        ("swin_tiny_patch4_window7_224", 2, "linear"),
    ],
)
def test_other_networks_equal_pytorch_grad_cam(trained_directory, backbone, last_stride, head):
    torch.manual_seed(0)
    architecture = Architecture(backbone=backbone, last_stride=last_stride, head=head)
    network = AttributeNetwork(architecture, 3, (64, 32))
    # Estimate batch norm's statistics: with the defaults, the features vanish.
    for _ in range(20):
        network(torch.randn(2, 3, 64, 32))
    assert_equals_reference(
        replace(softbio.load(trained_directory, device="cpu"), runner=Runner(network.eval()))
    )
    assert 0 < len(network.get_early_layers(1)) < len(network.get_early_layers(9))


def test_heatmaps_match_crop_shape_with_one_forward_pass():
    model, passes = softbio.load("peta-resnet18"), []
    model.cam_layer.register_forward_hook(lambda *_: passes.append(1))
    result = model.predict(Image.open(CROP).resize((91, 133)))
    assert len(result.heatmaps) == 35
    for heatmap in result.heatmaps.values():
        assert (heatmap.shape, heatmap.dtype) == ((133, 91), np.float32)
        assert heatmap.min() >= 0
        assert heatmap.max() in (0, 1)
    assert passes == [1]
    for mapping in (result.heatmaps, result.attributes):
        with pytest.raises(softbio.SoftbioError, match="hairLong"):
            mapping["longest hair"]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("name", ["peta-resnet18", "utkface-efficientnet-b3"])
def test_shipped_networks_can_be_packed(name):
    network, batch = softbio.load(name, device="cpu").network, torch.randn(2, 3, 96, 64)
    clone = fuse_conv_bn(network, lambda module: module.forward_features(batch), pack=True)
    assert not any(type(module) is torch.nn.Conv2d for module in clone.modules())


def test_fusion_is_skipped_if_outputs_change():
    class NormFirst(torch.nn.Sequential):
        def forward(self, batch):
            return self[0](self[1](batch))

    network = NormFirst(torch.nn.Conv2d(3, 3, 3), torch.nn.BatchNorm2d(3)).eval()
    network[1].running_mean.fill_(1)
    assert fuse_conv_bn(network, lambda module: module(torch.ones(1, 3, 8, 8))) is None


def test_predictions_reflect_modified_weights(trained_directory):
    model = softbio.load(trained_directory, device="cpu")
    clone, before = model.with_thresholds("0.5"), model.predict(CROP).logits
    model.network.backbone.conv1[0].weight.data.normal_()  # Bypasses the version counter.
    assert not np.allclose(clone.predict(CROP).logits, before)
    assert_equals_reference(model)


@pytest.mark.parametrize("count", [1, 5])
def test_hooks_registered_after_prediction_are_called(trained_directory, count):
    model, calls = softbio.load(trained_directory, device="cpu"), []
    before = model.predict(CROP).logits
    model.network.backbone.layer1.register_forward_hook(lambda *_: calls.append(1))
    model.network.register_forward_hook(lambda _, __, logits: logits + 1)
    np.testing.assert_allclose(model.predict_batch([CROP] * count)[0].logits, before + 1, atol=1e-4)
    assert calls == [1]


def test_fused_network_runs_unless_original_is_hooked_or_changed(trained_directory, monkeypatch):
    model = softbio.load(trained_directory, device="cpu")
    network, calls = model.network, []
    forward = type(network).forward

    def record_call(*arguments, **options):
        calls.append(1)
        return forward(*arguments, **options)

    def is_fused():
        calls.clear()
        model.predict(CROP)
        return not calls

    monkeypatch.setattr(type(network), "forward", record_call)
    assert is_fused()
    with network.backbone.layer1.register_forward_pre_hook(lambda *_: None):
        assert not is_fused()
    assert is_fused()
    weight = network.backbone.conv1[0].weight.data
    weight.copy_(weight.flip(3))  # Preserves each filter's sum.
    assert not is_fused()
    weight.copy_(weight.flip(3))
    assert is_fused()
    network.backbone.conv1[0].padding = (0, 0)
    assert not is_fused()


def test_unfused_network_runs_without_onednn(trained_directory, monkeypatch):
    expected = softbio.load(trained_directory, device="cpu").predict(CROP).logits
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    actual = softbio.load(trained_directory, device="cpu").predict(CROP).logits
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_model_is_picklable_after_prediction(trained_directory):
    model = softbio.load(trained_directory, device="cpu")
    expected = model.predict(CROP).logits
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).predict(CROP).logits, expected)


def test_predict_is_thread_safe():
    model = softbio.load("peta-resnet18")
    crops = [Image.open(CROP).rotate(angle) for angle in range(0, 40, 5)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.predict, crops))
    for crop, result in zip(crops, results, strict=True):
        expected = model.predict(crop).heatmaps["hairLong"]
        np.testing.assert_allclose(result.heatmaps["hairLong"], expected, atol=1e-4)


def test_overlay_opacity_scales_with_heatmap_and_probability():
    result = softbio.load("peta-resnet18").predict(CROP)
    image = resize_crop(result, 480).astype(float)

    def compute_tint(probability):
        result.attributes["hairLong"] = make_prediction("hairLong", probability)
        return np.abs(draw_overlay(result, "hairLong") - image).sum(2)

    low_mask = result.heatmaps.resize_to("hairLong", *image.shape[:2]) < 0.05
    assert low_mask.any()
    assert not compute_tint(1)[low_mask].any()
    assert compute_tint(1).mean() > 3 * compute_tint(0.04).mean() > 0
    assert not np.ptp(draw_overlay_difference(result, result, "hairLong"), axis=2).any()


def test_model_loaded_in_inference_mode_predicts(trained_directory):
    expected = softbio.load(trained_directory).predict(CROP).logits
    with torch.inference_mode():
        logits = softbio.load(trained_directory).predict(CROP).logits
    np.testing.assert_allclose(logits, expected, atol=1e-4)
