"""95% confidence intervals, paired differences and seed variance.

Images of one person are not independent, so people are the unit that is counted and resampled.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, stdev, variance
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from softbio.settings import Settings

RESAMPLE_COUNT = 1000

_Z = 1.96
# The number of resamples whose weights are in memory at once.
_CHUNK_SIZE = 50


class Interval(NamedTuple):
    """A metric with its confidence bounds. All fields are NaN if the metric is undefined."""

    value: float = np.nan
    low: float = np.nan
    high: float = np.nan


class Estimate(Settings):
    """A finite ``Interval``, as studies store it."""

    value: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        """1 or -1 if the interval is entirely above or below zero, else 0."""
        return (self.low > 0) - (self.high < 0)

    def exceeds(self, value: float) -> bool:
        """Return whether the entire interval is further from zero than ``value``."""
        return self.low > abs(value) or self.high < -abs(value)


def resample_weights(people: np.ndarray) -> np.ndarray:
    """Return (1 + resamples) x images weights from resampling ``people``. Row 0 is all ones."""
    return np.vstack(list(_iter_weights(people)))


def resample_statistic(
    people: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return ``statistic(resample_weights(people))``, with bounded memory."""
    return np.concatenate([statistic(weights) for weights in _iter_weights(people)])


def resample_means(people: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return (1 + resamples) x columns means of ``values`` (images x columns), ignoring NaN."""
    filled, is_finite = np.nan_to_num(values), np.isfinite(values).astype(float)
    with np.errstate(invalid="ignore"):
        return resample_statistic(people, lambda weights: weights @ filled / (weights @ is_finite))


def _iter_weights(people: np.ndarray) -> Iterator[np.ndarray]:
    unique_people, person_indices = np.unique(people, return_inverse=True)
    person_count, rng = len(unique_people), np.random.default_rng(0)
    probabilities = np.full(person_count, 1 / person_count)
    yield np.ones((1, len(people)))
    for _ in range(RESAMPLE_COUNT // _CHUNK_SIZE):
        yield rng.multinomial(person_count, probabilities, _CHUNK_SIZE)[:, person_indices]


def compute_weighted_means(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Average ``values`` (images x columns) under each row of ``weights``, ignoring NaN."""
    with np.errstate(invalid="ignore"):
        return weights @ np.nan_to_num(values) / (weights @ np.isfinite(values))


def compute_weighted_aucs(
    weights: np.ndarray, labels: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    """Return each column's AUC under each row of ``weights``, or NaN if a class is absent."""
    aucs = []
    for is_positive, column in zip(labels.T, scores.T, strict=True):
        order = np.argsort(column[~is_positive])
        negative_cumsum = np.pad(weights[:, ~is_positive][:, order].cumsum(1), ((0, 0), (1, 0)))
        # A tie counts half.
        ranks = (
            np.searchsorted(column[~is_positive][order], column[is_positive], side)
            for side in ("left", "right")
        )
        concordant_weight = (
            sum((negative_cumsum[:, rank] * weights[:, is_positive]).sum(1) for rank in ranks) / 2
        )
        with np.errstate(invalid="ignore"):
            aucs.append(
                concordant_weight / (negative_cumsum[:, -1] * weights[:, is_positive].sum(1))
            )
    return np.stack(aucs, 1)


def compute_row_means(means: np.ndarray) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean(means, -1)


def compute_interval(means: np.ndarray) -> Interval:
    """Return the percentile interval of ``means``, one per row of ``resample_weights``."""
    low, high = np.nanquantile(means[1:], (0.025, 0.975))
    return Interval(float(means[0]), float(low), float(high))


def compute_estimate(means: np.ndarray) -> Estimate:
    """Return ``compute_interval(means)``, rounded for storage."""
    value, low, high = compute_interval(means)
    return Estimate(value=round(value, 5), low=round(low, 5), high=round(high, 5))


def compute_normal_interval(values: np.ndarray) -> Interval:
    """Return the normal bootstrap interval of a fraction, from its resampled ``values``.

    It suits a statistic that resampling biases, whose percentiles may exclude the value itself.
    """
    value, margin = float(values[0]), _Z * float(values[1:].std())
    return Interval(value, max(0, value - margin), min(1, value + margin))


def compute_wilson_interval(fraction: float, count: int, z: float = _Z) -> Interval:
    """Return Wilson's score interval for ``fraction`` of ``count`` independent trials."""
    centre = (fraction * count + z**2 / 2) / (count + z**2)
    margin = z * math.sqrt(fraction * (1 - fraction) * count + z**2 / 4) / (count + z**2)
    low, high = min(fraction, centre - margin), max(fraction, centre + margin)
    return Interval(fraction, max(0, low), min(1, high))


def compute_rate_interval(hits: np.ndarray, people: np.ndarray, z: float = _Z) -> Interval:
    """Return the mean of the booleans ``hits`` with Wilson's interval, a trial per person."""
    if not len(hits):
        return Interval()
    return compute_wilson_interval(float(hits.mean()), len(np.unique(people)), z)


def compute_gap_interval(groups: Sequence[tuple[np.ndarray, np.ndarray]]) -> Interval:
    """Return the highest minus the lowest rate of ``groups``, each a pair of hits and people.

    Newcombe's intervals for all pairs of groups are Bonferroni-corrected, so they bound the largest
    gap although it is selected from the data.
    """
    z = -float(ndtri(0.025 / math.comb(len(groups), 2)))
    rates, lows, highs = np.array([compute_rate_interval(*group, z) for group in groups]).T
    gaps, is_pair = rates[:, None] - rates, ~np.eye(len(groups), dtype=bool)
    margins = np.hypot((rates - lows)[:, None], highs - rates)
    low, high = (gaps - margins)[is_pair].max(), (gaps + margins.T)[is_pair].max()
    return Interval(float(gaps.max()), max(0.0, float(low)), float(high))


def compute_clustered_interval(values: np.ndarray, people: np.ndarray) -> Interval:
    """Return the mean of ``values`` with Student's interval from a cluster-robust error.

    The bounds are NaN for one person.
    """
    if not len(values):
        return Interval()
    mean = float(values.mean())
    if (count := len(residuals := _sum_by_person(values - mean, people))) < 2:
        return Interval(mean)
    error = math.sqrt(residuals @ residuals * count / (count - 1)) / len(values)
    margin = float(stdtrit(count - 1, 0.975)) * error
    return Interval(mean, mean - margin, mean + margin)


def compute_clustered_p_value(deltas: np.ndarray, people: np.ndarray) -> float:
    """Return the two-sided p-value of the sum of the column means of ``deltas``, ignoring NaN.

    The variance is that of swapping the two models for each person at random, as in McNemar's test.
    Unlike a bootstrap's, it does not vanish when a few people all change the same way.
    """
    totals = _sum_by_person(np.nansum(deltas / np.isfinite(deltas).sum(0), 1), people)
    deviation = math.sqrt(totals @ totals)
    return float(2 * ndtr(-abs(totals.sum()) / deviation)) if deviation > 1e-9 else 1.0


def apply_holm_test(p_values: ArrayLike, alpha: float = 0.05) -> np.ndarray:
    """Return which of ``p_values`` are significant at the family-wise error rate ``alpha``.

    >>> apply_holm_test([0.03, 0.01, 0.04]).tolist()
    [False, True, False]
    """
    order = np.argsort(p_values := np.asarray(p_values, float))
    is_below = p_values[order] <= alpha / np.arange(len(order), 0, -1)
    return np.logical_and.accumulate(is_below)[order.argsort()]


def _sum_by_person(values: np.ndarray, people: np.ndarray) -> np.ndarray:
    return np.bincount(np.unique(people, return_inverse=True)[1], values)


def compute_auc_interval(labels: np.ndarray, scores: np.ndarray, people: np.ndarray) -> Interval:
    """Return one attribute's AUC with its bootstrap interval, or NaN if a class is absent.

    Every resample of a perfect ranking is perfect, however few people it has. So the interval
    reaches at least Wilson's bound for a perfect score on the people of the smaller class.
    """
    if not (count := min(len(np.unique(people[mask])) for mask in (labels, ~labels))):
        return Interval()
    aucs = resample_statistic(
        people, lambda weights: compute_weighted_aucs(weights, labels[:, None], scores[:, None])
    )
    value, low, high = compute_interval(aucs[:, 0])
    bound = compute_wilson_interval(1, count).low
    return Interval(value, min(low, bound, value), max(high, 1 - bound, value))


def compute_mean_interval(values: Sequence[float]) -> Estimate:
    """Return the mean of ``values`` with Student's interval.

    With five folds, an interval of 1.96 standard errors would be a third too narrow.
    """
    mean, margin = fmean(values), stdtrit(len(values) - 1, 0.975) * _compute_standard_error(values)
    return Estimate(value=mean, low=mean - margin, high=mean + margin)


def compute_paired_p_value(deltas: Sequence[float]) -> float | None:
    """Return the two-sided paired t-test's p-value, or None if ``deltas`` are all equal."""
    error = _compute_standard_error(deltas)
    return float(2 * stdtr(len(deltas) - 1, -abs(fmean(deltas)) / error)) if error else None


def _compute_standard_error(values: Sequence[float]) -> float:
    return stdev(values) / math.sqrt(len(values))


def compute_seed_margin(runs: Sequence[Sequence[float]], reference_count: int = 1) -> float:
    """Return Student's margin for one run minus the mean of ``reference_count`` other runs.

    ``runs`` holds, for each of one or more metrics, its value under each seed. Their variances are
    pooled. Metrics of one run are correlated, so pooling adds no degrees of freedom.
    """
    runs = [values for values in runs if len(values) > 1]
    pooled_variance = fmean(map(variance, runs)) * (1 + 1 / reference_count)
    return float(stdtrit(min(map(len, runs)) - 1, 0.975) * math.sqrt(pooled_variance))


def add_seed_variance(gain: Estimate, runs: Sequence[float]) -> Estimate:
    """Widen the bootstrap interval of ``gain`` by the seed margin of ``runs``, in quadrature."""
    if len(runs) < 2:
        return gain
    lower_margin, upper_margin = (
        math.hypot(bound - gain.value, compute_seed_margin([runs]))
        for bound in (gain.low, gain.high)
    )
    return Estimate(value=gain.value, low=gain.value - lower_margin, high=gain.value + upper_margin)
