"""Thresholds, and what a recalibration keeps."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import softbio
from softbio.data import read_dataset
from softbio.evaluation import calibrate
from softbio.evaluation.calibration import fit_calibration, fit_threshold


def test_calibrate_keeps_the_fit_of_an_attribute_without_labels(
    trained_directory, toy_data, capsys
):
    model, dataset = softbio.load(trained_directory), read_dataset(toy_data)
    unknown = np.zeros_like(dataset.labels)
    unknown[:, 0] = True
    dataset = replace(dataset, labels=dataset.labels & ~unknown, unknown=unknown)
    before = model.config.calibration
    after = calibrate(model, dataset, "train", "f1").config.calibration
    assert (after.slope[0], after.intercept[0]) == (before.slope[0], before.intercept[0]) != (1, 0)
    assert all(after.thresholds[rule][0] == row[0] for rule, row in before.thresholds.items())
    assert after.slope[1] != before.slope[1]
    assert "train labels of accessoryHat are missing" in capsys.readouterr().err


@given(st.integers(0, 1000))
def test_weighted_f1_threshold_equates_weighted_precision_and_recall(seed):
    rng = np.random.default_rng(seed)
    probabilities, weights = rng.random(200), rng.choice([0.15, 1.0], 200)
    labels = rng.random(200) < probabilities
    is_predicted = probabilities >= fit_threshold(probabilities, labels, "f1", weights)
    assert abs(weights[is_predicted].sum() - weights[labels].sum()) <= weights.max() / 2 + 1e-9


@pytest.mark.parametrize(("positive_count", "is_fitted"), [(4, False), (5, True)])
def test_f1_threshold_needs_five_positives(positive_count, is_fitted):
    logits = np.linspace(-2, -6, 200)[:, None]
    labels = np.arange(200)[:, None] < positive_count
    thresholds = fit_calibration(logits, labels, "validation", scale=False).thresholds
    assert (thresholds["f1"][0] < 0.2) == is_fitted
    assert (thresholds["f1-capped"] == [0.5]) != is_fitted
