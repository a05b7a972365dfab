"""Replication study: train plain networks under the depth paper's protocol."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from softbio.data import peta
from softbio.data.dataset import Dataset
from softbio.data.splits import add_validation_split
from softbio.errors import DataError
from softbio.files import list_files
from softbio.inference.loading import load
from softbio.inference.model import Model
from softbio.models.report import AttributeReport, Scores
from softbio.reporting.evidence.records import Replication
from softbio.studies.depth import RECIPE, compare_models, select_unseen_people, validate_control
from softbio.studies.runs import train_all_runs
from softbio.training.recipe_file import read_recipe

BACKBONES = ("resnet18.tv_in1k", "resnet34.tv_in1k", "resnet50.tv_in1k")


def read_benchmark(directory: Path, split: str) -> Dataset:
    """Read PETA from ``directory``.

    If ``split`` is "validation", the 1,900 validation images replace the test split.
    """
    files = list_files(directory) if directory.is_dir() else []
    if not any(file.name.lower() in peta.LABEL_FILES for file in files):
        raise DataError(
            f"Directory {directory} has no PETA.mat, which defines the benchmark split. "
            "Pass a copy of PETA that includes it."
        )
    dataset = peta.read_dataset(files, as_published=split == "validation")
    if split == "test":
        return dataset
    dataset = dataset.select_rows(np.flatnonzero(dataset.splits != "test"))
    splits = np.where(dataset.splits == "validation", "test", "train")
    return replace(dataset, splits=add_validation_split(splits, dataset.people))


def run_replication_study(
    dataset: Dataset,
    split: str,
    backbones: Sequence[str],
    work_directory: Path,
    max_cases: int,
    overrides: Sequence[str] = (),
    control: Model | None = None,
) -> Replication:
    """Train and compare ``backbones``, which are ordered shallowest first.

    The deepest is trained first, since it corresponds to the paper's main result.
    """
    recipes = {
        name: read_recipe(RECIPE, [*overrides, f"architecture.backbone={name}"])
        for name in backbones
    }
    validate_control(control, recipes[backbones[0]].model_dump(mode="json"))
    directories = train_all_runs(
        {name: (recipes[name], dataset) for name in reversed(recipes)}, work_directory
    )
    rule = recipes[backbones[0]].calibration.rule  # type: ignore[union-attr]
    models = {name: load(directories[name]).with_thresholds(rule) for name in recipes}
    return Replication(
        data=dataset.source.title,
        split=split,
        changes=list(overrides),
        recipe=recipes[backbones[0]].model_dump(mode="json"),
        rule=rule,
        networks={name: _trim_report(model.report, rule) for name, model in models.items()},  # type: ignore[arg-type]
        most_cases=max_cases,
        depth=compare_models(models, select_unseen_people(dataset), max_cases, control=control)
        if len(models) > 1
        else None,
    )


def _trim_report(report: AttributeReport, rule: str) -> AttributeReport:
    """Return ``report`` without per-attribute scores for threshold rules other than ``rule``."""

    def trim_scores(by_rule: dict[str, Scores]) -> dict[str, Scores]:
        return {
            name: scores if name == rule else scores.model_copy(update={"attributes": {}})
            for name, scores in by_rule.items()
        }

    return report.model_copy(
        update={"all": trim_scores(report.all), "unseen": trim_scores(report.unseen)}
    )
