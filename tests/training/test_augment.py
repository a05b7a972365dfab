import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from softbio.data.truncation import Windows
from softbio.imaging.preprocess import Preprocessing
from softbio.known_attributes import get_default_spec
from softbio.training.augment import Affine, Splice, degrade_images, paste_rectangles
from softbio.training.losses import (
    AttributeLoss,
    compute_localisation_loss,
    compute_outside_part_loss,
)
from softbio.training.recipe import AttributeRecipe
from softbio.training.recipe_sections import Augmentation, Loss, Optimizer
from softbio.training.schedule import Schedule
from softbio.training.targets import compute_repeat_factors, update_truncated_targets

#: A pixel row inside each part under any boundary jitter, and the parts that each name spans.
PART_ROWS = [10, 35, 65, 95]
PART_SPANS = {
    "accessoryHat": [0],
    "upperBodyLogo": [1],
    "lowerBodyJeans": [2],
    "footwearSneaker": [3],
    "carryingMessengerBag": [1, 2],
    "personalMale": [0, 1, 2],
    "somethingElse": [0, 1, 2, 3],
}


@given(st.integers(0, 1000))
def test_spliced_labels_match_source_pixels(seed):
    torch.manual_seed(seed)
    batch = torch.arange(12.0).view(-1, 1, 1, 1).expand(-1, 3, 100, 4)
    labels = torch.rand(12, len(PART_SPANS)) < 0.5
    parts = [get_default_spec(name).parts for name in PART_SPANS]
    splice = Splice.sample_random(torch.arange(12) < 10, (0.5, 0.5, 0.5))
    images, spliced_labels = (
        splice.apply_to_images(batch),
        splice.apply_to_labels(labels.float(), parts),
    )
    label_mask = ~spliced_labels.isnan()
    assert torch.equal(images[10:], batch[10:])  # They are not upright.
    assert images[:10].max() < 10
    assert not torch.equal(images, batch)
    for row, source_rows in enumerate(images[:, 0, PART_ROWS, 0].long()):
        for column, span in enumerate(PART_SPANS.values()):
            assert label_mask[row, column] == (len(source_rows[span].unique()) == 1)
            assert (
                not label_mask[row, column]
                or spliced_labels[row, column] == labels[source_rows[span[0]], column]
            )


def test_affine_without_augmentation_is_identity():
    preprocessing = Preprocessing(height=64, width=32)
    batch = torch.randn(2, 3, 64, 32)
    no_augmentation = Augmentation(flip=False, scale=0, shift=0)
    torch.testing.assert_close(
        Affine.sample_random(2, no_augmentation, preprocessing)(batch, 64, 32),
        batch,
        atol=1e-4,
        rtol=0,
    )


def test_attribute_loss_matches_deepmar_and_skips_unknown_labels():
    settings = Loss(sample_weights="deepmar", sigma=2, attribute_weights={"b": 3})
    loss = AttributeLoss(settings, ["a", "b"], torch.tensor([0.1, 0.4]))
    logits = torch.zeros(1, 2)
    loss_a, loss_b = math.log(2) * math.exp(0.9 / 4) / 4, math.log(2) * math.exp(0.4 / 4) * 3 / 4
    assert loss(logits, torch.tensor([[1.0, 0]])) == pytest.approx(loss_a + loss_b)
    assert loss(logits, torch.tensor([[torch.nan, 0]])) == pytest.approx(loss_b)


def compute_learning_rates(steps, epochs, even_share=0, **optimizer):
    recipe = AttributeRecipe(
        epochs=epochs,
        even_share=even_share,
        preprocessing=Preprocessing(height=64, width=32),
        optimizer=Optimizer(learning_rate=1, **optimizer),
    )
    sgd = torch.optim.SGD([torch.zeros(1)], 1)
    schedule = Schedule(sgd, recipe, 10)
    return [schedule.set_learning_rate(step) or sgd.param_groups[0]["lr"] for step in steps]


def test_cosine_restart_and_step_schedules():
    cosine = compute_learning_rates(range(100), 10)
    assert cosine[:5] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1])
    assert cosine[4:] == sorted(cosine[4:], reverse=True)
    assert cosine[-1] < 0.001
    restarted = compute_learning_rates(range(120), 12, even_share=1 / 6)
    assert restarted[:100] == cosine
    assert restarted[100] == 0.5 > 100 * restarted[-1]
    stepped = compute_learning_rates(
        (1799, 1800, 3000), 350, schedule="steps", warmup=0, drops=(180, 300)
    )
    assert stepped == pytest.approx([1, 0.1, 0.01])


