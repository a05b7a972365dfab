"""Standard multi-label classification metrics."""

from collections.abc import Iterable, Mapping

import numpy as np

from softbio.models.report import AttributeScores, Scores

ECE_BINS = 15


def compute_bin_indices(probabilities: np.ndarray) -> np.ndarray:
    return np.minimum((probabilities * ECE_BINS).astype(int), ECE_BINS - 1)


def compute_calibration_error(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the expected calibration error of one attribute, over bins of equal width."""
    bins = compute_bin_indices(probabilities)
    return float(np.abs(np.bincount(bins, probabilities - labels)).sum() / len(labels))


def compute_auc(labels: np.ndarray, scores: np.ndarray) -> float | None:
    """Return the area under the ROC curve; over several attributes, micro-averaged."""
    if labels.all() or not labels.any():
        return None
    from sklearn.metrics import roc_auc_score  # Deferred to keep app start-up fast.

    return float(roc_auc_score(labels.ravel(), scores.ravel()))


def compute_balanced_accuracy(
    labels: np.ndarray,
    predicted: np.ndarray,
    weights: np.ndarray,
    label_mask: np.ndarray | bool = True,
) -> np.ndarray:
    """Return the mean of the true-positive and true-negative rates, or NaN without both classes.

    ``weights`` has a weight per image, and may have a row for each of several resamples.
    """
    is_correct = predicted == labels
    with np.errstate(invalid="ignore"):
        rates = [
            weights @ (is_correct & mask) / (weights @ mask)
            for mask in (labels & label_mask, ~labels & label_mask)
        ]
    return np.asarray(np.add(*rates) / 2)


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of ``values``, ignoring None."""
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def score_attributes(
    attributes: list[str],
    labels: np.ndarray,
    probabilities: np.ndarray,
    thresholds: Iterable[float],
    in_zone: Mapping[str, np.ndarray],
    label_mask: np.ndarray | None = None,
) -> Scores:
    """Score ``probabilities`` (images x attributes) against boolean ``labels``.

    ``in_zone`` marks, for each attribute with a zone, the images whose heatmap peak is inside it.
    Labels outside ``label_mask`` are ignored. Averaging follows the benchmarks; on other data, use
    ``Scores.to_macro_average``.
    """
    label_mask = np.ones_like(labels, bool) if label_mask is None else label_mask
    labels = labels & label_mask
    predicted = (probabilities >= np.array(list(thresholds))) & label_mask
    scores_by_attribute = {
        name: score_attribute(
            labels[rows, k],
            probabilities[rows, k],
            predicted[rows, k],
            in_zone[name][rows] if name in in_zone else None,
        )
        for k, (name, rows) in enumerate(zip(attributes, label_mask.T, strict=True))
    }
    true_positive_counts = (labels & predicted).sum(1)
    accuracy, precision, recall = (
        _compute_ratio(
            (true_positive_counts / np.maximum(1, mask.sum(1))).sum(), label_mask.any(1).sum()
        )
        or 0.0
        for mask in (labels | predicted, predicted, labels)
    )
    return Scores(
        pictures=len(labels),
        mean_accuracy=compute_mean(
            scores.balanced_accuracy for scores in scores_by_attribute.values()
        ),
        accuracy=accuracy,
        precision=precision,
        recall=recall,
        f1=_compute_ratio(2 * precision * recall, precision + recall) or 0.0,
        plain_accuracy=_compute_ratio((labels == predicted)[label_mask].sum(), label_mask.sum())
        or 0.0,
        auc=compute_auc(labels[label_mask], probabilities[label_mask]),
        ece=compute_mean(scores.ece for scores in scores_by_attribute.values()) or 0.0,
        peak_in_zone=compute_mean(scores.peak_in_zone for scores in scores_by_attribute.values()),
        attributes=scores_by_attribute,
    )


def score_attribute(
    labels: np.ndarray,
    probabilities: np.ndarray,
    predicted: np.ndarray,
    in_zone: np.ndarray | None = None,
) -> AttributeScores:
    true_positives = labels & predicted
    balanced = float(compute_balanced_accuracy(labels, predicted, np.ones(len(labels))))
    return AttributeScores(
        positives=int(labels.sum()),
        balanced_accuracy=None if np.isnan(balanced) else balanced,
        accuracy=_compute_ratio((labels == predicted).sum(), len(labels)),
        precision=_compute_ratio(true_positives.sum(), predicted.sum()),
        recall=_compute_ratio(true_positives.sum(), labels.sum()),
        f1=_compute_ratio(2 * true_positives.sum(), labels.sum() + predicted.sum()),
        auc=compute_auc(labels, probabilities),
        ece=compute_calibration_error(labels, probabilities) if len(labels) else None,
        peak_in_zone=None
        if in_zone is None
        else _compute_ratio(in_zone[true_positives].sum(), true_positives.sum()),
    )


def _compute_ratio(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None
