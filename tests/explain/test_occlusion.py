"""Occlusion, ``compute_heatmaps`` and ``evaluate_faithfulness``."""

import gc

import numpy as np
import pytest
import torch
from captum.attr import Occlusion
from helpers import CROP, ROOT
from torch import nn

import softbio
from softbio.data import read_dataset
from softbio.evaluation.faithfulness import BLOB, RANDOM, compute_probabilities
from softbio.explain import heatmap_metrics, methods
from softbio.explain.methods import SIGNED_METHODS, CamOptions, compute_cam
from softbio.imaging.read import read_image
from softbio.inference import occlusion
from softbio.inference.occlusion import DEFAULT_SETTINGS, OcclusionSettings
from softbio.models.cam_methods import METHODS

SIZE = (96, 48)
NAMES = ["hat", "boots"]


class PlantedNetwork(nn.Module):
    """Red in the top quarter raises the first logit and lowers the second. Nothing else counts."""

    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(3, 1, 4, stride=4, bias=False)
        self.features.weight.data = torch.tensor([1.0, -1, 0]).view(1, 3, 1, 1).repeat(1, 1, 4, 4)

    def forward(self, batch):
        score = self.features(batch)[:, 0, :6].relu().mean((1, 2)) / 2 - 2
        return torch.stack([score, -score], 1)


@pytest.fixture(scope="module")
def planted_model():
    return softbio.wrap(PlantedNetwork(), attributes=NAMES, size=SIZE)


@pytest.fixture(scope="module")
def planted_crop():
    crop = np.full((*SIZE, 3), (100, 110, 120), np.uint8)
    crop[4:16, 4:16] = (255, 0, 0)
    return crop


@pytest.fixture(scope="module")
def toy_model(trained_directory):
    return softbio.load(trained_directory, device="cpu")


@pytest.fixture
def float32_only(monkeypatch):
    monkeypatch.setattr(occlusion, "has_fast_bfloat16", lambda: False)


@pytest.mark.usefixtures("float32_only")
@pytest.mark.parametrize(
    "settings",
    [DEFAULT_SETTINGS, OcclusionSettings(32, 1, "mean"), OcclusionSettings(72, 3, "blur")],
)
def test_occlusion_equals_captum(settings):
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 4, 8, stride=8), nn.Tanh(), nn.Flatten(), nn.Linear(4 * 12 * 6, 2)
    )
    model, crop = softbio.wrap(module, attributes=NAMES, size=SIZE), read_image(CROP)
    assert_equals_captum(model, crop, settings)


@pytest.mark.usefixtures("float32_only")
def test_fused_occlusion_equals_captum(toy_model):
    assert_equals_captum(toy_model, read_image(CROP), OcclusionSettings(32, 2))


def assert_equals_captum(model, crop, settings):
    maps = occlusion.compute_occlusion_maps(model, crop, settings)
    baseline = occlusion.create_baseline(crop, settings.baseline, model.config.preprocessing)
    inputs = model.to_input([crop, baseline])
    stride = inputs.shape[2] // maps.shape[1]
    for column, cell_map in enumerate(maps):
        expected = Occlusion(model.runner.network).attribute(
            inputs[:1],
            sliding_window_shapes=(3, *[stride * settings.window_size] * 2),
            strides=(3, stride, stride),
            baselines=inputs[1:],
            target=column,
        )
        assert expected.abs().max() > 0.01
        actual = cell_map.repeat(stride, 0).repeat(stride, 1)
        np.testing.assert_allclose(actual, expected[0, 0].cpu(), atol=1e-4)


def test_bfloat16_occlusion_is_close_to_float32(toy_model, toy_data, monkeypatch):
    dataset, maps = read_dataset(toy_data), []
    crop = dataset.read_image(int(dataset.labels.sum(1).argmax()))
    for has_bfloat16 in (False, True):
        monkeypatch.setattr(occlusion, "has_fast_bfloat16", lambda value=has_bfloat16: value)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        maps.append(occlusion.compute_occlusion_maps(toy_model, crop))
    assert 0 < np.abs(maps[0] - maps[1]).max() < 0.05 * np.abs(maps[0]).max()


