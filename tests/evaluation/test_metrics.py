import numpy as np
import pytest
from helpers import make_prediction
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn import metrics as reference

from softbio import SoftbioError
from softbio.evaluation.calibration import fit_calibration, fit_platt, fit_threshold
from softbio.evaluation.metrics import compute_calibration_error, score_attributes
from softbio.models.calibration import parse_rule

seeds = st.integers(0, 10_000)


def sample_logits_and_labels(seed, shape):
    """Return logits, and labels for which they are exactly calibrated."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(-0.5, 2, shape)
    return logits, rng.random(shape) < expit(logits)


@given(seeds)
def test_metrics_agree_with_scikit_learn(seed):
    logits, labels = sample_logits_and_labels(seed, (60, 4))
    scores = score_attributes(list("abcd"), labels, expit(logits), [0.5] * 4, {})
    predicted, options = logits >= 0, {"average": "samples", "zero_division": 0}
    precision = reference.precision_score(labels, predicted, **options)
    recall = reference.recall_score(labels, predicted, **options)
    balanced = list(map(reference.balanced_accuracy_score, labels.T, predicted.T))
    assert scores.mean_accuracy == pytest.approx(np.mean(balanced))
    assert scores.accuracy == pytest.approx(reference.jaccard_score(labels, predicted, **options))
    assert (scores.precision, scores.recall) == pytest.approx((precision, recall))
    assert scores.f1 == pytest.approx(2 * precision * recall / (precision + recall))
    assert scores.plain_accuracy == pytest.approx(1 - reference.hamming_loss(labels, predicted))
    assert scores.auc == pytest.approx(reference.roc_auc_score(labels, logits, average="micro"))


def test_undefined_metrics_are_skipped_and_zones_count_true_positives():
    labels = np.array([[1, 0], [1, 0], [1, 0], [0, 0]], bool)
    probabilities = np.array([[0.9, 0.1], [0.9, 0.1], [0.1, 0.1], [0.9, 0.1]])
    scores = score_attributes(
        ["a", "b"], labels, probabilities, [0.5, 0.5], {"a": np.array([1, 0, 1, 1])}
    )
    assert scores.attributes["b"].balanced_accuracy is None
    assert scores.mean_accuracy == pytest.approx(1 / 3)
    assert scores.peak_in_zone == 0.5


def test_calibration_error_matches_reference_value():
    labels, probabilities = np.array([1, 0, 0, 1], bool), np.array([0.9, 0.9, 0.1, 1.0])
    assert compute_calibration_error(labels, probabilities) == pytest.approx(
        (2 * 0.4 + 0.1 + 0) / 4
    )


@given(seeds, st.floats(0.5, 3), st.floats(-2, 2))
def test_platt_scaling_corrects_overconfidence(seed, scale, shift):
    logits, labels = sample_logits_and_labels(seed, 5000)
    slope, intercept = fit_platt(logits * scale + shift, labels)
    assert np.abs(expit((logits * scale + shift) * slope + intercept) - expit(logits)).max() < 0.06


def test_one_separable_positive_gives_no_extreme_slope():
    logits = np.r_[np.linspace(-8, -2, 500), -1.9]
    assert 0.5 < fit_platt(logits, logits > -2)[0] < 2


@given(seeds)
def test_f1_threshold_equates_precision_and_recall(seed):
    logits, labels = sample_logits_and_labels(seed, 200)
    predicted = expit(logits) >= fit_threshold(expit(logits), labels, "f1")
    assert reference.precision_score(labels, predicted) == reference.recall_score(labels, predicted)


@given(seeds)
def test_f1_capped_only_lowers_thresholds_above_half(seed):
    logits, labels = sample_logits_and_labels(seed, 200)
    for shift, is_capped in ((3, True), (-3, False)):
        uncapped, threshold = (
            fit_threshold(expit(logits + shift), labels, rule) for rule in ("f1", "f1-capped")
        )
        assert threshold == (0.5 if is_capped else uncapped) <= uncapped


@given(seeds, st.integers(1, 60), st.booleans())
def test_fpr_threshold_does_not_exceed_target_rate(seed, percent, has_ties):
    logits, labels = sample_logits_and_labels(seed, 300)
    probabilities = expit(logits.round() if has_ties else logits)
    threshold = fit_threshold(probabilities, labels, f"fpr@{percent}")
    rate = (probabilities[~labels] >= threshold).mean()
    assert rate <= percent / 100
    assert has_ties or rate > percent / 100 - 1.001 / (~labels).sum()


@given(seeds)
def test_platt_scaling_preserves_verdicts(seed):
    logits, labels = sample_logits_and_labels(seed, (150, 2))
    fits = [
        fit_calibration(logits * 3, labels, "validation", scale=scale) for scale in (True, False)
    ]
    for rule in ("f1", "fpr@10"):
        scaled, raw = (fit.to_probabilities(logits * 3) >= fit.thresholds[rule] for fit in fits)
        assert (scaled == raw).all()


@pytest.mark.parametrize("text", ["best", "fpr@0", "fpr@100", "fpr@0.1", "0.7"])
def test_parse_rule_rejects_invalid_rules(text):
    with pytest.raises(SoftbioError, match="percent"):
        parse_rule(text)


@pytest.mark.parametrize(
    ("probability", "threshold", "verdict", "present"),
    [
        (0.9, 0.5, "yes", True),
        (0.55, 0.5, "unsure", True),
        (0.18, 0.2, "unsure", False),
        (0.01, 0.08, "no", False),
        (1.0, 0.0, "yes", True),
    ],
)
def test_verdict_depends_on_probability_and_threshold(probability, threshold, verdict, present):
    attribute = make_prediction("hairLong", probability, threshold)
    assert (attribute.verdict, attribute.present) == (verdict, present)


@given(seeds)
def test_macro_averages_agree_with_scikit_learn(seed):
    logits, labels = sample_logits_and_labels(seed, (60, 4))
    scores = score_attributes(list("abcd"), labels, expit(logits), [0.5] * 4, {}).to_macro_average()
    expected = reference.precision_recall_fscore_support(labels, logits >= 0, average="macro")[:3]
    assert (scores.precision, scores.recall, scores.f1) == pytest.approx(expected)
    assert scores.auc == pytest.approx(reference.roc_auc_score(labels, logits, average="macro"))


def test_macro_averages_do_not_reward_base_rates_or_penalise_true_negatives():
    labels = np.arange(10)[:, None] < [1, 9]
    constant = score_attributes(["a", "b"], labels, np.tile([0.1, 0.9], (10, 1)), [0.5] * 2, {})
    assert (constant.auc, constant.to_macro_average().auc) == pytest.approx((0.9, 0.5))
    negatives = score_attributes(["a"], np.zeros((5, 1), bool), np.zeros((5, 1)), [0.5], {})
    negatives = negatives.to_macro_average()
    assert (negatives.accuracy, negatives.f1) == (1, None)
