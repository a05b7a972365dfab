"""Age metrics with 95% confidence intervals."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from softbio.audit.differences import OVERALL
from softbio.audit.statistics import EMPTY_SLICE, compare_intervals, list_slices, to_columns
from softbio.evaluation import uncertainty
from softbio.evaluation.intervals import AGE_BANDS


def assign_age_bands(ages: np.ndarray) -> np.ndarray:
    """Return the name of the band of each of ``ages``.

    >>> assign_age_bands(np.array([12, 13, np.nan])).tolist()
    ['0-12', '13-19', '(empty)']
    """
    return np.array([*AGE_BANDS, EMPTY_SLICE])[np.digitize(ages, list(AGE_BANDS.values()))]


def iter_age_rows(
    ages: np.ndarray, estimates: np.ndarray, people: np.ndarray, slices: Mapping[str, np.ndarray]
) -> Iterator[dict[str, Any]]:
    """Yield the metrics of all images, and then of each slice.

    ``estimates`` has a row per image: the years, and the bounds of their interval or NaN.
    """
    years, low, high = estimates.T
    errors, is_covered = years - ages, (low <= ages) & (ages <= high)
    is_scored = np.isfinite(errors)

    def compute_mae(mask: np.ndarray) -> uncertainty.Interval:
        interval = uncertainty.compute_clustered_interval(np.abs(errors[mask]), people[mask])
        return interval._replace(low=float(np.maximum(interval.low, 0)))

    for by, name, mask in [("", OVERALL, is_scored), *list_slices(slices, is_scored)]:
        mae = compute_mae(mask)
        bias = uncertainty.compute_clustered_interval(errors[mask], people[mask])
        has_interval = mask & np.isfinite(high - low)
        coverage = uncertainty.compute_rate_interval(is_covered[has_interval], people[has_interval])
        yield {
            "by": by,
            "slice": name,
            "pictures": int(mask.sum()),
            **to_columns(mae=mae, bias=bias, coverage=coverage),
            # A lower error is better, hence the order.
            "verdict": compare_intervals(compute_mae(is_scored & ~mask), mae),
        }
