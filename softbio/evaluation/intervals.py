"""Conformal intervals around predicted ages."""

import math

import numpy as np
import torch

from softbio.models.intervals import COVERAGE, YEAR_COUNT, QuantileIntervals, TableIntervals

#: Each band's name and exclusive upper bound.
AGE_BANDS = {"0-12": 13, "13-19": 20, "20-35": 36, "36-50": 51, "51-65": 66, "Over 65": np.inf}

# Errors change fastest among children and the elderly, so the table is finer at both ends.
_KNOT_QUANTILES = (0.03, 0.1, 0.18, 0.35, 0.55, 0.75, 0.88, 0.97)
# A cell or class with fewer faces falls back to the errors of a larger pool.
_MIN_SAMPLE_COUNT = 30
_MIN_HALF_WIDTH = 0.5
# Each band of true ages gets a weight at its knot, and the years between knots are interpolated.
_BAND_KNOTS = (6, 16, 28, 43, 58, 80)
_MIN_BAND_COVERAGE = 0.87
_MAX_WEIGHT = 16
# An iteration raises a band's log weight by this multiple of its shortfall in coverage.
_WEIGHT_STEP = 4
_WEIGHT_ITERATIONS = 30


def compute_conformal_quantile(scores: np.ndarray) -> float:
    """Return the bound on a new score that holds with probability at least ``COVERAGE``."""
    rank = math.ceil((len(scores) + 1) * COVERAGE)
    return float(np.sort(scores)[min(rank, len(scores)) - 1])


def fit_table(years: np.ndarray, true_ages: np.ndarray, distance: np.ndarray) -> TableIntervals:
    """Fit intervals to predicted ``years``, ``true_ages`` and ``distance`` (faces x classes).

    A table of error quantiles gives the interval's shape. One conformal factor for each predicted
    distance class then scales it.
    """
    errors, distance_classes = np.abs(years - true_ages), distance.argmax(1)
    ages = np.unique(np.quantile(years, _KNOT_QUANTILES).round(1))
    column = np.abs(years[:, None] - ages).argmin(1)
    all_rows = np.ones(len(years), bool)

    def select_sufficient(*masks: np.ndarray) -> np.ndarray:
        return next((rows for rows in masks if rows.sum() >= _MIN_SAMPLE_COUNT), all_rows)

    class_masks = [distance_classes == k for k in range(distance.shape[1])]
    cells = [
        [select_sufficient(rows & (column == k), column == k, rows) for k in range(len(ages))]
        for rows in class_masks
    ]
    base_widths = np.array([[np.quantile(errors[rows], COVERAGE) for rows in row] for row in cells])
    base_widths = np.maximum.accumulate(np.maximum(base_widths, _MIN_HALF_WIDTH))
    unscaled = TableIntervals(ages=ages.tolist(), half_widths=base_widths.tolist())
    scores = (
        errors / unscaled.compute_half_width(torch.tensor(years), torch.tensor(distance)).numpy()
    )
    factors = np.array(
        [compute_conformal_quantile(scores[select_sufficient(rows)]) for rows in class_masks]
    )
    widths = np.maximum.accumulate(base_widths * factors[:, None])
    return TableIntervals(ages=ages.tolist(), half_widths=widths.tolist())


def impute_ages(distributions: np.ndarray, ages: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return ``ages``, with a sampled year for each face that has only the N x 2 ``bounds``.

    The year is drawn from the face's distribution within its band. That is the randomised
    probability integral transform, under which a calibrated network stays calibrated.
    """
    years = np.arange(YEAR_COUNT)
    in_band = (bounds[:, :1] <= years) & (years <= bounds[:, 1:])
    cumulative = ((distributions.astype(float) + 1e-12) * in_band).cumsum(1)
    draws = np.random.default_rng(0).random((len(ages), 1)) * cumulative[:, -1:]
    return np.where(in_band.any(1), (cumulative <= draws).sum(1), ages)


def fit_quantiles(
    distributions: np.ndarray, true_ages: np.ndarray, distance: np.ndarray
) -> QuantileIntervals:
    """Fit intervals to ``distributions`` (faces x years) and ``distance`` (faces x classes).

    Each predicted distance class gets its own tail probability and weights.
    """
    tails, weights = [], []
    for class_index in range(distance.shape[1]):
        rows = distance.argmax(1) == class_index
        rows |= rows.sum() < _MIN_SAMPLE_COUNT
        tail, year_weights = _fit_distance_class(distributions[rows], true_ages[rows])
        tails.append(tail)
        weights.append(year_weights.tolist())
    return QuantileIntervals(tails=tails, weights=weights)


def _fit_distance_class(
    distributions: np.ndarray, true_ages: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the tail probability that covers ``COVERAGE`` of ``true_ages``, and year weights.

    The weight of each of ``AGE_BANDS`` rises until the band has ``_MIN_BAND_COVERAGE``.
    """
    years, bands = np.arange(YEAR_COUNT), np.digitize(true_ages, list(AGE_BANDS.values()))
    band_sizes = np.bincount(bands, minlength=len(AGE_BANDS))
    mass_below = distributions * (true_ages[:, None] + 0.5 - years).clip(0, 1)
    log_weights = np.zeros(len(AGE_BANDS))
    for _ in range(_WEIGHT_ITERATIONS):
        weights = np.exp(np.interp(years, _BAND_KNOTS, log_weights)).round(3)
        scores = np.abs(mass_below @ weights / (distributions @ weights) - 0.5).clip(0, 0.5)
        radius = compute_conformal_quantile(scores)
        coverage = np.bincount(bands, scores <= radius, len(AGE_BANDS)) / band_sizes.clip(1)
        shortfall = np.where(band_sizes >= _MIN_SAMPLE_COUNT, _MIN_BAND_COVERAGE - coverage, 0)
        log_weights = (log_weights + _WEIGHT_STEP * shortfall).clip(0, np.log(_MAX_WEIGHT))
    return 0.5 - radius, weights
