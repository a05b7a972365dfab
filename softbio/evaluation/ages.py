"""Calibrate and evaluate an age model at each distance, using the inference code path."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from softbio.data.dataset import AgeDataset
from softbio.errors import DataError
from softbio.evaluation.calibration import fit_calibration
from softbio.evaluation.groups import score_groups
from softbio.evaluation.intervals import AGE_BANDS, fit_quantiles, fit_table, impute_ages
from softbio.evaluation.metrics import compute_mean, score_attribute
from softbio.imaging.distance import simulate_distance
from softbio.imaging.occluders import HELD_OUT_OCCLUDERS, draw_occluder
from softbio.inference.age_model import AgeModel
from softbio.models.calibration import CalibrationSplit
from softbio.models.report import UNDEGRADED, AgeReport, AgeScores, GroupScores, format_metres

_BATCH_SIZE = 16


@dataclass(frozen=True)
class Predictions:
    """Faces at one distance, and the network's outputs for them."""

    faces: AgeDataset
    outputs: np.ndarray
    metres: float

    def select_rows(self, row_mask: np.ndarray) -> "Predictions":
        return Predictions(
            self.faces.select_rows(np.flatnonzero(row_mask)), self.outputs[row_mask], self.metres
        )


def find_nearest_class(metres: np.ndarray, classes: Sequence[float]) -> np.ndarray:
    return np.abs(metres[:, None] - np.array(classes)).argmin(1)


