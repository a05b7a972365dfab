"""Distance study: compare a shallow and a deep body model on the same degraded images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from softbio.data import read_for_model, read_sources
from softbio.data.dataset import Dataset
from softbio.data.sources import Source
from softbio.errors import DataError
from softbio.evaluation import uncertainty
from softbio.evaluation.metrics import compute_balanced_accuracy
from softbio.explain.distance_sweep import BODY_DISTANCES_M, UNMODIFIED
from softbio.imaging.distance import simulate_body_distance
from softbio.inference.model import Model
from softbio.reporting.evidence.depth_distance import DepthDistance, DistanceScores, PairedScores
from softbio.studies.depth import select_unseen_people

# An attribute is scored only if it has this many positive and this many negative labels.
_MIN_CLASS_COUNT = 10


def read_test_images(root: Path, model: Model) -> Dataset:
    """Read the test images of unseen people: CCP's if ``model`` has that source under ``root``."""
    sources = map(Source.model_validate, model.config.recipe.get("sources", ()))
    if ccp := [source for source in sources if source.path == "ccp" and (root / "ccp").is_dir()]:
        return select_unseen_people(read_sources(root, ccp, model.config.outputs))
    return select_unseen_people(read_for_model(root, model.config))


def run_distance_study(
    pair: Sequence[Model], dataset: Dataset, distances: Sequence[float] = BODY_DISTANCES_M
) -> DepthDistance:
    """Score ``pair``, the shallower first, on ``dataset`` at each of ``distances``.

    ``distances`` starts with ``UNMODIFIED``. All scores share one set of bootstrap resamples, so
    differences between models and between distances are paired.
    """
    dataset = dataset.select_attributes(pair[0].config.attributes)
    class_counts = [
        (labels & dataset.label_mask).sum(0) for labels in (dataset.labels, ~dataset.labels)
    ]
    columns = np.flatnonzero(np.minimum(*class_counts) >= _MIN_CLASS_COUNT)
    if not len(columns):
        raise DataError(
            f"No attribute has {_MIN_CLASS_COUNT} positive and {_MIN_CLASS_COUNT} negative labels "
            f"in the {len(dataset)} test images of unseen people. Use a larger dataset."
        )
    weights = uncertainty.resample_weights(dataset.people)
    # Each is distances x models x resamples.
    aucs, accuracies = np.array(
        [
            [_score_model(model, dataset, distance_m, columns, weights) for model in pair]
            for distance_m in distances
        ]
    ).transpose(2, 0, 1, 3)
    return DepthDistance(
        data=" and ".join(dataset.source_names) or dataset.source.name,
        image_count=len(dataset),
        models=[model.name for model in pair],
        attributes=[pair[0].config.specs[dataset.attributes[column]].label for column in columns],
        auc=_summarise_scores(aucs, distances),
        accuracy=_summarise_scores(accuracies, distances),
    )


def _score_model(
    model: Model, dataset: Dataset, distance_m: float, columns: np.ndarray, weights: np.ndarray
) -> list[np.ndarray]:
    """Return the mean AUC and the mA over ``columns``, under each row of ``weights``."""
    crops = dataset.iter_images(f"Running {model.name} at {distance_m} m")
    if distance_m != UNMODIFIED:
        crops = (
            simulate_body_distance(crop, distance_m, seed=row) for row, crop in enumerate(crops)
        )
    calibration = model.config.calibration
    probabilities = calibration.to_probabilities(model.compute_logits(crops))
    predictions = (probabilities >= calibration.thresholds[model.rule])[:, columns]
    labels, label_mask = dataset.labels[:, columns], dataset.label_mask[:, columns]
    aucs = [
        uncertainty.compute_weighted_aucs(
            weights[:, mask], dataset.labels[mask, column, None], probabilities[mask, column, None]
        )
        for column, mask in zip(columns, label_mask.T, strict=True)
    ]
    accuracies = compute_balanced_accuracy(labels, predictions, weights, label_mask)
    return [uncertainty.compute_row_means(values) for values in (np.hstack(aucs), accuracies)]


def _summarise_scores(scores: np.ndarray, distances: Sequence[float]) -> DistanceScores:
    """Summarise ``scores`` (distances x models x resamples), whose first row is unmodified."""

    def compare_pair(pair_scores: np.ndarray) -> PairedScores:
        shallow, deep, gain = map(
            uncertainty.compute_estimate, (*pair_scores, pair_scores[1] - pair_scores[0])
        )
        return PairedScores(shallow=shallow, deep=deep, gain=gain)

    simulated_mean = scores[1:].mean(0)
    return DistanceScores(
        by_distance=dict(zip(distances, map(compare_pair, scores), strict=True)),
        simulated=compare_pair(simulated_mean),
        change=compare_pair(simulated_mean - scores[0]),
    )
