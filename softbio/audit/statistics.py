"""Audit metrics with 95% confidence intervals, and slice assignment.

Images of one person are not independent, so intervals use the number of people as the sample size.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from softbio.data.sheet import parse_number
from softbio.errors import DataError
from softbio.evaluation import metrics, uncertainty
from softbio.evaluation.uncertainty import Interval

MAX_SLICES = 30
#: The slice of the images that have no value in a column.
EMPTY_SLICE = "(empty)"
#: By error rate, the label of the images that it is measured on.
ERROR_RATES = {"missed_rate": True, "false_alarm_rate": False}

_MAX_DISCRETE_VALUES = 8


class Cases(NamedTuple):
    """One attribute's labels and predicted probabilities, with each image's person ID."""

    labels: np.ndarray
    probabilities: np.ndarray
    people: np.ndarray
    threshold: float

    @property
    def predicted(self) -> np.ndarray:
        return self.probabilities >= self.threshold

    def select_rows(self, rows: np.ndarray) -> "Cases":
        return Cases(self.labels[rows], self.probabilities[rows], self.people[rows], self.threshold)

    def compute_accuracy(self, mask: np.ndarray) -> Interval:
        """Return the accuracy over the rows in ``mask``, with a Wilson score interval."""
        is_correct = self.predicted == self.labels
        return uncertainty.compute_rate_interval(is_correct[mask], self.people[mask])

    def select_errors(self, label: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return, for the images with ``label``, which are predicted wrongly, and their people."""
        mask = self.labels == label
        return self.predicted[mask] != label, self.people[mask]

    def compute_precision(self) -> Interval:
        return self.compute_accuracy(self.predicted)

    def compute_recall(self) -> Interval:
        return self.compute_accuracy(self.labels)

    def compute_balanced_accuracy(self) -> Interval:
        rates = np.array([self.compute_recall(), self.compute_accuracy(~self.labels)])
        lower_margin, upper_margin = np.hypot(*(rates[:, 1:] - rates[:, :1])) / 2
        return Interval(value := rates[:, 0].mean(), value - lower_margin, value + upper_margin)

    def compute_auc(self) -> Interval:
        return uncertainty.compute_auc_interval(self.labels, self.probabilities, self.people)

    def compute_ece(self) -> Interval:
        """Return the expected calibration error, with a normal bootstrap interval."""
        if not len(self.labels):
            return Interval()
        bin_errors = np.eye(metrics.ECE_BINS)[metrics.compute_bin_indices(self.probabilities)]
        bin_errors *= (self.probabilities - self.labels)[:, None]
        errors = uncertainty.resample_statistic(
            self.people, lambda weights: np.abs(weights @ bin_errors).sum(1) / weights.sum(1)
        )
        return uncertainty.compute_normal_interval(errors)

    def compare_slice(self, rows: np.ndarray) -> str:
        """Compare the balanced accuracy of the mask ``rows`` with that of the other rows.

        Return "worse" or "better", or "" if the confidence intervals overlap.
        """
        return compare_intervals(
            *(self.select_rows(mask).compute_balanced_accuracy() for mask in (rows, ~rows))
        )

    def iter_gaps(self, names: np.ndarray) -> Iterator[dict[str, Any]]:
        """Yield the widest gap in each of ``ERROR_RATES`` between the slices in ``names``."""
        for metric, label in ERROR_RATES.items():
            groups = {
                str(name): self.select_rows(names == name).select_errors(label)
                for name in np.unique(names[(self.labels == label) & (names != EMPTY_SLICE)])
            }
            if len(groups) > 1:
                lowest, *_, highest = sorted(groups, key=lambda name: groups[name][0].mean())
                gap = uncertainty.compute_gap_interval(list(groups.values()))
                yield {"metric": metric, "highest": highest, "lowest": lowest} | to_columns(gap=gap)


#: Each metric of an attribute, by its column in ``Audit.attributes``.
METRICS = {
    "precision": Cases.compute_precision,
    "recall": Cases.compute_recall,
    "balanced_accuracy": Cases.compute_balanced_accuracy,
    "auc": Cases.compute_auc,
    "ece": Cases.compute_ece,
}


def compare_intervals(first: Interval, second: Interval) -> str:
    """Return "worse" if ``first`` is entirely below ``second``, "better" if above, or else ""."""
    if first.high < second.low:
        return "worse"
    return "better" if first.low > second.high else ""


def to_columns(**intervals: Interval) -> dict[str, float]:
    return {
        metric + suffix: float(value)
        for metric, interval in intervals.items()
        for suffix, value in zip(("", "_low", "_high"), interval, strict=True)
    }


def list_slices(
    slices: Mapping[str, np.ndarray], row_mask: np.ndarray
) -> list[tuple[str, str, np.ndarray]]:
    """Return the column, name and mask of each slice of the rows in ``row_mask``."""
    return [
        (by, name, row_mask & (names == name))
        for by, names in slices.items()
        for name in sorted(np.unique(names[row_mask]).tolist(), key=_get_natural_sort_key)
    ]


def _get_natural_sort_key(name: str) -> tuple[float, str]:
    leading_number = re.match(r"-?\d+(\.\d+)?(e[+-]\d+)?", name)
    return float(leading_number[0]) if leading_number else np.inf, name


def assign_slices(column: str, cells: Sequence[str]) -> np.ndarray:
    """Return the slice name of each of ``cells``: its case-folded value.

    A numeric ``column`` with over ``_MAX_DISCRETE_VALUES`` distinct values is split into terciles.
    """
    texts = np.array([cell.casefold() or EMPTY_SLICE for cell in cells])
    try:
        values = np.array([parse_number(cell) if cell else np.nan for cell in cells])
    except ValueError:
        values = np.zeros(0)
    if len(np.unique(values)) > _MAX_DISCRETE_VALUES:
        return assign_terciles(values)
    if (value_count := len(set(texts))) > MAX_SLICES:
        raise DataError(
            f"Column {column!r} has {value_count:,} distinct values, expected at most "
            f"{MAX_SLICES}. Slice by another column."
        )
    return texts


def assign_terciles(values: np.ndarray) -> np.ndarray:
    """Return the tercile of each of ``values``, named by its range.

    >>> assign_terciles(np.array([1, 2, 3, 4, 5, 6, np.nan])).tolist()[::2]
    ['1 to 2', '3 to 4', '5 to 6', '(empty)']
    """
    names, finite_mask = np.full(len(values), EMPTY_SLICE, object), np.isfinite(values)
    if finite_mask.any():
        terciles = np.digitize(values, np.quantile(values[finite_mask], (1 / 3, 2 / 3)), right=True)
        for tercile in np.unique(terciles[finite_mask]):
            rows = finite_mask & (terciles == tercile)
            low, high = f"{values[rows].min():.4g}", f"{values[rows].max():.4g}"
            names[rows] = low if low == high else f"{low} to {high}"
    return names.astype(str)