def test_occlusion_is_signed_and_locates_planted_cue(planted_model, planted_crop):
    heatmaps = softbio.compute_heatmaps(planted_model, planted_crop, "occlusion")
    assert list(heatmaps) == NAMES
    assert heatmaps["hat"].shape == SIZE
    assert heatmaps["hat"][:16, :16].max() == 1  # The four cells that contain the cue.
    assert heatmaps["hat"][SIZE[0] // 2 :].max() < 1e-3
    np.testing.assert_allclose(heatmaps.against["boots"], heatmaps["hat"], atol=1e-5)


@pytest.mark.parametrize("directory", ["3-age", "3-imported"])
def test_occlusion_covers_every_output_of_other_model_types(directory):
    model = softbio.load(ROOT / "tests/formats" / directory)
    heatmaps = softbio.compute_heatmaps(model, CROP, "OCCLUSION")
    assert list(heatmaps) == list(model.predict(CROP).heatmaps)
    assert all(np.abs(heatmaps.get_raw(name)).max() > 0 for name in heatmaps)


def test_figure_runs_one_sweep_per_result(planted_model, planted_crop, monkeypatch):
    sweeps = []

    def count_sweeps(*arguments, **options):
        sweeps.append(1)
        return occlusion.compute_occlusion_maps(*arguments, **options)

    monkeypatch.setattr(methods, "compute_occlusion_maps", count_sweeps)
    result = planted_model.predict(planted_crop)
    assert "Occlusion" in softbio.figure(result, NAMES, method="occlusion").note
    assert len(sweeps) == 1
    cache_key = id(result.logits)
    assert cache_key in methods._occlusion_cache
    del result
    gc.collect()
    assert cache_key not in methods._occlusion_cache


@pytest.mark.parametrize("method", METHODS)
def test_compute_heatmaps_equals_single_attribute_maps(toy_model, method):
    progress, result, layer = [], toy_model.predict(CROP), "one stage earlier"
    heatmaps = softbio.compute_heatmaps(toy_model, CROP, method.lower(), layer, progress.append)
    assert progress == sorted(progress)
    assert progress[-1] == 1
    assert list(heatmaps) == list(result.heatmaps)
    for name in heatmaps:
        expected = compute_cam(CamOptions(method, layer), toy_model, result, name)
        np.testing.assert_allclose(heatmaps[name], expected.heatmaps[name], atol=1e-4)
    if method in SIGNED_METHODS:
        expected = compute_cam(CamOptions(method, layer, True), toy_model, result, name)
        np.testing.assert_allclose(heatmaps.against[name], expected.heatmaps[name], atol=1e-4)
    else:
        with pytest.raises(softbio.SoftbioError, match="no negative part"):
            _ = heatmaps.against


@pytest.mark.parametrize("method", ["Occlusion", "Score-CAM", "LayerCAM"])
def test_progress_callback_cancels_computation(toy_model, method):
    def cancel_computation(fraction):
        raise RuntimeError("cancelled")

    for _ in range(2):  # The second call fails differently if a lock is still held.
        with pytest.raises(RuntimeError, match=r"^cancelled$"):
            softbio.compute_heatmaps(toy_model, CROP, method, on_progress=cancel_computation)


def test_faithfulness_ranks_occlusion_above_baselines(planted_model, planted_crop):
    crops = [np.roll(planted_crop, shift, 1) for shift in range(0, 30, 3)]
    table = softbio.evaluate_faithfulness(planted_model, crops)
    assert list(table.index) == ["Grad-CAM", "Occlusion", RANDOM, BLOB]
    assert (table.case_count == len(crops)).all()
    for metric in ("deletion", "insertion"):
        assert table[metric].between(table[f"{metric}_low"], table[f"{metric}_high"]).all()
        baseline_bound = table.loc[[RANDOM, BLOB], f"{metric}_high"].max()
        assert table.loc["Occlusion", f"{metric}_low"] > baseline_bound


def test_faithfulness_of_exact_map_is_full_effect_of_cue(planted_model, planted_crop):
    cue_mask = planted_crop[..., 0] == 255
    table = softbio.evaluate_faithfulness(
        planted_model,
        [planted_crop],
        {"Exact": lambda model, crop: {"hat": cue_mask.astype(np.float32)}},
        attributes="Hat",
        metrics="deletion",
        per_case=True,
    )
    assert list(table) == ["crop", "attribute", "method", "deletion"]
    with_cue = planted_model.predict(planted_crop).attributes["hat"].probability
    without_cue = torch.tensor(-2.0).sigmoid().item()
    assert table.deletion[0] == pytest.approx(with_cue - without_cue, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["magic"]}, "method is 'magic'"),
        ({"metrics": "auc"}, "metrics is"),
        ({"attributes": "wings"}, "wings"),
        ({"methods": {RANDOM: softbio.compute_heatmaps}}, "reserved name"),
        ({"methods": {"Small": lambda model, crop: {"hat": np.ones((2, 2))}}}, "has shape"),
        ({"crops": []}, "no attribute as present"),
    ],
)
def test_faithfulness_rejects_invalid_arguments(planted_model, planted_crop, options, message):
    with pytest.raises(softbio.SoftbioError, match=message):
        softbio.evaluate_faithfulness(planted_model, **{"crops": [planted_crop], **options})


@pytest.mark.usefixtures("float32_only")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            "people-resnet18",
            marks=pytest.mark.xfail(
                strict=True, raises=AssertionError, reason="41.8 points against 43.0"
            ),
        ),
        "people-resnet34",
    ],
)
def test_deleting_top_occlusion_pixels_lowers_probability_at_least_as_much_as_gradcam(
    real_data, name
):
    """The top 15% are set to the mean colour, while the occlusion maps come from a blur."""
    assert DEFAULT_SETTINGS.baseline != "mean"
    model, dataset = softbio.load(name), read_dataset(real_data / "ccp").get_split("test")
    drops = []
    for result in model.iter_predictions(map(dataset.read_image, range(0, len(dataset), 20))):
        by_method = softbio.compute_heatmaps(model, result.crop, "occlusion"), result.heatmaps
        for column, prediction in enumerate(result.attributes.values()):
            if prediction.present:
                crops = (
                    heatmap_metrics.apply_occlusion(
                        result.crop,
                        heatmap_metrics.select_top_pixels(heatmaps[prediction.name], 0.15),
                        model.config.preprocessing,
                    )
                    for heatmaps in by_method
                )
                drops.append(
                    prediction.probability - compute_probabilities(model, crops)[:, column]
                )
    occlusion_drop, gradcam_drop = np.mean(drops, 0)
    print(f"{name}: occlusion {occlusion_drop:.3f}, Grad-CAM {gradcam_drop:.3f}, n={len(drops)}")
    assert occlusion_drop >= gradcam_drop > 0
