"""The context measure, and the noise-aware difference between two models."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import ASSETS, CROP
from torch import nn

import softbio
from softbio.explain.context import measure_context
from softbio.explain.difference import Difference, describe_difference, measure_differences
from softbio.explain.regions import create_band_regions
from softbio.imaging.preprocess import Preprocessing
from softbio.imaging.read import read_image

SIZE = (64, 32)
HEELS_ROWS = slice(55, 62)
DRESS_ROWS = slice(17, 31)


def draw_person(rng, has_heels, has_dress):
    pixels = (rng.integers(100, 130, 3) + rng.integers(-4, 5, (*SIZE, 3))).astype(np.uint8)
    if has_heels:
        pixels[HEELS_ROWS, 8:24] = (230, 30, 30)
    if has_dress:
        pixels[DRESS_ROWS, 6:26] = (30, 30, 230)
    return pixels


def train_network(seed, heels_rule):
    """Train on images whose "heels" label is ``heels_rule(has_heels, has_dress)``."""
    rng = np.random.default_rng(seed)
    contents = rng.random((48, 2)) < 0.5
    batch = Preprocessing(height=SIZE[0], width=SIZE[1]).to_input(
        np.stack([draw_person(rng, *content) for content in contents])
    )
    targets = torch.tensor([[heels_rule(*content), content[1]] for content in contents]).float()
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = nn.Sequential(
            nn.Conv2d(3, 8, 4, stride=4),
            nn.ReLU(),
            nn.Conv2d(8, 8, 1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(8, 2),
        )
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(
            network(batch), 0.04 + 0.92 * targets
        ).backward()
        optimizer.step()
    return network.eval()


@pytest.fixture(scope="module")
def networks():
    return {
        "plain": train_network(0, lambda has_heels, has_dress: has_heels),
        "second_seed": train_network(1, lambda has_heels, has_dress: has_heels),
        # The dress is the planted cue: heels are labelled only together with it.
        "cued": train_network(2, lambda has_heels, has_dress: has_heels and has_dress),
    }


def wrap_networks(networks, keys, cue_name="dress"):
    return [
        softbio.wrap(networks[key], attributes=["heels", cue_name], size=SIZE, name=key)
        for key in keys
    ]


def compare_models(models, has_heels=True, has_dress=True, **options):
    crop = draw_person(np.random.default_rng(9), has_heels, has_dress)
    return measure_differences(models, [model.predict(crop) for model in models], **options)


@pytest.mark.parametrize(("cue_name", "label"), [("dress", "dress"), ("cue", "upper body")])
@pytest.mark.parametrize(
    ("keys", "role"), [(("plain", "cued"), "deep"), (("cued", "plain"), "shallow")]
)
def test_sentence_names_network_with_planted_cue(networks, keys, role, cue_name, label):
    differences = compare_models(wrap_networks(networks, keys, cue_name))
    assert describe_difference(differences["heels"]).startswith(
        f"Both say heels. The {role} network also needs the {label}: without it, "
    )
    assert differences["heels"].dependence.occluded_probability < 0.5
    assert list(differences) == ["heels", cue_name]
    assert not differences[cue_name].is_significant


def test_second_seed_agrees(networks):
    differences = compare_models(wrap_networks(networks, ["plain", "second_seed"]))
    assert [difference.size for difference in differences.values()] == [0, 0]
    assert "the two agree" in describe_difference(differences["heels"])


def test_decision_difference_is_reported(networks):
    differences = compare_models(wrap_networks(networks, ["plain", "cued"]), has_dress=False)
    assert differences["heels"].in_decision
    assert describe_difference(differences["heels"], ("first", "second")).startswith(
        "Only the first network says heels ("
    )
    assert describe_difference(differences["dress"]) == "Neither says dress."


def test_heatmap_difference_names_bands(networks):
    models = [
        softbio.wrap(networks["plain"], attributes=names, size=SIZE, name=names[0])
        for names in (["heels", "dress"], ["dress", "heels"])
    ]
    difference = compare_models(models)["heels"]
    assert difference.in_heatmap
    assert describe_difference(replace(difference, dependence=None)) == (
        "Both say heels. The shallow network looks more at the feet, and the deep one at the "
        "upper body."
    )


def test_progress_callback_cancels(networks):
    def raise_cancellation(fraction):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        compare_models(wrap_networks(networks, ["plain", "cued"]), on_progress=raise_cancellation)


def test_context_separates_region_from_cue(networks):
    crop, heatmap = draw_person(np.random.default_rng(9), True, True), np.zeros(SIZE, np.float32)
    heatmap[HEELS_ROWS] = 1
    plain, cued = (
        measure_context(model, crop, "heels", heatmap)
        for model in wrap_networks(networks, ["plain", "cued"])
    )
    assert min(plain.full, plain.region_only, cued.full) > 0.8
    assert max(plain.without_region, cued.region_only, cued.without_region) < 0.3


def test_hidden_attribute_is_not_compared():
    prediction = softbio.load("peta-resnet18").predict(CROP).attributes["jeans"]
    difference = Difference([prediction, replace(prediction, hidden="out of view")])
    assert describe_difference(difference) == (
        "The two cannot be compared on jeans here: out of view."
    )


@pytest.mark.parametrize(
    ("model_name", "shape", "labels"),
    [
        ("peta-resnet18", (80, 40), ["head", "upper body"]),
        ("peta-resnet18", (40, 40), ["top of the picture", "middle of the picture"]),
        ("celeba-resnet18", (218, 178), ["hair and forehead", "eyes"]),
    ],
)
def test_bands_match_subject_and_partition_crop(model_name, shape, labels):
    model = softbio.load(model_name)
    bands = create_band_regions([model], [model.predict(np.zeros((*shape, 3), np.uint8))])
    assert [band.label for band in bands[:2]] == labels
    assert (sum(band.mask for band in bands) == 1).all()


def test_shifted_crop_is_called_different_at_most_once_in_twenty():
    """PETA's models have the noisiest maps. Attributes that neither side detects do not count."""
    model, rng, outcomes = softbio.load("peta-resnet18"), np.random.default_rng(0), []
    for path in sorted(ASSETS.glob("pedestrian-*")) * 3:
        crop = read_image(path)
        height, width = crop.shape[:2]
        margin = max(2, round(0.04 * width))
        padded = np.pad(crop, ((margin, margin), (margin, margin), (0, 0)), "reflect")
        top, left = margin + rng.choice([-1, 1], 2) * rng.integers(1, margin + 1, 2)
        results = model.predict_batch([crop, padded[top : top + height, left : left + width]])
        differences = measure_differences([model, model], results).values()
        outcomes += [item.is_significant for item in differences if any(item.predictions)]
    assert len(outcomes) >= 40
    assert np.mean(outcomes) <= 1 / 20
