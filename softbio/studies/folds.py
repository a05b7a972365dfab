"""Cross-validate an age recipe over person-disjoint folds."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from softbio.data.dataset import Dataset
from softbio.data.splits import split_people
from softbio.errors import DataError
from softbio.evaluation.uncertainty import compute_mean_interval, compute_paired_p_value
from softbio.models.model_io import read_config, read_report
from softbio.models.report import UNDEGRADED, AgeReport, AgeScores
from softbio.reporting.evidence.records import Folds, PairedTest
from softbio.studies.runs import train_all_runs
from softbio.training.recipe import Recipe

_METRICS: dict[str, Callable[[AgeScores], float | None]] = {
    "Gender": lambda scores: scores.gender.accuracy,
    "MAE": lambda scores: scores.mae,
    "Coverage": lambda scores: scores.coverage,
}


def run_paired_test(near: Sequence[float], far: Sequence[float]) -> PairedTest:
    deltas = np.subtract(far, near).tolist()
    return PairedTest(change=compute_mean_interval(deltas), p_value=compute_paired_p_value(deltas))


def run_folds_study(
    recipe: Recipe,
    recipe_name: str,
    overrides: Sequence[str],
    dataset: Dataset,
    work_directory: Path,
    fold_count: int,
    face_count: int | None = None,
) -> Folds:
    """Train and score ``fold_count`` folds, on ``face_count`` random faces or on all if None."""
    dataset = dataset.require_ages()
    indices = np.sort(np.random.default_rng(0).permutation(len(dataset))[:face_count])
    sample_size = len(indices) if len(indices) < len(dataset) else None
    dataset = dataset.select_rows(indices)
    runs = {
        f"fold {fold + 1}": (
            recipe,
            replace(dataset, splits=split_people(dataset.people, fold, fold_count)),
        )
        for fold in range(fold_count)
    }
    reports = []
    for directory in train_all_runs(runs, work_directory).values():
        if isinstance(report := read_report(directory, read_config(directory)), AgeReport):
            reports.append(report.by_distance)
    distances = [name for name in reports[0] if all(name in report for report in reports)]
    if not (degraded_distances := [name for name in distances if name != UNDEGRADED]):
        raise DataError(
            f"No distance occurs in all folds (fold_count={fold_count}). "
            "Round the distances to a few values."
        )
    values: dict[str, dict[str, list[Any]]] = {}
    for metric, get_metric in _METRICS.items():
        by_distance = {name: [get_metric(report[name]) for report in reports] for name in distances}
        if all(None not in fold_values for fold_values in by_distance.values()):
            values[metric] = by_distance
    near, far = degraded_distances[0], degraded_distances[-1]
    return Folds(
        data=dataset.source.title,
        recipe=recipe_name,
        changes=list(overrides),
        faces=sample_size,
        values=values,
        means={
            metric: {name: compute_mean_interval(by_distance[name]) for name in distances}
            for metric, by_distance in values.items()
        },
        near=near,
        far=far,
        tests={
            metric: run_paired_test(by_distance[near], by_distance[far])
            for metric, by_distance in values.items()
        },
    )