@given(st.integers(0, 1000))
def test_truncated_view_contains_parts_marked_in_view(seed):
    torch.manual_seed(seed)
    windows = Windows.sample_random(torch.arange(16) > 1)
    heights = torch.linspace(0, 1, 200).view(1, 1, -1, 1).expand(16, 1, -1, 100)
    no_augmentation = Augmentation(flip=False, scale=0, shift=0, padding="border")
    views = Affine.sample_random(
        16, no_augmentation, Preprocessing(height=200, width=100), windows
    )(heights, 200, 100)
    top, bottom = views.amin((1, 2, 3))[:, None], views.amax((1, 2, 3))[:, None]
    part_centres, in_view = torch.tensor([0.14, 0.37, 0.67, 0.91]), windows.compute_visibility()
    assert in_view[:2].eq(1).all()
    assert ((top < part_centres + 0.025) & (part_centres - 0.025 < bottom))[in_view == 1].all()
    assert ((part_centres < top) | (bottom < part_centres))[in_view == 0].all()


def test_truncated_targets_match_part_visibility():
    names = ["hat", "jeans", "bag", "male", "legs_in_view", "person"]
    specs, nan = list(map(get_default_spec, names)), math.nan
    in_view = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, nan, 0], [0, 0, 1, 1]])
    expected = [[1] * 6, [1, 0, nan, 1, 0, 1], [1, nan, nan, 1, nan, 1], [0, 1, nan, nan, 1, 1]]
    actual = update_truncated_targets(torch.ones(4, 6), in_view, names, specs)
    torch.testing.assert_close(actual, torch.tensor(expected), equal_nan=True)


def test_grey_and_dark_views_are_reported_as_colourless():
    torch.manual_seed(0)
    preprocessing = Preprocessing(height=32, width=16)
    images = torch.rand(40, 3, 32, 16)
    batch, is_colourless = degrade_images(
        preprocessing.normalise_batch(images), Augmentation(grey=0.3, dark=0.3), preprocessing
    )
    degraded = preprocessing.denormalise_batch(batch)
    is_grey, is_dark = degraded.std(1).amax((1, 2)) < 1e-4, degraded.mean((1, 2, 3)) < 0.3
    assert torch.equal(is_colourless, is_grey | is_dark)
    assert 0 < is_colourless.sum() < 40


def test_localisation_loss_penalises_positive_heatmap_outside_zone():
    region = torch.zeros(1, 1, 8, 4)
    region[..., :2, :] = 1
    inside, outside = (80 * torch.eye(4)[row].view(1, 1, 4, 1).expand(1, 1, 4, 2) for row in (0, 3))

    def compute_loss(cams, target=1.0, regions=region):
        return compute_localisation_loss(cams, regions, torch.tensor([[target]]))

    assert compute_loss(inside) < 0.01 < 5 < compute_loss(outside)
    spike = inside * torch.tensor([1, 0])
    spread_losses = [
        compute_localisation_loss(cams, region, torch.ones(1, 1), True) for cams in (inside, spike)
    ]
    assert compute_loss(spike) < 0.01
    assert spread_losses[0] < 0.01 < 3 < spread_losses[1]
    assert (
        compute_loss(outside, 0.0)
        == compute_loss(outside, math.nan)
        == compute_loss(outside, 1.0, region * 0)
        == 0
    )


def test_outside_part_loss_penalises_both_signs_outside_part_only():
    part_masks = torch.eye(2)[None, :, :, None].expand(1, 2, 2, 2)
    head_only = torch.tensor([[1.0, 0.0]])

    def compute_loss(top, bottom, masks=part_masks):
        cams = torch.tensor([[top, top], [bottom, bottom]])[None, None]
        return float(compute_outside_part_loss(cams, masks, head_only))

    assert compute_loss(9.0, 0.0) == compute_loss(-9.0, 0.0) == 0
    assert compute_loss(0.0, 2.0) == compute_loss(0.0, -2.0) == 1
    assert compute_loss(0.0, 2.0, torch.zeros_like(part_masks)) == 0


def test_paste_rectangles_changes_part_of_the_selected_images_only():
    torch.manual_seed(0)
    batch = torch.arange(32.0)[:, None, None, None].expand(32, 3, 64, 32)
    row_mask = torch.arange(32) % 2 == 0
    changed_fractions = (paste_rectangles(batch, row_mask) != batch).float().mean((1, 2, 3))
    assert (changed_fractions[~row_mask] == 0).all()
    assert ((changed_fractions[row_mask] > 0) & (changed_fractions[row_mask] < 0.5)).all()


def test_repeat_factors_favour_only_the_positives_of_rare_attributes():
    targets = np.zeros((100, 2))
    targets[:50, 0], targets[0, 1], targets[1, 1] = 1, 1, np.nan
    assert compute_repeat_factors(targets, 0.09) == pytest.approx([3] + [1] * 99)
    assert (compute_repeat_factors(targets, 0) == 1).all()
