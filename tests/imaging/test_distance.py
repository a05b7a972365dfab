"""Simulated distance, the face stages and the age intervals."""

import cv2
import numpy as np
import pytest
import torch
from helpers import PORTRAIT
from hypothesis import given
from hypothesis import strategies as st

from softbio.evaluation.intervals import compute_conformal_quantile, fit_table
from softbio.imaging.distance import Sensor, simulate_distance, simulate_face_capture
from softbio.imaging.enhance import blur_background, equalise
from softbio.imaging.preprocess import Preprocessing, to_batch
from softbio.imaging.read import read_image
from softbio.training.face_augment import degrade_face, warp_and_jitter_colour
from softbio.training.recipe_sections import FaceAugmentation

FACE = read_image(PORTRAIT)[40:240, 125:325]
seeds = st.integers(0, 10_000)


def measure_sharpness(pixels):
    return cv2.Laplacian(pixels, cv2.CV_32F).std()


def test_capture_has_expected_size_and_mean_colour():
    for metres, size in {4: 43, 6: 29, 8: 22, 10: 17, 0.1: 200}.items():
        captured = simulate_face_capture(FACE, metres, Sensor(), np.random.default_rng(0))
        assert captured.shape == (size, size, 3)
        np.testing.assert_allclose(captured.mean((0, 1)), FACE.mean((0, 1)), atol=2)


def test_simulation_reduces_sharpness_and_is_deterministic():
    sharpness = [measure_sharpness(simulate_distance(FACE, metres)) for metres in (2, 4, 6, 10, 20)]
    assert sharpness == sorted(sharpness, reverse=True)
    assert np.array_equal(simulate_distance(FACE, 8), simulate_distance(FACE, 8))


@given(seeds)
def test_equalise_matches_opencv_on_greyscale(seed):
    grey = np.random.default_rng(seed).binomial(200, 0.4, (24, 20)).astype(np.uint8)
    actual = equalise(to_batch(np.dstack([grey] * 3)[None]))[0, 0] * 255
    np.testing.assert_allclose(actual, cv2.equalizeHist(grey), atol=0.51)


def test_equalise_is_per_image_and_keeps_constant_image():
    batch = to_batch(np.stack([FACE, np.full_like(FACE, 90)]))
    torch.testing.assert_close(equalise(batch), torch.cat([equalise(batch[:1]), batch[1:]]))


def test_only_the_background_is_blurred():
    batch, person_mask = to_batch(FACE[None]), torch.zeros(1, 1, 200, 200)
    person_mask[..., :100] = 1
    blurred = blur_background(batch, person_mask)
    torch.testing.assert_close(blurred[..., :100], batch[..., :100])
    assert blurred[..., 100:].diff().abs().mean() < batch[..., 100:].diff().abs().mean() / 2


@given(seeds, st.sampled_from([None, 2, 5, 10]), st.booleans())
def test_augmentation_keeps_shape_and_does_not_mutate_input(seed, metres, simulate):
    face = FACE[:64, :48].copy()
    face.flags.writeable = False
    settings = FaceAugmentation(occlusion=0.5, motion_blur=1)
    torch.manual_seed(seed)
    (moved,) = warp_and_jitter_colour(face[None], settings, Preprocessing(height=64, width=48))
    augmented = degrade_face(moved, metres, simulate, settings, np.random.default_rng(seed))
    assert (augmented.shape, augmented.dtype) == (face.shape, np.uint8)
    assert not np.array_equal(augmented, face)


def test_conformal_quantile_has_finite_sample_correction():
    assert compute_conformal_quantile(np.arange(1, 20)) == 18
    assert compute_conformal_quantile(np.arange(1, 4)) == 3


@given(seeds)
def test_intervals_meet_target_coverage_and_widen_with_distance(seed):
    rng = np.random.default_rng(seed)

    def sample_faces(count=9000):
        years, distance_class = rng.uniform(1, 80, count), rng.integers(3, size=count)
        return (
            years,
            years + rng.laplace(0, (1 + years / 20) * (1 + distance_class / 2)),
            np.eye(3)[distance_class],
        )

    intervals = fit_table(*sample_faces())
    years, true_ages, distance = sample_faces()
    is_covered = (
        np.abs(years - true_ages)
        <= intervals.compute_half_width(*map(torch.tensor, (years, distance))).numpy()
    )
    for rows in (*(distance.T == 1), years < 20, years > 60):
        assert is_covered[rows].mean() == pytest.approx(0.9, abs=0.035)
    assert (np.diff(intervals.half_widths, axis=0) >= 0).all()


def test_intervals_fit_on_two_samples():
    intervals = fit_table(np.array([20.0, 40]), np.array([25.0, 39]), np.eye(3)[:2])
    assert intervals.compute_half_width(
        torch.tensor([30.0]), torch.eye(3)[2:]
    ).item() == pytest.approx(5)
