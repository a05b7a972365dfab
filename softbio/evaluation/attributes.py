"""Calibrate and evaluate an attribute model, using the inference code path."""

from dataclasses import replace
from itertools import compress

import numpy as np

from softbio.attributes import VISIBILITY_OUTPUTS, Part
from softbio.data.dataset import Dataset
from softbio.data.truncation import sample_truncated_views
from softbio.evaluation.calibration import fit_calibration, fit_recall_threshold, has_both_classes
from softbio.evaluation.evaluator import Evaluator
from softbio.evaluation.groups import score_groups
from softbio.evaluation.metrics import score_attribute
from softbio.inference.model import Model
from softbio.models.calibration import Calibration, CalibrationSplit
from softbio.models.report import AttributeReport, Scores
from softbio.progress import log_message

#: The target recall for the threshold of the "person" output.
PERSON_RECALL = 0.985
# A model that separates people perfectly would otherwise get a threshold next to 1.
_MAX_PERSON_THRESHOLD = 0.9

_MAX_TRUNCATED_VIEWS = 600


def calibrate(
    model: Model, dataset: Dataset, split: CalibrationSplit, rule: str, scale: bool
) -> Model:
    """Fit Platt scaling and thresholds to the human labels in ``split``."""
    subset = dataset.select_attributes(model.config.outputs).get_split(split)
    logits = compute_logits(model, subset, f"Calibrating on {split}")
    logits, labels, label_mask, weights = _add_truncated_views(model, subset, logits)
    previous = model.config.calibration
    if skipped_names := list(compress(subset.attributes, ~has_both_classes(labels, label_mask))):
        log_message(
            f"The {split} labels of {', '.join(skipped_names)} are missing or of one class, "
            "so their calibration is unchanged."
        )
    calibration = fit_calibration(
        logits,
        labels,
        split,
        rule,
        scale,
        tuple(previous.thresholds),
        label_mask,
        weights,
        previous,
    )
    calibration = calibration.model_copy(update={"pictures": len(subset)})
    if model.config.visibility:
        calibration = _set_visibility_thresholds(calibration, previous, logits, labels)
    config = model.config.model_copy(update={"calibration": calibration})
    return replace(model, config=config, report=None)


def _add_truncated_views(
    model: Model, dataset: Dataset, logits: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return ``dataset``'s logits, labels, label mask and weights, followed by truncated views.

    Human visibility labels are scarce. A truncated view of an upright full-body image has
    exact visibility labels, and replaces that image's, which are all positive.
    """
    labels, label_mask = dataset.labels, dataset.label_mask.copy()
    weights = dataset.calibration_weights
    weights = np.ones(len(dataset)) if weights is None else weights
    part_columns = slice(-len(Part), None)
    is_upright = labels[:, part_columns].all(1) & model.config.visibility
    rows, windows = sample_truncated_views(is_upright, _MAX_TRUNCATED_VIEWS)
    if not len(rows):
        return logits, labels, label_mask, weights
    label_mask[is_upright, part_columns] = False
    preprocessing = model.config.preprocessing
    view_logits = model.compute_logits(
        preprocessing.to_canvas(windows.crop_image(index, dataset.read_image(row)))
        for index, row in enumerate(rows)
    )
    view_targets = np.full(view_logits.shape, np.nan)
    view_targets[:, part_columns] = windows.compute_visibility().numpy()
    return (
        np.vstack([logits, view_logits]),
        np.vstack([labels, view_targets == 1]),
        np.vstack([label_mask, ~np.isnan(view_targets)]),
        np.append(weights, np.ones(len(rows))),
    )


def _set_visibility_thresholds(
    calibration: Calibration, previous: Calibration, logits: np.ndarray, labels: np.ndarray
) -> Calibration:
    """Return ``calibration`` with the same visibility thresholds under every rule."""
    column = labels.shape[1] - len(VISIBILITY_OUTPUTS)
    person_probabilities = calibration.to_probabilities(logits)[labels[:, column], column]
    person_threshold = previous.thresholds[previous.rule][column]
    if len(person_probabilities):
        person_threshold = min(
            fit_recall_threshold(person_probabilities, PERSON_RECALL), _MAX_PERSON_THRESHOLD
        )
    visibility_thresholds = [person_threshold, *[0.5] * len(Part)]
    thresholds = {
        rule: values[:column] + visibility_thresholds
        for rule, values in calibration.thresholds.items()
    }
    return calibration.model_copy(update={"thresholds": thresholds})


def evaluate(model: Model, dataset: Dataset, split: str = "test") -> AttributeReport:
    """Score every stored threshold rule on all images of ``split`` and on its unseen people."""
    config, attribute_count = model.config, len(model.config.attributes)
    subset = dataset.select_attributes(config.outputs).get_split(split)
    evaluator, logits = Evaluator(model, subset.select_attributes(config.attributes)), []
    for row, result in enumerate(
        model.iter_predictions(subset.iter_images(f"Evaluating on {split}"))
    ):
        evaluator.add_result(row, result)
        logits.append(result.logits)
    label_mask = evaluator.dataset.label_mask
    has_labels = np.asarray(label_mask.any(1)) | (not label_mask.any())

    def score_by_rule(rows: np.ndarray) -> dict[str, Scores]:
        return {
            rule: evaluator.score_rows(rows, rule)
            for rule in config.calibration.thresholds
            if rows.any()
        }

    view_logits, view_labels, view_mask, _ = _add_truncated_views(model, subset, np.stack(logits))
    view_probabilities = config.calibration.to_probabilities(view_logits)
    view_predictions = view_probabilities >= config.calibration.thresholds[model.rule]
    by_group = {}
    if config.face_frame and (gender := config.gender_attribute):
        column = config.attributes.index(gender)
        predictions = evaluator.probabilities[:, column] >= evaluator.get_thresholds()[column]
        indices = np.flatnonzero(~subset.benchmark_mask & label_mask[:, column])
        is_correct = predictions == subset.labels[:, column]
        by_group = score_groups(subset.select_rows(indices), is_correct[indices])
    return AttributeReport(
        by_group=by_group,
        data=dataset.benchmark_title,
        split=split,
        all=score_by_rule(has_labels & subset.benchmark_mask),
        unseen=score_by_rule(has_labels & subset.benchmark_mask & dataset.get_unseen_mask(split)),
        by_source={
            name: evaluator.score_rows(rows)
            for index, name in enumerate(subset.source_names)
            if (rows := has_labels & (subset.source_indices == index)).any()
        },
        visibility={
            name: score_attribute(
                *(
                    values[view_mask[:, k], k]
                    for values in (view_labels, view_probabilities, view_predictions)
                )
            )
            for k, name in enumerate(config.outputs[attribute_count:], attribute_count)
        },
    )


def compute_logits(model: Model, dataset: Dataset, description: str) -> np.ndarray:
    """Return the logits for ``dataset``, with a progress bar labelled ``description``."""
    return model.compute_logits(dataset.iter_images(description))
