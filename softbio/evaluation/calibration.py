"""Fit Platt scaling and decision thresholds."""

import math

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from softbio.models.calibration import (
    Calibration,
    CalibrationSplit,
    apply_platt_scaling,
    parse_rule,
)
from softbio.models.report import MIN_POSITIVES

#: Every model stores these, so that they can be switched without the data.
STORED_RULES = ("f1", "f1-capped", "fpr@8", "fpr@10", "fpr@20", "0.5")

# Precisions of Gaussian priors centred on the identity transform. They dominate the fit only for
# an attribute with very few positives, which would otherwise get an extreme slope.
_SLOPE_PRIOR = 4.0
_INTERCEPT_PRIOR = 0.5


def fit_platt(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray | float = 1.0
) -> tuple[float, float]:
    """Fit one attribute's slope and intercept. The slope is positive, which preserves ranking."""
    logits = logits.astype(np.float64)

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = parameters[0] * logits + parameters[1]
        error = weights * (expit(scaled) - labels)
        prior, deviation = np.array([_SLOPE_PRIOR, _INTERCEPT_PRIOR]), parameters - [1, 0]
        losses = weights * (np.logaddexp(0, scaled) - labels * scaled)
        value = losses.sum() + prior @ deviation**2 / 2
        return value, np.array([error @ logits, error.sum()]) + prior * deviation

    slope, intercept = minimize(
        compute_loss, [1.0, 0.0], jac=True, bounds=[(0.01, None), (None, None)]
    ).x
    return float(slope), float(intercept)


def fit_threshold(
    probabilities: np.ndarray, labels: np.ndarray, rule: str, weights: np.ndarray | None = None
) -> float:
    """Fit one attribute's threshold under ``rule``, or return 0.5 if ``labels`` has one class.

    ``weights`` are per-image weights, used by the F1 rules only.
    """
    if rule == "0.5" or labels.all() or not labels.any():
        return 0.5
    if rule == "f1":
        # Precision equals recall when as many images are predicted positive as are positive.
        weights = np.ones(len(labels)) if weights is None else weights
        predicted_weights = weights[np.argsort(-probabilities)].cumsum()[:-1]
        count = 1 + np.abs(predicted_weights - weights[labels].sum()).argmin()
        return _find_top_k_threshold(probabilities, int(count))
    if rule == "f1-capped":
        return min(fit_threshold(probabilities, labels, "f1", weights), 0.5)
    negatives = probabilities[~labels]
    percent = float(rule.removeprefix("fpr@").removesuffix("%"))
    return _find_top_k_threshold(negatives, int(len(negatives) * percent / 100))


def fit_recall_threshold(positives: np.ndarray, recall: float) -> float:
    """Return the threshold that achieves ``recall`` on ``positives``, or 0.5 if too few."""
    if len(positives) < 1 / (1 - recall):
        return 0.5
    return _find_top_k_threshold(positives, math.ceil(len(positives) * recall - 1e-9))


def has_both_classes(labels: np.ndarray, label_mask: np.ndarray) -> np.ndarray:
    """Return whether each column has a positive and a negative label within ``label_mask``."""
    return np.asarray((labels & label_mask).any(0) & (~labels & label_mask).any(0))


def fit_calibration(
    logits: np.ndarray,
    labels: np.ndarray,
    split: CalibrationSplit,
    rule: str = "f1",
    scale: bool = True,
    extra_rules: tuple[str, ...] = (),
    label_mask: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    previous: Calibration | None = None,
) -> Calibration:
    """Calibrate every attribute. If ``scale`` is false, Platt scaling is the identity.

    ``weights`` are per-image weights. An attribute without both classes inside ``label_mask`` keeps
    its fit from ``previous``.
    """
    weights = np.ones(len(labels)) if weights is None else weights
    rule = parse_rule(rule)
    label_mask = np.ones_like(labels, bool) if label_mask is None else label_mask
    slope, intercept = [1.0] * labels.shape[1], [0.0] * labels.shape[1]
    if scale:
        for k, rows in enumerate(label_mask.T):
            slope[k], intercept[k] = fit_platt(logits[rows, k], labels[rows, k], weights[rows])
    probabilities = apply_platt_scaling(logits, slope, intercept)
    thresholds = {
        name: [
            fit_threshold(probabilities[rows, k], labels[rows, k], name, weights[rows])
            for k, rows in enumerate(label_mask.T)
        ]
        for name in (*STORED_RULES, *extra_rules, rule)
    }
    # So few positives put an F1 threshold anywhere, and a low one makes most positives false.
    for column in np.flatnonzero((labels & label_mask).sum(0) < MIN_POSITIVES):
        thresholds["f1"][column] = thresholds["f1-capped"][column] = 0.5
    if previous:
        for column in np.flatnonzero(~has_both_classes(labels, label_mask)):
            slope[column], intercept[column] = previous.slope[column], previous.intercept[column]
            for name, values in thresholds.items():
                previous_rule = name if name in previous.thresholds else previous.rule
                values[column] = previous.thresholds[previous_rule][column]
    return Calibration(
        slope=slope,
        intercept=intercept,
        thresholds=thresholds,
        rule=rule,
        fitted_on=split,
        pictures=len(labels),
    )


def _find_top_k_threshold(values: np.ndarray, count: int) -> float:
    """Return the threshold that the top ``count`` of ``values`` reach, or fewer on a tie.

    It is the midpoint of two adjacent values in logit space, so it commutes with Platt scaling.
    """
    ranked = np.sort(values)[::-1]
    midpoint = expit(logit(ranked[max(0, count - 1) : count + 1]).mean())
    return float(max(midpoint, np.nextafter(ranked[count], 1)))
