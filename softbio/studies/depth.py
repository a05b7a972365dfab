"""Depth study: compare the accuracy and context use of networks that differ in depth."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from softbio.data.dataset import Dataset
from softbio.errors import DataError, ModelError
from softbio.evaluation import uncertainty
from softbio.evaluation.attributes import compute_logits
from softbio.evaluation.metrics import compute_balanced_accuracy
from softbio.inference.loading import load
from softbio.inference.model import Model
from softbio.reporting.evidence.records import (
    OCCLUSION_OUTSIDE,
    OVERALL,
    Depth,
    DepthGroup,
    DepthRow,
    Seeds,
)
from softbio.studies.probes import measure_heatmaps, measure_occlusion_outside
from softbio.studies.randomisation import RETAINED_STAGES, run_randomisation_test
from softbio.studies.runs import train_all_runs
from softbio.training.recipe_file import read_recipe

#: The recipe for plain networks, as in the depth paper.
RECIPE = "peta-benchmark"
#: Overrides that reduce the cost of the seed variance runs.
SEED_BUDGET = (
    "architecture.backbone=resnet18.tv_in1k",
    "epochs=2",
    "preprocessing={height=128,width=64}",
    "input_scales=[1]",
    "train_on_validation=false",
    "calibration={}",
)

_MIN_CASE_COUNT = 5


def run_depth_study(
    models: Sequence[Model],
    dataset: Dataset,
    work_directory: Path,
    max_cases: int,
    seed_count: int,
    overrides: Sequence[str] = (),
    control: Model | None = None,
) -> Depth:
    """Compare ``models``, shallowest first, and measure seed variance on ``seed_count`` runs."""
    validate_control(control, models[0].config.recipe)
    dataset = _remove_seen_people(dataset.select_attributes(models[0].config.attributes))
    unseen, budget = dataset.get_split("test"), [*SEED_BUDGET, *overrides]
    runs = {
        f"seed {seed}": (read_recipe(RECIPE, [*budget, f"seed={seed}"]), dataset)
        for seed in range(seed_count)
    }
    seed_models = list(map(load, train_all_runs(runs, work_directory).values()))
    measured, _, _ = _measure_models(seed_models, unseen, max_cases)
    values = {
        measure: [estimate.value for estimate in rows[OVERALL].networks]
        for measure, rows in measured.items()
        if OVERALL in rows
    }
    return Depth(
        data=dataset.source.title,
        pictures=len(unseen),
        people=len(set(unseen.people)),
        most_cases=max_cases,
        shipped=compare_models(
            {model.name: model for model in models}, unseen, max_cases, control=control
        ),
        seeds=Seeds(recipe=RECIPE, changes=budget, values=values),
    )


def validate_control(control: Model | None, recipe: Mapping[str, Any]) -> None:
    """Raise ``ModelError`` unless ``control`` was trained by ``recipe`` with another seed."""
    if control is None:
        return
    control_recipe = control.config.recipe
    keys = ("architecture", "preprocessing", "epochs")
    if key := next((key for key in keys if control_recipe.get(key) != recipe.get(key)), None):
        raise ModelError(
            f"The control {control.name} has {key}={control_recipe.get(key)}, expected "
            f"{recipe.get(key)}. Train the shallowest model's recipe with another seed."
        )
    if control_recipe.get("seed") == recipe.get("seed"):
        raise ModelError(
            f"The control {control.name} has the shallowest model's seed={recipe.get('seed')}. "
            "Train it with another, using --set seed=N."
        )


def select_unseen_people(dataset: Dataset) -> Dataset:
    """Return the test images of ``dataset`` whose people are in no other split."""
    return _remove_seen_people(dataset).get_split("test")


def compare_models(
    models_by_name: dict[str, Model],
    dataset: Dataset,
    max_cases: int,
    logits: Sequence[np.ndarray] = (),
    control: Model | None = None,
) -> DepthGroup:
    """Compare ``models_by_name`` on ``dataset``.

    Heatmaps are measured on the true positives common to all models, at most ``max_cases`` per
    attribute. Pass precomputed ``logits`` to skip the forward passes for accuracy. ``control`` is
    a second seed of the first model, and is measured on the same cases.
    """
    models = list(models_by_name.values())
    measures, cases, control_row = _measure_models(models, dataset, max_cases, logits, control)
    results = [run_randomisation_test(model, dataset, cases) for model in models]
    return DepthGroup(
        models=list(models_by_name),
        epochs=models[0].config.recipe["epochs"],
        measures=measures,
        control=control_row,
        specs=models[0].config.specs,
        randomised={name: [result[name] for result in results] for name in RETAINED_STAGES},
    )


def _remove_seen_people(dataset: Dataset) -> Dataset:
    keep_mask = dataset.splits != "test"
    keep_mask[~keep_mask] = dataset.get_unseen_mask("test")
    return dataset.select_rows(np.flatnonzero(keep_mask))


def _measure_models(
    models: Sequence[Model],
    dataset: Dataset,
    max_cases: int,
    logits: Sequence[np.ndarray] = (),
    control: Model | None = None,
) -> tuple[dict[str, dict[str, DepthRow]], np.ndarray, DepthRow | None]:
    """Return every measure, the images x attributes mask of the cases, and ``control``'s row."""
    logits = logits or [compute_logits(model, dataset, f"Running {model.name}") for model in models]
    predicted = list(map(_apply_thresholds, models, logits))
    cases = _sample_cases(np.logical_and.reduce([dataset.labels, *predicted]), max_cases)
    if not cases.any():
        raise DataError(
            "The models have too few true positives in common to compare: no attribute has "
            f"{_MIN_CASE_COUNT} (max_cases={max_cases}). Train them longer."
        )
    weights = uncertainty.resample_weights(dataset.people)
    accuracy = np.stack(
        [
            compute_balanced_accuracy(dataset.labels, predictions, weights, dataset.label_mask)
            for predictions in predicted
        ]
    )
    measures = {"accuracy": _build_rows(accuracy, dataset.attributes, dataset.labels.sum(0))}
    probes = [measure_heatmaps(model, dataset, cases) for model in models]

    def summarise_values(values: list[np.ndarray]) -> dict[str, DepthRow]:
        """Summarise the networks' ``values`` over the cases that are defined for all of them."""
        is_defined = np.asarray(np.isfinite(np.stack(values)).all(0))
        paired = np.where(is_defined, values, np.nan)
        means = np.stack([uncertainty.compute_weighted_means(weights, array) for array in paired])
        return _build_rows(means, dataset.attributes, is_defined.sum(0))

    for measure in probes[0]:
        if rows := summarise_values([probe[measure] for probe in probes]):
            measures[measure] = rows
    if control is None:
        return measures, cases, None
    fractions = [probes[0][OCCLUSION_OUTSIDE], measure_occlusion_outside(control, dataset, cases)]
    return measures, cases, summarise_values(fractions).get(OVERALL)