def encode_classes(labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Return each label's index in ``classes``, or -1 if it is absent."""
    return np.array([classes.index(label) if label in classes else -1 for label in labels])


def calibrate(
    model: AgeModel, dataset: AgeDataset, split: CalibrationSplit, rule: str, scale: bool
) -> AgeModel:
    """Fit gender and the age intervals on faces at every trained distance."""
    by_distance = predict_by_distance(
        model, dataset.get_split(split), f"Calibrating on {split}"
    ).values()
    outputs = np.concatenate([predictions.outputs for predictions in by_distance])
    labels, label_mask, ages, bounds = (
        np.concatenate([getattr(predictions.faces, column) for predictions in by_distance])
        for column in ("labels", "label_mask", "ages", "age_bands")
    )
    stored_rules = tuple(model.config.calibration.thresholds)
    weights_by_distance = [predictions.faces.calibration_weights for predictions in by_distance]
    weights = None if dataset.calibration_weights is None else np.hstack(weights_by_distance)  # type: ignore[arg-type]
    calibration = fit_calibration(
        outputs[:, :1],
        labels,
        split,
        rule,
        scale,
        stored_rules,
        label_mask,
        weights,
        model.config.calibration,
    )
    if model.config.architecture.distribution:
        ages = impute_ages(model.decode_logits(outputs).distribution, ages, bounds)
    if not (age_mask := np.isfinite(ages)).any():
        raise DataError(f"No {split} image of {dataset.source.name} has an age. Add age labels.")
    estimates = model.decode_logits(outputs[age_mask])
    intervals = (
        fit_quantiles(estimates.distribution, ages[age_mask], estimates.distance)
        if model.config.architecture.distribution
        else fit_table(estimates.years, ages[age_mask], estimates.distance)
    )
    config = model.config.model_copy(update={"calibration": calibration, "intervals": intervals})
    return replace(model, config=config, report=None)


def evaluate(model: AgeModel, dataset: AgeDataset, split: str = "test") -> AgeReport:
    faces, description = dataset.get_split(split), f"Evaluating on {split}"
    benchmark_faces = faces.select_rows(np.flatnonzero(faces.benchmark_mask))
    by_distance = predict_by_distance(model, benchmark_faces, description)
    by_source = {}
    by_group: dict = {}
    for index, name in enumerate(faces.source_names):
        if index and len(rows := np.flatnonzero(faces.source_indices == index)):
            source_faces = faces.select_rows(rows)
            predictions = predict_by_distance(model, source_faces, description, ())[UNDEGRADED]
            by_source[name] = score_predictions(model, predictions)
            by_group |= _score_groups(model, predictions)
    slices: dict[str, dict[str, dict[str, AgeScores]]] = {}
    for distance, predictions in by_distance.items():
        for slice_name, masks in _build_slice_masks(predictions.faces).items():
            for group, row_mask in masks.items():
                if row_mask.any():
                    scores = score_predictions(model, predictions.select_rows(row_mask))
                    slices.setdefault(slice_name, {}).setdefault(group, {})[distance] = scores
    return AgeReport(
        data=dataset.benchmark_title,
        split=split,
        simulated=dataset.metres is None,
        by_distance={
            distance: score_predictions(model, predictions)
            for distance, predictions in by_distance.items()
        },
        slices=slices,
        covered=score_predictions(model, _predict_occluded(model, benchmark_faces))
        if dataset.metres is None
        else None,
        by_source=by_source,
        by_group=by_group,
    )


def _score_groups(model: AgeModel, predictions: Predictions) -> dict[str, dict[str, GroupScores]]:
    predictions = predictions.select_rows(predictions.faces.label_mask[:, 0])
    faces, calibration = predictions.faces, model.config.calibration
    male_probabilities = calibration.to_probabilities(predictions.outputs[:, :1])
    is_correct = (male_probabilities >= calibration.thresholds[model.rule]) == faces.labels
    years, (low, high) = model.decode_logits(predictions.outputs).years.round(), faces.age_bands.T
    in_band = (low <= years) & (years <= high) if np.isfinite(low).all() else None
    return score_groups(faces, is_correct[:, 0], in_band)


def _predict_occluded(model: AgeModel, faces: AgeDataset) -> Predictions:
    """Predict ``faces`` with occluders of a type that is held out from training."""
    rng, frame = np.random.default_rng(0), model.config.face_frame
    occluded_images = (
        draw_occluder(face, frame, HELD_OUT_OCCLUDERS, rng)
        for face in faces.iter_images("Covered faces")
    )
    return Predictions(
        faces, model.compute_logits(occluded_images, _BATCH_SIZE), model.config.distances[0]
    )


def predict_by_distance(
    model: AgeModel, faces: AgeDataset, description: str, distances: Sequence[float] | None = None
) -> dict[str, Predictions]:
    """Predict ``faces`` at their measured distances, or undegraded and at ``distances``.

    ``distances`` are simulated, and default to the model's distance classes.
    """
    classes = model.config.distances
    if distances is None:
        distances = classes[1:] if model.config.simulated else classes
    simulated_distances = [None, *distances] if faces.metres is None else [None]
    images = enumerate(faces.iter_images(description))
    inputs = (
        simulate_distance(face, metres, row) if metres else face
        for row, face in images
        for metres in simulated_distances
    )
    outputs = (
        model.compute_logits(inputs, _BATCH_SIZE)
        .reshape(len(faces), len(simulated_distances), -1)
        .swapaxes(0, 1)
    )
    if faces.metres is None:
        return {
            format_metres(metres) if metres else UNDEGRADED: Predictions(
                faces, distance_outputs, metres or classes[0]
            )
            for metres, distance_outputs in zip(simulated_distances, outputs, strict=True)
        }
    nearest_classes = find_nearest_class(faces.metres, classes)
    return {
        format_metres(classes[k]): Predictions(faces, outputs[0], classes[k]).select_rows(
            nearest_classes == k
        )
        for k in np.unique(nearest_classes)
    }


def score_predictions(model: AgeModel, predictions: Predictions) -> AgeScores:
    config, faces = model.config, predictions.faces
    estimates = model.decode_logits(predictions.outputs)
    label_mask = faces.label_mask[:, 0]
    male_probabilities = config.calibration.to_probabilities(predictions.outputs[:, :1])[
        label_mask, 0
    ]
    threshold = config.calibration.thresholds[model.rule][0]
    age_mask = np.isfinite(faces.ages)
    true_ages, years, low, high = (
        np.asarray(values)[age_mask] for values in (faces.ages, *estimates[:3])
    )
    categories = {}
    for (name, classes), probabilities in zip(
        config.categories.items(), estimates.categories, strict=True
    ):
        targets = encode_classes(faces.categories.get(name, np.full(len(faces), "")), classes)
        categories[name] = compute_mean((probabilities.argmax(1) == targets)[targets >= 0])
    distance = find_nearest_class(np.array([predictions.metres]), config.distances)
    return AgeScores(
        faces=len(faces),
        gender=score_attribute(
            faces.labels[label_mask, 0], male_probabilities, male_probabilities >= threshold
        ),
        mae=compute_mean(np.abs(years - true_ages)),
        bias=compute_mean(years - true_ages),
        width=compute_mean(high - low),
        coverage=compute_mean((low <= true_ages) & (true_ages <= high)),
        distance_accuracy=float((estimates.distance.argmax(1) == distance).mean()),
        categories=categories,
    )


def _build_slice_masks(faces: AgeDataset) -> dict[str, dict[str, np.ndarray]]:
    """Return row masks for ``faces``, by slice name and then by group."""
    band = np.digitize(faces.ages, list(AGE_BANDS.values()))
    is_male, label_mask = faces.labels[:, 0], faces.label_mask[:, 0]
    return {
        "Age": {name: band == k for k, name in enumerate(AGE_BANDS)},
        "Gender": {"Female": label_mask & ~is_male, "Male": is_male},
        **{
            slice_name: {str(group): values == group for group in sorted(set(values) - {""})}
            for slice_name, values in faces.groups.items()
        },
    }
