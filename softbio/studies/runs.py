"""Cached training runs, so that a study can resume and run in several processes."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from softbio.data.dataset import Dataset
from softbio.errors import BackboneError
from softbio.progress import log_message
from softbio.training.checkpoint import hash_inputs
from softbio.training.lineage import list_parents
from softbio.training.recipe import Recipe
from softbio.training.train import train_model


def train_available_runs(
    runs: Mapping[str, tuple[Recipe, Dataset]], work_directory: Path
) -> dict[str, Path | BackboneError]:
    """Train ``runs`` under ``work_directory``. Return each model directory or ``BackboneError``.

    Runs that another process has locked are skipped in the first pass and awaited in the second.
    """
    work_directory.mkdir(parents=True, exist_ok=True)
    results: dict[str, Path | BackboneError] = {}
    directories = {name: work_directory / _build_directory_name(*run) for name, run in runs.items()}
    for timeout in (0, -1):
        for name, (recipe, dataset) in runs.items():
            directory = directories[name]
            if name not in results:
                with suppress(Timeout), FileLock(f"{directory}.lock", timeout=timeout):
                    results[name] = _train_run(name, recipe, dataset, directory)
    return {name: results[name] for name in runs}


def train_all_runs(
    runs: Mapping[str, tuple[Recipe, Dataset]], work_directory: Path
) -> dict[str, Path]:
    """Call ``train_available_runs``, and raise the first ``BackboneError`` among ``runs``."""
    directories = {}
    for name, directory in train_available_runs(runs, work_directory).items():
        if not isinstance(directory, Path):
            raise directory
        directories[name] = directory
    return directories


def _train_run(
    name: str, recipe: Recipe, dataset: Dataset, directory: Path
) -> Path | BackboneError:
    if not directory.exists():
        log_message(f"Run: {name}")
        try:
            train_model(recipe, dataset, directory)
        except BackboneError as error:
            log_message(f"Warning: {error}")
            return error
    return directory


def _build_directory_name(recipe: Recipe, dataset: Dataset) -> str:
    """Return the directory name for a run of ``recipe`` on ``dataset``.

    A model stores every threshold rule, so the hash excludes ``calibration.rule``.
    """
    settings = recipe.model_dump_json(exclude={"calibration": {"rule"}})
    inputs = hash_inputs(list_parents(recipe), dataset)
    digest = hashlib.sha256(f"{settings}{inputs}".encode()).hexdigest()
    return f"{recipe.architecture.family}-{digest[:12]}"
