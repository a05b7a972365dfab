"""Ablation study: vary one component of a paper's method per run, on an equal small budget."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from softbio.data.dataset import Dataset
from softbio.errors import DataError
from softbio.models.model_io import read_config, read_report
from softbio.models.report import AgeReport, AttributeReport, format_metres
from softbio.reporting.evidence import papers
from softbio.reporting.evidence.metrics import Metric
from softbio.reporting.evidence.records import Ablation, Variant
from softbio.studies.runs import train_available_runs
from softbio.training.recipe_file import read_recipe

PLANS = tomllib.loads(Path(__file__).with_name("ablations.toml").read_text("utf-8"))


def run_ablation_study(
    dataset: Dataset, work_directory: Path, overrides: Sequence[str] = ()
) -> Ablation:
    if dataset.kind not in PLANS:
        raise DataError(
            f"No ablation plan exists for dataset {dataset.source.name}. Pass PETA or UTKFace."
        )
    plan = PLANS[dataset.kind]
    budget = [*plan["budget"], *overrides]
    recipes = {
        name: read_recipe(plan["recipe"], [*budget, *variant_overrides])
        for name, variant_overrides in plan["variants"].items()
    }
    sampled = {
        split: size
        for split, size in plan.get("sample", {}).items()
        if size < len(dataset.get_split(split))
    }
    subset = sample_splits(dataset, sampled)
    directories = train_available_runs(
        {name: (recipe, subset) for name, recipe in recipes.items()}, work_directory
    )
    variants = {
        name: Variant(
            changes=plan["variants"][name], metrics=_read_metrics(directory, recipes[name])
        )
        if isinstance(directory, Path)
        else Variant(changes=plan["variants"][name], metrics={}, not_run=str(directory))
        for name, directory in directories.items()
    }
    return Ablation(
        data=dataset.source.title,
        recipe=plan["recipe"],
        budget=budget,
        sampled=sampled,
        variants=variants,
    )


def sample_splits(dataset: Dataset, sizes: dict[str, int]) -> Dataset:
    """Subsample each split of ``dataset`` that ``sizes`` names, with a fixed seed."""
    keep_mask, rng = np.ones(len(dataset), bool), np.random.default_rng(0)
    for split, size in sizes.items():
        keep_mask[rng.permutation(np.flatnonzero(dataset.splits == split))[size:]] = False
    return dataset.select_rows(np.flatnonzero(keep_mask))


def _read_metrics(directory: Path, recipe: Any) -> dict[str, float | None]:
    """Return the metrics that an ablation compares, with the hardest condition last."""
    report, values = read_report(directory, read_config(directory)), {}
    if isinstance(report, AgeReport):
        for distance in map(format_metres, papers.DISTANCE_SCORES):
            age_scores = report.by_distance[distance]
            values[distance] = {"Gender": age_scores.gender.accuracy, "MAE": age_scores.mae}
    elif isinstance(report, AttributeReport):
        for subset, by_rule in {"all": report.all, "unseen": report.unseen}.items():
            # Runs that differ only in their threshold rule share a directory.
            scores = by_rule[recipe.calibration.rule]
            values[subset] = {"mA": scores.mean_accuracy, "F1": scores.f1}
    return {
        Metric(name, condition=condition).key: value
        for condition, by_name in values.items()
        for name, value in by_name.items()
    }
