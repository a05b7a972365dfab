"""Paired differences between two models, overall and for each attribute and slice."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from softbio.evaluation import uncertainty

#: The slice of all images, and the attribute that is the mean of all attributes.
OVERALL = "all"
COLUMNS = ("attribute", "by", "slice", "pictures", "metric", "difference", "low", "high", "p_value")

# With fewer people than this in one class, a slice is compared by plain accuracy.
_MIN_CLASS_SIZE = 5


class PairedScores(NamedTuple):
    """One attribute's per-image differences, with NaN where either model has no score."""

    deltas: np.ndarray
    #: The binary labels if ``deltas`` are of correctness. None if they are of absolute error.
    labels: np.ndarray | None = None


def compute_differences(
    pairs: Mapping[str, PairedScores], slices: Mapping[str, np.ndarray], people: np.ndarray
) -> pd.DataFrame:
    """Return a row of ``COLUMNS`` and a verdict per attribute and slice, regressions first.

    Verdicts are Holm-corrected in two families, the overall rows and the slices' rows. Each is
    two-sided at 5%, so that equal models get any "worse" with a probability of at most 5%.
    """
    masks = {("", OVERALL): np.ones(len(people), bool)} | {
        (by, str(name)): names == name for by, names in slices.items() for name in np.unique(names)
    }
    rows = [
        {"by": by, "slice": name, **row}
        for (by, name), mask in masks.items()
        for row in _compare_slice(pairs, people, mask)
    ]
    table = pd.DataFrame(rows, columns=COLUMNS)
    is_significant = table.groupby(table.by == "").p_value.transform(uncertainty.apply_holm_test)
    is_worse = (table.difference < 0) != (table.metric == "mae")
    table["verdict"] = np.where(is_significant, np.where(is_worse, "worse", "better"), "")
    return table


def _compare_slice(
    pairs: Mapping[str, PairedScores], people: np.ndarray, mask: np.ndarray
) -> Iterator[dict[str, Any]]:
    """Yield the rows of the images in ``mask``. Each metric is a mean of its strata's means."""
    people, strata_by_key = people[mask], {}
    for attribute, (deltas, labels) in pairs.items():
        if not (is_scored := np.isfinite(deltas := deltas[mask])).any():
            continue
        metric, classes = "mae" if labels is None else "accuracy", [is_scored]
        if labels is not None:
            both_classes = [is_scored & labels[mask], is_scored & ~labels[mask]]
            if min(len(np.unique(people[rows])) for rows in both_classes) >= _MIN_CLASS_SIZE:
                metric, classes = "balanced_accuracy", both_classes
        strata_by_key[attribute, metric] = [np.where(rows, deltas, np.nan) for rows in classes]
    if not strata_by_key:
        return
    strata = np.column_stack([stratum for group in strata_by_key.values() for stratum in group])
    keys = [key for key, group in strata_by_key.items() for _ in group]
    selections = [(key, np.array([other == key for other in keys])) for key in strata_by_key]
    if (is_balanced := np.array([metric == "balanced_accuracy" for _, metric in keys])).sum() > 2:
        selections.insert(0, ((OVERALL, "balanced_accuracy"), is_balanced))
    means = uncertainty.resample_means(people, strata)
    for (attribute, metric), columns in selections:
        interval = uncertainty.compute_interval(uncertainty.compute_row_means(means[:, columns]))
        yield {
            "attribute": attribute,
            "pictures": int(np.isfinite(strata[:, columns]).any(1).sum()),
            "metric": metric,
            **dict(zip(("difference", "low", "high"), interval, strict=True)),
            "p_value": uncertainty.compute_clustered_p_value(strata[:, columns], people),
        }