def _apply_thresholds(model: Model, logits: np.ndarray) -> np.ndarray:
    calibration = model.config.calibration
    is_predicted = calibration.to_probabilities(logits) >= calibration.thresholds[model.rule]
    return is_predicted[:, : len(model.config.attributes)]


def _sample_cases(eligible: np.ndarray, max_cases: int) -> np.ndarray:
    """Sample up to ``max_cases`` images per attribute from the mask ``eligible``."""
    order = np.random.default_rng(0).permutation(len(eligible))
    case_mask = np.zeros_like(eligible)
    case_mask[order] = eligible[order] & (eligible[order].cumsum(0) <= max_cases)
    return case_mask & (eligible.sum(0) >= _MIN_CASE_COUNT)


def _build_rows(
    means: np.ndarray, attributes: list[str], case_counts: np.ndarray
) -> dict[str, DepthRow]:
    """Summarise ``means`` (networks x resamples x attributes). ``OVERALL`` is a macro average."""
    columns = {OVERALL: (uncertainty.compute_row_means(means), case_counts.sum())}
    columns |= {
        name: (means[..., index], case_counts[index]) for index, name in enumerate(attributes)
    }
    return {
        name: DepthRow(
            cases=int(count),
            networks=list(map(uncertainty.compute_estimate, resampled)),
            gains=list(map(uncertainty.compute_estimate, resampled[1:] - resampled[0])),
        )
        for name, (resampled, count) in columns.items()
        if np.isfinite(resampled[0, 0])
    }
