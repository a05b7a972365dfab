"""Reliability diagrams, probability histograms, and scores by crop height, distance and group."""

import numpy as np

from softbio.attributes import PERCEIVED_GROUP, AttributeSpec
from softbio.data.dataset import Dataset
from softbio.evaluation import ages, attributes, metrics
from softbio.imaging.read import read_image
from softbio.inference.age_model import AgeModel
from softbio.inference.model import Model
from softbio.models.calibration import apply_platt_scaling
from softbio.models.report import Scores
from softbio.reporting.evidence.records import AgeCurves, AttributeCurves, Bin, Curves, Histogram

# The model's report already has the shorter distances.
_FAR_DISTANCES_M = (10, 15, 20)
#: Maps each range of original crop height to its exclusive upper bound in pixels.
_HEIGHT_RANGES = {
    "under 70 px": 70,
    "70-109 px": 110,
    "110-149 px": 150,
    "150-199 px": 200,
    "200 px and over": np.inf,
}
_MIN_GROUP_SIZE = 30


def compute_reliability_bins(labels: np.ndarray, probabilities: np.ndarray) -> list[Bin]:
    bins = metrics.compute_bin_indices(probabilities)
    return [
        Bin(
            count=int((rows := bins == index).sum()),
            predicted=round(probabilities[rows].mean(), 4),
            observed=round(labels[rows].mean(), 4),
        )
        for index in np.unique(bins)
    ]


def add_curves(record: Curves, model: Model, dataset: Dataset) -> None:
    """Compute the curves of ``model`` on ``dataset``, and store them in ``record`` by task."""
    if isinstance(model, AgeModel):
        record.age_models[model.name] = compute_age_curves(model, dataset)
    else:
        record.attribute_models[model.name] = compute_attribute_curves(model, dataset)


def compute_attribute_curves(model: Model, dataset: Dataset) -> AttributeCurves:
    config, attribute_count = model.config, len(model.config.attributes)
    dataset = dataset.select_attributes(config.attributes)
    dataset = dataset.select_rows(np.flatnonzero(dataset.label_mask.any(1)))
    test, unseen = dataset.get_split("test"), dataset.get_unseen_mask("test")
    logits = attributes.compute_logits(model, test, f"Running {model.name}")
    labels, label_mask = test.labels, test.label_mask
    probabilities = config.calibration.to_probabilities(logits)[:, :attribute_count]
    thresholds = config.calibration.thresholds[model.rule][:attribute_count]
    unseen_label_mask = label_mask & unseen[:, None]

    def score_groups(masks: dict[str, np.ndarray], subset_mask: np.ndarray) -> dict[str, Scores]:
        return {
            name: metrics.score_attributes(
                test.attributes, labels[rows], probabilities[rows], thresholds, {}, label_mask[rows]
            ).model_copy(update={"attributes": {}})
            for name, group_mask in masks.items()
            if (rows := group_mask & subset_mask).sum() >= _MIN_GROUP_SIZE
        }

    def compute_histogram(values: np.ndarray) -> list[int]:
        return np.histogram(values, 100, (0, 1))[0].tolist()

    columns = zip(
        dataset.attributes, labels.T, probabilities.T, unseen_label_mask.T, thresholds, strict=True
    )
    # Crop height depends on the camera, so it is not comparable across data sets.
    height_masks = {} if config.face_frame or dataset.source_names else _group_by_height(test)
    return AttributeCurves(
        reliability=_compute_reliability_diagrams(
            labels[unseen_label_mask],
            logits[:, :attribute_count][unseen_label_mask],
            probabilities[unseen_label_mask],
        ),
        histograms={
            name: Histogram(
                positives=compute_histogram(values[rows & is_positive]),
                negatives=compute_histogram(values[rows & ~is_positive]),
                threshold=threshold,
            )
            for name, is_positive, values, rows, threshold in columns
            if rows.any()
        },
        specs=config.specs,
        by_height={
            "all": score_groups(height_masks, np.ones_like(unseen)),
            "unseen": score_groups(height_masks, unseen),
        },
        by_group=score_groups(_group_by_labels(test, config.specs), unseen),
    )


def compute_age_curves(model: AgeModel, dataset: Dataset) -> AgeCurves:
    by_distance = ages.predict_by_distance(
        model, dataset.require_ages().get_split("test"), f"Running {model.name}", _FAR_DISTANCES_M
    )
    trained = [
        predictions
        for predictions in by_distance.values()
        if predictions.metres <= model.config.distances[-1]
    ]
    labels = np.concatenate([predictions.faces.labels for predictions in trained])
    logits = np.concatenate([predictions.outputs[:, :1] for predictions in trained])
    return AgeCurves(
        reliability=_compute_reliability_diagrams(
            labels, logits, model.config.calibration.to_probabilities(logits)
        ),
        by_distance=(model.report.by_distance if model.report else {})
        | {
            name: ages.score_predictions(model, predictions)
            for name, predictions in by_distance.items()
        },
        trained_metres=model.config.distances[-1],
    )


def _compute_reliability_diagrams(
    labels: np.ndarray, logits: np.ndarray, calibrated: np.ndarray
) -> dict[str, list[Bin]]:
    return {
        "As trained": compute_reliability_bins(labels, apply_platt_scaling(logits, 1, 0)),
        "Calibrated": compute_reliability_bins(labels, calibrated),
    }


def _group_by_height(dataset: Dataset) -> dict[str, np.ndarray]:
    range_indices = np.digitize(
        [len(read_image(path)) for path in dataset.paths], list(_HEIGHT_RANGES.values())
    )
    return {name: range_indices == index for index, name in enumerate(_HEIGHT_RANGES)}


def _group_by_labels(dataset: Dataset, specs: dict[str, AttributeSpec]) -> dict[str, np.ndarray]:
    """Return a row mask of ``dataset`` for each gender and age label in ``specs``."""
    groups = {}
    for name, spec in specs.items():
        if spec.group == PERCEIVED_GROUP:
            column = dataset.attributes.index(name)
            groups[spec.label] = dataset.labels[:, column]
            if spec.opposite:
                groups[spec.opposite] = ~dataset.labels[:, column] & dataset.label_mask[:, column]
    return groups
